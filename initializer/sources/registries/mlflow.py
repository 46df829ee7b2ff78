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
from initializer.sources import rest as replies
from initializer.sources.base import Context
from initializer.sources.registries import Resolved, client
from initializer.sources.registries.client import Service, unknown

_PREFIX = re.compile(r"(?:mlflow:/+)?(models|runs|mlflow-artifacts):?/|mlflow:/", re.I)
_LOGGED_MODEL = re.compile("m-[0-9a-f]{32}")
_MAX_SUGGESTED = 1000
# A client that is killed leaves its upload pending for ever, so only a recent one is waited for.
_MAX_PENDING_SECONDS = 15 * 60


class Name(NamedTuple):
    kind: str
    # A registered model's name, or the id of a run or a logged model.
    subject: str
    # A number, an alias, a stage or "latest".
    selector: str
    # A file or a directory within it.
    path: str


class _Version(replies.Document):
    version: int
    current_stage: str = "None"


class _Registration(replies.Document):
    status: str = Field("READY", validation_alias=AliasPath("model_version", "status"))
    message: str = Field("", validation_alias=AliasPath("model_version", "status_message"))
    updated_ms: float | None = Field(
        None, validation_alias=AliasPath("model_version", "last_updated_timestamp")
    )


class _Versions(replies.Document):
    model_versions: list[_Version] = Field(default_factory=list)


class _Aliased(replies.Document):
    model_version: _Version


class _Alias(replies.Document):
    alias: str


class _Registered(replies.Document):
    aliases: list[_Alias] = Field(
        default_factory=list, validation_alias=AliasPath("registered_model", "aliases")
    )


class _Named(replies.Document):
    name: str


class _Search(replies.Document):
    registered_models: list[_Named] = Field(default_factory=list)


class _Artifacts(replies.Document):
    artifact_uri: str


class _RunInfo(_Artifacts):
    experiment_id: str


class _Run(replies.Document):
    info: _RunInfo = Field(validation_alias=AliasPath("run", "info"))


class _LoggedInfo(_Artifacts, _Named):
    model_id: str
    status: str = "LOGGED_MODEL_READY"
    status_message: str = ""
    last_updated_timestamp_ms: float | None = None


class _Logged(replies.Document):
    info: _LoggedInfo


class _OneLogged(replies.Document):
    model: _Logged


class _AllLogged(replies.Document):
    models: list[_Logged] = Field(default_factory=list)


class _RunFile(replies.Document):
    path: str


class _RunFiles(replies.Document):
    files: list[_RunFile] = Field(default_factory=list)


class RunPath(NamedTuple):
    """The two places that a path in a run may mean."""

    artifacts: Resolved
    # Set if the path starts with the name of a model that the run logged.
    model: Resolved | None


def parse_name(url: Url) -> Name:
    text = url.reveal()
    prefix = _PREFIX.match(text)
    scheme, rest = ((prefix[1] or "models").lower(), text[prefix.end() :]) if prefix else ("", "")
    first, *parts = [part for part in rest.split("/") if part] or [""]
    model, _, alias = first.rpartition("@")
    if first and not {".", ".."} & {first, *parts}:
        if scheme == "mlflow-artifacts":
            return Name("artifacts", "", "", rest)
        if scheme == "runs":
            return Name("run", first, "", "/".join(parts))
        if _LOGGED_MODEL.fullmatch(first):
            return Name("logged", first, "", "/".join(parts))
        # A name may hold `@` too, which MLflow allows when a number follows.
        if parts and parts[0].isascii() and parts[0].isdigit():
            return Name("version", first, parts[0], "/".join(parts[1:]))
        if model and alias:
            return Name("alias", model, alias, "/".join(parts))
        if parts:
            return Name("stage", first, parts[0], "/".join(parts[1:]))
    raise BadConfig(
        f"{url} does not name a version of a model",
        "write it as models:/NAME/3, models:/NAME@ALIAS, models:/NAME/latest, models:/m-ID or runs:/ID/PATH.",
    )


