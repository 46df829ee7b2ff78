"""The requests that make each kind of server load and unload a model."""

import hashlib
import os
import secrets
from collections import defaultdict
from typing import NamedTuple
from urllib.parse import quote

from initializer.core import paths
from initializer.core.manifest import Manifest

_ADAPTER_CONFIG = "adapter_config.json"
_PATH_BITS = 32


class Call(NamedTuple):
    # Below the server's base URL.
    path: str
    body: dict[str, object]


class Model(NamedTuple):
    """What a server loads under one name."""

    # Relative to DEST. "" is DEST itself.
    directory: str
    # Changes when any of its files does.
    digest: str


def plain_call(manifest: Manifest, previous_digest: str | None, dest: str) -> Call:
    body = {"digest": manifest.digest, "previous_digest": previous_digest, "revision": manifest.revision}
    source = manifest.sources[0]
    return Call("", {**body, "source": source.name or source.uri, "destination": dest})


def load_call(server: str, name: str, location: str) -> Call:
    if server == "vllm":
        body = {"lora_name": name, "lora_path": _spelled_anew(location), "load_inplace": True}
        return Call("/v1/load_lora_adapter", body)
    return Call(f"/v2/repository/models/{quote(name, safe='')}/load", {})


def unload_call(server: str, name: str) -> Call:
    if server == "vllm":
        return Call("/v1/unload_lora_adapter", {"lora_name": name})
    return Call(f"/v2/repository/models/{quote(name, safe='')}/unload", {})


def _spelled_anew(directory: str) -> str:
    """Another path to the same directory, made with a random run of `/.` and `//`.

    vLLM keys its prefix cache by an adapter's name and the text of its path, so a reload from the same text
    would reuse blocks that the old weights computed. The run is not derived from the weights: requests that
    span a reload fill the old key with the new weights' blocks, which a rollback would then find.
    """
    return directory + "".join(secrets.choice(("/.", "//")) for _ in range(_PATH_BITS))


def models_in(server: str, manifest: Manifest, default_name: str) -> dict[str, Model]:
    """The models that this server finds in DEST, by name."""
    directories = _directories(server, manifest, default_name)
    wanted, digests = set(directories.values()), defaultdict[str, "hashlib._Hash"](hashlib.sha256)
    for file in manifest.files:
        for directory in wanted.intersection((file.path, *paths.parents(file.path), "")):
            digests[directory].update(f"{file.sha256}  {file.path}\0".encode())
    return {name: Model(path, digests[path].hexdigest()) for name, path in directories.items()}


def _directories(server: str, manifest: Manifest, default_name: str) -> dict[str, str]:
    """Return each model's directory by its name. "" is DEST itself."""
    if server == "vllm":
        configs = (file.path.rpartition("/") for file in manifest.files)
        return {
            os.path.basename(directory) or default_name: directory
            for directory, _, name in configs
            if name == _ADAPTER_CONFIG
        }
    directories: dict[str, str] = {}
    for model in manifest.layout.models:
        # MLServer's versions of one name lie in several directories, and one call loads them all.
        directory = "" if model.path == "." or model.name in directories else model.path
        directories[model.name] = directory
    return directories or {default_name: ""}
