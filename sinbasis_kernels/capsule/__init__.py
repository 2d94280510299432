"""Capsules with sine vote matrices and dynamic routing."""