def resolve(url: Url, context: Context) -> Resolved:
    name = parse_name(url)
    if name.kind == "artifacts":
        return Resolved(name.path, "", Url(f"mlflow-artifacts:/{name.path}"))
    in_registry = name.kind not in ("run", "logged") and client.REGISTRY in context.env
    server = client.connect(context, client.REGISTRY if in_registry else client.TRACKING)
    with contextlib.closing(server.transport):
        if name.kind == "run":
            return _in_run(server, name.subject, name.path)
        if name.kind == "logged":
            logged = server.ask(_OneLogged, f"mlflow/logged-models/{name.subject}", {}).model
            return _in_logged_model(server, logged.info, name.path)
        try:
            version = _version(server, name)
            query = {"name": name.subject, "version": version}
            root = server.ask(_Artifacts, "mlflow/model-versions/get-download-uri", query).artifact_uri
        except (NotFound, BadConfig) as error:  # An unknown alias or stage is HTTP 400.
            raise _explained(server, name) or error from None
        _require_registered(server, name.subject, version)
    _require_uploaded(context, root)
    return Resolved(name.subject, version, _below(root, name.path))


def _require_registered(server: Service, name: str, version: str) -> None:
    try:
        found = server.ask(_Registration, "mlflow/model-versions/get", {"name": name, "version": version})
    except (NotFound, Denied, BadConfig):
        return  # A gateway may let only some routes through.
    subject = f"version {version} of {name}"
    if found.status == "FAILED_REGISTRATION":
        detail = found.message and f": {replies.excerpt(found.message)}"
        raise Corrupt(
            f"MLflow says that registering {subject} failed ({found.status}{detail})",
            "register the model again, and name the new version.",
        )
    if found.status == "PENDING_REGISTRATION":
        raise _pending(server, found.updated_ms)(
            f"MLflow is still registering {subject} ({found.status})",
            "let the registration finish, or name another version.",
        )


def _require_uploaded(context: Context, location: str) -> None:
    """A version is READY even if the logged model whose files it names is not. Their path holds its id."""
    found = re.search(rf"/models/({_LOGGED_MODEL.pattern})/artifacts(/|$)", location)
    if not (found and client.TRACKING in context.env):
        return
    with contextlib.suppress(NotFound, Denied, BadConfig):
        server = client.connect(context)
        with contextlib.closing(server.transport):
            _require_ready(server, server.ask(_OneLogged, f"mlflow/logged-models/{found[1]}", {}).model.info)


def _version(server: Service, name: Name) -> str:
    if name.kind == "version":
        return name.selector
    query = {"name": name.subject}
    if name.kind == "alias":
        found = server.ask(_Aliased, "mlflow/registered-models/alias", query | {"alias": name.selector})
        return str(found.model_version.version)
    stages = {} if name.selector.lower() == "latest" else {"stages": name.selector}
    latest = server.ask(_Versions, "mlflow/registered-models/get-latest-versions", query | stages)
    if not latest.model_versions:
        raise NotFound(f"the model {name.subject} has no {name.selector} version", "register a version.")
    return str(max(version.version for version in latest.model_versions))


def _explained(server: Service, name: Name) -> NotFound | None:
    """Find which part of the name is unknown. Return None if the registry does not show that one is."""
    with contextlib.suppress(InitializerError):
        try:
            model = server.ask_once(_Registered, "mlflow/registered-models/get", {"name": name.subject})
        except NotFound:
            found = server.ask_once(
                _Search, "mlflow/registered-models/search", {"max_results": _MAX_SUGGESTED}
            )
            return unknown(
                "the registry", "model", name.subject, (model.name for model in found.registered_models)
            )
        existing = [alias.alias for alias in model.aliases]
        if name.kind == "stage" and name.selector in existing:
            fix = f"write it as models:/{name.subject}@{name.selector}."
            return NotFound(f"{name.selector} is an alias of {name.subject}, not a stage", fix)
        if name.kind != "alias":
            query = {"filter": f"name = {name.subject!r}", "max_results": _MAX_SUGGESTED}
            versions = server.ask_once(_Versions, "mlflow/model-versions/search", query).model_versions
            existing = [str(one.version) if name.kind == "version" else one.current_stage for one in versions]
        if name.selector not in existing and name.selector.lower() != "latest":
            return unknown(f"the model {name.subject}", name.kind, name.selector, existing)
    return None


