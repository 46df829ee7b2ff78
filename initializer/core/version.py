__version__ = "0.1.0"

GENERATOR = f"storage-initializer {__version__}"
