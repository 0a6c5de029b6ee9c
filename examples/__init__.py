"""Short programs. The benchmarks borrow some of them."""
