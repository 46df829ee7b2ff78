"""Files against their own structure. test_real_loaders.py has the real libraries judge the same samples."""

import gzip
import io
import json
import pickle
import random
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer import formats
from tests.layout.formats.models import (
    LFS_POINTER,
    MODELS,
    content,
    findings,
    is_refused,
    opener,
    outcome,
    sizes,
)
from tests.support.samples import tar_of, zip_of

each_sample = pytest.mark.parametrize("sample", MODELS, ids=lambda sample: sample.path)
SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)
MANIFEST = {"model": {"modelName": "m", "modelVersion": "1", "handler": "h.py", "serializedFile": "w.pt"}}


def archive(manifest=MANIFEST, **members):
    return {"MAR-INF/MANIFEST.json": json.dumps(manifest).encode(), "h.py": b"#", "w.pt": b"w", **members}


@each_sample
def test_a_whole_file_is_identified_and_passes(sample):
    files = sample.files
    assert formats.identify(sample.path, len(files[sample.path]), opener(files)) == sample.kind
    assert formats.check(sample.path, sizes(files), opener(files), sample.kind) == ((), tuple(files))


@each_sample
def test_each_file_of_a_model_is_needed_whole(sample):
    for path, whole in sample.files.items():
        for data, code in (
            (whole[: len(whole) // 5], "truncated"),
            (b"", "truncated"),
            (LFS_POINTER, "lfs-pointer"),
        ):
            (finding,) = [
                f for f in findings(sample.files | {path: data}, sample.kind) if f.severity == "error"
            ]
            assert (finding.code, finding.path) == (code, path)
    for path in sample.others:
        (finding, *_) = findings({p: d for p, d in sample.files.items() if p != path}, sample.kind)
        assert (finding.severity, finding.path is not None, path in finding.message) == ("error", True, True)


@each_sample
def test_a_file_of_another_kind_is_named(sample):
    other, kind = ("model.gguf", "gguf") if sample.kind != "gguf" else ("model.joblib", "pickle")
    (finding,) = findings({sample.path: content(other)}, sample.kind)
    assert finding.code == "wrong-format"
    assert f"is in the {kind} format, and the server reads it as {sample.kind}" in finding.message


@pytest.mark.parametrize("kind", sorted({"json", *(sample.kind for sample in MODELS)}))
def test_an_encrypted_file_is_of_another_kind_and_not_damaged(kind):
    generator = random.Random(kind)
    outcomes = {tuple(outcome({"a": generator.randbytes(2000)}, kind)) for _ in range(300)}
    assert outcomes == {(("error", "wrong-format"),)}


@each_sample
@SEEDED
@given(data=st.data())
def test_any_change_to_a_file_ends_in_findings_and_never_in_an_exception(sample, data):
    files = sample.files
    path = data.draw(st.sampled_from(list(files)))
    changed = bytearray(files[path])
    extremes = st.sampled_from([b"\xff" * 8, bytes(8), b"\xff\xff\xff\x7f", b"\x80"])
    for _ in range(data.draw(st.integers(1, 4))):
        # Most structure lies at the two ends of a file.
        start = data.draw(st.integers(-200, 300) | st.integers(0, len(changed))) % len(changed)
        new = data.draw(extremes | st.binary(min_size=1, max_size=8))
        changed[start : start + data.draw(st.sampled_from([len(new), 0, 20]))] = new
    files[path] = bytes(changed)
    assert all(finding.path in files for finding in findings(files, sample.kind))
    assert formats.identify(path, len(changed), opener(files))


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("model.safetensors", "safetensors"),
        ("model.onnx", "onnx"),
        ("xgboost.ubj", "xgboost"),
        ("legacy.pt", "pytorch"),
    ],
)
def test_no_cut_goes_unseen(path, kind):
    whole = content(path)
    assert [size for size in range(len(whole)) if not is_refused({path: whole[:size]}, kind)] == []


@pytest.mark.parametrize(
    ("files", "kind", "expected"),
    [
        ({"a": content("model.safetensors") + b"\0"}, "safetensors", [("error", "too-long")]),
        (
            {"a": content("model.safetensors").replace(b"[4,80]", b"[5,80]")},
            "safetensors",
            [("error", "damaged")],
        ),
        ({"a": content("model.onnx") + b"more"}, "onnx", [("error", "too-long")]),
        ({"a": b"<!doctype html><title>Sign in</title>"}, "onnx", [("error", "error-page")]),
        ({"a": content("state.pt")}, "torchscript", [("error", "wrong-format")]),
        ({"a": content("traced.pt")}, "pytorch", []),
        ({"a": pickle.dumps({})}, "pytorch", [("error", "wrong-format")]),
        ({"a": b'{"accuracy": 0.9}'}, "xgboost", [("error", "wrong-format")]),
        ({"a": content("lightgbm.txt").replace(b"\n", b"\r\n")}, "lightgbm", [("error", "line-endings")]),
        ({"a": b"\xef\xbb\xbf" + content("lightgbm.txt")}, "lightgbm", [("error", "byte-order-mark")]),
        ({"a": b"\xef\xbb\xbf" + content("xgboost.json")}, "xgboost", [("error", "byte-order-mark")]),
        ({"a": content("packed.joblib") + b"more"}, "pickle", [("error", "too-long")]),
        ({"a": content("model.joblib") + b"more"}, "pickle", []),
        ({"a": b"\xef\xbb\xbf{}"}, "json", [("error", "byte-order-mark")]),
        ({"a": "{}".encode("utf-16")}, "json", [("error", "byte-order-mark")]),
        ({"a": b'{"a": "caf\xe9"}'}, "json", [("error", "damaged")]),
        ({"a": b'{"a": 1,}'}, "json", [("error", "damaged")]),
        ({"a": b'{"a": NaN}\r\n'}, "json", []),
        ({"a": b"[" * 200_000 + b"]" * 200_000}, "json", [("info", "partly-checked")]),
        ({"a": b"any bytes"}, "a-newer-format", []),
        ({"a.mar": zip_of(archive())}, "torchserve", []),
        ({"a.tar.gz": tar_of({f"m/{p}": d for p, d in archive().items()}, "gz")}, "torchserve", []),
        ({"a.tar.gz": tar_of(archive(), "gz")}, "torchserve", [("error", "missing-file")]),
        ({"a.tar.gz": gzip.compress(b"text")}, "torchserve", [("error", "wrong-format")]),
        (
            {"a.mar": zip_of(archive({"model": {"modelName": "m"}}))},
            "torchserve",
            [("error", "invalid-config")],
        ),
        ({"a.mar": zip_of(archive()).replace(b"w.pt", b"x.pt")}, "torchserve", [("error", "missing-file")]),
        ({"a.mar": zip_of(archive())[:-30]}, "torchserve", [("warning", "truncated")]),
    ],
)
def test_what_is_wrong_is_named(files, kind, expected):
    assert outcome(files, kind) == expected


