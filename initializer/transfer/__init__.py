"""Moves listed entries into staging, verified."""
