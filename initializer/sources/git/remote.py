"""The fetching side of git's smart HTTP protocol, in versions 2 and 0."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote, urlsplit

from initializer.core.errors import BadConfig, InitializerError, NotFound, Transient
from initializer.core.version import __version__
from initializer.net.response import Response, failure
from initializer.net.transport import Transport, basic_auth, origin_of
from initializer.sources.base import Context

CREDENTIALS_FIX = "check the address; if it is private, set GIT_USERNAME and GIT_PASSWORD (or a token there)."

_DISCOVERY = "/info/refs?service=git-upload-pack"
_OBJECT_ID = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
# GitHub serves the protocol only to agents whose name starts so.
_AGENT = {"User-Agent": f"git/storage-initializer/{__version__}"}
_FLUSH, _DELIMITER = b"0000", b"0001"


class GitServer:
    """Call `resolve` first: it learns what the server can do."""

    def __init__(self, context: Context, uri: str) -> None:
        origin_of(uri)
        parts = urlsplit(uri)
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self.transport: Transport = context.transport()
        self.hash_name = "sha1"
        self._trusted = origin_of(self.url)
        user = unquote(parts.username or "") or context.env.get("GIT_USERNAME", "")
        password = context.env.get("GIT_PASSWORD") or unquote(parts.password or "")
        self._login = {"Authorization": basic_auth(user or "git", password)} if user or password else {}
        self._version = 0
        self._capabilities: dict[str, str] = {}

    def login_for(self, url: str) -> dict[str, str]:
        """Credentials go to the host that the user named, and to none that a server or a repository names."""
        origin = origin_of(url)
        upgraded = self._trusted == ("http", origin.host, 80) and origin == ("https", origin.host, 443)
        return self._login if origin == self._trusted or upgraded else {}

    @property
    def can_filter(self) -> bool:
        """Only version 2 is sure to serve the blobs that a filter left out."""
        return self._version == 2 and "filter" in self._capabilities.get("fetch", "").split()

    def resolve(self, revision: str | None) -> str:
        """The id of the commit or tag that `revision` names; None is the default branch."""
        names = [revision, f"refs/heads/{revision}", f"refs/tags/{revision}"] if revision else ["HEAD"]
        found = self._discover(names)
        if revision and _OBJECT_ID.fullmatch(revision.lower()):
            return revision.lower()
        if self._version == 2:
            with self._command("ls-refs", [f"ref-prefix {name}" for name in names]) as response:
                found = _matching(_lines(response), names)
        if wanted := next((found[name] for name in names if name in found), None):
            return wanted
        raise NotFound(
            f"{self.url} has no "
            + (f"branch or tag {revision}" if revision else "commit on its default branch"),
            "push the model, or add #BRANCH, #TAG or a whole #COMMIT to the address.",
        )

    def _discover(self, names: Sequence[str]) -> dict[str, str]:
        headers = _AGENT | {"Git-Protocol": "version=2"}
        response = self.transport.request("GET", self.url + _DISCOVERY, headers | self.login_for(self.url))
        if response.url != self.url + _DISCOVERY and response.url.endswith(_DISCOVERY):
            # A renamed repository redirects only this request. Asking again restores dropped headers.
            response.close()
            self.url = response.url.removesuffix(_DISCOVERY)
            response = self.transport.request(
                "GET", self.url + _DISCOVERY, headers | self.login_for(self.url)
            )
        with self._checked(response, "advertisement"):
            first = next(_lines(response), "")
            if first.startswith("# service="):
                _packet(response)
                first = next(_lines(response), "")
            self._version = 2 if first == "version 2" else 0
            if self._version == 2:
                offered, found = list(_lines(response)), {}
            else:
                reference, _, words = first.partition("\0")
                offered = words.split()
                found = _matching(iter([reference]), names) | (
                    _matching(_lines(response), names) if first else {}
                )
        self._capabilities = {name: value for name, _, value in (word.partition("=") for word in offered)}
        self.hash_name = "sha256" if self._capabilities.get("object-format") == "sha256" else "sha1"
        return found

    def fetch_commit(self, commit: str, blob_limit: int) -> "PackStream":
        """One commit without its history, and without blobs of `blob_limit` bytes if the server can."""
        if self._version == 2:
            options = ["deepen 1"] if "shallow" in self._capabilities.get("fetch", "").split() else []
            options += [f"filter blob:limit={blob_limit}"] if self.can_filter else []
            return self.fetch_object(commit, options)
        if "side-band-64k" not in self._capabilities:
            raise BadConfig(f"the git server of {self.url} is too old", "upgrade it, or serve an archive.")
        chosen: list[str] = [
            name
            for name in ("side-band-64k", "ofs-delta", "no-progress", "shallow")
            if name in self._capabilities
        ]
        chosen += ["object-format=sha256"] if self.hash_name == "sha256" else []
        wants = [f"want {commit} {' '.join(chosen)}", *(["deepen 1"] if "shallow" in chosen else [])]
        return PackStream(self._post(_encode(wants) + _FLUSH + _encode(["done"])), b"NAK")

    def fetch_object(self, object_id: str, options: Sequence[str] = ()) -> "PackStream":
        arguments = [f"want {object_id}", *options, "ofs-delta", "no-progress", "done"]
        return PackStream(self._command("fetch", arguments), b"packfile")

    def _command(self, name: str, arguments: Sequence[str]) -> Response:
        head = [f"command={name}", *(["object-format=sha256"] if self.hash_name == "sha256" else [])]
        return self._post(_encode(head) + _DELIMITER + _encode(arguments) + _FLUSH)

    def _post(self, body: bytes) -> Response:
        headers = {
            "Content-Type": "application/x-git-upload-pack-request",
            "Accept": "application/x-git-upload-pack-result",
            **({"Git-Protocol": "version=2"} if self._version == 2 else {}),
            **_AGENT,
            **self.login_for(self.url),
        }
        return self._checked(
            self.transport.request("POST", f"{self.url}/git-upload-pack", headers, body), "result"
        )

    def _checked(self, response: Response, kind: str) -> Response:
        if response.status != 200:
            raise failure(response, self.url, denied_fix=CREDENTIALS_FIX)
        if not response.headers.get("content-type", "").startswith(f"application/x-git-upload-pack-{kind}"):
            response.close()
            raise BadConfig(
                f"{self.url} does not answer in git's smart HTTP protocol",
                "use the address that the host gives for cloning; a plain file server will not do.",
            )
        return response


class PackStream:
    """The pack in a reply, without the framing and the messages around it."""

    def __init__(self, response: Response, start_marker: bytes) -> None:
        self._response = response
        try:
            while (_packet(response) or b"").rstrip(b"\n") != start_marker:
                pass
        except BaseException:
            response.close()
            raise

    def read(self) -> bytes:
        """At most 64 KiB; nothing at the end."""
        while (packet := _packet(self._response)) is not None:
            if packet[:1] == b"\1" and len(packet) > 1:
                return packet[1:]
            if packet[:1] == b"\3":
                raise Transient(f"the git server gave up: {_text(packet[1:])[:300]}")
        return b""

    def close(self) -> None:
        self._response.close()


def _encode(lines: Sequence[str]) -> bytes:
    return b"".join(b"%04x%b\n" % (len(line.encode()) + 5, line.encode()) for line in lines)


def _matching(lines: Iterator[str], names: Sequence[str]) -> dict[str, str]:
    pairs = (line.split(" ")[:2] for line in lines if " " in line)
    return {name: target for target, name in pairs if name in names and _OBJECT_ID.fullmatch(target)}


def _lines(response: Response) -> Iterator[str]:
    while (packet := _packet(response)) is not None:
        yield _text(packet)


def _text(packet: bytes) -> str:
    return packet.decode(errors="replace").rstrip("\n")


def _packet(response: Response) -> bytes | None:
    """One pkt-line's payload, or None for the packets that end a section."""
    prefix = _exactly(response, 4)
    if not re.fullmatch(b"[0-9a-fA-F]{4}", prefix):
        raise Transient(f"the reply from {response.url} is damaged")
    if (length := int(prefix, 16)) < 4:
        return None
    payload = _exactly(response, length - 4)
    if payload.startswith(b"ERR "):
        raise _refusal(response.url, _text(payload[4:])[:300])
    return payload


def _refusal(url: str, message: str) -> InitializerError:
    if "not our ref" in message:
        return NotFound(
            f"{url} does not offer that commit ({message})", "check the commit, or name a branch or a tag."
        )
    return BadConfig(f"the git server at {url} refused: {message}", CREDENTIALS_FIX)


def _exactly(response: Response, size: int) -> bytes:
    buffer = memoryview(bytearray(size))
    filled = 0
    while filled < size:
        if not (count := response.readinto(buffer[filled:])):
            raise Transient(f"the reply from {response.url} ended early")
        filled += count
    return bytes(buffer)
