"""KServe's HDFS secret: one file for each setting, or the same names in STORAGE_CONFIG."""

import base64
import os
from dataclasses import replace

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.memory_file import memory_file
from initializer.core.urls import Url
from initializer.http.tls import Tls
from initializer.sources import rest
from initializer.sources.credentials import Credential, credential_in, is_on
from initializer.sources.endpoints import checked_endpoint

_SECRET_DIRECTORY = "/var/secrets/kserve-hdfscreds"
_ACCESS_FIX = "let this user read it, or set KERBEROS_PRINCIPAL and KERBEROS_KEYTAB, or USER_PROXY."


class HdfsConfig:
    def __init__(self, env: Environment) -> None:
        self._inline = env.storage_config_values("hdfs", "webhdfs")
        self._directory = env.get("HDFS_SECRET_DIR", _SECRET_DIRECTORY)
        self._place = "STORAGE_CONFIG" if self._inline else self._directory
        self._descriptors: list[int] = []
        addresses = [address.strip() for address in self._text("HDFS_NAMENODE").split(";") if address.strip()]
        if not addresses or not all(
            address.lower().startswith(("http://", "https://")) for address in addresses
        ):
            raise BadConfig(
                f"{self._place} has no HDFS_NAMENODE that starts with http:// or https://",
                "set it to the WebHDFS address, such as https://namenode:9871; the URI is only a path.",
            )
        self.namenodes = [
            checked_endpoint(address, f"HDFS_NAMENODE in {self._place}") for address in addresses
        ]
        self.root = self._text("HDFS_ROOTPATH")
        self.proxy_user = self._text("USER_PROXY")
        self.headers = self._headers()
        self.principal = self._text("KERBEROS_PRINCIPAL")
        self.keytab = self._file("KERBEROS_KEYTAB")
        skip_verify = is_on("TLS_SKIP_VERIFY", self._text("TLS_SKIP_VERIFY"))
        tls = Tls.from_environment(env)
        self.tls = replace(
            tls,
            verify=not skip_verify,
            ca_file=self._file("TLS_CA") or tls.ca_file,
            client_cert=self._file("TLS_CERT"),
            client_key=self._file("TLS_KEY"),
        )

    def credential_for(self, namenode: Url) -> Credential:
        """Return who we are to this name node. A gateway such as Knox takes a password in the address."""
        default = Credential("the cluster's default user", fix=_ACCESS_FIX, is_user=True)
        credential = credential_in(namenode, "HDFS_NAMENODE", _ACCESS_FIX) or default
        if self.headers:
            credential = credential.with_headers(self.headers, "HEADERS")
        if self.principal:
            credential = replace(credential, name=self.principal, source="KERBEROS_PRINCIPAL", is_user=True)
        name = credential.name + (credential.source and f" from {credential.source}")
        if self.proxy_user:
            name += f", for {self.proxy_user} from USER_PROXY"
        return replace(credential, name=f"{name}; the settings are in {self._place}", source="")

    def _text(self, name: str) -> str:
        if self._inline:
            return str(self._inline.get(name, "")).strip()
        try:
            with open(os.path.join(self._directory, name), encoding="utf-8-sig", errors="replace") as file:
                return file.read(2**20).strip()
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise BadConfig(
                f"{name} in {self._directory} cannot be read ({error.strerror})",
                "mount the secret as a directory that this UID can read.",
            ) from None

    def _file(self, name: str) -> str | None:
        if not self._inline:
            path = os.path.join(self._directory, name)
            return path if os.path.exists(path) and os.path.getsize(path) else None
        if name not in self._inline:
            return None
        try:
            content = base64.b64decode("".join(self._text(name).split()), validate=True)
        except ValueError:
            raise BadConfig(
                f"{name} in STORAGE_CONFIG is not base64", "encode the file with `base64`."
            ) from None
        # OpenSSL and Kerberos want a path, and the only writable disk is the one that the server reads.
        self._descriptors.append(descriptor := memory_file(name, content))
        return f"/proc/self/fd/{descriptor}"

    def _headers(self) -> dict[str, str]:
        headers = self._inline.get("HEADERS")
        if not isinstance(headers, dict):
            headers = rest.optional(dict[str, object], self._text("HEADERS") or "{}")
        if headers is None:
            raise BadConfig(
                f"HEADERS in {self._place} is not a JSON object", 'write it as {"name": "value"}.'
            )
        return {name: str(value) for name, value in headers.items()}

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
