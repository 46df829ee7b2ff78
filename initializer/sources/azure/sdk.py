"""What we ask of Azure's SDKs: endpoints, account names, signatures, the API version and error classes.

Their clients send nothing. Each service's SDK is imported only when a URI names that service.
"""

import functools
from typing import Any, Literal, NamedTuple

from azure.core.credentials import AzureNamedKeyCredential
from azure.core.exceptions import HttpResponseError

from initializer.http.response import Response
from initializer.sources.sdk_session import SdkSession

Service = Literal["blob", "file"]

# The Files client cannot be made without credentials.
_PLACEHOLDER = "sig=unused"


def _client_class(service: Service) -> Any:
    if service == "file":
        from azure.storage.fileshare import ShareServiceClient

        return ShareServiceClient
    from azure.storage.blob import BlobServiceClient

    return BlobServiceClient


def client(
    service: Service, account: str = "account", credential: object = _PLACEHOLDER, **options: Any
) -> Any:
    return _client_class(service)(f"https://{account}.{service}.core.windows.net", credential, **options)


def client_from_string(service: Service, text: str, account: str, key: str) -> Any:
    return _client_class(service).from_connection_string(text, AzureNamedKeyCredential(account, key))


@functools.cache
def api_version(service: Service) -> str:
    return str(client(service).api_version)


class Fault(NamedTuple):
    """What the SDK makes of an error reply."""

    kind: type[HttpResponseError]
    code: str
    # The request header that the service objects to, if it says.
    header: str = ""


def fault_of(service: Service, response: Response) -> Fault:
    """Show the SDK a reply, and see what it raises. Closes the response."""
    body = response.error_text().encode()
    code = response.headers.get("x-ms-error-code", "")
    if response.status >= 400:
        try:
            replay = SdkSession(lambda *_: (response, body))
            client(service, session=replay, retry_total=0).get_service_properties()
        except HttpResponseError as error:
            in_body = getattr(error, "error_code", None) or ""
            header = getattr(error, "additional_info", {}).get("headername") or ""
            return Fault(type(error), code or str(getattr(in_body, "value", in_body)), str(header))
        except (TypeError, AttributeError, ValueError, RecursionError):
            pass  # The SDK's own reader fails on a body that is not Azure's, such as a gateway's.
    return Fault(HttpResponseError, code)
