"""Eager CUDA ops, run by their CPU kernels. These files use private torch names."""
