"""Signature Version 4 for requests with no body.

botocore's signer takes longer to import than a small model takes to fetch, and more CPU for each
request than the rest of that request. A test holds this one to the same output.
"""

import functools
import hashlib
import hmac
from typing import NamedTuple

_EMPTY_BODY = hashlib.sha256().hexdigest()


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None = None


def sign(
    method: str, path: str, query: str, headers: dict[str, str], keys: Keys, region: str, now: str
) -> dict[str, str]:
    """`headers` has lower-case names and includes the host. `path` is encoded, and `query` also sorted."""
    signed = headers | {"x-amz-content-sha256": _EMPTY_BODY, "x-amz-date": now}
    if keys.token:
        signed["x-amz-security-token"] = keys.token
    # A peer-to-peer proxy such as Dragonfly's asks for ranges of its own under our signature.
    names = sorted(signed.keys() - {"range"})
    listed = ";".join(names)
    lines = "".join(f"{name}:{signed[name]}\n" for name in names)
    request = hashlib.sha256(f"{method}\n{path}\n{query}\n{lines}\n{listed}\n{_EMPTY_BODY}".encode())
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{request.hexdigest()}"
    mac = _signer(keys.secret_key, scope).copy()
    mac.update(text.encode())
    signed["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, "
        f"SignedHeaders={listed}, Signature={mac.hexdigest()}"
    )
    return signed


@functools.lru_cache(maxsize=4)
def _signer(secret_key: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
