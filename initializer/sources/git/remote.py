"""A repository on a git server. dulwich speaks the protocol, over our transport."""

import contextlib
import logging
import re
from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from dulwich.client import AbstractHttpGitClient
from dulwich.errors import GitProtocolError
from dulwich.object_store import ObjectStoreGraphWalker
from dulwich.objects import ObjectID
from dulwich.protocol import Protocol
from dulwich.refs import Ref

from initializer.core.errors import BadConfig, NotFound, Transient, UnsafeContent
from initializer.core.urls import Url
from initializer.core.version import __version__
from initializer.http.client import HttpClient, origin_of
from initializer.http.response import Response
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import Credential, Netrc, user_and_password

_FIX = "check the address; if it is private, set GIT_USERNAME and GIT_PASSWORD (or a token there)."
_DISCOVERY = "/info/refs?service=git-upload-pack"
_OBJECT_ID = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
# GitHub serves the protocol only to agents whose name starts with "git/".
_AGENT = {"User-Agent": f"git/storage-initializer/{__version__}"}
# References and progress messages, which dulwich would read without limit.
_MAX_BYTES_BESIDE_PACK = 16 * 2**20
_DATA, _FATAL = 1, 3

# It warns of servers that cannot filter, which we handle.
logging.getLogger("dulwich").addHandler(logging.NullHandler())


class GitRemote:
    def __init__(self, context: Context, url: Url, parent: "GitRemote | None" = None) -> None:
        """`parent` is the repository that names this one as a submodule."""
        # It never holds a secret.
        self.url = str(url).partition("#")[0].rstrip("/")
        # With a password in it, the address that is contacted may not be the one that was admitted.
        context.admit(Url(self.url))
        self.transport: HttpClient = parent.transport if parent else context.transport()
        self._trusted, self._parent = origin_of(self.url), parent
        self._netrc: Netrc = parent._netrc if parent else Netrc(context.env)
        # GIT_PASSWORD names no host, so it is only for one that the pod's owner named.
        self._withheld = bool(parent) or context.from_registry
        env, (user, password) = {} if self._withheld else context.env, user_and_password(url)
        place = "GIT_PASSWORD" if "GIT_PASSWORD" in env else "the URL" if user or password else "GIT_USERNAME"
        user, password = user or env.get("GIT_USERNAME", ""), env.get("GIT_PASSWORD", password)
        self._credential = (
            Credential.basic(user or "git", password, place, _FIX) if user or password else None
        )

    def credential_for(self, url: Url | str) -> Credential:
        """Credentials go to the host that the user named, and to none that a server or a repository names."""
        origin = origin_of(url)
        is_own = self._trusted.shares_credentials_with(origin)
        if is_own and self._credential:
            return self._credential
        if self._parent:
            return self._parent.credential_for(url)
        in_netrc = f"give a login for {origin.host} in the file that NETRC names"
        if not is_own:
            fix = (
                f"credentials go only to the host in the URI, so use an address on that host, or {in_netrc}."
            )
        elif self._withheld:
            fix = (
                "GIT_PASSWORD does not go to a host that a registry chose, "
                f"so name {origin.host} in STORAGE_ALLOW_SOURCES, or {in_netrc}."
            )
        else:
            fix = _FIX
        downgraded = (self._trusted.scheme, origin.scheme) == ("https", "http")
        credential = (
            None
            if downgraded
            else self._netrc.credential_for(origin.host, "check that the login may read it.")
        )
        return credential or Credential.anonymous(fix)

    def resolve(self, revision: str | None) -> str:
        """The id of the commit or tag that `revision` names. None means the default branch."""
        if revision and _OBJECT_ID.fullmatch(revision.lower()):
            return revision.lower()
        spellings = [revision, f"refs/heads/{revision}", f"refs/tags/{revision}"] if revision else ["HEAD"]
        names = [Ref(name.encode(errors="surrogateescape")) for name in spellings]
        with self._client() as client:
            refs = client.get_refs("", ref_prefix=names).refs
        for name in names:
            if _OBJECT_ID.fullmatch(target := (refs.get(name) or b"").decode("latin-1")):
                return target
        raise NotFound(
            f"{self.url} has no "
            + (f"branch or tag {revision}" if revision else "commit on its default branch"),
            "push the model, or add #BRANCH, #TAG or a whole #COMMIT to the address.",
        )

    def pack(self, object_id: str, blob_limit: int | None = None) -> Generator[bytes, None, None]:
        """Stream one blob, or one commit without history and, if the server can filter, large blobs."""
        with self._client() as client:
            fetch = partial(
                client.fetch_pack,
                "",
                lambda refs, depth=None: [ObjectID(object_id.encode())],
                ObjectStoreGraphWalker([], lambda _: []),
                len,
                ref_prefix=[b"HEAD"],
                filter_spec=b"blob:limit=%d" % blob_limit if blob_limit else None,
            )
            try:
                fetch(depth=1 if blob_limit else None)
            except GitProtocolError as error:
                if "support shallow" not in str(error):
                    raise
                fetch()
            for packet in Protocol(client.read, len).read_pkt_seq():
                if packet[0] == _FATAL:
                    raise GitProtocolError(packet[1:].decode(errors="replace"))
                if packet[0] == _DATA and len(packet) > 1:
                    client.allowance = _MAX_BYTES_BESIDE_PACK
                    yield packet[1:]

    @contextlib.contextmanager
    def _client(self) -> Iterator["_Client"]:
        client = _Client(self)
        try:
            with client.responses:
                yield client
        # dulwich reports some malformed packets through built-in exceptions.
        except (GitProtocolError, AssertionError, IndexError, ValueError) as error:
            raise Transient(f"the reply from {self.url} is damaged ({rest.excerpt(str(error))})") from None

    def request(self, url: str, headers: dict[str, str], body: bytes | None) -> Response:
        def send(url: str) -> Response:
            sent = {**headers, **_AGENT, **self.credential_for(url).headers}
            return self.transport.request("POST" if body else "GET", url, sent, body)

        response = send(url)
        if response.address != Url(url) and response.address.reveal().endswith(_DISCOVERY):
            # A renamed repository redirects only this request. Asking again restores dropped headers.
            response.close()
            self.url = str(response.address).removesuffix("/info/refs")
            response = send(self.url + _DISCOVERY)
        if response.status != 200:
            raise self.credential_for(self.url).error_for(response, self.url)
        if not response.headers.get("content-type", "").startswith("application/x-git-upload-pack-"):
            response.close()
            raise BadConfig(
                f"{self.url} does not answer in git's smart HTTP protocol",
                "use the address that the host gives for cloning; a plain file server will not do.",
            )
        return response


