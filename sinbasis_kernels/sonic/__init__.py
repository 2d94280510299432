"""SONIC: a global convolution built from oriented resolvent filters."""
