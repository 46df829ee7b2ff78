"""Resolves `model-registry://[host/]name[/version][?namespace=NAME]` in Kubeflow's Model Registry."""

import contextlib
import re
from dataclasses import replace
from urllib.parse import parse_qsl, quote

from pydantic import Field

from initializer.core.errors import BadConfig, Corrupt, InitializerError, NotFound
from initializer.core.urls import Url
from initializer.http.client import origin_of
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import Credential, read_token
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.registries import Resolved
from initializer.sources.registries.client import RestClient, not_found_among

_BASE, _TOKEN, _TOKEN_PATH = "MODEL_REGISTRY_BASE_URL", "MODEL_REGISTRY_TOKEN", "KF_PIPELINES_SA_TOKEN_PATH"
_FIX = f"name the registry in {_BASE}, and give a token that may read it in {_TOKEN} or {_TOKEN_PATH}."
_API_VERSIONS = ("v1alpha3", "v1")
_VERSION_PARAMETER = re.compile("version|revision|alias|^(rev|ref|tag)$", re.I)
_PAGE = {"pageSize": 1000}
_NEWEST = {"orderBy": "ID", "sortOrder": "DESC", "pageSize": 1}


class _RegistryObject(rest.Document):
    id: str
    name: str = ""
    uri: str = ""
    state: str = ""
    artifact_type: str = Field("model-artifact", alias="artifactType")


class _RegistryObjects(rest.Document):
    items: list[_RegistryObject] = Field(default_factory=list)


def resolve(url: Url, context: Context) -> Resolved:
    path, _, query = url.reveal().partition(":")[2].partition("?")
    parts, parameters = path.strip("/").split("/", 2), dict(parse_qsl(query))
    if any(map(_VERSION_PARAMETER.search, parameters)):
        raise BadConfig(
            f"the query of {url} names a version, which Kubeflow would ignore",
            "write it as model-registry://NAME/VERSION.",
        )
    if not all(parts):
        raise BadConfig(f"{url} names no model", "write it as model-registry://[HOST:PORT/]NAME[/VERSION].")
    base = _address(context, context.env[_BASE], _BASE) if _BASE in context.env else None
    server, setting = base, _BASE
    if "namespace" in parameters:
        server, setting = _in_namespace(context, parameters["namespace"], base), "the namespace in the URI"
    if len(parts) == 3 or (len(parts) == 2 and _is_host(parts[0], server)):
        host = parts.pop(0)
        if "namespace" not in parameters:
            server, setting = _address(context, host, "the host in the URI"), "the host in the URI"
    if not server:
        raise BadConfig(
            f"{_BASE} is not set", "set it to the registry's host and port, or put them in the URI."
        )
    trusted = base is not None and origin_of(base) == origin_of(server)
    credential = _credential(context) if trusted else Credential.anonymous(_FIX)
    api = RestClient(context, context.http_client(), f"{server}/api/model_registry", credential, setting)
    with contextlib.closing(api.http):
        return _look_up(_with_api_version(api), *parts)


def _in_namespace(context: Context, namespace: str, base: Url | None) -> Url:
    """Return a namespace's registry, as Kubeflow's own initializer does. It wins over a host in the URI."""
    if not re.fullmatch(r"[\w-]+", namespace, re.ASCII):
        raise BadConfig("the namespace in the URI is not a valid name", "write it as ?namespace=team-a.")
    service = context.env.get("MODEL_REGISTRY_SERVICE_NAME", "model-registry-service")
    domain = context.env.get("MODEL_REGISTRY_CLUSTER_DOMAIN", "svc.cluster.local")
    port = re.match(r"\w+://[^/]*:(\d+)(/|$)", str(base))
    scheme = f"{base.scheme}://" if base else ""
    return _address(
        context,
        f"{scheme}{service}.{namespace}.{domain}:{port[1] if port else 8080}",
        "MODEL_REGISTRY_SERVICE_NAME or MODEL_REGISTRY_CLUSTER_DOMAIN",
    )


def _is_host(text: str, base: Url | None) -> bool:
    """Tell HOST/NAME from NAME/VERSION. Kubeflow tries every name as a host, which costs a DNS time-out."""
    if base:
        return text == origin_of(base).host or bool(re.search(r":\d+$|\.svc(\.|$)", text))
    return bool(re.search("[.:]", text))


def _address(context: Context, text: str, setting: str) -> Url:
    scheme = context.env.get("MODEL_REGISTRY_SCHEME", "http").lower()
    if scheme not in ("http", "https"):
        raise BadConfig("MODEL_REGISTRY_SCHEME is neither http nor https", "set it to one of them.")
    return checked_endpoint(text, setting, scheme)


def _credential(context: Context) -> Credential:
    env = context.env
    if _TOKEN not in env and _TOKEN_PATH in env:
        return Credential.bearer(read_token(env[_TOKEN_PATH], _TOKEN_PATH), env[_TOKEN_PATH], _FIX)
    return Credential.bearer(env.get(_TOKEN), _TOKEN, _FIX)


def _with_api_version(api: RestClient) -> RestClient:
    """Find the API's version first, since an unknown version and an unknown model are both HTTP 404."""
    for version in _API_VERSIONS:
        with contextlib.suppress(NotFound):
            api.call(_RegistryObjects, f"{version}/registered_models", {"pageSize": 1})
            return replace(api, base_url=f"{api.base_url}/{version}")
    raise BadConfig(f"{api.base_url} is not the API of a Kubeflow Model Registry", f"check {api.setting}.")


def _look_up(api: RestClient, name: str, version_name: str = "") -> Resolved:
    try:
        model = api.call(_RegistryObject, "registered_model", {"name": name})
    except NotFound as error:
        raise _explain_not_found(api, "registered_models", "the registry", "model", name) or error from None
    versions = f"registered_models/{quote(model.id, safe='')}/versions"
    if version_name:
        parent = {"name": version_name, "parentResourceId": model.id}
        try:
            version = api.call(_RegistryObject, "model_version", parent)
        except NotFound as error:
            explained = _explain_not_found(api, versions, f"the model {name}", "version", version_name)
            raise explained or error from None
    elif newest := api.call(_RegistryObjects, versions, _NEWEST).items:
        version = newest[0]
    else:
        raise NotFound(f"the model {name} has no version", "register a version.")
    artifacts = f"model_versions/{quote(version.id, safe='')}/artifacts"
    query = {"orderBy": "CREATE_TIME", "sortOrder": "DESC", **_PAGE}
    for artifact in api.call(_RegistryObjects, artifacts, query).items:
        if artifact.artifact_type != "model-artifact":
            continue
        # PENDING is not an error: Kubeflow's upload job sets it while the URI still names the original.
        if artifact.state in ("ABANDONED", "DELETED"):
            raise Corrupt(
                f"the model artifact of version {version.name} of {name} is marked {artifact.state}",
                "register the model again, or set the artifact's state to LIVE if its files are whole.",
            )
        if artifact.uri:
            return Resolved(name, version.name, Url(artifact.uri))
        break  # An older artifact is not the model that was registered last.
    raise NotFound(f"version {version.name} of {name} has no model artifact with a URI", "register its URI.")


def _explain_not_found(api: RestClient, listing: str, owner: str, kind: str, wanted: str) -> NotFound | None:
    """Return a NotFound that lists what does exist, or None if that cannot be listed."""
    with contextlib.suppress(InitializerError):
        return not_found_among(
            owner, kind, wanted, (item.name for item in api.call_once(_RegistryObjects, listing, _PAGE).items)
        )
    return None
