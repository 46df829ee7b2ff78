"""Arguments, variables, `plan`, `verify` and the Python API."""

import contextlib
import dataclasses
import os
from pathlib import Path

import pytest

import initializer
from tests.support.command import MANIFEST, Exit, manifest, run, tree, write_tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import FaultProxy
from tests.support.tools import ROOT

MODEL = {"a.bin": b"1", "sub/b.txt": b"22", "sub/c.txt": b"333"}


@pytest.fixture
def source(tmp_path: Path) -> Path:
    return write_tree(tmp_path / "source", MODEL)


def test_every_option_is_a_flag_and_a_variable() -> None:
    options = dataclasses.fields(initializer.Settings)
    candidates = ("7", "true", "false", "json", "debug", "rclone", "known", "0" * 64)

    def takes(name: str, text: str, default: object) -> bool:
        with contextlib.suppress(initializer.BadConfig):
            settings = initializer.Settings.from_environment({f"STORAGE_{name.upper()}": text})
            return getattr(settings, name) != default
        return False

    run("--help").ok("/mnt/models", "STORAGE_", *(f"--{option.name.replace('_', '-')}" for option in options))
    for option in options:
        assert any(takes(option.name, text, option.default) for text in candidates), option.name


def test_the_version_is_printed_and_starts_the_log(source: Path, dest: Path) -> None:
    version = run("--version").ok().stdout.split()[-1]

    assert version == initializer.__version__
    assert version in run(source, dest).ok().stderr.splitlines()[0]


def test_a_flag_beats_its_variable_wherever_it_stands(source: Path, dest: Path) -> None:
    run(source, "--allow-patterns", "*.bin", dest, env={"STORAGE_ALLOW_PATTERNS": "*.txt"}).ok()

    assert tree(dest) == {"a.bin": b"1"}


@pytest.mark.parametrize(
    ("arguments", "env", "named"),
    [
        ([], {}, "SRC"),
        (["source", "dest", "source"], {}, "DEST"),
        (["source", ""], {}, ""),
        (["--bogus", "source", "dest"], {}, "--bogus"),
        (["--connections", "0", "source", "dest"], {}, "--connections"),
        (["source", "dest"], {"STORAGE_UNPACK": "maybe"}, "STORAGE_UNPACK"),
        (["source", "dest"], {"STORAGE_ALLOW_PATTERNS": '["*.bin", '}, "STORAGE_ALLOW_PATTERNS"),
    ],
    ids=["nothing", "odd-count", "empty-dest", "unknown-flag", "bad-flag", "bad-variable", "broken-list"],
)
def test_bad_usage_exits_2_and_names_the_culprit(
    source: Path, arguments: list[str], env: dict[str, str], named: str
) -> None:
    run(*arguments, env=env, cwd=source.parent).fails(Exit.BAD_CONFIG, named)

    assert os.listdir(source.parent) == ["source"]


def test_plan_shows_what_would_land_where_and_touches_nothing(
    bucket: Bucket, proxy: FaultProxy, tmp_path: Path
) -> None:
    bucket.put(MODEL, "m")
    arguments = ("plan", bucket.uri("m"), tmp_path / "new", "--ignore-patterns", "*c.txt")

    text = run(*arguments, env=bucket.env(proxy.url)).ok().stdout
    planned = run(*arguments, "--json", env=bucket.env(proxy.url)).ok().json()

    assert "sub/b.txt" in text and str(tmp_path / "new") in text and "c.txt" not in text
    assert [(file["path"], file["size"], file["key"]) for file in planned["files"]] == [
        ("a.bin", 1, "m/a.bin"),
        ("sub/b.txt", 2, "m/sub/b.txt"),
    ]
    assert proxy.seen(is_download) == []
    assert os.listdir(tmp_path) == []


def test_verify_names_each_missing_or_changed_file(source: Path, dest: Path) -> None:
    run(source, dest).ok()
    (dest / "theirs").write_bytes(b"is not our concern")
    whole = {"ok": True, "digest": manifest(dest)["digest"], "missing": [], "changed": []}
    assert whole.items() <= run("verify", dest, "--json").ok().json().items()

    (dest / "a.bin").unlink()
    before = (dest / "sub/b.txt").stat()
    (dest / "sub/b.txt").write_bytes(b"XX")
    os.utime(dest / "sub/b.txt", ns=(before.st_atime_ns, before.st_mtime_ns))

    assert "c.txt" not in run("verify", dest).fails(Exit.MISMATCH, "a.bin", "sub/b.txt").output
    report = run("verify", "--json", dest).fails(Exit.MISMATCH).json()
    assert (report["ok"], report["missing"], report["changed"]) == (False, ["a.bin"], ["sub/b.txt"])


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (None, Exit.NOT_FOUND),
        (b"", Exit.CORRUPT),
        (b"[]", Exit.CORRUPT),
        (b"\xff", Exit.CORRUPT),
        (b'{"schema_version": 99}', Exit.BAD_DESTINATION),
    ],
    ids=["none", "empty", "list", "binary", "newer"],
)
def test_verify_without_a_usable_manifest_says_so(dest: Path, content: bytes | None, code: Exit) -> None:
    write_tree(dest, {} if content is None else {MANIFEST: content})

    run("verify", dest).fails(code, MANIFEST, "Fix:")


def test_the_python_api_downloads_verifies_and_reads(
    bucket: Bucket, dest: Path, capfd: pytest.CaptureFixture
) -> None:
    bucket.put(MODEL, "m")
    settings, variables = initializer.Settings(allow_patterns=("*.txt",)), dict(os.environ)

    described = initializer.download(bucket.uri("m"), dest, settings=settings, env=bucket.env())

    assert [(file.path, file.size) for file in described.files] == [("sub/b.txt", 2), ("sub/c.txt", 3)]
    assert initializer.read_manifest(dest) == described
    assert initializer.verify(dest).ok
    with pytest.raises(initializer.NotFound, match="typo"):
        initializer.download(bucket.uri("typo"), dest, env=bucket.env())
    assert (dict(os.environ), tuple(capfd.readouterr())) == (variables, ("", ""))
    assert (ROOT / "initializer/py.typed").exists()


def test_an_s3_run_imports_no_other_clouds_sdk(bucket: Bucket, dest: Path) -> None:
    bucket.put(MODEL, "m")

    result = run(bucket.uri("m"), dest, env=bucket.env() | {"PYTHONPROFILEIMPORTTIME": "1"}).ok()

    lines = [line for line in result.stderr.splitlines() if line.startswith("import time:")]
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "initializer" in imported
    assert not imported & {"google", "azure", "msal", "grpc"}
