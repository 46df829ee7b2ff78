"""Makes the requests to one Cloud Storage bucket, and turns their errors into ours.

google-cloud-storage lists objects and reads their metadata. Their bytes are requested directly, because the
downloader reads ranges as streams, and does its own resuming and verifying.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage  # type: ignore[import-untyped]

from initializer.core.errors import BadConfig, Denied, Transient
from initializer.core.log import redact
from initializer.core.retry import Retry
from initializer.core.urls import Url
from initializer.http.client import HttpClient
from initializer.http.response import Response
from initializer.http.status import error_for_response
from initializer.sources.credentials import Credential, CredentialChain, CredentialRefused
from initializer.sources.dates import StoreClock
from initializer.sources.gcs.auth import GIVE_CREDENTIALS
from initializer.sources.objectstore import NoSuchKey
from initializer.sources.sdk_session import ReadResponse, SdkSession
from initializer.sources.store import Exists

T = TypeVar("T")

CREATE = "storage.objects.create"

_API_PATH = "/storage/v1"
_MAX_MESSAGE_CHARACTERS = 300
# What the SDK raises for a response that is not in the form that it expects.
_PARSE_ERRORS = (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError)

# A download's error is plain text with no code, so these phrases are looked for in the message.
# First those of a 400, which no other credential would avoid: the object's state, and the fix.
_BAD_REQUESTS = {
    "requester pays": (
        "is in a requester-pays bucket",
        "name the project to bill in GOOGLE_CLOUD_QUOTA_PROJECT (for rclone, user_project).",
    ),
    "customer-supplied encryption key": (
        "is encrypted with a customer-supplied key",
        "store it under a Google-managed or Cloud KMS key.",
    ),
}
_WIDEN_SCOPES = "give the node the storage-ro access scope (to push, storage-rw), or use Workload Identity."
_FORBIDDEN_FIXES = {
    "serviceusage.services.use": "grant it roles/serviceusage.serviceUsageConsumer on the billed project.",
    "vpcservicecontrols": "admit it to the VPC Service Controls perimeter.",
    "billing account": "enable billing for the project.",
    "scope(s) are not authorized": _WIDEN_SCOPES,
    "insufficient authentication scopes": _WIDEN_SCOPES,
    "cloud kms": "enable the Cloud KMS key, and let Cloud Storage's service agent decrypt with it.",
}


@dataclass(frozen=True, kw_only=True)
class GcsConfig:
    """How to reach Cloud Storage, and how to interpret what it holds."""

    endpoint: Url
    http: HttpClient
    credentials: Sequence[Credential]
    # The project that pays for reading a requester-pays bucket.
    user_project: str | None = None
    # Whether an object stored with `Content-Encoding: gzip` is inflated.
    inflate: bool = True
    # Which wins when `a` is an object and `a/b` is too.
    prefers_directory: bool = True
    # The fix to suggest when anonymous access is denied.
    how_to_sign_in: str = GIVE_CREDENTIALS


class GcsClient:
    """A thread-safe client for one bucket, which tries each credential in turn."""

    def __init__(self, config: GcsConfig, bucket: str, clock: StoreClock, retry: Retry) -> None:
        endpoint = str(config.endpoint).rstrip("/").removesuffix(_API_PATH)
        self.bucket_url = f"{endpoint}{_API_PATH}/b/{bucket}"
        self._config = config
        self._bucket = bucket
        self._clock = clock
        self._retry = retry
        self._chain = CredentialChain(config.http, config.credentials)
        self._sdk = {one: self._sdk_bucket(endpoint, one) for one in config.credentials}

    def _sdk_bucket(self, endpoint: str, credential: Credential) -> tuple[Any, SdkSession]:
        """Return the SDK's Bucket and its session. As with the SDK's own, the session adds the token."""
        session = SdkSession(partial(self._send_for_sdk, credential))
        try:
            client = storage.Client(
                project=None,
                credentials=AnonymousCredentials(),  # type: ignore[no-untyped-call]
                _http=session,
                # The endpoint reflects the real universe. Given none, the SDK would read `os.environ`.
                client_options={"api_endpoint": endpoint, "universe_domain": "googleapis.com"},
            )
        except ValueError as error:
            fix = "correct the GOOGLE_* variables."
            raise BadConfig(f"Google's SDK refuses its settings ({error})", fix) from None
        return client.bucket(self._bucket, user_project=self._config.user_project or None), session

    def _send_for_sdk(
        self, credential: Credential, method: str, url: Url, headers: dict[str, str], body: bytes | None
    ) -> ReadResponse:
        if f"/b/{self._bucket}/o" not in url.reveal():
            # To label its traces, the SDK asks for the bucket's metadata in the background. A reader needs
            # no right to that, and each denied request would be a line in the bucket's audit log.
            raise exceptions.Forbidden("the bucket's metadata is not read")  # type: ignore[no-untyped-call]
        send = partial(self._send, credential, method, url, headers, body)
        return self._send_chunk(send, url) if method == "PUT" else send()

    def _send(
        self, credential: Credential, method: str, url: Url, headers: dict[str, str], body: bytes | None
    ) -> ReadResponse:
        response = self._chain.send(credential, method, url.reveal(), headers, body)
        if response.status >= 300:
            return ReadResponse(response, response.error_text().encode())
        self._clock.update(response.headers)
        return ReadResponse(response, response.read())

    def _send_chunk(self, send: Callable[[], ReadResponse], url: Url) -> ReadResponse:
        """Retry one chunk of a resumable upload, so that a failure does not start the file again."""

        def attempt() -> ReadResponse:
            received = send()
            if isinstance(error := error_for_response(received.response, str(url)), Transient):
                raise error
            return received

        received = self._retry(attempt)
        if received.response.status in (404, 410):
            raise Transient(f"the store has forgotten an upload to {url}")
        return received

    def call(self, operation: Callable[[Any], T], subject: str, permission: str) -> T | None:
        """Call `operation` with the SDK's Bucket. Return None if what it asks for does not exist."""

        def attempt(credential: Credential) -> T | None:
            bucket, session = self._sdk[credential]
            session.last.received = None
            try:
                return operation(bucket)
            except exceptions.NotFound:
                return None
            except (exceptions.GoogleAPICallError, *_PARSE_ERRORS) as error:
                raise self._error_for_sdk(error, session, credential, subject, permission) from None

        return self._chain.run(attempt)

    def download(self, key: str, generation: str, headers: Mapping[str, str]) -> Response | None:
        """Request an object's bytes. Return None if that generation, or for "" the object, is absent."""
        query = {"alt": "media", "generation": generation, "userProject": self._config.user_project}
        encoded = urlencode({name: value for name, value in query.items() if value})
        url = f"{self.bucket_url}/o/{quote(key, safe='')}?{encoded}"

        def attempt(credential: Credential) -> Response:
            response = self._chain.send(credential, "GET", url, headers)
            if response.status in (200, 206):
                return response
            failed = ReadResponse(response, response.error_text().encode())
            if response.status == 404:
                raise NoSuchKey
            raise self._error_for(failed, credential, f"gs://{self._bucket}/{key}", "storage.objects.get")

        try:
            return self._chain.run(attempt)
        except NoSuchKey:
            return None

    def _error_for_sdk(
        self, error: Exception, session: SdkSession, credential: Credential, subject: str, permission: str
    ) -> Exception:
        received = session.last.received
        if received is None:
            return BadConfig(f"Google's SDK cannot ask for {subject} ({error})", "correct the URI.")
        if received.response.status >= 300:
            return self._error_for(received, credential, subject, permission)
        # It may pass, because a gateway that is starting can send a document of its own.
        reason = redact(str(error))[:_MAX_MESSAGE_CHARACTERS]
        return Transient(
            f"the response of {self.bucket_url} is not in the expected form ({reason})", "check the endpoint."
        )

    def _error_for(
        self, failed: ReadResponse, credential: Credential, subject: str, permission: str
    ) -> Exception:
        """Return what to raise for an error response: CredentialRefused if another credential may work."""
        status, message = failed.response.status, failed.response.explanation
        text = message.lower()
        for phrase, (state, fix) in _BAD_REQUESTS.items():
            if status == 400 and phrase in text:
                return Denied(f"{subject} {state}", fix)
        if status == 400 and "match calculated" in text:
            return Transient(f"{subject} was damaged on its way to the store")
        writes = CREATE in permission
        if status == 412 and writes:
            # An organization's policy responds with this status too.
            fix = "change the bucket's settings so that a plain upload meets the policy."
            return (
                Denied(f"{subject} may not be written ({message})", fix) if "constraint" in text else Exists()
            )
        if status not in (401, 403):
            return error_for_response(failed.response, subject, detail=message)
        outcome = f"HTTP {status}" + (f" ({message})" if message else "")
        if "rate limit exceeded" in text:
            return Transient(f"{subject}: {outcome}")
        if credential.is_anonymous:
            fix = self._config.how_to_sign_in
        elif status == 401:
            fix = "give current credentials; Google does not accept this token."
        else:
            role = "objectUser" if writes else "objectViewer"
            grant = f"grant it {permission} on the bucket, which roles/storage.{role} includes."
            fix = next((fix for phrase, fix in _FORBIDDEN_FIXES.items() if phrase in text), grant)
        return CredentialRefused(Denied(f"access to {subject} is denied to {credential}: {outcome}", fix))
