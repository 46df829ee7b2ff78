"""Checks an OpenSSF Model Signing signature."""
