"""WebHDFS requests, sent to whichever name node is active."""

from typing import TypeVar
from urllib.parse import quote, urlencode

from pydantic import AliasPath, Field

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.urls import Url
from initializer.http.client import origin_of
from initializer.http.response import Response
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import Credential
from initializer.sources.dates import StoreClock
from initializer.sources.hdfs.config import HdfsConfig
from initializer.sources.hdfs.kerberos import Kerberos

# Hadoop answers 403 for any IOException, so the status alone does not mean a refusal.
_REFUSALS = ("AccessControlException", "SecurityException", "AuthorizationException", "InvalidToken")
_ENDPOINT_FIX = "check that HDFS_NAMENODE is the name node's HTTP address, not its RPC one."

T = TypeVar("T")


class _RemoteException(rest.Document):
    name: str = Field(validation_alias=AliasPath("RemoteException", "exception"))
    message: str | None = Field(None, validation_alias=AliasPath("RemoteException", "message"))


class Unsupported(BadConfig):
    """The server does not know the operation or one of its parameters."""


class WebHdfs:
    def __init__(self, context: Context, config: HdfsConfig, clock: StoreClock) -> None:
        self._clock = clock
        self._config = config
        self._kerberos = Kerberos(config.principal, config.keytab) if config.principal else None
        self._transport = context.transport(config.tls)
        self._active = 0

    def document(self, kind: type[T], operation: str, path: str, **parameters: object) -> T:
        response = self.request(operation, path, **parameters)
        self._clock.update(response.headers)
        return rest.parsed(kind, response.json(), f"the answer to {operation} for {path}", _ENDPOINT_FIX)

    def request(self, operation: str, path: str, **parameters: object) -> Response:
        """A successful reply. One attempt asks each name node at most once."""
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
        # A standby's answer alone would hide why the active node failed.
        causes = "; ".join(error.cause for error in errors)
        raise Transient(causes, errors[0].fix, retry_after=errors[0].retry_after)

    def _get(self, namenode: Url, path: str, query: dict[str, object]) -> Response:
        credential = self._config.credential_for(namenode)
        ticket = self._kerberos.header(origin_of(namenode).host) if self._kerberos else {}
        target = (
            f"{quote(path, '/=', errors='replace')}?{urlencode(query, quote_via=quote, errors='replace')}"
        )
        response = self._transport.request(
            "GET", f"{namenode}/webhdfs/v1{target}", {**credential.headers, **ticket}
        )
        if response.status != 200:
            raise _failure(response, path, credential)
        return response


def _failure(response: Response, path: str, credential: Credential) -> InitializerError:
    if not (remote := rest.optional(_RemoteException, response.error_text())):
        return credential.error_for(response, f"HDFS path {path}")
    name, message = rest.excerpt(remote.name), rest.excerpt((remote.message or "").partition("\n")[0])
    cause = f"HDFS path {path}: {name} ({message})"
    # In a cluster with Kerberos, a standby node wraps its answer in a SecurityException.
    if "StandbyException" in name + message:
        return Transient(cause, "list every name node in HDFS_NAMENODE, separated by semicolons.")
    if name == "FileNotFoundException" or "is not a directory" in message:
        return NotFound(cause, "check the path and HDFS_ROOTPATH.")
    if name in _REFUSALS:
        return Denied(f"access denied to {cause}; {credential.how_we_asked}", credential.fix)
    if response.status == 400:
        return Unsupported(cause, "check the path; HDFS forbids `:` in names.")
    return Transient(cause)
