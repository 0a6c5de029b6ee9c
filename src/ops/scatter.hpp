#pragma once

// What every form of scatter reduces to, for back ends to claim:
//
// "scatter_rows"  (base [P,n,Q], indices [P or 1, m, Q or 1], updates [P,m,Q]) {mode} -> [P,n,Q]
//     A copy of `base`, with `updates[p,j,q]` combined into `[p, indices[p,j,q], q]` in the order of j. The
//     mode is set, add, multiply, min or max. The `i64` indices are known to be in range, m is at least 1,
//     and the operands have any strides.
