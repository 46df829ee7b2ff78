"""Azure Storage's two credentials that need no token service: the account key and a SAS."""

import base64
import time
from datetime import UTC, datetime
from urllib.parse import parse_qsl
from wsgiref.handlers import format_date_time

from azure.core.credentials import AzureNamedKeyCredential
from azure.core.pipeline import PipelineContext, PipelineRequest
from azure.core.pipeline.transport import HttpRequest
from azure.storage.blob import BlobServiceClient

from initializer.core.errors import BadConfig
from initializer.core.redaction import hide
from initializer.sources.identity import Identity


class SharedKey(Identity):
    """Signs with the SDK's own policy, which also suits Azure Files."""

    name = "the account key"

    def __init__(self, account: str, key: str) -> None:
        hide(key)
        try:
            base64.b64decode(key, validate=True)
        except ValueError:
            raise BadConfig(
                f"the key for the Azure account {account} is not base64",
                "copy key1 or key2 from the storage account, and encode it only once in the Secret.",
            ) from None
        named = AzureNamedKeyCredential(account, key)
        self._policy = BlobServiceClient(f"https://{account}.blob.core.windows.net", named).credential

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> str:
        headers["x-ms-date"] = format_date_time(time.time())
        request = HttpRequest(method, url, headers)
        self._policy.on_request(PipelineRequest(request, PipelineContext(None)))
        headers["authorization"] = request.headers["Authorization"]
        return url


class Sas(Identity):
    name = "the SAS token"

    def __init__(self, query: str) -> None:
        # Azure reads a `+` as a space, and a signature never holds one: it is base64 that lost its escapes.
        pairs = query.lstrip("?").split("&")
        self._query = "&".join(p.replace("+", "%2B") if p.startswith("sig=") else p for p in pairs)
        self._terms = dict(parse_qsl(self._query))
        hide(self._terms.get("sig"))

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> str:
        return f"{url}{'&' if '?' in url else '?'}{self._query}"

    def fix(self) -> str:
        """A refusal's own text holds what was signed, so the reason is read from the token instead."""
        try:
            expiry = datetime.fromisoformat(self._terms.get("se", ""))
        except ValueError:
            expiry = datetime.max
        if expiry.replace(tzinfo=expiry.tzinfo or UTC) < datetime.now(UTC):
            return f"make a new SAS token; this one expired at {self._terms['se']}."
        if self._terms.get("sr") in ("b", "f"):
            return "name the one file that this SAS token is for, or make one for the container or share."
        return "copy the whole SAS token, and give it read and list permission (sp=rl)."
