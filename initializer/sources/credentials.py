"""Credentials: who a request is sent as, where they are found, and how several are tried in turn."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.log import log, register_secret
from initializer.core.settings import boolean
from initializer.core.urls import INVISIBLE, Url, unquoted
from initializer.http.client import HttpClient, basic_auth
from initializer.http.response import Response
from initializer.http.status import error_for_response
from initializer.sources.objectstore import NoSuchKey

T = TypeVar("T")

_ANONYMOUS_NAME = "an anonymous request"
_MAX_TOKEN_CHARACTERS = 2**16
_MAX_NETRC_CHARACTERS = 2**20
_MAX_SHOWN_USER_CHARACTERS = 19
_RENEW_SECONDS_EARLY = 120.0
_SECRET_HEADER = re.compile("auth|token|key|secret|cookie", re.I)


@dataclass(eq=False)
class Credential:
    """Who a request is sent as. It knows where it came from, so that an error can name the setting.

    A password or a fixed token is just `headers`. A subclass that signs each request, or whose token
    expires, overrides `authorize`.
    """

    # For messages, such as "the account key". Never a secret.
    name: str = _ANONYMOUS_NAME
    # The setting, file or service that it came from.
    source: str = ""
    # What the user should do if it is refused.
    fix: str = ""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Whether `name` is a user, whom we ask "as", and not a key or a token, which we ask "with".
    is_user: bool = False
    # Nothing says that the pod has this credential, so its failure is not worth a warning.
    guessed: bool = False
    # What the user gave, by its name in a sentence. It is examined for mistakes after a refusal.
    given: Mapping[str, str] = field(default_factory=dict, repr=False)

    @staticmethod
    def anonymous(fix: str) -> "Credential":
        return Credential(fix=fix)

    @staticmethod
    def basic(user: str, password: str, source: str, fix: str) -> "Credential":
        # People give a token as the user, with no password or a dummy one, so only a short name is shown.
        name = f"the user {user}" if password and len(user) <= _MAX_SHOWN_USER_CHARACTERS else "the user"
        headers = {"Authorization": basic_auth(user, password)}
        given = {"the password": password, "the user's name": user}
        return Credential(name, source, fix, headers, is_user=True, given=given)

    @staticmethod
    def bearer(token: str | None, source: str, fix: str) -> "Credential":
        """A fixed bearer token. With no token, the credential is anonymous."""
        if not (token := bare_token(token or "")):
            return Credential.anonymous(fix)
        register_secret(token)
        headers = {"Authorization": f"Bearer {token}"}
        return Credential("the token", source, fix, headers, given={"the token": token})

    def __str__(self) -> str:
        return f"{self.name} (from {self.source})" if self.source else self.name

    @property
    def is_anonymous(self) -> bool:
        return self.name == _ANONYMOUS_NAME

    @property
    def how_we_asked(self) -> str:
        """A clause for error messages, such as "we asked with the token from HF_TOKEN"."""
        if self.is_anonymous:
            return "we asked anonymously"
        source = f" from {self.source}" if self.source else ""
        return f"we asked {'as' if self.is_user else 'with'} {self.name}{source}"

    def with_headers(self, headers: Mapping[str, str], source: str) -> "Credential":
        """Return a copy that also sends a gateway's headers, some of which may be secrets."""
        for name, value in headers.items():
            if _SECRET_HEADER.search(name):
                register_secret(value)
                register_secret(value.rpartition(" ")[2])
        if not self.headers:
            return Credential("the headers", source, self.fix, headers)
        return replace(self, source=f"{self.source} and {source}", headers={**self.headers, **headers})

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        """Add this credential to `headers` or to the URL, and return the URL to request."""
        headers.update(self.headers)
        return Url(url)

    def has_expired(self, headers: Mapping[str, str], status: int) -> bool:
        """Record a request's status. Return True if a token that used to work was refused."""
        return False

    def error_for(self, response: Response, subject: str, detail: str = "") -> InitializerError:
        """Return the error for a response, naming this credential if it was refused. Closes the response."""
        if response.status in (401, 403) and not response.dropped_headers:
            detail = f"{(detail or response.explanation).rstrip('.')}; {self.how_we_asked}".lstrip("; ")
        error = error_for_response(response, subject, detail=detail, denied_fix=self.fix)
        return self.with_mistakes(error) if isinstance(error, Denied) else error

    def with_mistakes(self, error: InitializerError) -> InitializerError:
        """Add to the error for a refusal what seems to have happened to the secret, such as quoting."""
        from initializer.core.mistakes import explained

        return explained(error, self.given)


