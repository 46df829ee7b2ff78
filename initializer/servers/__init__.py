"""The model servers: which files each one's loader opens, and how to arrange a model that it cannot load.

registry.py lists them, and base.py is their interface. check.py and fitting.py apply their rules to a model.
No code outside this package compares or lists a server's name.
"""
