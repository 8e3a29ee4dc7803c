"""Native code. The only layer that imports numba."""
