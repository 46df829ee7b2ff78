"""One module for each kind of source; see tests/sources/conformance/store.py."""
