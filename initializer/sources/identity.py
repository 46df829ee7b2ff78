"""Who a request is sent as: the credentials that a pod has, each tried when the one before is refused."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from initializer.core.environment import Environment
from initializer.core.errors import Denied, InitializerError, Transient
from initializer.core.log import log
from initializer.core.redaction import hide
from initializer.net.response import Response
from initializer.net.transport import Transport
from initializer.sources.base import Context

_RENEW_SECONDS_EARLY = 120.0


class Identity:
    """No credentials at all. Subclasses add theirs."""

    name = "an anonymous request"
    # It is only a guess that the pod has this identity, so its failure is not worth a warning.
    guessed = False

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> str:
        """Add credentials to `headers`, or to the URL that is returned."""
        return url

    def has_lapsed(self, headers: Mapping[str, str], status: int) -> bool:
        """Told of every reply. True if credentials that used to work were refused, and will be renewed."""
        return False


ANONYMOUS = Identity()


class Token(NamedTuple):
    value: str
    # Seconds from now.
    lifetime: float


class Bearer(Identity):
    """An OAuth token, fetched on first use and again when it runs out, by one thread for all."""

    def __init__(
        self,
        name: str,
        fetch: Callable[[], Token],
        headers: Mapping[str, str] | None = None,
        *,
        guessed: bool = False,
    ) -> None:
        self.name = name
        self.guessed = guessed
        self._fetch = fetch
        self._headers = headers or {}
        self._lock = threading.Lock()
        self._current = ""
        self._renew_at = 0.0
        self._accepted: set[str] = set()

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> str:
        with self._lock:
            if not self._current or time.monotonic() >= self._renew_at:
                token = self._fetch()
                hide(token.value)
                self._current = f"Bearer {token.value}"
                self._renew_at = time.monotonic() + max(
                    token.lifetime - _RENEW_SECONDS_EARLY, token.lifetime / 2
                )
                # An issuer that repeats a dead token must end in Denied, not in endless renewal.
                self._accepted.discard(self._current)
            headers.update(self._headers, authorization=self._current)
        return url

    def has_lapsed(self, headers: Mapping[str, str], status: int) -> bool:
        sent = headers["authorization"]
        if status < 300:
            self._accepted.add(sent)
        if status != 401 or sent not in self._accepted:
            return False
        with self._lock:
            if self._current == sent:
                self._current = ""
        return True


# Says whether a reply refuses this identity access to the subject. If so, it closes the reply.
Refusal = Callable[[Response, Identity, str], Denied | None]


class Identities:
    """Sends each request as the identity that last worked, and after a refusal as the others in turn."""

    def __init__(self, transport: Transport, identities: Sequence[Identity], refusal: Refusal) -> None:
        self._transport = transport
        self._identities = tuple(identities)
        self._order = self._identities
        self._refusal = refusal
        self._announced: set[Identity] = set()

    def request(self, method: str, url: str, headers: Mapping[str, str], subject: str) -> Response:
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
            if refused := self._refusal(response, identity, subject):
                errors[identity] = refused
                continue
            if errors and (response.status < 300 or response.status == 404):
                self._prefer(identity, errors)
            return response
        # The fix that the reader needs is the one for the first credentials that they gave.
        raise errors[min(self._identities, key=lambda identity: identity is ANONYMOUS)]

    def _prefer(self, winner: Identity, errors: Mapping[Identity, InitializerError]) -> None:
        self._order = (winner, *(other for other in self._identities if other is not winner))
        loser, error = next(iter(errors.items()))
        if winner not in self._announced and loser is not ANONYMOUS:
            self._announced.add(winner)
            how = "anonymously" if winner is ANONYMOUS else f"with {winner.name}"
            (log.debug if loser.guessed else log.warning)("%s; reading %s instead", error.cause, how)


def link_local_transport(context: Context, connect_timeout: float) -> Transport:
    """For a node's metadata service, which knows a pod by its address and so is never behind a proxy."""
    settings = replace(context.settings, connect_timeout=connect_timeout)
    return replace(context, env=Environment({}), settings=settings).transport()
