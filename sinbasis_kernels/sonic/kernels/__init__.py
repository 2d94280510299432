"""SONIC's Triton kernels, their launchers and their shared device functions.

Shapes use N for the batch size and M for the mode count. A *plane* is one channel of one sample,
at any rank. `u` is the spectral core's input and `v` is its output.
"""
