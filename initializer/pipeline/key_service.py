"""Asks the Confidential Data Hub, which attests the pod, for a model's key."""

import base64
import contextlib
import ipaddress
import re

from jwcrypto.common import JWException
from jwcrypto.jwk import JWK

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, NotFound, Unavailable
from initializer.http.client import HttpClient, origin_of
from initializer.http.response import failure
from initializer.http.tls import Tls
from initializer.pipeline.setup import Run
from initializer.policy.encryption.envelope import decode

_PART = r"(?!\.+(?:/|$))[\w.-]+"
_RESOURCE = re.compile(rf"kbs:///({_PART}/{_PART}/{_PART})", re.ASCII)
_MAX_KEY = 2**16


def key_address(env: Environment) -> str:
    if not (match := _RESOURCE.fullmatch(env.get("CONFIDENTIAL_RESOURCE_ID", ""))):
        raise BadConfig(
            "CONFIDENTIAL_ENABLED is true, but CONFIDENTIAL_RESOURCE_ID is missing or malformed",
            "set it to kbs:///REPOSITORY/TYPE/TAG.",
        )
    hub = env.get("CDH_ADDR", "http://127.0.0.1:8006").rstrip("/")
    return f"{hub if '://' in hub else f'http://{hub}'}/cdh/resource/{match[1]}"


def fetch_keys(address: str, run: Run) -> list[JWK]:
    """Each key that the secret can be read as: a JWK, base64 text, or raw bytes."""
    # The key must not leave the enclave, whatever HTTP_PROXY says.
    proxies = Environment({}) if _is_loopback(origin_of(address).host) else run.env
    subject = f"the key {run.env['CONFIDENTIAL_RESOURCE_ID']}"

    def attempt() -> bytes:
        response = transport.request("GET", address, follow_redirects=False)
        if response.status == 200:
            return response.read(_MAX_KEY)
        error = failure(response, subject, denied_fix="let the key broker's policy release it to this pod.")
        if isinstance(error, NotFound):
            # Not NotFound, which says that the model is absent and may be waited for.
            raise BadConfig(f"the key service does not have {subject}", "check CONFIDENTIAL_RESOURCE_ID.")
        raise error

    with contextlib.closing(HttpClient(proxies, run.settings, Tls.from_environment(run.env))) as transport:
        try:
            return _readings(run.retry(attempt))
        except Unavailable as error:
            raise Unavailable(
                f"the key service failed: {error.cause}",
                "check CDH_ADDR, that the pod has a confidential runtime class, and that attestation passes.",
            ) from None


def _readings(secret: bytes) -> list[JWK]:
    with contextlib.suppress(ValueError, TypeError, JWException):
        return [JWK.from_json(secret.decode("utf-8-sig"))]
    values = [secret]
    with contextlib.suppress(ValueError):
        values.insert(0, decode(secret.strip()))
    return [
        JWK(kty="oct", k=base64.urlsafe_b64encode(value).decode().rstrip("=")) for value in values if value
    ]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
