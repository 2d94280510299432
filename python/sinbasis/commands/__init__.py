"""The functions behind `sinbasis.train`, `evaluate`, `predict` and `export`."""
