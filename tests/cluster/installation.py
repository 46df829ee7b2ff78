"""Installs k8s/auto as an operator would: edit settings.yaml, list components, and apply."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import yaml

from tests.cluster import stock
from tests.cluster.apiserver import Cluster
from tests.cluster.manifests import K8S
from tests.support import tools

_MARK = "test.example/installation"


class Installer:
    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._folder = cluster, folder
        self._current: object = None
        self._count = 0

    def install(self, components: Sequence[str] = (), **settings: str) -> None:
        """Returns once the API server uses it, in place of the installation before."""
        if self._current == (components, settings):
            return
        self._count += 1
        base = shutil.copytree(K8S, self._folder / str(self._count)) / "auto"
        values = yaml.safe_load((base / "settings.yaml").read_text())
        values["data"] |= {name.replace("_", "-"): value for name, value in settings.items()}
        (base / "settings.yaml").write_text(yaml.safe_dump(values))
        text = (base / "kustomization.yaml").read_text()
        for line in ("components:", *(f"  - ../components/{name}" for name in components)):
            assert f"# {line}\n" in text
            text = text.replace(f"# {line}\n", f"{line}\n")
        (base / "kustomization.yaml").write_text(text + self._marking_patch())
        self._cluster.kubectl("apply", "--warnings-as-errors", "--kustomize", base)
        tools.wait_until(lambda: self._mark_in_force() == str(self._count), "the policy to take effect")
        self._current = (components, settings)

    def remove(self) -> None:
        if self._current:
            self._cluster.kubectl("delete", "--kustomize", self._folder / str(self._count) / "auto")
            tools.wait_until(lambda: self._mark_in_force() is None, "the policy to be gone")
            self._current = None

    def _marking_patch(self) -> str:
        """A policy takes effect a moment after it is stored, so each installation marks a probe pod."""
        patch = (
            f'JSONPatch{{op: "add", path: "/metadata/annotations", value: {{"{_MARK}": "{self._count}"}}}}'
        )
        expression = f'object.metadata.?name.orValue("") == "probe" ? [{patch}] : []'
        mutation = {"patchType": "JSONPatch", "jsonPatch": {"expression": expression}}
        operations = yaml.safe_dump([{"op": "add", "path": "/spec/mutations/-", "value": mutation}])
        return yaml.safe_dump(
            {"patches": [{"target": {"kind": "MutatingAdmissionPolicy"}, "patch": operations}]}
        )

    def _mark_in_force(self) -> str | None:
        probe = stock.seldon(stock.mlserver_node("node", "s3://models/m"))
        probe["metadata"]["name"] = "probe"
        return self._cluster.admit(probe)["metadata"].get("annotations", {}).get(_MARK)
