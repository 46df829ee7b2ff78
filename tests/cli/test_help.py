"""Help pages, hints about variables, and the result in the termination log."""

import json

import pytest

from initializer import Settings
from initializer.cli import arguments, console, help
from initializer.core.environment import Environment
from tests.support.command import Exit, manifest, run, tree, write_tree


def test_the_main_page_is_grouped_and_names_schemes_servers_and_commands():
    page = run("--help").ok("Examples:", "Trust:", "hf://", "models:/", "mlserver", *help.COMMANDS).stdout

    assert max(map(len, page.splitlines())) <= 110


@pytest.mark.parametrize("name", help.COMMANDS)
def test_each_command_has_its_own_page_with_examples_that_parse(name):
    assert arguments.parse([name, "-h"], Environment({})) == arguments.Invocation(
        name, [], Settings(), help=True
    )
    assert help.page(name).startswith(f"usage: storage-initializer {name} ")
    assert ("--notify" in help.page(name)) == (name == "watch")
    for example in help.COMMANDS[name].examples:
        assert arguments.parse(example.split(), Environment({})).command == name


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("STORAGE_SEVER", "STORAGE_SERVER"),
        ("STORAGE_SERVRE", "STORAGE_SERVER"),
        ("storage_server", "STORAGE_SERVER"),
        ("STORAGE_ALLOW_PATTERN", "STORAGE_ALLOW_PATTERNS"),
        ("STORAGE_EXPECTED_DIGEST", "STORAGE_EXPECT_DIGEST"),
        ("STORAGE_POLICY_PICKLE", "STORAGE_POLICY_PICKLES"),
    ],
)
def test_a_near_miss_is_named(name, meant):
    assert list(arguments.near_misses(Environment({name: "x"}))) == [(name, meant)]


def test_the_variables_of_kubernetes_and_kserve_are_no_near_misses():
    endings = (
        "URI CONFIG OVERRIDE_CONFIG EMULATOR_HOST PATH KEY TYPE SERVER SERVER_IMAGE SERVER_ENV SERVICE_HOST"
    )
    endings += " PORT PORT_80_TCP_ADDR CACHE_PORT CACHE_SERVICE_PORT SIGNATURE_PORT INITIALIZER_IMAGE CLASS"

    assert list(arguments.near_misses(Environment({f"STORAGE_{e}": "x" for e in endings.split()}))) == []


def test_warnings_reach_the_result_whatever_the_log_level(tmp_path, dest):
    log = write_tree(tmp_path, {"log": b"", "m/a": b"1"}) / "log"
    env = {"STORAGE_TERMINATION_LOG": log, "STORAGE_LOG_LEVEL": "error", "STORAGE_SEVER": "mlserver"}
    env |= {f"STORAGE_ALLOW_PATTERNS{number}": "x" for number in range(20)}

    assert run(tmp_path / "m", dest, env=env).ok().stderr == ""

    result = json.loads(log.read_text())
    assert result["digest"] == manifest(dest)["digest"]
    assert (
        "STORAGE_SEVER" in result["warnings"][0] and "did you mean STORAGE_SERVER?" in result["warnings"][0]
    )
    assert result["warnings"][-1] == "and 15 more in the log"


@pytest.mark.parametrize("uri", ["s3://prod/x", "file:///tmp/x", "models:/churn/1"])
def test_a_uri_is_no_destination(tmp_path, uri):
    run(write_tree(tmp_path / "m", {"a": b"1"}), uri, cwd=tmp_path).fails(Exit.BAD_CONFIG, "is a URI")

    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_a_directory_with_a_commands_name_is_a_source_only_as_a_path(tmp_path, dest):
    write_tree(tmp_path / "watch", {"a": b"1"})

    run("watch", dest, cwd=tmp_path).fails(Exit.BAD_CONFIG, "watch takes SRC DEST")
    run("./watch", dest, cwd=tmp_path).ok()

    assert tree(dest) == {"a": b"1"}


@pytest.mark.parametrize("columns", range(5, 100, 7))
def test_the_progress_bar_fits_any_terminal_and_keeps_the_percentage(columns):
    line = console._bar(
        {"bytes": 1, "total_bytes": 2}, "3.0 MiB of 6.0 MiB (50%), 1.0 MiB/s, 3 s left", columns
    )

    assert len(line) < columns
    assert "50%" in line
