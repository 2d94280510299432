"""How a call reaches an implementation. No module here imports Triton when it is imported."""
