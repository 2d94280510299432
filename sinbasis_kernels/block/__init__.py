"""A sine convolution, batch norm, ReLU and max pool, as one layer."""
