"""Logs in to ECR, Artifact Registry and ACR with the pod's identity.

The host's name alone chooses the cloud, so a cloud's token goes only to that cloud's own registries.
"""

import base64
import re
from urllib.parse import urlencode

from typing_extensions import TypedDict

from initializer.core.errors import BadConfig, Denied, NotFound
from initializer.core.log import log, register_secret
from initializer.http.status import error_for_response
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import Credential

# The region is matched closely, because customers choose other names under amazonaws.com.
_ECR = re.compile(
    r"\d{12}\.dkr[.-]ecr(-fips)?\.(?P<region>[a-z]{2,4}(-[a-z]+)+-\d+)\."
    r"(amazonaws\.(com|com\.cn|eu)|on\.aws|on\.amazonwebservices\.com\.cn)"
)
_GOOGLE = re.compile(r"([a-z0-9-]+\.)?gcr\.io|([a-z0-9-]+\.)+pkg\.dev")
_ACR = re.compile(r"([a-z0-9-]+\.)+azurecr\.(io|cn|us)")

_GOOGLE_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)
# Good only for registries, unlike a token for Azure Resource Manager.
_ACR_SCOPE = "https://containerregistry.azure.net/.default"
_ACR_USER = "00000000-0000-0000-0000-000000000000"
_SOURCE = "the pod's cloud identity"
_PULL_SECRET = "or give a pull secret in KSERVE_OCI_DOCKER_CONFIG."


class _EcrLogin(TypedDict):
    authorizationToken: str


class _EcrAnswer(TypedDict):
    authorizationData: list[_EcrLogin]


class _AcrAnswer(TypedDict):
    refresh_token: str


def cloud_credential(context: Context, host: str) -> Credential | None:
    """Return None if `host` is no cloud's registry. Raise only Transient.

    Where the pod has no identity that works, the result has no password and its fix says why.
    """
    host = host.lower().removesuffix(":443")
    try:
        if ecr := _ECR.fullmatch(host):
            return _ecr(context, ecr["region"])
        if _GOOGLE.fullmatch(host):
            return _artifact_registry(context)
        return _acr(context, host) if _ACR.fullmatch(host) else None
    except (BadConfig, Denied, NotFound) as error:
        log.debug("cannot log in to %s: %s", host, error.cause)
        return Credential.anonymous(f"the pod could not log in: {error.cause}. To log in, {error.fix}")


def _ecr(context: Context, region: str) -> Credential:
    from initializer.sources.s3.session import call_aws

    document = call_aws(context, "ecr", region, "get_authorization_token")
    if document is None:
        return Credential.anonymous(f"give the pod an AWS identity, {_PULL_SECRET}")
    fix = "check AWS_ENDPOINT_URL_ECR, and any proxy on the way."
    logins = rest.parsed(_EcrAnswer, document, "ECR's login", fix)["authorizationData"]
    try:
        user, password = base64.b64decode(logins[0]["authorizationToken"]).decode().split(":", 1)
    except (IndexError, ValueError):
        raise BadConfig("ECR's login holds no user and password", fix) from None
    register_secret(password)
    actions = "ecr:BatchGetImage and ecr:GetDownloadUrlForLayer"
    fix = f"check the name, and allow the pod's AWS identity {actions} on it."
    return Credential.basic(user, password, _SOURCE, fix)


def _artifact_registry(context: Context) -> Credential:
    from initializer.sources.gcs.auth import pod_credential

    if not (identity := pod_credential(context, context.transport(), _GOOGLE_SCOPES)):
        return Credential.anonymous(
            f"check the name; if it is private, use Workload Identity, {_PULL_SECRET}"
        )
    token = identity.token()
    fix = f"check the name, and grant roles/artifactregistry.reader to {identity}."
    return Credential.basic("oauth2accesstoken", token.value, _SOURCE, fix)


def _acr(context: Context, host: str) -> Credential:
    from initializer.sources.azure.auth import Principal

    if not (principal := Principal.from_environment(context.env)).client_id:
        return Credential.anonymous(f"check the name; if it is private, set AZURE_CLIENT_ID, {_PULL_SECRET}")
    transport = context.transport()
    identity = principal.credential(context, transport, _ACR_SCOPE)
    form = {"grant_type": "access_token", "service": host, "access_token": identity.token().value}
    headers = {"content-type": "application/x-www-form-urlencoded"}
    response = transport.request(
        "POST", f"https://{host}/oauth2/exchange", headers, urlencode(form).encode(), follow_redirects=False
    )
    subject, fix = f"the login of {host}", f"check the name, and give the role AcrPull to {identity}."
    if response.status != 200:
        raise error_for_response(response, subject, detail=rest.error_message(response), denied_fix=fix)
    answer = rest.parsed(_AcrAnswer, response.json(), subject, "check any proxy on the way.")
    register_secret(answer["refresh_token"])
    return Credential.basic(_ACR_USER, answer["refresh_token"], _SOURCE, fix)
