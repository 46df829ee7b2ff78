"""A real MIT KDC for the realm TEST."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from tests.support.tools import Server, call, conda, free_port

_PYTHON = "{}.{}".format(*sys.version_info)
KRB5_CONF = """[libdefaults]
default_realm = TEST
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
qualify_shortname = ""
udp_preference_limit = 1
[realms]
TEST = {{
  kdc = 127.0.0.1:{port}
  kdc_listen = ""
  kdc_tcp_listen = 127.0.0.1:{port}
  database_name = {folder}/principals
  key_stash_file = {folder}/stash
}}
"""


def installed() -> Path:
    """The prefix with MIT's programs and gssapi."""
    return conda("python-gssapi=1.10.1", f"python={_PYTHON}")


@contextlib.contextmanager
def running(folder: Path, keytabs: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yield the variables that name the KDC. `keytabs` maps each principal to its keytab in `folder`.

    `folder` also gets krb5.conf, and the packages of the kerberos extra in extra/.
    """
    prefix, port = installed(), free_port()
    (folder / "krb5.conf").write_text(KRB5_CONF.format(port=port, folder=folder))
    config = dict.fromkeys(["KRB5_CONFIG", "KRB5_KDC_PROFILE"], f"{folder}/krb5.conf")
    call(prefix / "sbin/kdb5_util", "create", "-s", "-P", "master", env=config)
    for name, keytab in keytabs.items():
        for query in (f"addprinc -randkey {name}", f"ktadd -k {folder}/{keytab} {name}"):
            call(prefix / "sbin/kadmin.local", "-q", query, env=config)
    # The extra's two packages, and nothing else from that prefix.
    (folder / "extra").mkdir()
    for package in prefix.glob(f"lib/python{_PYTHON}/site-packages/*"):
        if package.name.startswith(("gssapi", "decorator")):
            (folder / "extra" / package.name).symlink_to(package)
    with Server([prefix / "sbin/krb5kdc", "-n"], port=port, log=folder / "kdc.log", env=config):
        yield config
