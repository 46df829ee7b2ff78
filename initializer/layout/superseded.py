"""Stays only until its users import from weights.py."""

from initializer.layout.weights import superseded

__all__ = ["superseded"]
