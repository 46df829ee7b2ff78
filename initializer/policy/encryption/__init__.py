"""Decrypts KServe's JWE-encrypted models."""
