"""Turns staged archives and layers into staged files."""
