"""OpenVINO's runtime reads the file that its Model Server would choose. The server is on no registry."""

import json
from pathlib import Path

import pytest

from tests.layout.examining import examined
from tests.layout.formats import libraries
from tests.layout.servers.test_ovms import ARRANGED, REFUSED, SERVED
from tests.support import tools
from tests.support.command import write_tree

pytestmark = pytest.mark.servers

SUFFIXES = ((".xml", ".bin"), (".onnx",), (".pdmodel", ".pdiparams"), (".pb",), (".tflite",))


def tried_by_the_server(top: Path) -> list[Path]:
    """The path that it reads in each version, restated from its source."""
    paths = []
    for version in (path for path in top.iterdir() if path.name.isdigit() and int(path.name)):
        found = ([next(version.glob(f"*{suffix}"), None) for suffix in suffixes] for suffixes in SUFFIXES)
        if path := next((files[0] for files in found if all(files)), None):
            paths.append(version if path.name == "saved_model.pb" else path)
    return paths


def test_what_we_publish_loads_and_what_we_refuse_or_move_does_not(tmp_path):
    loading = [examined(files, "ovms").files for files, _ in (*SERVED, *ARRANGED)]
    failing = [files for files, _ in (*REFUSED, *ARRANGED)]
    trees = [write_tree(tmp_path / str(number), files) for number, files in enumerate((*loading, *failing))]
    paths = [path for top in trees for path in tried_by_the_server(top)]
    command = (libraries.python(), libraries.PROGRAMS / "load_samples.py", "openvino", *paths)
    loads = dict(zip(paths, json.loads(tools.call(*command, env=libraries.QUIET)), strict=True))
    served = [any(loads[path] for path in tried_by_the_server(top)) for top in trees]
    assert served == [True] * len(loading) + [False] * len(failing)
