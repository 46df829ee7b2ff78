"""Microsoft Entra tokens from azure-identity, with its requests sent over our transport."""

import time
from typing import Any

import azure.identity

from initializer.core.errors import Denied
from initializer.core.redaction import hide
from initializer.net.transport import Transport
from initializer.sources.azure.principal import Principal
from initializer.sources.identity import Token
from initializer.sources.sdk_session import token_session

_SCOPE = "https://storage.azure.com/.default"


def fetch_token(principal: Principal, transport: Transport) -> Token:
    """A new credential object each time, as an old one would answer from its cache."""
    # The node's service answers 404 and 410 while it is being updated.
    session = token_session(transport, (404, 410) if principal.is_managed else ())
    try:
        token = _credential(principal, {"session": session, "retry_total": 0}).get_token(_SCOPE)
    except Exception as error:  # Bad files and settings fail in the SDK with almost any class.
        reason = " ".join(str(error).split())[:400]
        raise session.failure or Denied(
            f"{principal.name} got no token ({reason})",
            "check its tenant, its client ID, and its secret, certificate or federated credential.",
        ) from None
    return Token(token.token, token.expires_on - time.time())


def _credential(principal: Principal, options: dict[str, Any]) -> Any:
    if principal.is_managed:
        identity = {"resource_id": principal.resource_id} if principal.resource_id else None
        return azure.identity.ManagedIdentityCredential(
            client_id=principal.client_id or None, identity_config=identity, **options
        )
    # The authority is the operator's own setting, and asking Microsoft about it fails in closed networks.
    options |= {"authority": principal.authority, "disable_instance_discovery": True}
    who = (principal.tenant, principal.client_id)
    if principal.secret:
        return azure.identity.ClientSecretCredential(*who, principal.secret, **options)
    if principal.certificate_file:
        return azure.identity.CertificateCredential(
            *who,
            principal.certificate_file,
            password=principal.certificate_password or None,
            send_certificate_chain=principal.send_chain,
            **options,
        )
    with open(principal.token_file) as file:
        assertion = file.read().strip()
    hide(assertion)
    return azure.identity.ClientAssertionCredential(*who, lambda: assertion, **options)
