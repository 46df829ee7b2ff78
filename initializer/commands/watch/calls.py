"""The requests that make each kind of server load what has changed."""

import os
from collections import defaultdict
from typing import NamedTuple
from urllib.parse import quote

from initializer.core import paths
from initializer.core.manifest import Manifest

_ADAPTER_CONFIG = "adapter_config.json"


class Call(NamedTuple):
    # Below the server's base URL.
    path: str
    body: dict[str, object]
    # The server answers with an error if it never had this model, which is just as good.
    unloads: bool = False


def plain_call(new: Manifest, old: Manifest | None, dest: str) -> Call:
    body = {"digest": new.digest, "previous_digest": old and old.digest, "revision": new.revision}
    return Call("", {**body, "source": new.sources[0].name or new.sources[0].uri, "destination": dest})


def server_calls(
    server: str, new: Manifest, old: Manifest | None, dest: str, name: str | None
) -> dict[str, Call]:
    """By model name: a load for each model whose files changed, and an unload for each that is gone."""
    default = name or os.path.basename(dest)
    now, before = _folders(server, new, default), _folders(server, old, default) if old else {}
    files_now, files_before = _files_by_folder(new), _files_by_folder(old) if old else {}
    changed = {
        m: folder for m, folder in now.items() if files_now[folder] != files_before.get(before.get(m, "/"))
    }
    gone = sorted(before.keys() - now.keys())
    if server == "vllm":
        return {m: Call("/v1/unload_lora_adapter", {"lora_name": m}, unloads=True) for m in gone} | {
            m: Call(
                "/v1/load_lora_adapter",
                {"lora_name": m, "lora_path": paths.join(dest, folder), "load_inplace": True},
            )
            for m, folder in changed.items()
        }
    return {
        m: Call(
            f"/v2/repository/models/{quote(m, safe='')}/{'unload' if m in gone else 'load'}",
            {},
            unloads=m in gone,
        )
        for m in (*gone, *changed)
    }


def _folders(server: str, manifest: Manifest, default_name: str) -> dict[str, str]:
    """Return each model's folder by its name. "" is DEST itself."""
    if server == "vllm":
        configs = (file.path.rpartition("/") for file in manifest.files)
        return {
            os.path.basename(folder) or default_name: folder
            for folder, _, name in configs
            if name == _ADAPTER_CONFIG
        }
    folders: dict[str, str] = {}
    for model in manifest.layout.models:
        # MLServer's versions of one name lie in several folders, and one call loads them all.
        folder = "" if model.path == "." or model.name in folders else model.path
        folders[model.name] = folder
    return folders or {default_name: ""}


def _files_by_folder(manifest: Manifest) -> dict[str, set[tuple[str, str]]]:
    """A file counts for itself, and for each folder above it."""
    found: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for file in manifest.files:
        for folder in (file.path, *paths.parents(file.path), ""):
            found[folder].add((file.path, file.sha256))
    return found
