"""Triton kernels of capsule routing."""
