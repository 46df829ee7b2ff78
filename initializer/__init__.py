"""Puts one verified, loadable version of a model on disk."""
