"""A stand-in for the parts of MLflow that quick tests need, as a FaultProxy's upstream.

The tests under the `servers` marker cover the same ground on a real server.
"""

import hashlib
import itertools
import json
from collections.abc import Mapping
from urllib.parse import quote

from tests.support.hubs import file_reply, json_reply, own_address
from tests.support.wire import Reply, Request

TOKEN = "mlflow-token-7c41d2"
RUN = "5e" * 16
RUN_FOLDER = f"1/{RUN}/artifacts"


def is_read(request: Request) -> bool:
    """A request for a file's content, other than the first byte that a listing asks for."""
    is_file = "/mlflow-artifacts/artifacts/" in request.path or request.path.startswith("/store/")
    return is_file and request.headers.get("range") != "bytes=0-0"


def _error(status: int, message: str) -> Reply:
    return json_reply({"error_code": "RESOURCE_DOES_NOT_EXIST", "message": message}, status)


class MlflowStandIn:
    def __init__(self, *, signs_links: bool = False, copies: bool = False) -> None:
        """With `copies`, each reply has a new ETag, as from a real server whose artifacts are in a bucket."""
        self.files: dict[str, bytes] = {}
        self.versions: dict[tuple[str, str], str] = {}
        self.aliases: dict[tuple[str, str], str] = {}
        # Of a version, by its name and number, where it is not READY.
        self.statuses: dict[tuple[str, str], str] = {}
        # By id. All belong to the run RUN, and the last of a name is its newest.
        self.logged: dict[str, dict[str, str]] = {}
        self.run_location = f"mlflow-artifacts:/{RUN_FOLDER}"
        self.authorization: str | None = f"Bearer {TOKEN}"
        # Where signed links lead; by default to this server.
        self.store: str | None = None
        self.signature = "signed-0"
        self._signs_links = signs_links
        self._copies = itertools.count() if copies else None

    def env(self, endpoint: str) -> dict[str, str]:
        return {"MLFLOW_TRACKING_URI": endpoint, "MLFLOW_TRACKING_TOKEN": TOKEN}

    def put(self, folder: str, files: Mapping[str, bytes]) -> str:
        others = {key: data for key, data in self.files.items() if not key.startswith(f"{folder}/")}
        self.files = others | {f"{folder}/{path}": data for path, data in files.items()}
        return f"mlflow-artifacts:/{folder}"

    def register(self, name: str, location: str) -> str:
        version = str(1 + sum(model == name for model, _ in self.versions))
        self.versions[name, version] = location
        return version

    def log(
        self, name: str, files: Mapping[str, bytes], status: str = "LOGGED_MODEL_READY"
    ) -> dict[str, str]:
        model_id = f"m-{len(self.logged):032x}"
        location = self.put(f"1/models/{model_id}/artifacts", files)
        self.logged[model_id] = {
            "model_id": model_id,
            "name": name,
            "artifact_uri": location,
            "status": status,
        }
        return self.logged[model_id]

    def __call__(self, request: Request) -> Reply:
        if request.path.startswith("/store/"):
            if request.query.get("Signature") != self.signature:
                return Reply(403)
            return self._file(request, request.path.removeprefix("/store/"), "")
        if self.authorization and request.headers.get("authorization") != self.authorization:
            return Reply(401, {}, b"You are not authenticated.")
        service, _, rest = request.path.partition("/api/2.0/")[2].partition("/")
        if service == "mlflow":
            return self._tracking(rest, request) or self._registry(rest, request.query)
        route, _, key = rest.partition("/")
        if route == "presigned":
            if not self._signs_links or key not in self.files:
                return _error(404 if self._signs_links else 501, "no link")
            link = f"{self.store or own_address(request)}/store/{quote(key)}?Signature={self.signature}"
            return json_reply({"url": link, "headers": {}, "file_size": len(self.files[key])})
        if not key:
            return self._listing(request.query.get("path", ""))
        if any(other.startswith(f"{key}/") for other in self.files):
            return Reply(200)
        return self._file(request, key, f"-{next(self._copies)}" if self._copies else "")

    def _file(self, request: Request, key: str, copy: str) -> Reply:
        if key not in self.files:
            return _error(404, f"No such artifact: {key}")
        reply = file_reply(request, self.files[key])
        reply.headers["etag"] = f'"{hashlib.sha1(self.files[key]).hexdigest()}{copy}"'
        return reply

    def _listing(self, folder: str) -> Reply:
        prefix, nodes = f"{folder}/" if folder else "", {}
        for key, data in self.files.items():
            if key.startswith(prefix):
                name, below, _ = key[len(prefix) :].partition("/")
                nodes[name] = {"path": name, "is_dir": bool(below)} | (
                    {} if below or not data else {"file_size": len(data)}
                )
        return json_reply({"files": list(nodes.values())} if nodes else {})

    def _tracking(self, route: str, request: Request) -> Reply | None:
        if route == "runs/get":
            return json_reply({"run": {"info": {"experiment_id": "1", "artifact_uri": self.run_location}}})
        if route == "logged-models/search":
            wanted = json.loads(request.body)["filter"]
            found = [info for info in self.logged.values() if f"name = '{info['name']}'" in wanted]
            return json_reply({"models": [{"info": info} for info in found[-1:]]})
        if route.startswith("logged-models/"):
            info = self.logged.get(route.partition("/")[2])
            return json_reply({"model": {"info": info}}) if info else _error(404, "no logged model")
        if route == "artifacts/list":
            folder = request.query.get("path", "")
            nodes = json.loads(self._listing(f"{RUN_FOLDER}/{folder}".rstrip("/")).body).get("files", [])
            return json_reply({"files": [n | {"path": f"{folder}/{n['path']}".lstrip("/")} for n in nodes]})
        return None

    def _registry(self, route: str, query: Mapping[str, str]) -> Reply:
        name = query.get("name")
        if route == "registered-models/search":
            return json_reply({"registered_models": [{"name": model} for model, _ in self.versions]})
        if not any(model == name for model, _ in self.versions):
            return _error(404, f"Registered Model with name={name} not found")
        if route == "registered-models/get":
            aliases = [{"alias": alias} for model, alias in self.aliases if model == name]
            return json_reply({"registered_model": {"name": name, "aliases": aliases}})
        if route == "registered-models/alias":
            version = self.aliases.get((name, query["alias"]))
            return json_reply({"model_version": {"version": version}}) if version else _error(400, "no alias")
        location = self.versions.get((name, query.get("version")))
        if route == "model-versions/get" and location is not None:
            status = self.statuses.get((name, query["version"]), "READY")
            return json_reply({"model_version": {"version": query["version"], "status": status}})
        return _error(404, "no version") if location is None else json_reply({"artifact_uri": location})
