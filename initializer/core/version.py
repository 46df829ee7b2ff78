__version__ = "0.3.0"

GENERATOR = f"storage-initializer {__version__}"
