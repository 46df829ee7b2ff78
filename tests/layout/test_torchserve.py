"""TorchServe's model store. tests/servers/test_torchserve.py loads each form in the real server."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from initializer.core.settings import Settings
from initializer.formats.model_archive import files_named_by
from initializer.formats.reading import FormatError
from initializer.servers.torchserve import _read_properties
from tests.layout import samples as s
from tests.layout.formats.models import examined
from tests.layout.samples import under
from tests.support.documents import SEEDED, json_values
from tests.support.samples import tar_of, zip_of

TORCHSERVE = Settings(server="torchserve")
CONFIG = "config/config.properties"


def unpacked(**fields):
    model = {"modelName": "m", "modelVersion": "1", "handler": "h.py", "serializedFile": "w.pt", **fields}
    return {
        "MAR-INF/MANIFEST.json": json.dumps({"model": model}).encode(),
        "h.py": b"#",
        "w.pt": s.STATE_DICT,
    }


def snapshot(archive):
    return {CONFIG: b'model_snapshot={"models":{"served":{"1":{"marName":"%b"}}}}\r\n' % archive}


FORMS = {
    b"m.mar": {"m.mar": zip_of(unpacked())},
    b"m.tar.gz": {"m.tar.gz": tar_of(under("m", unpacked()), "gz")},
    b"m": under("m", unpacked()),
}


@pytest.mark.parametrize("archive", FORMS)
def test_a_store_that_loads_is_left_alone(archive):
    store = under("model-store", FORMS[archive])
    for config in (snapshot(archive), {CONFIG: b"load_models = all"}, {CONFIG: b"load_models=a=" + archive}):
        result = examined(store | config, Settings(server="torchserve", model_name="discovered"))
        assert (result.files, result.findings) == (store | config, ())


@pytest.mark.parametrize("archive", FORMS)
def test_a_bare_archive_gets_a_store_and_settings(archive):
    result = examined(FORMS[archive], TORCHSERVE)
    assert b'"m":{"1.0":{"defaultVersion":true,"marName":"%b"' % archive in result.files.pop(CONFIG)
    assert (result.files, result.findings) == (under("model-store", FORMS[archive]), ())


def test_an_archive_that_was_unpacked_at_the_top():
    result = examined(unpacked(), Settings(server="torchserve", model_name="digits"))
    assert (set(result.files), result.errors) == ({*under("model-store/digits", unpacked()), CONFIG}, "")


def test_one_name_for_several_archives_leaves_each_its_own():
    result = examined({"a.mar": s.ARCHIVE, "b.mar": s.ARCHIVE}, Settings(server="torchserve", model_name="c"))
    assert list(json.loads(result.files[CONFIG].partition(b"model_snapshot=")[2])["models"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({"m.mar": zip_of(unpacked(modelVersion=None))}, "no valid modelVersion"),
        (under("m", unpacked(modelVersion=None)), "no valid modelVersion"),
        (under("m", unpacked(modelFile="net.py")), "names: net.py"),
        (under("m", unpacked() | {"w.pt": s.STATE_DICT[:900]}), "lost its end"),
        ({"m.mar": zip_of(unpacked())[:200]}, "lost its end"),
        (under("m", unpacked() | {"h.py": b"def handle(requests,"}), "h.py is not valid Python"),
        ({"m.mar": s.STATE_DICT}, "has no MAR-INF/MANIFEST.json"),
        ({"model-store/m.mar": s.ARCHIVE, CONFIG: b"load_models=other.mar"}, "names other.mar"),
        ({"model-store/m.mar": s.ARCHIVE, CONFIG: snapshot(b"m.mar")[CONFIG][:-5]}, "cannot be read"),
    ],
)
def test_what_torchserve_could_not_load_is_refused(files, phrase):
    assert phrase in examined(files, TORCHSERVE).errors


def test_an_archive_that_is_not_loaded_may_be_broken():
    files = {"model-store/m.mar": s.ARCHIVE, "model-store/old.mar": s.LFS_POINTER} | snapshot(b"m.mar")
    assert examined(files, TORCHSERVE).findings == ()


@SEEDED
@given(
    st.dictionaries(st.text("abc_", min_size=1), st.text('ab{}":,=#é', min_size=1).map("x{}".format)),
    st.sampled_from(["=", " = ", ":", " "]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_properties_are_read_back_however_they_are_spelt(values, separator, line_end):
    escaped = {
        key: value.replace(":", "\\:").replace(",", f",\\{line_end}  ") for key, value in values.items()
    }
    text = "".join(
        f"# {key}=no{line_end} {key}{separator}{value}{line_end}" for key, value in escaped.items()
    )

    assert _read_properties(text.encode("latin-1")) == values


@SEEDED
@given(
    st.dictionaries(
        st.sampled_from(
            ["modelName", "modelVersion", "handler", "serializedFile", "modelFile", "configFile"]
        ),
        json_values("model.pt", "absent.py"),
    )
    | json_values("model")
)
def test_any_manifest_names_files_or_is_a_fault(model):
    with contextlib.suppress(FormatError):
        names = files_named_by(json.dumps({"model": model}).encode(), {"model.pt"})
        assert all(isinstance(name, str) for name in names)
