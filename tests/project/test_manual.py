"""The manual keeps up with the code."""

import json
import re
import subprocess
from dataclasses import fields

import pytest

import initializer
from initializer.cli.help import ALL_OPTIONS
from initializer.core.settings import MODEL_COMMANDS
from tests.formats.schemas import PUBLISHED, schema_of
from tests.support.command import manifest, run, write_tree
from tests.support.tools import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("k8s/**/*.md")]


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize("kind", PUBLISHED)
def test_the_published_schema_is_current(kind):
    assert json.loads(PUBLISHED[kind].read_text()) == schema_of(kind)


def test_every_option_and_public_name_is_listed():
    flags = [f"`--{option.name.replace('_', '-')}`" for option in fields(initializer.Settings)]
    listed = page("api.md") + page("configuration.md")

    assert [flag for flag in flags if flag not in page("configuration.md")] == []
    assert [name for name in initializer.__all__ if f"`{name}" not in listed] == []
    assert all(hasattr(initializer, name) for name in initializer.__all__)


def option_rows():
    """Yield the heading, flag, default and commands of each row in the reference."""
    for section in page("configuration.md").split("\n### ")[1:]:
        for flag, default, commands in re.findall(
            r"^\| `(--.*?)` \| (.*?) \| (.*?) \|", section, re.MULTILINE
        ):
            yield section.partition("\n")[0], flag, default, commands


def commands_in(cell):
    first, *others = cell.split(", ")
    if first.startswith("all"):
        return (*(name for name in MODEL_COMMANDS if first != f"all but {name}"), *others)
    return (first, *others)


def test_the_reference_has_one_row_for_each_option_with_its_group_and_commands():
    documented = [(flag, group, commands_in(commands)) for group, flag, _, commands in option_rows()]

    assert sorted(documented) == sorted((one.flag, one.group, one.commands) for one in ALL_OPTIONS.values())


def test_the_reference_gives_each_default():
    defaults = {flag: default.strip("`").replace(",", "") for _, flag, default, _ in option_rows()}

    for one in ALL_OPTIONS.values():
        if one.default not in (None, ()):
            assert one.validate(defaults[one.flag]) == one.default, one.flag


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for path in PAGES:
        for name, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {name}#{anchor}")

    assert broken == []


def test_the_shell_recipe_gives_the_digest(tmp_path, dest):
    run(write_tree(tmp_path / "m", {"a b": b"1", "a/b": b"2", "-z": b"3", "é\n": b"4", "Z": b""}), dest).ok()
    (recipe,) = re.findall(r"^find .*", page("manifest.md"), re.MULTILINE)

    printed = subprocess.check_output(recipe, shell=True, cwd=dest, text=True)

    assert f"sha256:{printed.split()[0]}" == manifest(dest)["digest"]
