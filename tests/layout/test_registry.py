"""A new server is one module and one row, and no code outside servers/ knows a server's name."""

import ast
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from initializer.core.settings import Settings
from initializer.servers import registry
from tests.support.command import Exit, manifest, run, start, tree, write_tree
from tests.support.model_server import ModelServer
from tests.support.tools import ROOT, wait_until

PACKAGE = Path(ROOT, "initializer")
TOY_MODULE = '''
"""A server that opens weights.json, and reloads on POST /reload/NAME."""

from initializer.layout.arrange import at_most_one
from initializer.layout.report import report_missing
from initializer.servers.base import ReloadRequest, ReloadRequests, Server


class _Requests(ReloadRequests):
    def load(self, name, directory):
        return ReloadRequest(f"/reload/{name}", {"directory": directory})


class Toy(Server):
    reload_requests = _Requests()

    def check(self, editor, report):
        if "weights.json" in editor.files:
            report.opens("weights.json", "json")
        else:
            report_missing(editor, report, "", "weights.json")

    def arrange(self, editor):
        if path := at_most_one([path for path in editor.files if path.endswith(".json")], "JSON files"):
            editor.move({path: "weights.json"}, "the toy opens this name")
'''
TOY_ROW = """
    ServerSpec("toy", "toy:Toy", (), aliases=("toyserver",), launch=LaunchSpec("toy", {"--weights": ""})),"""
WEIGHTS = b'{"slope": 2}'


@pytest.fixture(scope="module")
def with_toy(tmp_path_factory):
    """The variables that make the command run from a copy of the package, with the toy added to it."""
    top = tmp_path_factory.mktemp("toy")
    servers = shutil.copytree(PACKAGE, top / "initializer") / "servers"
    (servers / "toy.py").write_text(TOY_MODULE)
    before, table, after = (servers / "registry.py").read_text().partition("\nSERVERS = (")
    (servers / "registry.py").write_text(before + table + TOY_ROW + after)
    return {"PYTHONPATH": top}


def test_a_new_server_is_listed_in_the_help(with_toy):
    run("--help", env=with_toy).ok("toy, ")


def test_a_model_is_arranged_for_a_new_server(with_toy, tmp_path, dest):
    source = write_tree(tmp_path / "source", {"export/line.json": WEIGHTS})
    run(source, dest, "--server", "toyserver", env=with_toy).ok()
    assert tree(dest) == {"weights.json": WEIGHTS}
    assert manifest(dest)["layout"]["server"] == "toy"


@pytest.mark.parametrize(
    ("files", "phrase"),
    [({"notes.txt": b"no model"}, "has no weights.json"), ({"weights.json": WEIGHTS[:-3]}, "weights.json")],
)
def test_a_model_that_a_new_server_cannot_load_is_refused(with_toy, tmp_path, dest, files, phrase):
    source = write_tree(tmp_path / "source", files)
    run(source, dest, "--server", "toy", env=with_toy).fails(Exit.BAD_LAYOUT, phrase).left_unpublished(dest)


@pytest.mark.parametrize(("is_given_dest", "published"), [(True, "weights.json"), (False, "line.json")])
def test_discovery_reads_a_new_servers_arguments(with_toy, tmp_path, dest, is_given_dest, published):
    pod = {
        "STORAGE_IMAGE_TABLE": 'toy = { server = "toy" }',
        "STORAGE_SERVER_IMAGE": "example/toy:1",
        "STORAGE_SERVER_ARGS": f"toy\n--weights={dest if is_given_dest else '/elsewhere'}",
    }
    run(write_tree(tmp_path / "source", {"line.json": WEIGHTS}), dest, env=with_toy | pod).ok()
    assert tree(dest) == {published: WEIGHTS}


def test_watch_reloads_a_new_server(with_toy, bucket, dest):
    bucket.put({"line.json": WEIGHTS}, "m")
    options = ("--server", "toy", "--model-name", "line", "--interval", "0.1", "--settle", "0")
    env = with_toy | bucket.env()
    with (
        ModelServer(dest) as server,
        start("watch", bucket.uri("m/"), dest, *options, "--notify", server.url, env=env),
    ):
        wait_until(lambda: server.loaded == {"": {"weights.json": WEIGHTS}}, "the first load")
        bucket.put({"line.json": b'{"slope": 3}'}, "m")
        wait_until(lambda: server.loaded == {"": {"weights.json": b'{"slope": 3}'}}, "the reload")
    assert {request.path for request in server.posts()} == {"/reload/line"}
    assert json.loads(server.posts()[-1].body) == {"directory": str(dest)}


@pytest.mark.parametrize("spec", registry.SERVERS, ids=registry.NAMES)
def test_each_row_names_a_class_and_options_that_exist(spec):
    assert spec.load().check.__qualname__ != "Server.check"
    assert all(registry.find(name) is spec for name in (spec.name, *spec.aliases))
    options = (*spec.options, *spec.launch.option_flags, *spec.launch.option_variables)
    assert all(getattr(Settings(), option) is None for option in options)
    assert bool(spec.launch.port) == bool(spec.load().reload_requests)


SERVER_NAMES = {name for spec in registry.SERVERS for name in (spec.name, *spec.aliases)}
# These also name a format, a source or a Python package.
HOMONYMS = {"huggingface", "mlflow", "openvino", "torchserve", "transformers", "triton"}
SHARED_MODULES = {f"initializer.servers.{name}" for name in ("base", "check", "fitting", "registry")}


def uses_of_a_server(source: str) -> Iterator[int]:
    """Yield the lines that hold a server's name as a string, or that import one server's module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and node.value in SERVER_NAMES - HOMONYMS:
            yield node.lineno
        elif isinstance(node, ast.Compare | ast.Assign | ast.AnnAssign | ast.keyword | ast.Match):
            inner = list(ast.walk(node))
            strings = {one.value for one in inner if isinstance(one, ast.Constant)}
            names = [getattr(one, key, None) or "" for one in inner for key in ("id", "attr", "arg")]
            if strings & HOMONYMS and any("server" in name.lower() for name in names):
                yield node.lineno
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            modules = {".".join((prefix + alias.name).split(".")[:3]) for alias in node.names}
            if any(module.startswith("initializer.servers.") for module in modules - SHARED_MODULES):
                yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        'if name == "vllm": ...',
        'if settings.server in ("triton", "mlflow"): ...',
        'RELOADING_SERVERS = ["triton"]',
        "from initializer.servers import triton",
        "from initializer.servers.huggingface.vllm import Vllm",
    ],
)
def test_a_use_of_a_server_is_noticed(source):
    assert list(uses_of_a_server(source))


def test_no_module_outside_servers_names_a_server():
    outside = (path for path in PACKAGE.rglob("*.py") if PACKAGE / "servers" not in path.parents)
    assert [f"{path}:{line}" for path in outside for line in uses_of_a_server(path.read_text())] == []
