"""Timing layers and models beside eager PyTorch."""
