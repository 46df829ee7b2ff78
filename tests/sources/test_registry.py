"""A new source is one module and one row: toy_source.py, and the row below."""

import importlib
import json
import sys
from pathlib import Path

from initializer.sources.registry import SOURCES
from tests.support.command import Exit, Result, manifest_files, run, tree

WITH_TOY = """
from initializer.sources.registry import SOURCES, SourceSpec
SOURCES.append(SourceSpec("tests.sources.toy_source", ("toy",), ("toy://name",)))
from initializer.cli import run
run()
"""
MODEL = {"notes.txt": "text", "sub/weights.bin": "weights"}


def run_with_toy(*arguments: object, **variables: str) -> Result:
    env = {"TOY_FILES": json.dumps(MODEL), **variables}
    return run(*arguments, env=env, command=(sys.executable, "-c", WITH_TOY))


def test_a_toy_source_is_downloaded_and_verified(dest: Path) -> None:
    run_with_toy("TOY://model", dest).ok()

    assert tree(dest) == {path: text.encode() for path, text in MODEL.items()}
    assert {file["verified_by"] for file in manifest_files(dest).values()} == {"sha256"}
    run("verify", dest).ok()


def test_wrong_bytes_from_a_toy_source_are_never_published(dest: Path) -> None:
    run_with_toy("toy://model", dest, TOY_DAMAGES="1").fails(Exit.CORRUPT).left_unpublished(dest)


def test_help_shows_a_toy_source() -> None:
    run_with_toy("--help").ok("toy://name")


def test_the_error_for_an_unknown_scheme_lists_a_toy_source(dest: Path) -> None:
    run_with_toy("tyo://model", dest).fails(Exit.BAD_CONFIG, "not a known kind", "s3://", "toy://")


def test_every_row_names_a_module_that_exists() -> None:
    for spec in SOURCES:
        assert spec.module or spec.resolver
        assert not spec.module or callable(importlib.import_module(spec.module).create)
        assert not spec.resolver or callable(importlib.import_module(spec.resolver).resolve)
