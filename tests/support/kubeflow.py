"""A stand-in for Kubeflow's Model Registry, as a FaultProxy's upstream. Its own client is the judge of it."""

import json
import re
from typing import Any

from tests.support.hubs import json_reply
from tests.support.wire import Reply, Request

_PARENTS = {"versions": "registeredModelId", "artifacts": "modelVersionId"}


class KubeflowRegistry:
    def __init__(self, api_version: str = "v1alpha3", token: str | None = None) -> None:
        self._root = f"/api/model_registry/{api_version}/"
        self._token = token
        self._records: list[tuple[str, dict[str, Any]]] = []

    def add(self, kind: str, **fields: object) -> dict[str, Any]:
        number = str(len(self._records) + 1)
        record = {"id": number, "createTimeSinceEpoch": number, "lastUpdateTimeSinceEpoch": number, **fields}
        self._records.append((kind, record))
        return record

    def register(self, name: str, version: str, uri: str) -> str:
        """Add a version with one model artifact, and return the version's id."""
        model = next(iter(self._find("registered_models", name=name)), None) or self.add(
            "registered_models", name=name
        )
        version_id = self.add("versions", name=version, registeredModelId=model["id"])["id"]
        self.add("artifacts", name=name, uri=uri, artifactType="model-artifact", modelVersionId=version_id)
        return version_id

    def _find(self, kind: str, **fields: object) -> list[dict[str, Any]]:
        return [
            record for other, record in self._records if other == kind and fields.items() <= record.items()
        ]

    def __call__(self, request: Request) -> Reply:
        if self._token and request.headers.get("authorization") != f"Bearer {self._token}":
            return json_reply({"code": "401", "message": "Unauthorized"}, 401)
        path, query = request.path.removeprefix(self._root), request.query
        if path == "registered_model":
            found = self._find("registered_models", name=query.get("name"))
        elif path == "model_version":
            found = self._find(
                "versions", name=query.get("name"), registeredModelId=query.get("parentResourceId")
            )
        elif path == "model_artifact":
            found = self._find(
                "artifacts", name=query.get("name"), modelVersionId=query.get("parentResourceId")
            )
        elif path == "model_versions":
            return self._collection(request, "versions", {})
        elif match := re.fullmatch(r"(?:\w+/(\d+)/)?(registered_models|versions|artifacts)", path):
            return self._collection(request, match[2], {_PARENTS[match[2]]: match[1]} if match[1] else {})
        else:
            return Reply(404, {}, b"404 page not found")
        return json_reply(found[0]) if found else json_reply({"code": "", "message": "not found"}, 404)

    def _collection(self, request: Request, kind: str, parent: dict[str, str]) -> Reply:
        if request.method == "POST":
            return json_reply(self.add(kind, **json.loads(request.body) | parent), 201)
        items = self._find(kind, **parent)[:: -1 if request.query.get("sortOrder") == "DESC" else 1]
        items = items[: int(request.query.get("pageSize", 100))]
        return json_reply({"items": items, "size": len(items), "pageSize": len(items), "nextPageToken": ""})
