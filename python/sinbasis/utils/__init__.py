"""File I/O, output locks, device selection, process groups, interpolation and plotting."""
