"""The back end of Numba CPU kernels."""