def _in_run(server: Service, run_id: str, path: str) -> Resolved:
    artifacts, model = find_in_run(server, run_id, path)
    if model and _run_may_hold(server, artifacts, path):
        return artifacts._replace(location=Url(f"runs:/{run_id}/{path}"), merged=True)
    return model or artifacts


def _run_may_hold(server: Service, artifacts: Resolved, path: str) -> bool:
    """Whether the run has files of its own at this path, beside those of its logged model."""
    query = {"run_id": artifacts.version, "path": path.rpartition("/")[0]}
    try:
        files = server.ask_once(_RunFiles, "mlflow/artifacts/list", query).files
    except InitializerError:
        # A server that does not proxy artifacts often has no credentials for their store.
        from initializer.sources.registries.mlflow_run import holds_files

        return holds_files(artifacts, server.context)
    return any(file.path.rstrip("/") == path for file in files)


def find_in_run(server: Service, run_id: str, path: str) -> RunPath:
    """From version 3, MLflow keeps a run's models apart from its other artifacts, under the same names."""
    run = server.ask(_Run, "mlflow/runs/get", {"run_id": run_id}).info
    model, _, rest = path.partition("/")
    logged = None
    # MLflow allows no quote in a model's name, and version 2 has no such search.
    if model and not {"'", '"'} & set(model):
        search = {
            "experiment_ids": [run.experiment_id],
            "filter": f"name = '{model}' AND source_run_id = '{run_id}'",
            "max_results": 1,
        }
        with contextlib.suppress(NotFound, BadConfig, Denied):
            if found := server.ask(_AllLogged, "mlflow/logged-models/search", search, post=True).models:
                logged = _in_logged_model(server, found[0].info, rest)
    return RunPath(Resolved(path or run_id, run_id, _below(run.artifact_uri, path)), logged)


def _in_logged_model(server: Service, model: _LoggedInfo, path: str) -> Resolved:
    _require_ready(server, model)
    return Resolved(model.name, model.model_id, _below(model.artifact_uri, path))


def _require_ready(server: Service, model: _LoggedInfo) -> None:
    finalize = f"mlflow.finalize_logged_model({model.model_id!r}, 'READY')"
    if model.status == "LOGGED_MODEL_UPLOAD_FAILED":
        detail = model.status_message and f": {replies.excerpt(model.status_message)}"
        raise Corrupt(
            f"MLflow says that the upload of the model {model.model_id} failed ({model.status}{detail})",
            f"log the model again, or call {finalize} if its files are whole.",
        )
    if model.status == "LOGGED_MODEL_PENDING":
        raise _pending(server, model.last_updated_timestamp_ms)(
            f"MLflow says that the upload of the model {model.model_id} has not ended ({model.status})",
            f"let it finish, or call {finalize} if its files are whole.",
        )


def _pending(server: Service, updated_ms: float | None) -> type[SourceChanged]:
    """The error for a pending upload: one that the run waits out, unless the upload seems abandoned."""
    is_old = updated_ms is not None and time.time() - updated_ms / 1000 > _MAX_PENDING_SECONDS
    return SourceChanged if is_old and not server.context.settings.wait else UploadInProgress


def _below(root: str, path: str) -> Url:
    # To MLflow, an hdfs:// URI starts with the name node. To us, as to KServe, all of it is a path.
    root = re.sub("^hdfs://[^/]*", "hdfs://", root)
    if not path:
        return Url(root)
    if root.startswith(("http://", "https://")):
        path = quote(path, errors="replace")
    # A query may hold a signature or a version, and stays at the end.
    address, mark, query = root.partition("?")
    return Url(f"{address.rstrip('/')}/{path}{mark}{query}")
