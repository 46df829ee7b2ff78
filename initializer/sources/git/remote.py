"""A repository on a git server. dulwich speaks the protocol, over our HTTP client."""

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
_MAX_NON_PACK_BYTES = 16 * 2**20
_CHUNK_BYTES = 2**16
# The protocol's side-band channels.
_DATA, _FATAL = 1, 3

# It warns of servers that cannot filter, which we handle.
logging.getLogger("dulwich").addHandler(logging.NullHandler())


class GitRemote:
    """Resolves revisions and fetches packs from one repository, and chooses each host's credential."""

    def __init__(self, context: Context, url: Url, parent: "GitRemote | None" = None) -> None:
        """`parent` is the repository that names this one as a submodule."""
        # Without its user, password and query, so it is safe to print.
        self.url = str(url).partition("#")[0].rstrip("/")
        # With a password in it, the address that is contacted may not be the one that was admitted.
        context.admit(Url(self.url))
        self.http: HttpClient = parent.http if parent else context.http_client()
        self._trusted, self._parent = origin_of(self.url), parent
        self._netrc: Netrc = parent._netrc if parent else Netrc(context.env)
        # GIT_PASSWORD names no host, so it is only for one that the pod's owner named.
        self._ignores_variables = bool(parent) or context.from_registry
        env, (user, password) = {} if self._ignores_variables else context.env, user_and_password(url)
        source = (
            "GIT_PASSWORD" if "GIT_PASSWORD" in env else "the URL" if user or password else "GIT_USERNAME"
        )
        user, password = user or env.get("GIT_USERNAME", ""), env.get("GIT_PASSWORD", password)
        self._credential = (
            Credential.basic(user or "git", password, source, _FIX) if user or password else None
        )

    def credential_for(self, url: Url | str) -> Credential:
        """Return the credential for a host. The user's own never goes to one that a repository names."""
        origin = origin_of(url)
        is_own = self._trusted.shares_credentials_with(origin)
        if is_own and self._credential:
            return self._credential
        if self._parent:
            return self._parent.credential_for(url)
        in_netrc = f"give a credential for {origin.host} in the file that NETRC names"
        if not is_own:
            fix = (
                f"credentials go only to the host in the URI, so use an address on that host, or {in_netrc}."
            )
        elif self._ignores_variables:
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
            else self._netrc.credential_for(origin.host, "check that the credential may read it.")
        )
        return credential or Credential.anonymous(fix)

    def resolve(self, revision: str | None) -> str:
        """Return the id of the commit or tag that `revision` names. None means the default branch."""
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
                    client.bytes_left = _MAX_NON_PACK_BYTES
                    yield packet[1:]

    @contextlib.contextmanager
    def _client(self) -> Iterator["_DulwichClient"]:
        client = _DulwichClient(self)
        try:
            with client.responses:
                yield client
        # dulwich reports some malformed packets through built-in exceptions.
        except (GitProtocolError, AssertionError, IndexError, ValueError) as error:
            raise Transient(f"the response from {self.url} is damaged ({rest.excerpt(str(error))})") from None

    def request(self, url: str, headers: dict[str, str], body: bytes | None) -> Response:
        """Send one request of the smart HTTP protocol, and return its successful response."""

        def send(url: str) -> Response:
            sent = {**headers, **_AGENT, **self.credential_for(url).headers}
            return self.http.request("POST" if body else "GET", url, sent, body)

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
                f"{self.url} does not speak git's smart HTTP protocol",
                "use the address that the host gives for cloning; a plain file server will not do.",
            )
        return response


class _DulwichClient(AbstractHttpGitClient):
    """One exchange with the server.

    dulwich would pass the pack to a callback. We need an iterator, so `_negotiate` ends dulwich's part where
    the pack starts, and the caller reads on with `read`.
    """

    def __init__(self, remote: GitRemote) -> None:
        super().__init__(remote.url, thin_packs=False)
        self.responses = contextlib.ExitStack()
        self.bytes_left = _MAX_NON_PACK_BYTES
        self._remote = remote
        self._at_pack = False

    def _http_request(
        self, url: str, headers: dict[str, str] | None = None, data: Any = None, raise_for_status: bool = True
    ) -> tuple[Any, Callable[[int], bytes]]:
        self.responses.close()
        response = self.responses.enter_context(self._remote.request(url, headers or {}, data))
        self._chunks, self._buffer = response.chunks(_CHUNK_BYTES), bytearray()
        head = SimpleNamespace(
            content_type=response.headers["content-type"],
            redirect_location=self._remote.url + _DISCOVERY,
            close=lambda: None,
        )
        return head, self._negotiate

    def _negotiate(self, size: int) -> bytes:
        payload = b"0000" if self._at_pack else self.read(size)
        self._at_pack = payload.rstrip() in (b"packfile", b"NAK")
        return payload

    def read(self, size: int) -> bytes:
        """Read a packet's length or its payload. Raise for an `ERR` packet, as dulwich overlooks most."""
        url = self._remote.url
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise UnsafeContent(f"{url} sends too many references", "enable git's protocol version 2 there.")
        while len(self._buffer) < size and (chunk := next(self._chunks, None)) is not None:
            self._buffer += chunk
        payload = bytes(self._buffer[:size])
        del self._buffer[:size]
        if payload.startswith(b"ERR "):
            cause = f"the git server at {url} refused: {rest.excerpt(payload[4:].decode(errors='replace'))}"
            if b"not our ref" in payload:
                raise NotFound(cause, "check the commit, or name a branch or a tag.")
            raise BadConfig(cause, _FIX)
        return payload
