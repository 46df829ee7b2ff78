"""Gives a TLS context a certificate and a key that are in no file."""

import os
import ssl

from initializer.core.memory_file import memory_file


def load_key_pair(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    """Load both from PEM text, or raise ssl.SSLError. The key never touches a disk."""
    descriptor = memory_file("key-pair", certificate + b"\n" + key)
    try:
        # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(f"/proc/self/fd/{descriptor}", password="")
    finally:
        os.close(descriptor)
