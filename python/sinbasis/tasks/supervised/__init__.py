"""Classification and regression: each sample has one class, vector, curve or image as its target."""
