"""Maps an HTTP status to one of our errors, so that a status means the same for every store.

A store's own code adds only what its error codes say beyond the status.
"""

from typing import TYPE_CHECKING

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient, changed
from initializer.http.origin import origin_of

if TYPE_CHECKING:
    from initializer.http.response import Response


def error_for_status(
    status: int, subject: str, *, detail: str = "", denied_fix: str = "", retry_after: float | None = None
) -> InitializerError:
    """Return the error for a request for `subject` that ended in `status`.

    `detail` is the server's explanation, and `denied_fix` is the fix to suggest for a 401 or a 403.
    """
    cause = _cause(status, subject, detail)
    if status in (408, 425, 429) or (status >= 500 and status != 501):
        return Transient(cause, retry_after=retry_after)
    if status in (401, 403):
        return Denied(f"access denied to {cause}", denied_fix or "give credentials that may read it.")
    if status in (404, 410):
        return NotFound(f"nothing found at {cause}", "check the URI.")
    if status in (412, 416):
        return changed(subject)
    return BadConfig(f"unexpected response for {cause}", "check the URI and the endpoint.")


def error_for_response(
    response: "Response", subject: str, *, detail: str = "", denied_fix: str = ""
) -> InitializerError:
    """Like `error_for_status`, with what the response and any redirect add. Closes the response.

    With no `detail`, the explanation is taken from the body.
    """
    response.error_text()
    status, detail = response.status, detail or response.explanation
    if status in (401, 403, 404) and response.dropped_headers:
        detail = f"{detail}; {response.redirect_note}".lstrip("; ")
        denied_fix = f"give the final address, on {origin_of(response.address)}, with credentials for it."
    # GitHub and others send 403 when a rate limit is spent.
    if status == 403 and response.headers.get("x-ratelimit-remaining") == "0":
        return Transient(_cause(status, subject, detail), retry_after=response.retry_after)
    return error_for_status(
        status, subject, detail=detail, denied_fix=denied_fix, retry_after=response.retry_after
    )


def _cause(status: int, subject: str, detail: str) -> str:
    return f"{subject}: HTTP {status}" + (f" ({detail})" if detail else "")
