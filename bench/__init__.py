"""Races the command against its peers: `python -m bench --help`."""
