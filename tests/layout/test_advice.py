"""Each finding's advice works when it is followed."""

import ast
import re
from pathlib import Path

import pytest

import initializer
from tests.layout.advice import ADVICE, FOR_THE_SERVER, WITHOUT_ADVICE
from tests.layout.examining import examined

REPORTS = re.compile(r"(?:.*\.(?:error|warn|note)\)?|add_finding|FormatError|InvalidPickle|CannotArrange)")


def codes_in_the_source():
    """The literal codes of the calls that make a finding. The two for placeholders are returned values."""
    codes = {"lfs-pointer", "error-page"}
    root = Path(initializer.__file__).parent
    for path in (path for name in ("formats", "layout", "servers") for path in (root / name).rglob("*.py")):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            values = [
                keyword.value for keyword in call.keywords if keyword.arg in ("code", "code_if_missing")
            ]
            values += call.args[:1] if REPORTS.fullmatch(ast.unparse(call.func)) else []
            codes.update(value.value for value in values if isinstance(value, ast.Constant) and value.value)
    return codes


def test_every_finding_has_a_row():
    assert {advice.code for advice in ADVICE} | WITHOUT_ADVICE | FOR_THE_SERVER == codes_in_the_source()


@pytest.mark.parametrize("advice", ADVICE, ids=lambda advice: f"{advice.code}: {advice.phrase}")
def test_the_run_succeeds_once_the_advice_is_followed(advice):
    settings = {"server": advice.server, **advice.settings}
    before = examined(advice.files, tree=advice.tree, **settings)
    assert any(f.code == advice.code and advice.phrase in f.fix for f in before.layout.findings), before.text
    after = examined(advice.followed(), tree=advice.tree, **settings | advice.options)
    assert after.codes("error") == [], after.text
    assert advice.code not in [finding.code for finding in after.layout.findings], after.text


@pytest.mark.parametrize("advice", ADVICE, ids=lambda advice: advice.code)
def test_waiting_for_an_upload_and_allow_broken_are_never_advised_together(advice):
    for finding in examined(advice.files, tree=advice.tree, **advice.settings).layout.findings:
        assert "--allow-broken" not in finding.fix or finding.code in ("lfs-pointer", "error-page")
