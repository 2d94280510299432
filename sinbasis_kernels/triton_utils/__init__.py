"""Utilities shared by all Triton kernels. They import Triton, so they are imported on first kernel use."""
