"""Runs the command, for `python -m initializer`."""

from initializer.cli import run

run()
