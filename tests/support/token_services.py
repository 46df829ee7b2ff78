"""Stand-ins for Google's and Microsoft's token services, each an upstream for a FaultProxy."""

import json
import time
from pathlib import Path
from urllib.parse import parse_qsl

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.wire import Reply, Request

TENANT = "11111111-2222-3333-4444-555555555555"
CLIENT_ID = "66666666-7777-8888-9999-000000000000"
CLIENT_SECRET = "client-secret-4c1f9a"
FEDERATED_TOKEN = "projected-service-account-token-90be"
EMAIL = "reader@project.iam.gserviceaccount.com"


def is_token_request(request: Request) -> bool:
    return request.path.endswith("/token")


def _json(status: int, **fields: object) -> Reply:
    return Reply(status, {"content-type": "application/json"}, json.dumps(fields).encode())


def _form(request: Request) -> dict[str, str]:
    return dict(parse_qsl(request.body.decode()))


class Google:
    """Plays the OAuth endpoint, the security token service and a node's metadata service."""

    def __init__(self) -> None:
        self.lifetime = 3600
        self.issued: list[str] = []
        self.valid: set[str] = set()
        self._key = rsa.generate_private_key(65537, 2048)

    def accepts(self, request: Request) -> bool:
        return request.headers.get("authorization", "").removeprefix("Bearer ") in self.valid

    def service_account(self, url: str) -> dict[str, str]:
        pem = self._key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        fields = {"client_email": EMAIL, "private_key": pem.decode(), "token_uri": f"{url}/token"}
        return {"type": "service_account", "project_id": "project"} | fields

    def external_account(self, url: str, folder: Path) -> dict[str, object]:
        (folder / "subject").write_text(FEDERATED_TOKEN)
        account = f"{url}/v1/projects/-/serviceAccounts/{EMAIL}"
        return {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{url}/v1/token",
            "service_account_impersonation_url": f"{account}:generateAccessToken",
            "credential_source": {"file": str(folder / "subject")},
        }

    def __call__(self, request: Request) -> Reply:
        if request.path.endswith(":generateAccessToken") and self.accepts(request):
            # Only the impersonated account may read.
            self.valid = {token := f"{self.issued[-1]}-impersonated"}
            return _json(200, accessToken=token, expireTime="2999-01-01T00:00:00Z")
        if request.method == "GET" and not is_token_request(request):
            return self._describe(request)
        if not (is_token_request(request) and self._is_genuine(request)):
            return _json(400, error="invalid_grant", error_description="Invalid JWT Signature.")
        self.issued.append(token := f"ya29.token-number-{len(self.issued)}")
        self.valid.add(token)
        return _json(200, access_token=token, expires_in=self.lifetime, token_type="Bearer")

    def _describe(self, request: Request) -> Reply:
        """What the metadata service says about the node."""
        if "/service-accounts/" in request.path:
            return _json(200, email=EMAIL, scopes=["https://www.googleapis.com/auth/cloud-platform"])
        text = {"/": b"", "/computeMetadata/v1/project/project-id": b"project"}.get(request.path)
        headers = {"metadata-flavor": "Google", "content-type": "application/text"}
        return Reply(404 if text is None else 200, headers, text or b"")

    def _is_genuine(self, request: Request) -> bool:
        form = _form(request)
        if request.path.startswith("/computeMetadata/v1/instance/service-accounts/"):
            return request.headers.get("metadata-flavor") == "Google"
        if "assertion" not in form:
            return FEDERATED_TOKEN in (form.get("subject_token"), form.get("refresh_token"))
        try:
            options = {"verify_aud": False}
            claims = jwt.decode(form["assertion"], self._key.public_key(), ["RS256"], options, leeway=60)
        except jwt.InvalidTokenError:
            return False
        return claims["iss"] == EMAIL and any(s in claims["scope"] for s in ("devstorage", "cloud-platform"))


def entra_token(seconds: float = 3600, serial: int = 0) -> str:
    """With the claims that Azurite checks. It does not check the signature."""
    now = int(time.time())
    times = {"iat": now - 600, "nbf": now - 600, "exp": now + int(seconds)}
    claims = {"aud": "https://storage.azure.com", "iss": f"https://sts.windows.net/{TENANT}/", "n": serial}
    return jwt.encode(claims | times, "k" * 32)


def _id_token(request: Request) -> str:
    """Says who signed in with a password."""
    claims = {"iss": f"https://{request.headers['host']}/{TENANT}/v2.0", "aud": CLIENT_ID, "tid": TENANT}
    user = {"sub": "user", "preferred_username": _form(request)["username"], "exp": int(time.time()) + 3600}
    return jwt.encode(claims | user, "k" * 32)


class Entra:
    """Plays login.microsoftonline.com and a node's managed identity service."""

    def __init__(self) -> None:
        self.issued: list[str] = []
        # The public key of the principal's certificate, if it has one.
        self.public_key: object = None
        # The one resource that it issues tokens for.
        self.resource = "https://storage.azure.com"

    def __call__(self, request: Request) -> Reply:
        if request.path == f"/{TENANT}/v2.0/.well-known/openid-configuration":
            base = f"https://{request.headers['host']}/{TENANT}"
            endpoints = {
                f"{name}_endpoint": f"{base}/oauth2/v2.0/{name}" for name in ("authorization", "token")
            }
            return _json(200, issuer=f"{base}/v2.0", **endpoints)
        if request.path.startswith("/common/userrealm/"):
            return _json(200, account_type="Managed")
        if not self._is_genuine(request):
            return _json(400, error="invalid_client", error_description="AADSTS7000215: Invalid client.")
        self.issued.append(token := entra_token(serial=len(self.issued)))
        user = {"id_token": _id_token(request)} if "username" in _form(request) else {}
        return _json(200, access_token=token, expires_in=3600, token_type="Bearer", **user)

    def _is_genuine(self, request: Request) -> bool:
        if request.path == "/metadata/identity/oauth2/token":
            asked = (
                request.headers.get("metadata"),
                request.query.get("resource"),
                request.query.get("client_id"),
            )
            return asked == ("true", self.resource, CLIENT_ID)
        form = _form(request)
        scopes = set(form.get("scope", "").split()) - {"openid", "profile", "offline_access"}
        asked = request.path, form.get("client_id"), scopes
        if asked != (f"/{TENANT}/oauth2/v2.0/token", CLIENT_ID, {f"{self.resource}/.default"}):
            return False
        if form.get("grant_type") == "password":
            return form.get("password") == CLIENT_SECRET
        if self.public_key:
            options = {"verify_aud": False}
            claims = jwt.decode(form["client_assertion"], self.public_key, ["RS256", "PS256"], options)
            return claims["sub"] == CLIENT_ID
        return form.get("client_secret") == CLIENT_SECRET or form.get("client_assertion") == FEDERATED_TOKEN
