"""Reads model files far enough to describe and check them."""