def test_external_data_outside_the_model_is_never_opened():
    graph = content("net.onnx").replace(b"net.onnx.data", b"../../a/b.dat")
    assert outcome({"m/net.onnx": graph}, "onnx") == [("warning", "missing-file")]


def test_the_files_that_a_lone_file_names():
    def named(path, kind):
        return formats.references(f"m/{path}", len(content(path)), lambda _: io.BytesIO(content(path)), kind)

    assert named("net.onnx", "onnx") == ("m/net.onnx.data",)
    assert named("model.onnx", "onnx") == ()
    assert named("model.xml", "openvino") == ("m/model.bin",)
    assert "m/split-00002-of-00002.gguf" in named("split-00001-of-00002.gguf", "gguf")


def test_bytes_that_cannot_be_had_are_no_error():
    def unreadable(path):
        raise OSError(path)

    assert formats.check("a.onnx", {"a.onnx": 9}, unreadable, "onnx") == ((), ("a.onnx",))
    assert formats.identify("a.onnx", 9, unreadable) == "onnx"


json_values = st.recursive(
    st.text('a"\\{}[]\u00e9', max_size=6) | st.integers(0, 9),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('a"\\}', max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@SEEDED
@given(
    value=json_values,
    shift=st.integers(0, 40),
    cut=st.integers(1, 40),
    more=st.sampled_from(["{}", "x", "]"]),
)
def test_long_json_is_judged_as_the_json_module_judges_it(value, shift, cut, more):
    # The value lies across the boundary of two blocks.
    text = json.dumps(["x" * (5 * 2**18 - 5 - shift), value], ensure_ascii=False).encode()
    assert outcome({"a": text + b"\n"}, "json") == [("info", "partly-checked")]
    assert outcome({"a": text[:-cut]}, "json") == [("error", "truncated")]
    assert outcome({"a": text + more.encode()}, "json") == [("error", "too-long")]


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_42_mib_shard_index_is_read_to_its_last_shard_in_flat_memory():
    entry = (
        b'    "model.layers.%09d.mlp.experts.down_proj.weight_scale_inv.'
        + b"x" * 300
        + b'": "a.safetensors",\n'
    )
    entries = b"".join(entry % number for number in range(42 * 2**20 // len(entry)))
    index = b'{"metadata": {"format": "pt"}, "weight_map": {\n' + entries + b'"last": "b.safetensors"}}'
    files = {"model.safetensors.index.json": index, "a.safetensors": content("model.safetensors")}
    (finding,), peak = peak_of(lambda: findings(files, "shard-index"))
    assert (finding.code, finding.message[-22:]) == ("missing-shard", "missing: b.safetensors")
    assert peak < 4 * 2**20


def many_members():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for number in range(400):
            zipped.writestr(f"m/{number}{'x' * 10_000}", b"")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: gzip.compress(b"\x80\x04B\xff\xff\xff\x7f" + bytes(40 * 2**20), 1), "pickle"),
        (lambda: b"\x08\x07" + b"\x28\x01" * 400_000, "onnx"),
        (lambda: b"{i\x01a[" + b"Z" * 400_000, "xgboost"),
        (many_members, "pytorch"),
    ],
)
def test_a_check_that_reaches_a_limit_says_so(make, kind):
    assert outcome({"a": make()}, kind) == [("info", "partly-checked")]


class Counted(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        self.bytes_read += len(data := super().read(size))
        return data


def test_weights_are_stepped_over_and_not_read():
    import numpy

    from tests.layout.samples import dumped

    weights = 8 * 2**20
    tensor = b"\x4a\x80\x80\x80\x04" + bytes(weights)
    graph = b"\x2a\x85\x80\x80\x04" + tensor
    for kind, data in {
        "pickle": dumped(numpy.zeros(weights, "uint8")),
        "onnx": b"\x08\x07\x3a\x8a\x80\x80\x04" + graph + b"\x42\x02\x10\x11",
    }.items():
        file = Counted(data)
        assert formats.check("a", {"a": len(data)}, lambda _, file=file: file, kind).findings == ()
        assert file.bytes_read < 4096
