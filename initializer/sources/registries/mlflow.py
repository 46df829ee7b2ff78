"""Resolves MLflow's `models:/` and `runs:/` names, which may also be spelt `mlflow://`."""

import contextlib
import re
import time
from typing import NamedTuple
from urllib.parse import quote

from pydantic import AliasPath, Field

from initializer.core.errors import (
    BadConfig,
    Corrupt,
    Denied,
    InitializerError,
    NotFound,
    SourceChanged,
    UploadInProgress,
)
from initializer.core.urls import Url
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.registries import Resolved, client
from initializer.sources.registries.client import RestClient, not_found_among

_PREFIX = re.compile(r"(?:mlflow:/+)?(models|runs|mlflow-artifacts):?/|mlflow:/", re.I)
_LOGGED_MODEL = re.compile("m-[0-9a-f]{32}")
_MAX_SUGGESTED_NAMES = 1000
# A client that is killed leaves its upload pending for ever, so only a recent one is waited for.
_MAX_PENDING_SECONDS = 15 * 60


class MlflowName(NamedTuple):
    """The parts of a `models:/` or `runs:/` name."""

    # "version", "alias", "stage", "logged", "run" or "artifacts".
    kind: str
    # A registered model's name, or the id of a run or a logged model.
    subject: str
    # A number, an alias, a stage or "latest".
    selector: str
    # A file or a directory within it.
    path: str


class _RegisteredVersion(rest.Document):
    version: int
    current_stage: str = "None"


class _Registration(rest.Document):
    status: str = Field("READY", validation_alias=AliasPath("model_version", "status"))
    message: str = Field("", validation_alias=AliasPath("model_version", "status_message"))
    updated_ms: float | None = Field(
        None, validation_alias=AliasPath("model_version", "last_updated_timestamp")
    )


class _RegisteredVersions(rest.Document):
    model_versions: list[_RegisteredVersion] = Field(default_factory=list)


class _AliasResponse(rest.Document):
    model_version: _RegisteredVersion


class _Alias(rest.Document):
    alias: str


class _RegisteredModel(rest.Document):
    aliases: list[_Alias] = Field(
        default_factory=list, validation_alias=AliasPath("registered_model", "aliases")
    )


class _HasName(rest.Document):
    name: str


class _RegisteredModels(rest.Document):
    registered_models: list[_HasName] = Field(default_factory=list)


class _HasArtifactUri(rest.Document):
    artifact_uri: str


class _RunInfo(_HasArtifactUri):
    experiment_id: str


class _RunResponse(rest.Document):
    info: _RunInfo = Field(validation_alias=AliasPath("run", "info"))


class _LoggedInfo(_HasArtifactUri, _HasName):
    model_id: str
    status: str = "LOGGED_MODEL_READY"
    status_message: str = ""
    last_updated_timestamp_ms: float | None = None


class _LoggedModel(rest.Document):
    info: _LoggedInfo


class _LoggedModelResponse(rest.Document):
    model: _LoggedModel


class _LoggedModels(rest.Document):
    models: list[_LoggedModel] = Field(default_factory=list)


class _RunFile(rest.Document):
    path: str


class _RunFiles(rest.Document):
    files: list[_RunFile] = Field(default_factory=list)


class RunPath(NamedTuple):
    """The two places that a path in a run may mean."""

    artifacts: Resolved
    # Set if the path starts with the name of a model that the run logged.
    model: Resolved | None


def parse_name(url: Url) -> MlflowName:
    text = url.reveal()
    prefix = _PREFIX.match(text)
    scheme, remainder = ((prefix[1] or "models").lower(), text[prefix.end() :]) if prefix else ("", "")
    first, *parts = [part for part in remainder.split("/") if part] or [""]
    model, _, alias = first.rpartition("@")
    if first and not {".", ".."} & {first, *parts}:
        if scheme == "mlflow-artifacts":
            return MlflowName("artifacts", "", "", remainder)
        if scheme == "runs":
            return MlflowName("run", first, "", "/".join(parts))
        if _LOGGED_MODEL.fullmatch(first):
            return MlflowName("logged", first, "", "/".join(parts))
        # A name may hold `@` too, which MLflow allows when a number follows.
        if parts and parts[0].isascii() and parts[0].isdigit():
            return MlflowName("version", first, parts[0], "/".join(parts[1:]))
        if model and alias:
            return MlflowName("alias", model, alias, "/".join(parts))
        if parts:
            return MlflowName("stage", first, parts[0], "/".join(parts[1:]))
    raise BadConfig(
        f"{url} does not name a version of a model",
        "write it as models:/NAME/3, models:/NAME@ALIAS, models:/NAME/latest, models:/m-ID or runs:/ID/PATH.",
    )


