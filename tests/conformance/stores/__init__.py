"""One module for each kind of source; see tests/conformance/store.py."""
