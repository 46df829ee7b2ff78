"""What the tests of every server share."""

import json
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pytest

from tests.servers import environments
from tests.support import tools
from tests.support.command import MANIFEST, Result, run, tree
from tests.support.minio import Bucket

PROGRAMS = Path(__file__).parent / "programs"
# The first of scikit-learn's digits is a 0 and the eighth a 7; `train.py` saves both as inputs.json.
DIGITS = [0, 7]

_DOWNLOAD = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], local_dir=".", allow_patterns=sys.argv[2:])
"""
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url: str, body: object) -> Any:
    """The reply's JSON, whatever its status, or its text if it is not JSON."""
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with _DIRECT.open(request, timeout=120) as reply:
            text = reply.read().decode()
    except urllib.error.HTTPError as error:
        text = error.read().decode()
    try:
        return json.loads(text)
    except ValueError:
        return text


def infer(url: str, rows: list[list[float]], **parameters: str) -> Any:
    """The first output by the Open Inference Protocol, or the server's error."""
    data = [value for row in rows for value in row]
    tensor = {"name": "x", "shape": [len(rows), len(rows[0])], "datatype": "FP64", "data": data}
    reply = post(f"{url}/infer", {"inputs": [tensor], "parameters": parameters})
    return reply["outputs"][0]["data"] if "outputs" in reply else reply["error"]


def from_the_hub(repository: str, *names: str) -> Path:
    """A directory with these files of a model on huggingface.co."""
    command = (environments.onnxruntime() / "bin/python", "-c", _DOWNLOAD, repository, *names)
    return tools.cached([repository, *names], lambda to: tools.call(*command, cwd=to))


def fetch(bucket: Bucket, files: Mapping[str, bytes], dest: Path, *options: str, path: str = "") -> Result:
    """Through MinIO. The manifest is left in place, so each server that then works is undisturbed by it."""
    bucket.put(files)
    result = run(bucket.uri(path), dest, *options, env=bucket.env()).ok()
    assert (dest / MANIFEST).is_file()
    return result


def failure_of(start: Callable[[], AbstractContextManager[tools.Server]], log: Path) -> str:
    """The log of a server that must exit without becoming ready."""
    with pytest.raises(ChildProcessError), start():
        pass
    return log.read_text(errors="replace")


def trained(python: Path, folder: Path, *kinds: str) -> dict[str, bytes]:
    """What `train.py` saves, with the libraries of the server that will load it."""
    tools.call(python, PROGRAMS / "train.py", *kinds, cwd=folder)
    return tree(folder)
