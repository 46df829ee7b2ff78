"""A password or a token for an HTTP service, with where it came from, so that a refusal can name it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import log, register_secret
from initializer.core.settings import boolean
from initializer.core.urls import Url
from initializer.http.client import basic_auth
from initializer.http.response import Response, failure

_MAX_TOKEN = 2**16
_SECRET_HEADER = re.compile("auth|token|key|secret|cookie", re.I)


@dataclass(frozen=True)
class Login:
    # Completes "we asked ...".
    identity: str
    # What to do if it is refused.
    fix: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def anonymous(cls, fix: str) -> "Login":
        return cls("anonymously", fix)

    @classmethod
    def basic(cls, user: str, password: str, place: str, fix: str) -> "Login":
        # People give a token as the user, with no password or a dummy one, so only a short name is shown.
        who = f"the user {user}" if password and len(user) < 20 else "the user"
        return cls(f"as {who} from {place}", fix, {"Authorization": basic_auth(user, password)})

    @classmethod
    def bearer(cls, token: str | None, place: str, fix: str) -> "Login":
        if not token:
            return cls.anonymous(fix)
        token = "".join(token.splitlines())  # `base64` wraps long lines.
        register_secret(token)
        return cls(f"with the token from {place}", fix, {"Authorization": f"Bearer {token}"})

    def with_headers(self, headers: Mapping[str, str], place: str) -> "Login":
        """Add a gateway's headers, some of which may be credentials."""
        for name, value in headers.items():
            if _SECRET_HEADER.search(name):
                register_secret(value)
                register_secret(value.rpartition(" ")[2])
        identity = f"{self.identity} and " if self.headers else ""
        return Login(f"{identity}with {place}", self.fix, {**self.headers, **headers})

    def failure(self, response: Response, subject: str, detail: str = "") -> InitializerError:
        if response.status in (401, 403) and not response.dropped_headers:
            detail = f"{detail.rstrip('.')}; we asked {self.identity}".lstrip("; ")
        return failure(response, subject, detail=detail, denied_fix=self.fix)


def user_and_password(url: Url) -> tuple[str, str]:
    """Those in the address. Unlike urlsplit, this copes with a `/` in the password."""
    rest = url.reveal().partition("://")[2]
    userinfo = next((secret for secret in url.secrets if rest.startswith(f"{secret}@")), "")
    user, _, password = userinfo.partition(":")
    return unquote(user), unquote(password)


def login_in(url: Url, place: str, fix: str) -> Login | None:
    user, password = user_and_password(url)
    return Login.basic(user, password, place, fix) if user or password else None


class Netrc:
    """The logins in the file that NETRC names, or else in ~/.netrc or ~/_netrc, as `requests` finds them."""

    def __init__(self, env: Environment) -> None:
        usual = [os.path.join(env["HOME"], name) for name in (".netrc", "_netrc") if "HOME" in env]
        self._path = env.get("NETRC") or next(filter(os.path.exists, usual), "")
        self._machines = _read_netrc(self._path) if self._path else {}

    def login(self, host: str, fix: str, *, or_default: bool = False) -> Login | None:
        """The `default` entry names no host, so ask for it only for a host that the user named."""
        entry = self._machines.get(host) or (self._machines.get("default") if or_default else None)
        if not (entry and any(entry)):
            return None
        user, account, password = entry
        return Login.basic(user or account or "", password or "", self._path, fix)


def _read_netrc(path: str) -> dict[str, tuple[str, str | None, str | None]]:
    import netrc

    try:
        return {host.lower(): entry for host, entry in netrc.netrc(path).hosts.items()}
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except (netrc.NetrcParseError, ValueError):  # Their messages quote the file.
        problem = "is not a valid netrc file"
    log.warning("%s %s, so no login from it is used", path, problem)
    return {}


def is_on(name: str, text: str) -> bool:
    """Read an access switch that KServe reads too. As there, a value that is not understood means false."""
    try:
        return boolean(text or "false")
    except ValueError:
        log.warning("%s is neither true nor false, so it is taken as false", name)
        return False


def read_token(path: str, variable: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_TOKEN).strip()
    except OSError as error:
        raise BadConfig(
            f"{variable} names {path}, which cannot be read ({error.strerror})",
            "mount the token there, readable by this UID.",
        ) from None
