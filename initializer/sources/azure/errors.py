"""Explains Azure Storage's error replies, with only the causes that fit."""

import time

from initializer.core.errors import Denied, InitializerError, Transient, changed
from initializer.sources.azure.auth import Sas, SharedKey
from initializer.sources.azure.sdk import Service
from initializer.sources.dates import http_date, iso_date
from initializer.sources.identity import Attempt

_ALLOWED_SKEW_SECONDS = 15 * 60
_ROLES = {"blob": "Storage Blob Data Reader", "file": "Storage File Data Privileged Reader"}
_BY_CODE = {
    "AccountIsDisabled": "enable the storage account, or renew its subscription.",
    "KeyBasedAuthenticationNotPermitted": "use a Microsoft Entra identity, as this account accepts no keys.",
    "AuthorizationSourceIPMismatch": "make a SAS token whose address range (sip) includes this network.",
    "AuthorizationProtocolMismatch": "use an https:// address, as this SAS token requires.",
    "AuthorizationServiceMismatch": "make a SAS token for this service (ss=b for Blob, ss=f for Files).",
    "AuthorizationResourceTypeMismatch": "make a SAS token for containers and objects (srt=co).",
}


def unreadable(subject: str, code: str) -> InitializerError | None:
    """The error for an object that no identity could read just now."""
    if code in ("BlobArchived", "BlobBeingRehydrated"):
        return Denied(f"{subject} is archived", "move it to an online tier, and wait until that ends.")
    if code == "BlobUsesCustomerSpecifiedEncryption":
        return Denied(
            f"{subject} is encrypted with a customer-provided key", "store it under an encryption scope."
        )
    if code in ("SharingViolation", "ClientCacheFlushDelay", "FileLockConflict"):
        return Transient(f"{subject} is in use by an SMB client ({code})", "close it there.")
    return changed(subject) if code == "DeletePending" else None


def fix_for(attempt: Attempt, code: str, service: Service, *, listing: bool) -> str:
    """What to do about credentials that were refused."""
    if code in _BY_CODE:
        return _BY_CODE[code]
    identity = attempt.identity
    served_at = http_date(attempt.response.headers.get("date")) or time.time()
    if isinstance(identity, Sas):
        if fault := _fault_in(identity.terms, served_at, listing=listing):
            return fault
        if attempt.worked_before:
            return "make a SAS token that covers this path, or a new one if this one was revoked."
        fix = "copy the whole SAS token, and check that it was made for this account and path."
    elif isinstance(identity, SharedKey):
        if abs(skew := time.time() - served_at) > _ALLOWED_SKEW_SECONDS:
            return f"correct the node's clock, which is {abs(skew) / 60:.0f} minutes from Azure's."
        if attempt.worked_before:
            return "give the new key, if this one has just been rotated."
        fix = "check that the key is this account's."
    elif attempt.response.status == 403:
        fix = f"give it the role {_ROLES[service]}."
    else:
        fix = "give a current token from the account's own tenant."
    if code == "AuthorizationFailure" and not attempt.worked_before:
        fix += " The account's firewall must also admit this network."
    return fix


def _fault_in(terms: dict[str, str], now: float, *, listing: bool) -> str:
    """Read the reason from the SAS token, because the refusal's own text quotes what was signed."""
    if (iso_date(terms.get("se")) or now) < now:
        return f"make a new SAS token; this one expired at {terms['se']}."
    if (iso_date(terms.get("st")) or now) > now:
        return f"make a SAS token with no start time; this one is not valid before {terms['st']}."
    if terms.get("sr") in ("b", "f"):
        return "name the one file that this SAS token is for, or make one for the container or share."
    if ("l" if listing else "r") not in terms.get("sp", "rl"):
        return f"make a SAS token with read and list permission (sp=rl); this one has sp={terms['sp']}."
    return ""
