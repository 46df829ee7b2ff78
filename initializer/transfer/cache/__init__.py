"""The node's cache: a directory through which pods share objects, so that each is downloaded once."""
