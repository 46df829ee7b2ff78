"""An option is one field: its flag, its variable, its help and its reference all follow from that."""

import re
import shutil
import subprocess
import sys
from typing import get_args

import pytest

from initializer import Settings
from initializer.cli import arguments, help
from initializer.core.compat import PROFILES
from initializer.core.environment import Environment
from initializer.core.settings import MODEL_COMMANDS, OPTIONS
from tests.support.command import Exit, clean_environment, run, write_tree
from tests.support.tools import ROOT

NEW_FIELD = """\
    nap: Seconds = option(3.0, group="Limits", commands=("plan",), affects="nothing", help="rest this long")
"""
PRINT_NAP = """
import sys
from initializer.cli.arguments import parse
from initializer.core.environment import Environment
print(parse(sys.argv[1:], Environment()).settings.nap)
"""


def test_one_new_field_is_a_flag_a_variable_and_a_line_of_help(tmp_path):
    copy = shutil.copytree(ROOT / "initializer", tmp_path / "initializer") / "core/settings.py"
    copy.write_text(copy.read_text().replace("    interval:", f"{NEW_FIELD}    interval:"))
    with_copy = {"PYTHONPATH": tmp_path}

    def nap(*flags, **variables):
        command = (sys.executable, "-c", PRINT_NAP, "plan", "model", *flags)
        return float(
            subprocess.check_output(command, env=clean_environment(with_copy | variables), cwd=tmp_path)
        )

    def command(*words):
        return run(*words, env=with_copy, cwd=tmp_path)

    assert (nap(), nap("--nap", "5s"), nap(STORAGE_NAP="7")) == (3, 5, 7)
    command("plan", "model", "--nap", "-1").fails(Exit.BAD_CONFIG, "--nap", "a number of seconds")
    limits = command("plan", "--help").ok().stdout.partition("Limits:")[2].partition("\n\n")[0]
    assert re.search(r"--nap SECONDS +rest this long \(default: 3\)", limits)
    assert "--nap" not in command("inspect", "--help").ok().stdout


@pytest.mark.parametrize("command", MODEL_COMMANDS)
def test_a_commands_help_has_a_line_for_exactly_the_options_that_it_uses(command):
    listed = re.findall(r"^  (--[\w-]+)", help.page(command), re.MULTILINE)

    assert sorted(listed) == sorted(one.flag for one in help.ALL_OPTIONS.values() if command in one.commands)


@pytest.mark.parametrize(
    "words", ["a b", "plan a", "inspect a", "verify", "lock a", "watch a b", "push a b"], ids=MODEL_COMMANDS
)
def test_a_command_accepts_the_options_that_it_does_not_use(words):
    flags = "--notify=http://127.0.0.1 --cache=/c --server=auto --wait=1 --lock=l --json --output=o"

    assert arguments.parse(f"{words} {flags}".split(), Environment({})).settings == Settings(
        notify="http://127.0.0.1", cache="/c", server="auto", wait=1, lock="l"
    )


def test_compat_offers_every_profile():
    assert get_args(OPTIONS["compat"].type) == tuple(PROFILES)


def test_a_run_that_sets_no_option_does_not_import_pydantic(tmp_path, dest):
    unset = {name: None for name in clean_environment() if name.startswith("STORAGE_")}

    result = run(write_tree(tmp_path / "m", {"a": b"1"}), dest, env=unset | {"PYTHONPROFILEIMPORTTIME": "1"})

    assert "pydantic" not in result.ok("initializer.pipeline.steps").stderr
