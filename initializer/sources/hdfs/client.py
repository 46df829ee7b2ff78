"""The WebHDFS client: its settings, Kerberos, and requests to whichever name node is active."""

import base64
import os
import threading
from dataclasses import replace
from typing import TypeVar
from urllib.parse import quote, urlencode

from pydantic import AliasPath, Field

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.memory_file import memory_file
from initializer.core.urls import Url
from initializer.http.client import origin_of
from initializer.http.response import Response
from initializer.http.tls import Tls
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import Credential, credential_in, is_on
from initializer.sources.dates import StoreClock
from initializer.sources.endpoints import checked_endpoint

_SECRET_DIRECTORY = "/var/secrets/kserve-hdfscreds"
_ACCESS_FIX = "let this user read it, or set KERBEROS_PRINCIPAL and KERBEROS_KEYTAB, or USER_PROXY."
# MIT Kerberos's KRB5_KDC_UNREACH, as the unsigned number that GSSAPI reports.
_KDC_UNREACHABLE = -1765328228 % 2**32
_SPNEGO = "1.3.6.1.5.5.2"
# Hadoop sends 403 for any IOException, so only these exceptions mean that access is denied.
_ACCESS_EXCEPTIONS = ("AccessControlException", "SecurityException", "AuthorizationException", "InvalidToken")
_ENDPOINT_FIX = "check that HDFS_NAMENODE is the name node's HTTP address, not its RPC one."

T = TypeVar("T")


class HdfsConfig:
    """KServe's HDFS secret: one file for each setting, or the same names in STORAGE_CONFIG."""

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
        """Return the path of a file that holds this setting's value, or None if it is unset."""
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


class Kerberos:
    """Makes SPNEGO tokens from a keytab, and holds its tickets in memory."""

    def __init__(self, principal: str, keytab: str | None) -> None:
        try:
            import gssapi
        except ImportError:
            raise BadConfig(
                "KERBEROS_PRINCIPAL is set, but Kerberos support is not installed",
                "run `pip install 'storage-initializer[kerberos]'`, which needs gcc and libkrb5-dev.",
            ) from None
        if not keytab:
            raise BadConfig(
                "KERBEROS_PRINCIPAL is set without KERBEROS_KEYTAB", "add the keytab to the secret."
            )
        self._gssapi = gssapi
        self._principal = principal
        # With a client keytab, the library gets a new ticket whenever the last one runs out.
        self._store = {"client_keytab": keytab, "ccache": f"MEMORY:{os.urandom(8).hex()}"}
        self._lock = threading.Lock()

    def header(self, host: str) -> dict[str, str]:
        """Return the Authorization header for one request. The server rejects a replayed one."""
        gssapi = self._gssapi
        try:
            with self._lock:
                client = gssapi.Name(self._principal, gssapi.NameType.kerberos_principal)
                credentials = gssapi.Credentials(name=client, usage="initiate", store=self._store)
                service = gssapi.Name(f"HTTP@{host}", gssapi.NameType.hostbased_service)
                mechanism = gssapi.OID.from_int_seq(_SPNEGO)
                context = gssapi.SecurityContext(
                    name=service, creds=credentials, mech=mechanism, usage="initiate"
                )
                token = context.step()
        except gssapi.exceptions.GSSError as error:
            reason = "; ".join(error.get_all_statuses(error.min_code or error.maj_code, not error.min_code))
            cause = f"Kerberos gave {self._principal} no ticket for HTTP/{host} ({reason})"
            if error.min_code == _KDC_UNREACHABLE:
                raise Transient(cause, "check that the KDC in krb5.conf is running and reachable.") from None
            raise Denied(
                cause, "check KERBEROS_PRINCIPAL, KERBEROS_KEYTAB and /etc/krb5.conf (or KRB5_CONFIG)."
            ) from None
        return {"Authorization": f"Negotiate {base64.b64encode(token).decode()}"}


class _RemoteException(rest.Document):
    name: str = Field(validation_alias=AliasPath("RemoteException", "exception"))
    message: str | None = Field(None, validation_alias=AliasPath("RemoteException", "message"))


class UnsupportedOperation(BadConfig):
    """The server does not know the operation or one of its parameters."""


class WebHdfsClient:
    """Sends WebHDFS operations, and fails over from a dead or standby name node to the next."""

    def __init__(self, context: Context, config: HdfsConfig, clock: StoreClock) -> None:
        self._clock = clock
        self._config = config
        self._kerberos = Kerberos(config.principal, config.keytab) if config.principal else None
        self._http = context.http_client(config.tls)
        self._active = 0

    def document(self, kind: type[T], operation: str, path: str, **parameters: object) -> T:
        """Return an operation's JSON response as a `kind`."""
        response = self.request(operation, path, **parameters)
        self._clock.update(response.headers)
        return rest.parsed(kind, response.json(), f"the response to {operation} for {path}", _ENDPOINT_FIX)

    def request(self, operation: str, path: str, **parameters: object) -> Response:
        """Return a successful response. One attempt asks each name node at most once."""
        query = {"op": operation, **parameters}
        if self._config.proxy_user:
            query["doas"] = self._config.proxy_user
        namenodes, first = self._config.namenodes, self._active
        errors: list[Transient] = []
        for step in range(len(namenodes)):
            number = (first + step) % len(namenodes)
            try:
                response = self._get(namenodes[number], path, query)
            except Transient as error:
                errors.append(error)
            else:
                self._active = number
                return response
        # A standby's error alone would hide why the active node failed.
        causes = "; ".join(error.cause for error in errors)
        raise Transient(causes, errors[0].fix, retry_after=errors[0].retry_after)

    def _get(self, namenode: Url, path: str, query: dict[str, object]) -> Response:
        credential = self._config.credential_for(namenode)
        ticket = self._kerberos.header(origin_of(namenode).host) if self._kerberos else {}
        target = (
            f"{quote(path, '/=', errors='replace')}?{urlencode(query, quote_via=quote, errors='replace')}"
        )
        response = self._http.request(
            "GET", f"{namenode}/webhdfs/v1{target}", {**credential.headers, **ticket}
        )
        if response.status != 200:
            raise _error_for(response, path, credential)
        return response


def _error_for(response: Response, path: str, credential: Credential) -> InitializerError:
    if not (remote := rest.optional(_RemoteException, response.error_text())):
        return credential.error_for(response, f"HDFS path {path}")
    name, message = rest.excerpt(remote.name), rest.excerpt((remote.message or "").partition("\n")[0])
    cause = f"HDFS path {path}: {name} ({message})"
    # In a cluster with Kerberos, a standby node wraps its error in a SecurityException.
    if "StandbyException" in name + message:
        return Transient(cause, "list every name node in HDFS_NAMENODE, separated by semicolons.")
    if name == "FileNotFoundException" or "is not a directory" in message:
        return NotFound(cause, "check the path and HDFS_ROOTPATH.")
    if name in _ACCESS_EXCEPTIONS:
        return Denied(f"access denied to {cause}; {credential.how_we_asked}", credential.fix)
    if response.status == 400:
        return UnsupportedOperation(
            cause, "check the path. HDFS forbids `:` in names, so leave the name node out of the URI."
        )
    return Transient(cause)
