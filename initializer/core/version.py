__version__ = "0.2.0"

GENERATOR = f"storage-initializer {__version__}"
