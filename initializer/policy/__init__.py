"""Checks that a model is the one that was asked for: locks, signatures and encryption."""