ANONYMOUS = Credential()


class MalformedCredential(Credential):
    """A credential that could not be read. Its error fails the run only if no other credential works."""

    def __init__(self, error: InitializerError) -> None:
        super().__init__("a malformed credential")
        self.error = error

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        raise self.error


class AccessToken(NamedTuple):
    value: str
    # Seconds from now.
    lifetime: float
    # The account that it stands for, where that is known only once it is issued.
    holder: str = ""
    # Further headers to send with it.
    headers: Mapping[str, str] = {}


class OAuthCredential(Credential):
    """A bearer token that is fetched on first use and renewed when it expires, by one thread for all."""

    def __init__(
        self, name: str, source: str, fetch: Callable[[], AccessToken], *, guessed: bool = False
    ) -> None:
        super().__init__(name, source, guessed=guessed)
        self._fetch = fetch
        self._lock = threading.Lock()
        self._token: AccessToken | None = None
        self._renew_at = 0.0
        self._accepted: set[str] = set()

    def token(self) -> AccessToken:
        with self._lock:
            if not self._token or time.monotonic() >= self._renew_at:
                self._token = token = self._fetch()
                register_secret(token.value)
                self.name = token.holder or self.name
                usable_for = max(token.lifetime - _RENEW_SECONDS_EARLY, token.lifetime / 2)
                self._renew_at = time.monotonic() + usable_for
                # If the issuer repeats an expired token, the run must end in Denied, not renew for ever.
                self._accepted.discard(token.value)
            return self._token

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        token = self.token()
        headers.update(token.headers, authorization=f"Bearer {token.value}")
        return Url(url)

    def has_expired(self, headers: Mapping[str, str], status: int) -> bool:
        sent = headers["authorization"].removeprefix("Bearer ")
        if status < 300:
            self._accepted.add(sent)
        if status != 401 or sent not in self._accepted:
            return False
        with self._lock:
            if self._token and self._token.value == sent:
                self._token = None
        return True


class CredentialRefused(Exception):
    """Tells `CredentialChain.run` to try the next credential. `error` is raised if none works."""

    def __init__(self, error: InitializerError) -> None:
        super().__init__(error)
        self.error = error


class _CannotLoad(CredentialRefused):
    """The credential never reached the store, so it is of no use for any other key either."""


@contextlib.contextmanager
def refused_on_error() -> Iterator[None]:
    """Wrap the loading of a credential, so that a failure moves the chain on to the next one."""
    try:
        yield
    except InitializerError as error:
        raise _CannotLoad(error) from None


class CredentialChain:
    """Makes each request with the credential that last worked, and if that is refused, with the others."""

    def __init__(self, client: HttpClient, credentials: Sequence[Credential]) -> None:
        self._client = client
        self._credentials = self._order = tuple(credentials)
        self._worked: set[Credential] = set()
        self._logged: set[Credential] = set()

    def run(self, operation: Callable[[Credential], T]) -> T:
        """Call `operation` with each credential in turn, until it does not raise CredentialRefused."""
        errors: dict[Credential, InitializerError] = {}
        none_loaded = True
        for credential in self._order:
            try:
                result = operation(credential)
            except CredentialRefused as refused:
                errors[credential] = refused.error
                none_loaded &= isinstance(refused, _CannotLoad)
                continue
            except NoSuchKey:
                if errors and none_loaded:
                    self._prefer(credential, errors)
                raise
            self._worked.add(credential)
            if errors:
                self._prefer(credential, errors)
            return result
        # The useful fix is for the credential that got furthest, or else for the first that was given.
        best = min(self._credentials, key=lambda one: (one.is_anonymous, one not in self._worked))
        raise errors[best] if best in self._worked else best.with_mistakes(errors[best])

    def has_worked(self, credential: Credential) -> bool:
        """Whether the store has accepted it before, which rules out a wrong key or a firewall."""
        return credential in self._worked

    def send(
        self,
        credential: Credential,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
    ) -> Response:
        """Add the credential to a request, and send it. Call this inside `run`."""
        sent = dict(headers)
        with refused_on_error():
            signed_url = credential.authorize(method, url, sent)
        return self.send_authorized(credential, method, signed_url, sent, body)

    def send_authorized(
        self,
        credential: Credential,
        method: str,
        url: Url,
        headers: Mapping[str, str],
        body: bytes | None = None,
    ) -> Response:
        """Send a request that already carries the credential. Raise Transient if its token has expired."""
        response = self._client.request(method, url, headers, body)
        if credential.has_expired(headers, response.status):
            response.error_text()
            raise Transient(f"the token of {credential.name} has run out")
        return response

    def _prefer(self, accepted: Credential, errors: Mapping[Credential, InitializerError]) -> None:
        self._order = (accepted, *(other for other in self._credentials if other is not accepted))
        refused, error = next(iter(errors.items()))
        if accepted not in self._logged and not refused.is_anonymous:
            self._logged.add(accepted)
            how = "anonymously" if accepted.is_anonymous else f"with {accepted.name}"
            (log.debug if refused.guessed else log.warning)("%s; reading %s instead", error.cause, how)


