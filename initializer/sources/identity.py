"""Chooses who a request is sent as: each of the pod's credentials in turn, until the store accepts one."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from initializer.core.errors import Denied, InitializerError, Transient
from initializer.core.log import log, register_secret
from initializer.core.urls import Url
from initializer.http.client import HttpClient
from initializer.http.response import Response

_RENEW_SECONDS_EARLY = 120.0


class Identity:
    """Sends no credentials. Subclasses add theirs."""

    name = "an anonymous request"
    # The setting, file or service that it came from.
    source = ""
    # It is only a guess that the pod has this identity, so its failure is not worth a warning.
    guessed = False

    def __str__(self) -> str:
        return f"{self.name} (from {self.source})" if self.source else self.name

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        """Add credentials to `headers`, or to the URL that is returned."""
        return Url(url)

    def has_lapsed(self, headers: Mapping[str, str], status: int) -> bool:
        """Note a reply. Return True if credentials that used to work were refused, and will be renewed."""
        return False


ANONYMOUS = Identity()


class Unusable(Identity):
    """Credentials that are malformed. They fail the run only if no others work."""

    def __init__(self, error: InitializerError) -> None:
        self._error = error

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        raise self._error


class Token(NamedTuple):
    value: str
    # Seconds from now.
    lifetime: float
    # The account that it stands for, where that is known only once it is issued.
    holder: str = ""
    # Sent with it.
    headers: Mapping[str, str] = {}


class Bearer(Identity):
    """An OAuth token, fetched on first use and again when it runs out, by one thread for all."""

    def __init__(self, name: str, source: str, fetch: Callable[[], Token], *, guessed: bool = False) -> None:
        self.name = name
        self.source = source
        self.guessed = guessed
        self._fetch = fetch
        self._lock = threading.Lock()
        self._token: Token | None = None
        self._renew_at = 0.0
        self._accepted: set[str] = set()

    def token(self) -> Token:
        with self._lock:
            if not self._token or time.monotonic() >= self._renew_at:
                self._token = token = self._fetch()
                register_secret(token.value)
                self.name = token.holder or self.name
                usable_for = max(token.lifetime - _RENEW_SECONDS_EARLY, token.lifetime / 2)
                self._renew_at = time.monotonic() + usable_for
                # An issuer that repeats a dead token must end in Denied, not in endless renewal.
                self._accepted.discard(token.value)
            return self._token

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        token = self.token()
        headers.update(token.headers, authorization=f"Bearer {token.value}")
        return Url(url)

    def has_lapsed(self, headers: Mapping[str, str], status: int) -> bool:
        sent = headers["authorization"].removeprefix("Bearer ")
        if status < 300:
            self._accepted.add(sent)
        if status != 401 or sent not in self._accepted:
            return False
        with self._lock:
            if self._token and self._token.value == sent:
                self._token = None
        return True


class Attempt(NamedTuple):
    """A request that did not succeed."""

    response: Response
    identity: Identity
    # The store has accepted this identity before, which rules out a wrong key or a closed network.
    worked_before: bool


# Closes the reply. Returns Denied if another identity might succeed, and None if the object is absent.
# Raises for any other failure.
Judge = Callable[[Attempt], Denied | None]


class Identities:
    """Sends each request as the identity that last worked, and after a refusal as the others in turn."""

    def __init__(self, transport: HttpClient, identities: Sequence[Identity]) -> None:
        self._transport = transport
        self._identities = self._order = tuple(identities)
        self._worked: set[Identity] = set()
        self._announced: set[Identity] = set()

    def request(self, method: str, url: str, headers: Mapping[str, str], judge: Judge) -> Response | None:
        """Return a successful reply, or None if the object is absent."""
        errors: dict[Identity, InitializerError] = {}
        for identity in self._order:
            sent = dict(headers)
            try:
                signed_url = identity.authorize(method, url, sent)
            except InitializerError as error:
                errors[identity] = error
                continue
            response = self._transport.request(method, signed_url, sent)
            if identity.has_lapsed(sent, response.status):
                response.error_text()
                raise Transient(f"the token of {identity.name} has run out")
            found = response.status in (200, 206)
            if not found and (refusal := judge(Attempt(response, identity, identity in self._worked))):
                errors[identity] = refusal
                continue
            self._worked.add(identity)
            if errors:
                self._prefer(identity, errors)
            return response if found else None
        # The useful fix is for the credentials that got furthest, or else for the first that were given.
        raise errors[min(self._identities, key=lambda one: (one is ANONYMOUS, one not in self._worked))]

    def _prefer(self, winner: Identity, errors: Mapping[Identity, InitializerError]) -> None:
        self._order = (winner, *(other for other in self._identities if other is not winner))
        loser, error = next(iter(errors.items()))
        if winner not in self._announced and loser is not ANONYMOUS:
            self._announced.add(winner)
            how = "anonymously" if winner is ANONYMOUS else f"with {winner.name}"
            (log.debug if loser.guessed else log.warning)("%s; reading %s instead", error.cause, how)
