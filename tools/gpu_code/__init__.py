"""Counts what a GPU driver's compiler makes of our kernels. See tools/gpu-code --help."""
