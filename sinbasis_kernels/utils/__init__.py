"""Argument checks, memory layouts, precision settings and the cache directory."""