def bare_token(text: str) -> str:
    """Return a token without what none can hold: quotes, the header's first word, or line breaks."""
    # `base64` wraps long lines.
    return re.sub(rf"(?i)^bearer +|[\r\n{INVISIBLE}]", "", unquoted(text))


def user_and_password(url: Url) -> tuple[str, str]:
    """Return the user and the password in a URL. Unlike urlsplit, this allows a `/` in the password."""
    rest = url.reveal().partition("://")[2]
    userinfo = next((secret for secret in url.secrets if rest.startswith(f"{secret}@")), "")
    user, _, password = userinfo.partition(":")
    return unquote(user), unquote(password)


def credential_in(url: Url, source: str, fix: str) -> Credential | None:
    """Return the URL's user and password as a credential, if it has either."""
    user, password = user_and_password(url)
    return Credential.basic(user, password, source, fix) if user or password else None


def host_headers(env: Environment, host: str) -> dict[str, str]:
    """Return the headers in KServe's `HOST-headers` variable."""
    return {name: str(value).strip() for name, value in env.json_object(f"{host}-headers").items()}


class Netrc:
    """The credentials in the file that NETRC names, or else in ~/.netrc or ~/_netrc, as in `requests`."""

    def __init__(self, env: Environment) -> None:
        usual = [os.path.join(env["HOME"], name) for name in (".netrc", "_netrc") if "HOME" in env]
        self._path = env.get("NETRC") or next(filter(os.path.exists, usual), "")
        self._machines = _read_netrc(self._path) if self._path else {}

    def credential_for(self, host: str, fix: str, *, or_default: bool = False) -> Credential | None:
        """The `default` entry names no host, so pass `or_default` only for a host that the user chose."""
        entry = self._machines.get(host) or (self._machines.get("default") if or_default else None)
        if not (entry and any(entry)):
            return None
        user, account, password = entry
        return Credential.basic(user or account or "", password or "", self._path, fix)


def _read_netrc(path: str) -> dict[str, tuple[str, str | None, str | None]]:
    import netrc

    from initializer.core.memory_file import memory_file

    try:
        # The parser takes only a path, and would read a byte order mark as part of the first word.
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            copy = memory_file("netrc", file.read(_MAX_NETRC_CHARACTERS).encode())
        try:
            hosts = netrc.netrc(f"/proc/self/fd/{copy}").hosts
        finally:
            os.close(copy)
        return {host.lower(): entry for host, entry in hosts.items()}
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except netrc.NetrcParseError as error:  # Its message quotes the file.
        problem = f"is not a valid netrc file (near line {error.lineno})"
    log.warning("%s %s, so no credential from it is used", path, problem)
    return {}


def is_on(name: str, text: str) -> bool:
    """Read a switch that KServe reads too. As there, a value that is not understood means false."""
    try:
        return boolean(unquoted(text) or "false")
    except ValueError:
        log.warning("%s is neither true nor false, so it is taken as false", name)
        return False


def read_token(path: str, variable: str) -> str:
    """Read a token from the file at `path`, which `variable` names."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_TOKEN_CHARACTERS).strip()
    except OSError as error:
        shown = path if os.path.dirname(path) else "a file"  # The variable may hold the token itself.
        raise BadConfig(
            f"{variable} names {shown}, which cannot be read ({error.strerror})",
            "mount the token there, readable by this UID.",
        ) from None
