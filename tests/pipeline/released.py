"""Writes releases as docs/manifest.md describes them, so that the reader is tested apart from `push`."""

import hashlib
import json

from tests.support.samples import digests

POINTER = ".model-release"


def hex_of(files):
    hashes = digests(files)
    return hashlib.sha256("".join(f"{hashes[p]}  {p}\0" for p in sorted(files)).encode()).hexdigest()


def digest_of(files):
    return f"sha256:{hex_of(files)}"


def lock_of(files, *, executable=(), directories=()):
    records = [
        {
            "path": path,
            "size": len(files[path]),
            "sha256": sha256,
            "key": "",
            "executable": path in executable,
        }
        for path, sha256 in digests(files).items()
    ]
    source = {"uri": "", "digest": digest_of(files), "directories": list(directories)}
    return {"schema_version": 1, "generator": "", "sources": [source], "files": records}


def pointer_to(files):
    return {POINTER: json.dumps({"schema_version": 1, "release": hex_of(files)}).encode()}


def stored(files, **extras):
    """A release's objects, by their paths below the prefix."""
    objects = {f"releases/{hex_of(files)}/{path}": content for path, content in files.items()}
    return objects | {f"locks/{hex_of(files)}.json": json.dumps(lock_of(files, **extras)).encode()}


def current(files, **extras):
    return stored(files, **extras) | pointer_to(files)
