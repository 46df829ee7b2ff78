"""Puts a run's steps in order: list, fetch, assemble and publish."""
