"""Stays only until its users import from weights.py."""

from initializer.layout.weights import series_of

__all__ = ["series_of"]
