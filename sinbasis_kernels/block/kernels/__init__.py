"""Triton kernels of the sine block."""
