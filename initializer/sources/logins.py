"""A password or a token for an HTTP service, with where it came from, so that a refusal can name it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import log
from initializer.core.redaction import hide
from initializer.core.settings import boolean
from initializer.core.urls import Url
from initializer.net.response import Response, failure
from initializer.net.transport import basic_auth

_LONGEST_TOKEN = 2**16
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
        hide(token)
        return cls(f"with the token from {place}", fix, {"Authorization": f"Bearer {token}"})

    def with_headers(self, headers: Mapping[str, str], place: str) -> "Login":
        """Add a gateway's headers, some of which may be credentials."""
        for name, value in headers.items():
            if _SECRET_HEADER.search(name):
                hide(value)
                hide(value.rpartition(" ")[2])
        identity = f"{self.identity} and " if self.headers else ""
        return Login(f"{identity}with {place}", self.fix, {**self.headers, **headers})

    def failure(self, response: Response, subject: str, detail: str = "") -> InitializerError:
        if response.status in (401, 403):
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
            return file.read(_LONGEST_TOKEN).strip()
    except OSError as error:
        raise BadConfig(
            f"{variable} names {path}, which cannot be read ({error.strerror})",
            "mount the token there, readable by this UID.",
        ) from None