class _Client(AbstractHttpGitClient):
    """One exchange. dulwich would push the pack at us, so it is stopped there and the caller pulls it."""

    def __init__(self, remote: GitRemote) -> None:
        super().__init__(remote.url, thin_packs=False)
        self.responses = contextlib.ExitStack()
        self.allowance = _MAX_BYTES_BESIDE_PACK
        self._remote = remote
        self._at_pack = False

    def _http_request(
        self, url: str, headers: dict[str, str] | None = None, data: Any = None, raise_for_status: bool = True
    ) -> tuple[Any, Callable[[int], bytes]]:
        self.responses.close()
        self._response = self.responses.enter_context(self._remote.request(url, headers or {}, data))
        kind, moved = self._response.headers["content-type"], self._remote.url + _DISCOVERY
        return SimpleNamespace(
            content_type=kind, redirect_location=moved, close=lambda: None
        ), self._negotiate

    def _negotiate(self, size: int) -> bytes:
        payload = b"0000" if self._at_pack else self.read(size)
        self._at_pack = payload.rstrip() in (b"packfile", b"NAK")
        return payload

    def read(self, size: int) -> bytes:
        """Read a packet's length or its payload. dulwich overlooks most `ERR` packets."""
        url, buffer, filled = self._remote.url, memoryview(bytearray(size)), 0
        self.allowance -= size
        if self.allowance < 0:
            raise UnsafeContent(f"{url} sends too many references", "enable git's protocol version 2 there.")
        while filled < size and (count := self._response.readinto(buffer[filled:])):
            filled += count
        payload = bytes(buffer[:filled])
        if payload.startswith(b"ERR "):
            cause = f"the git server at {url} refused: {rest.excerpt(payload[4:].decode(errors='replace'))}"
            if b"not our ref" in payload:
                raise NotFound(cause, "check the commit, or name a branch or a tag.")
            raise BadConfig(cause, _FIX)
        return payload
