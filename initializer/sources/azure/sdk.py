"""Creates the clients of Azure's two storage SDKs. Each SDK is imported only when a URI names its service."""

import functools
from typing import Any, Literal

from azure.core.credentials import AzureNamedKeyCredential

Service = Literal["blob", "file"]

# The Files client cannot be created without a credential, even to parse an address.
_PLACEHOLDER_SAS = "sig=unused"


def _service_client_class(service: Service) -> Any:
    if service == "file":
        from azure.storage.fileshare import ShareServiceClient

        return ShareServiceClient
    from azure.storage.blob import BlobServiceClient

    return BlobServiceClient


def service_client(service: Service, account: str = "account", credential: object = _PLACEHOLDER_SAS) -> Any:
    """Create a client that shows how the SDK reads an account's name or a credential. It sends nothing."""
    return _service_client_class(service)(f"https://{account}.{service}.core.windows.net", credential)


def service_client_from_string(service: Service, text: str, account: str, key: str) -> Any:
    """Create a client that shows how the SDK reads a connection string. It sends nothing."""
    return _service_client_class(service).from_connection_string(text, AzureNamedKeyCredential(account, key))


@functools.cache
def api_version(service: Service) -> str:
    """Return the API version that the installed SDK sends."""
    return str(service_client(service).api_version)
