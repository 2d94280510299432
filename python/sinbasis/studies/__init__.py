"""Comparisons over several seeds that test the claims of the SinBasis and SONIC papers."""
