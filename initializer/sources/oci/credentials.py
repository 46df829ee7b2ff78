"""Finds a registry's credential: in a Docker config such as a pull secret, or from the pod's cloud."""

import base64
import fnmatch
import json
import re
from dataclasses import dataclass, field
from urllib.parse import urlencode

from pydantic import AliasChoices, ConfigDict, Field
from typing_extensions import TypedDict

from initializer.core.documents import place_of
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, NotFound
from initializer.core.log import log, register_secret
from initializer.http.status import error_for_response
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import Credential
from initializer.sources.oci.image import ImageReference, canonical_host

_KSERVE_CONFIG = "/mnt/oci-fetch-auth/config.json"
_MAX_CONFIG_BYTES = 2**22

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
_CLOUD_SOURCE = "the pod's cloud identity"
_PULL_SECRET = "or give a pull secret in KSERVE_OCI_DOCKER_CONFIG."


@dataclass(eq=False)
class DockerToken(Credential):
    """An entry of a Docker config that has a token, and perhaps a password too."""

    # An OAuth refresh token, to be exchanged at the token service.
    identity_token: str = field(default="", repr=False)
    # A bearer token for the registry itself.
    registry_token: str = field(default="", repr=False)


class _AuthEntry(rest.Document):
    username: str = ""
    password: str = ""
    auth: str = ""
    identitytoken: str = ""
    registrytoken: str = ""


class _DockerConfig(rest.Document):
    # The older .dockercfg has its hosts at the top.
    model_config = ConfigDict(extra="allow")

    auths: dict[str, object] | None = None
    helper: object = Field(None, validation_alias=AliasChoices("credsStore", "credHelpers"))


def find_credential(env: Environment, reference: ImageReference) -> Credential:
    """Return the credential for an image from the Docker config.

    An unusable config means an anonymous pull, as in KServe, since the image may be public.
    """
    directory = env.get("DOCKER_CONFIG") or f"{env.get('HOME', '')}/.docker"
    named = env.get("KSERVE_OCI_DOCKER_CONFIG")
    for path in [named] if named else [_KSERVE_CONFIG, f"{directory}/config.json"]:
        try:
            with open(path, "rb") as file:
                return _from_config(
                    _DockerConfig.model_validate(json.loads(file.read(_MAX_CONFIG_BYTES))), path, reference
                )
        except OSError as error:
            if not named and isinstance(error, FileNotFoundError | NotADirectoryError):
                continue
            problem = f"cannot be read ({error.strerror})"
        except (ValueError, RecursionError) as error:
            problem = f"is not a valid Docker config{place_of(error)}"
        log.warning("%s %s; pulling anonymously", path, problem)
        return Credential.anonymous(f"repair {path}, which {problem}.")
    return Credential.anonymous(
        "check the name; if it is private, give a pull secret in KSERVE_OCI_DOCKER_CONFIG."
    )


def _from_config(config: _DockerConfig, path: str, reference: ImageReference) -> Credential:
    entries = config.auths or config.model_extra or {}
    ranked = [(rank, key) for key in entries if (rank := _match_rank(key, reference)) and entries[key]]
    if not ranked:
        hint = " Credential helpers are not run." if config.helper else ""
        return Credential.anonymous(
            f"check the name; if it is private, add {reference.host} to {path}.{hint}"
        )
    entry = _AuthEntry.model_validate(entries[max(ranked)[1]])
    user, password = entry.username, entry.password
    if entry.auth:
        user, password = base64.b64decode(entry.auth + "==").decode().rstrip("\r\n").split(":", 1)
    for secret in (entry.auth, password, entry.identitytoken, entry.registrytoken):
        register_secret(secret)
    fix = (
        f"check the name, and that the credential for {reference.host} in {path} is current and may pull it."
    )
    basic = Credential.basic(user, password, path, fix) if password else None
    if not (entry.identitytoken or entry.registrytoken):
        return basic or Credential.anonymous(fix)
    fields = vars(basic or Credential("the token", path, fix))
    return DockerToken(**fields, identity_token=entry.identitytoken, registry_token=entry.registrytoken)


def _match_rank(key: str, reference: ImageReference) -> tuple[int, int] | None:
    """Rank how closely a config's key matches the image, or return None if it does not.

    A key may be a URL, hold `*` labels, or name a namespace.
    """
    host, _, namespace = key.lower().rpartition("://")[2].strip("/").partition("/")
    host = canonical_host(host)
    if namespace in ("v1", "v2"):
        namespace = ""
    if namespace and not f"{reference.repository}/".startswith(f"{namespace}/"):
        return None
    if host == reference.host:
        return len(namespace), 2
    if host == reference.host.rpartition(":")[0]:
        return len(namespace), 1
    if "*" in host and host.count(".") == reference.host.count(".") and fnmatch.fnmatch(reference.host, host):
        return len(namespace), 0
    return None


class _EcrAuthorization(TypedDict):
    authorizationToken: str


class _EcrResponse(TypedDict):
    authorizationData: list[_EcrAuthorization]


class _AcrResponse(TypedDict):
    refresh_token: str


def cloud_credential(context: Context, host: str) -> Credential | None:
    """Return a credential for ECR, Artifact Registry or ACR, or None for any other host.

    The host's name alone chooses the cloud, so a cloud's token goes only to its own registries. If the pod
    cannot log in, the credential is anonymous and its fix says why. Only Transient is raised.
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
    issued = rest.parsed(_EcrResponse, document, "ECR's login", fix)["authorizationData"]
    try:
        user, password = base64.b64decode(issued[0]["authorizationToken"]).decode().split(":", 1)
    except (IndexError, ValueError):
        raise BadConfig("ECR's login holds no user and password", fix) from None
    actions = "ecr:BatchGetImage and ecr:GetDownloadUrlForLayer"
    fix = f"check the name, and allow the pod's AWS identity {actions} on it."
    return Credential.basic(user, password, _CLOUD_SOURCE, fix)


def _artifact_registry(context: Context) -> Credential:
    from initializer.sources.gcs.auth import pod_credential

    if not (credential := pod_credential(context, context.http_client(), _GOOGLE_SCOPES)):
        return Credential.anonymous(
            f"check the name; if it is private, use Workload Identity, {_PULL_SECRET}"
        )
    token = credential.token()
    fix = f"check the name, and grant roles/artifactregistry.reader to {credential}."
    return Credential.basic("oauth2accesstoken", token.value, _CLOUD_SOURCE, fix)


def _acr(context: Context, host: str) -> Credential:
    from initializer.sources.azure.auth import Principal

    if not (principal := Principal.from_environment(context.env)).client_id:
        return Credential.anonymous(f"check the name; if it is private, set AZURE_CLIENT_ID, {_PULL_SECRET}")
    http = context.http_client()
    credential = principal.credential(context, http, _ACR_SCOPE)
    form = {"grant_type": "access_token", "service": host, "access_token": credential.token().value}
    headers = {"content-type": "application/x-www-form-urlencoded"}
    response = http.request(
        "POST", f"https://{host}/oauth2/exchange", headers, urlencode(form).encode(), follow_redirects=False
    )
    subject, fix = f"the login of {host}", f"check the name, and give the role AcrPull to {credential}."
    if response.status != 200:
        raise error_for_response(response, subject, detail=rest.error_message(response), denied_fix=fix)
    issued = rest.parsed(_AcrResponse, response.json(), subject, "check any proxy on the way.")
    register_secret(issued["refresh_token"])
    return Credential.basic(_ACR_USER, issued["refresh_token"], _CLOUD_SOURCE, fix)
