"""One private CA for each test process, and its certificate for loopback."""

import atexit
import functools
import shutil
import ssl
import tempfile
from pathlib import Path
from typing import NamedTuple

import trustme


class Certificates(NamedTuple):
    ca: Path
    certificate: Path
    key: Path

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        return context


@functools.cache
def loopback() -> Certificates:
    """Valid for localhost, its subdomains and 127.0.0.1."""
    folder = Path(tempfile.mkdtemp(prefix="certificates-"))
    folder.chmod(0o755)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    files = Certificates(folder / "ca.pem", folder / "public.crt", folder / "private.key")
    authority = trustme.CA()
    issued = authority.issue_cert("localhost", "*.localhost", "127.0.0.1")
    authority.cert_pem.write_to_path(str(files.ca))
    issued.cert_chain_pems[0].write_to_path(str(files.certificate))
    issued.private_key_pem.write_to_path(str(files.key))
    return files
