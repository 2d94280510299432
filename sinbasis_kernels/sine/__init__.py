"""SinBasis: layers whose effective weight is a sine of the stored parameter."""