def resolve(url: Url, context: Context) -> Resolved:
    name = parse_name(url)
    if name.kind == "artifacts":
        return Resolved(name.path, "", Url(f"mlflow-artifacts:/{name.path}"))
    in_registry = name.kind not in ("run", "logged") and client.REGISTRY_URI in context.env
    server = client.connect_to_mlflow(context, client.REGISTRY_URI if in_registry else client.TRACKING_URI)
    with contextlib.closing(server.http):
        if name.kind == "run":
            return _in_run(server, name.subject, name.path)
        if name.kind == "logged":
            logged = server.call(_LoggedModelResponse, f"mlflow/logged-models/{name.subject}", {}).model
            return _in_logged_model(server, logged.info, name.path)
        try:
            version = _version(server, name)
            query = {"name": name.subject, "version": version}
            location = server.call(
                _HasArtifactUri, "mlflow/model-versions/get-download-uri", query
            ).artifact_uri
        except (NotFound, BadConfig) as error:  # An unknown alias or stage is HTTP 400.
            raise _explain_not_found(server, name) or error from None
        _require_registered(server, name.subject, version)
    _require_uploaded(context, location)
    return Resolved(name.subject, version, _join(location, name.path))


def _require_registered(server: RestClient, name: str, version: str) -> None:
    """Raise if the version's registration has failed or is still pending."""
    try:
        found = server.call(_Registration, "mlflow/model-versions/get", {"name": name, "version": version})
    except (NotFound, Denied, BadConfig):
        return  # A gateway may let only some routes through.
    subject = f"version {version} of {name}"
    if found.status == "FAILED_REGISTRATION":
        detail = found.message and f": {rest.excerpt(found.message)}"
        raise Corrupt(
            f"MLflow says that registering {subject} failed ({found.status}{detail})",
            "register the model again, and name the new version.",
        )
    if found.status == "PENDING_REGISTRATION":
        raise _pending_error(server, found.updated_ms)(
            f"MLflow is still registering {subject} ({found.status})",
            "let the registration finish, or name another version.",
        )


def _require_uploaded(context: Context, location: str) -> None:
    """Raise if `location` is that of a logged model whose upload has failed or is still pending.

    A version is READY even if its logged model is not. The model's id is found in the path.
    """
    found = re.search(rf"/models/({_LOGGED_MODEL.pattern})/artifacts(/|$)", location)
    if not (found and client.TRACKING_URI in context.env):
        return
    with contextlib.suppress(NotFound, Denied, BadConfig):
        server = client.connect_to_mlflow(context)
        with contextlib.closing(server.http):
            _require_ready(
                server, server.call(_LoggedModelResponse, f"mlflow/logged-models/{found[1]}", {}).model.info
            )


def _version(server: RestClient, name: MlflowName) -> str:
    if name.kind == "version":
        return name.selector
    query = {"name": name.subject}
    if name.kind == "alias":
        found = server.call(
            _AliasResponse, "mlflow/registered-models/alias", query | {"alias": name.selector}
        )
        return str(found.model_version.version)
    stages = {} if name.selector.lower() == "latest" else {"stages": name.selector}
    latest = server.call(_RegisteredVersions, "mlflow/registered-models/get-latest-versions", query | stages)
    if not latest.model_versions:
        fix = "move a version to that stage, or name one by its number." if stages else "register a version."
        raise NotFound(f"the model {name.subject} has no {name.selector} version", fix)
    return str(max(version.version for version in latest.model_versions))


def _explain_not_found(server: RestClient, name: MlflowName) -> NotFound | None:
    """Find which part of the name is unknown. Return None if the registry does not show that one is."""
    with contextlib.suppress(InitializerError):
        try:
            model = server.call_once(_RegisteredModel, "mlflow/registered-models/get", {"name": name.subject})
        except NotFound:
            found = server.call_once(
                _RegisteredModels, "mlflow/registered-models/search", {"max_results": _MAX_SUGGESTED_NAMES}
            )
            return not_found_among(
                "the registry", "model", name.subject, (model.name for model in found.registered_models)
            )
        existing = [alias.alias for alias in model.aliases]
        if name.kind == "stage" and name.selector in existing:
            fix = f"write it as models:/{name.subject}@{name.selector}."
            return NotFound(f"{name.selector} is an alias of {name.subject}, not a stage", fix)
        if name.kind != "alias":
            query = {"filter": f"name = {name.subject!r}", "max_results": _MAX_SUGGESTED_NAMES}
            versions = server.call_once(
                _RegisteredVersions, "mlflow/model-versions/search", query
            ).model_versions
            existing = [str(one.version) if name.kind == "version" else one.current_stage for one in versions]
        if name.selector not in existing and name.selector.lower() != "latest":
            return not_found_among(f"the model {name.subject}", name.kind, name.selector, existing)
    return None


