"""Triton kernels of the sine layers."""
