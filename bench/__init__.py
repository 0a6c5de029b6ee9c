"""Times Plait beside its peers: `./dev bench`."""
