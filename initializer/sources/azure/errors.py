"""Reads Azure Storage's error responses, and chooses the fix that applies."""

import re
import time
from typing import NamedTuple

from initializer.core.errors import Denied, InitializerError, Transient, changed
from initializer.core.log import redact
from initializer.http.response import Response
from initializer.sources.azure.auth import AccountKey, SasToken
from initializer.sources.azure.sdk import Service
from initializer.sources.credentials import Credential
from initializer.sources.dates import http_date, iso_date

_MAX_CLOCK_SKEW_SECONDS = 15 * 60
_MAX_CODE_CHARACTERS = 80
_ROLES = {"blob": "Storage Blob Data Reader", "file": "Storage File Data Privileged Reader"}
_FIXES = {
    "AccountIsDisabled": "enable the storage account, or renew its subscription.",
    "KeyBasedAuthenticationNotPermitted": "use a Microsoft Entra identity, as this account accepts no keys.",
    "AuthorizationSourceIPMismatch": "make a SAS token whose address range (sip) includes this network.",
    "AuthorizationProtocolMismatch": "use an https:// address, as this SAS token requires.",
    "AuthorizationServiceMismatch": "make a SAS token for this service (ss=b for Blob, ss=f for Files).",
    "AuthorizationResourceTypeMismatch": "make a SAS token for containers and objects (srt=co).",
}


class AzureErrorResponse(NamedTuple):
    """An error response, already read and closed."""

    response: Response
    # Azure's error code, or "" if there is none, as from a gateway.
    code: str
    # The request header that the service objects to, if it says.
    header: str

    @classmethod
    def read(cls, response: Response) -> "AzureErrorResponse":
        body = response.error_text()

        def element(name: str) -> str:
            return match[1] if (match := re.search(rf"<{name}>([^<]*)</{name}>", body)) else ""

        code = response.headers.get("x-ms-error-code") or element("Code")
        return cls(response, redact(code)[:_MAX_CODE_CHARACTERS], element("HeaderName"))

    @property
    def detail(self) -> str:
        """The code, and the message of Azure or of a gateway. A response to HEAD has only the code."""
        return self.response.explanation or self.code

    def refuses(self, credential: Credential) -> bool:
        """Whether the credential is at fault, so that another one may work."""
        # To a stranger, a private container is "not found" and a private account is a conflict.
        if credential.is_anonymous and self.code in ("ResourceNotFound", "PublicAccessNotPermitted"):
            return True
        is_authentication = self.code in ("InvalidAuthenticationInfo", "AuthenticationFailed")
        return is_authentication or self.response.status in (401, 403)


def error_for_object_state(subject: str, code: str) -> InitializerError | None:
    """Return the error for an object that no credential could read just now, if `code` says so."""
    if code in ("BlobArchived", "BlobBeingRehydrated"):
        return Denied(f"{subject} is archived", "move it to an online tier, and wait until that ends.")
    if code == "BlobUsesCustomerSpecifiedEncryption":
        return Denied(
            f"{subject} is encrypted with a customer-provided key", "store it under an encryption scope."
        )
    if code in ("SharingViolation", "ClientCacheFlushDelay", "FileLockConflict"):
        return Transient(f"{subject} is in use by an SMB client ({code})", "close it there.")
    return changed(subject) if code == "DeletePending" else None


def fix_for(
    error: AzureErrorResponse, credential: Credential, service: Service, *, listing: bool, worked_before: bool
) -> str:
    """Return what to do about a credential that was refused."""
    if error.code in _FIXES:
        return _FIXES[error.code]
    azures_time = http_date(error.response.headers.get("date")) or time.time()
    if isinstance(credential, SasToken):
        if fix := _fix_for_sas_fields(credential.fields, azures_time, listing=listing):
            return fix
        if worked_before:
            return "make a SAS token that covers this path, or a new one if this one was revoked."
        fix = "copy the whole SAS token, and check that it was made for this account and path."
    elif isinstance(credential, AccountKey):
        if (skew := abs(time.time() - azures_time)) > _MAX_CLOCK_SKEW_SECONDS:
            return f"correct the node's clock, which is {skew / 60:.0f} minutes from Azure's."
        if worked_before:
            return "give the new key, if this one has just been rotated."
        fix = "check that the key is this account's."
    elif error.response.status == 403:
        fix = f"give it the role {_ROLES[service]}."
    else:
        fix = "give a current token from the account's own tenant."
    if error.code == "AuthorizationFailure" and not worked_before:
        fix += " The account's firewall must also admit this network."
    return fix


def _fix_for_sas_fields(fields: dict[str, str], now: float, *, listing: bool) -> str:
    """Find the reason in the SAS token itself. Azure's explanation is not shown, as it quotes the token."""
    if (iso_date(fields.get("se")) or now) < now:
        return f"make a new SAS token; this one expired at {fields['se']}."
    if (iso_date(fields.get("st")) or now) > now:
        return f"make a SAS token with no start time; this one is not valid before {fields['st']}."
    if fields.get("sr") in ("b", "f"):
        return "name the one file that this SAS token is for, or make one for the container or share."
    if ("l" if listing else "r") not in fields.get("sp", "rl"):
        return f"make a SAS token with read and list permission (sp=rl); this one has sp={fields['sp']}."
    return ""