def _in_run(server: RestClient, run_id: str, path: str) -> Resolved:
    artifacts, model = find_in_run(server, run_id, path)
    if model and _run_may_hold(server, artifacts, path):
        return artifacts._replace(location=Url(f"runs:/{run_id}/{path}"), merged=True)
    return model or artifacts


def _run_may_hold(server: RestClient, artifacts: Resolved, path: str) -> bool:
    """Whether the run has files of its own at this path, beside those of its logged model."""
    query = {"run_id": artifacts.version, "path": path.rpartition("/")[0]}
    try:
        files = server.call_once(_RunFiles, "mlflow/artifacts/list", query).files
    except InitializerError:
        # A server that does not proxy artifacts often has no credentials for their store.
        from initializer.sources.registries.mlflow_run import holds_files

        return holds_files(artifacts, server.context)
    return any(file.path.rstrip("/") == path for file in files)


def find_in_run(server: RestClient, run_id: str, path: str) -> RunPath:
    """Return the places that a path in a run may mean.

    From version 3, MLflow keeps a run's models apart from its other artifacts, under the same names.
    """
    run = server.call(_RunResponse, "mlflow/runs/get", {"run_id": run_id}).info
    model, _, remainder = path.partition("/")
    logged = None
    # MLflow allows no quote in a model's name, and version 2 has no such search.
    if model and not {"'", '"'} & set(model):
        search = {
            "experiment_ids": [run.experiment_id],
            "filter": f"name = '{model}' AND source_run_id = '{run_id}'",
            "max_results": 1,
        }
        with contextlib.suppress(NotFound, BadConfig, Denied):
            if found := server.call(_LoggedModels, "mlflow/logged-models/search", search, post=True).models:
                logged = _in_logged_model(server, found[0].info, remainder)
    return RunPath(Resolved(path or run_id, run_id, _join(run.artifact_uri, path)), logged)


def _in_logged_model(server: RestClient, model: _LoggedInfo, path: str) -> Resolved:
    _require_ready(server, model)
    return Resolved(model.name, model.model_id, _join(model.artifact_uri, path))


def _require_ready(server: RestClient, model: _LoggedInfo) -> None:
    finalize = f"mlflow.finalize_logged_model({model.model_id!r}, 'READY')"
    if model.status == "LOGGED_MODEL_UPLOAD_FAILED":
        detail = model.status_message and f": {rest.excerpt(model.status_message)}"
        raise Corrupt(
            f"MLflow says that the upload of the model {model.model_id} failed ({model.status}{detail})",
            f"log the model again, or call {finalize} if its files are whole.",
        )
    if model.status == "LOGGED_MODEL_PENDING":
        raise _pending_error(server, model.last_updated_timestamp_ms)(
            f"MLflow says that the upload of the model {model.model_id} has not ended ({model.status})",
            f"let it finish, or call {finalize} if its files are whole.",
        )


def _pending_error(server: RestClient, updated_ms: float | None) -> type[SourceChanged]:
    """Return the error class for a pending upload. The run waits for one unless it seems abandoned."""
    is_old = updated_ms is not None and time.time() - updated_ms / 1000 > _MAX_PENDING_SECONDS
    return SourceChanged if is_old and not server.context.settings.wait else UploadInProgress


def _join(location: str, path: str) -> Url:
    # To MLflow, an hdfs:// URI starts with the name node. To us, as to KServe, all of it is a path.
    location = re.sub("^hdfs://[^/]*", "hdfs://", location)
    if not path:
        return Url(location)
    if location.startswith(("http://", "https://")):
        path = quote(path, errors="replace")
    # A query may hold a signature or a version, and stays at the end.
    address, mark, query = location.partition("?")
    return Url(f"{address.rstrip('/')}/{path}{mark}{query}")
