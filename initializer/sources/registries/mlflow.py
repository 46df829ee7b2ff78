"""Resolves MLflow's `models:/` and `runs:/` names, which may also be spelt `mlflow://`."""

import contextlib
import re
from typing import NamedTuple
from urllib.parse import quote

from pydantic import AliasPath, Field

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound
from initializer.core.log import log
from initializer.core.urls import Url
from initializer.sources import replies
from initializer.sources.base import Context
from initializer.sources.registries import Resolved, mlflow_connection
from initializer.sources.registries.service import Service, unknown

_PREFIX = re.compile(r"(?:mlflow:/+)?(models|runs|mlflow-artifacts):?/|mlflow:/", re.I)
_LOGGED_MODEL = re.compile("m-[0-9a-f]{32}")
_MOST_SUGGESTED = 1000


class Name(NamedTuple):
    kind: str
    # A registered model's name, or the id of a run or a logged model.
    subject: str
    # A number, an alias, a stage or "latest".
    selector: str
    # A file or a folder within it.
    path: str


class _Version(replies.Document):
    version: int
    current_stage: str = "None"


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


class _Logged(replies.Document):
    info: _LoggedInfo


class _OneLogged(replies.Document):
    model: _Logged


class _AllLogged(replies.Document):
    models: list[_Logged] = Field(default_factory=list)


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
    in_registry = name.kind not in ("run", "logged") and mlflow_connection.REGISTRY in context.env
    server = mlflow_connection.connect(
        context, mlflow_connection.REGISTRY if in_registry else mlflow_connection.TRACKING
    )
    with contextlib.closing(server.transport):
        if name.kind == "run":
            return _in_run(server, name.subject, name.path)
        if name.kind == "logged":
            logged = server.ask(_OneLogged, f"mlflow/logged-models/{name.subject}", {}).model
            return _in_logged_model(logged.info, name.path)
        try:
            version = _version(server, name)
            query = {"name": name.subject, "version": version}
            root = server.ask(_Artifacts, "mlflow/model-versions/get-download-uri", query).artifact_uri
        except (NotFound, BadConfig) as error:  # An unknown alias or stage is HTTP 400.
            raise _explained(server, name) or error from None
        return Resolved(name.subject, version, _below(root, name.path))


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
                _Search, "mlflow/registered-models/search", {"max_results": _MOST_SUGGESTED}
            )
            return unknown(
                "the registry", "model", name.subject, (model.name for model in found.registered_models)
            )
        existing = [alias.alias for alias in model.aliases]
        if name.kind == "stage" and name.selector in existing:
            fix = f"write it as models:/{name.subject}@{name.selector}."
            return NotFound(f"{name.selector} is an alias of {name.subject}, not a stage", fix)
        if name.kind != "alias":
            query = {"filter": f"name = {name.subject!r}", "max_results": _MOST_SUGGESTED}
            versions = server.ask_once(_Versions, "mlflow/model-versions/search", query).model_versions
            existing = [str(one.version) if name.kind == "version" else one.current_stage for one in versions]
        if name.selector not in existing and name.selector.lower() != "latest":
            return unknown(f"the model {name.subject}", name.kind, name.selector, existing)
    return None


def _in_run(server: Service, run_id: str, path: str) -> Resolved:
    """From version 3, MLflow keeps a run's models apart from its other artifacts, under the same names."""
    run = server.ask(_Run, "mlflow/runs/get", {"run_id": run_id}).info
    model, _, rest = path.partition("/")
    # MLflow allows no quote in a model's name, and version 2 has no such search.
    if model and not {"'", '"'} & set(model):
        search = {
            "experiment_ids": [run.experiment_id],
            "filter": f"name = '{model}' AND source_run_id = '{run_id}'",
            "max_results": 1,
        }
        with contextlib.suppress(NotFound, BadConfig, Denied):
            if found := server.ask(_AllLogged, "mlflow/logged-models/search", search, post=True).models:
                return _in_logged_model(found[0].info, rest)
    return Resolved(path or run_id, run_id, _below(run.artifact_uri, path))


def _in_logged_model(model: _LoggedInfo, path: str) -> Resolved:
    if model.status != "LOGGED_MODEL_READY":
        log.warning("the model %s may be incomplete: its status is %s", model.model_id, model.status)
    return Resolved(model.name, model.model_id, _below(model.artifact_uri, path))


def _below(root: str, path: str) -> Url:
    # To MLflow, an hdfs:// URI starts with the name node. To us, as to KServe, all of it is a path.
    root = re.sub("^hdfs://[^/]*", "hdfs://", root)
    if root.startswith(("http://", "https://")):
        path = quote(path, errors="replace")
    return Url(f"{root.rstrip('/')}/{path}" if path else root)
