"""The release. The build reads it from this file."""

__version__ = "0.3.0"

# How a manifest, a lock file and --version name this program.
GENERATOR = f"storage-initializer {__version__}"
