"""Unpacks downloaded archives and image layers into staged files. `formats` has the readers that it uses."""
