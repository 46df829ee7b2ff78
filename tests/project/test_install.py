"""Installed outside the checkout, with only the dependencies that it declares."""

import ast
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import tools
from tests.support.command import run, tree
from tests.support.minio import Bucket
from tests.support.samples import MIB, noise, tar_of

ROOT = tools.ROOT
SHIPPED = ("pyproject.toml", "README.md", "LICENSE", ".gitignore")
MODEL = {"a.bin": noise(3 * MIB)}


@pytest.fixture
def checkout(tmp_path: Path) -> Path:
    """A copy of the sources as they are now, committed or not."""
    copy = tmp_path / "checkout"
    shutil.copytree(ROOT / "initializer", copy / "initializer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in SHIPPED:
        shutil.copy(ROOT / name, copy)
    shutil.copytree(ROOT / "scripts", copy / "scripts")
    return copy


def wheel_of(checkout: Path, _: str) -> str:
    tools.uv("build", "--no-build-isolation", "--python", sys.executable, cwd=checkout)
    (wheel,) = checkout.glob("dist/*.whl")
    return str(shutil.move(wheel, checkout.parent))


def git_url_of(checkout: Path, git: str) -> str:
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], [*identity, "commit", "--message", "Test"]):
        tools.call(git, *step, cwd=checkout)
    return f"git+file://{checkout}"


@pytest.mark.parametrize("package", [wheel_of, git_url_of])
def test_it_runs_once_installed_with_no_compiler(
    bucket: Bucket, checkout: Path, tmp_path: Path, dest: Path, monkeypatch, package
) -> None:
    monkeypatch.setenv("CC", "no-such-compiler")
    git = tools.git_program()
    monkeypatch.setenv("PATH", os.path.dirname(git), prepend=os.pathsep)
    venv, pins = tmp_path / "venv", ROOT / "requirements/runtime.txt"
    tools.uv("venv", "--no-project", "--python", sys.executable, venv)
    tools.uv("pip", "install", "--python", venv, "--constraints", pins, package(checkout, git), cwd=tmp_path)
    shutil.rmtree(checkout)
    bucket.put({"m.tar.gz": tar_of(MODEL, "gz")})
    program, env = [venv / "bin/storage-initializer"], bucket.env() | {"PYTHONPATH": None}

    run(bucket.uri("m.tar.gz"), dest, env=env, command=program).ok()
    run("verify", dest, env=env, command=[venv / "bin/python", "-m", "initializer"]).ok()

    assert tree(dest) == MODEL
    assert not list(venv.glob("lib/*/site-packages/initializer/**/*.so"))
    assert list(venv.glob("lib/*/site-packages/initializer/py.typed"))
    sources = "; ".join(
        f"import initializer.sources.{name}" for name in ("gcs.source", "azure.blob", "http.source")
    )
    run("-c", sources, env=env, command=[venv / "bin/python"]).ok()
    shutil.rmtree(venv)


def test_the_locks_cover_the_declared_dependencies_and_name_no_index() -> None:
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]

    for lock in ("runtime.txt", "dev.txt"):
        text = (ROOT / "requirements" / lock).read_text()
        pins = dict(re.findall(r"^([\w.-]+)==(\S+)", text, re.M))
        for requirement in map(Requirement, declared):
            pinned = pins.get(canonicalize_name(requirement.name))
            assert pinned and pinned in requirement.specifier, (
                f"{requirement} is not in {lock}: run `make lock`"
            )
        assert "://" not in text


def test_what_is_imported_is_declared_and_nothing_else():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["kerberos"]]
    imported = set()
    for file in (ROOT / "initializer").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names}
    ours = {*sys.stdlib_module_names, "initializer", "compression", "_typeshed"}
    outside = {canonicalize_name(name) + "-" for name in imported if name.partition(".")[0] not in ours}
    modules = {
        "pyyaml": "yaml",
        "google-auth": "google-(o?auth2?)",
        "azure-storage-file-share": "azure-storage-fileshare",
    }
    declared = [
        modules.get(name, name) + "-" for name in (canonicalize_name(Requirement(n).name) for n in needs)
    ]

    assert [name for name in outside if not re.match("|".join(declared), name)] == []
    assert [name for name in declared if not any(re.match(name, module) for module in outside)] == []
