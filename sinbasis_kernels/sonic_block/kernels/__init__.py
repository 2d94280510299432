"""The Triton kernels of the SONIC block, and their launchers."""
