"""TensorFlow Serving's base path."""

import pytest

from initializer.core.settings import Settings
from tests.layout import samples as s
from tests.layout.formats.models import content, examined
from tests.layout.samples import under

TFSERVING = Settings(server="tfserving")
GRAPH = {"saved_model.pb": s.SAVED_MODEL["saved_model.pb"]}
MODELS_CONFIG = b'model_config_list { config { name: "a" base_path: "/mnt/models/a" } }'


@pytest.mark.parametrize(
    ("files", "notes"),
    [
        (under("1", s.SAVED_MODEL), []),
        ({"1/saved_model.pb": content("frozen/saved_model.pb")}, []),
        ({"7/model.tflite": content("model.tflite")}, ["needs-server-option"]),
        (
            under("a/1", s.SAVED_MODEL) | under("b/1", s.SAVED_MODEL) | {"models.config": MODELS_CONFIG},
            ["partly-checked"],
        ),
    ],
)
def test_a_model_that_loads_is_left_alone(files, notes):
    result = examined(files, TFSERVING)
    assert (result.files, [finding.code for finding in result.findings], result.codes("info")) == (
        files,
        notes,
        notes,
    )


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        (under("1", GRAPH), "missing: 1/variables/variables.index"),
        (
            under("1", s.SAVED_MODEL | {"variables/variables.data-00000-of-00001": b"x"}),
            "needs at least 1455",
        ),
        ({"7/model.tflite": content("model.tflite")[:999]}, "truncated"),
    ],
)
def test_what_could_not_answer_is_refused(files, phrase):
    assert phrase in examined(files, TFSERVING).errors


def test_older_versions_are_neither_checked_nor_needed():
    result = examined(under("9", GRAPH) | under("10", s.SAVED_MODEL), TFSERVING)
    assert (result.errors, result.codes("warning")) == ("", ["unserved-versions"])
    assert result.unneeded == {"9/saved_model.pb"}
