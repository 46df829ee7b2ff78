"""--pickles. The hand-built pickles here name only the harmless os.getcwd, and are never loaded."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import joblib.numpy_pickle
import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.errors import UnsafeContent
from initializer.policy.pickles import known_imports, refuse_pickles
from tests.layout.formats.models import SAMPLES, content, opener, sizes
from tests.layout.samples import dumped, fitted_tree
from tests.support.samples import noise, tar_of, zip_of

COMPRESSIONS = ("zlib", "gzip", "bz2", "xz", "lzma", "lz4")
CALL = b"cos\ngetcwd\n)R."
SAMPLE_PICKLES = {"model.joblib", "packed.joblib", "state.pt", "legacy.pt", "traced.pt"}


class Call:
    def __reduce__(self):
        return os.getcwd, ()


def refusal(files, mode="known", extra=()):
    """The message, or None if the files are admitted."""
    try:
        refuse_pickles(sizes(files), opener(files), mode, extra)
    except UnsafeContent as error:
        return str(error)
    return None


def saved(function, *arrays):
    buffer = io.BytesIO()
    function(buffer, *arrays)
    return buffer.getvalue()


def pipeline():
    from sklearn.compose import ColumnTransformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, StratifiedKFold
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    columns = ColumnTransformer([("words", TfidfVectorizer(), 0), ("kind", OneHotEncoder(), slice(1, 2))])
    search = GridSearchCV(LogisticRegression(), {"C": [1, 2]}, scoring="f1", cv=StratifiedKFold(2))
    rows = numpy.array([["some words", "a"], ["other text", "b"]] * 3, object)
    return make_pipeline(columns, search).fit(rows, [0, 1] * 3)


def test_of_the_sample_models_exactly_the_pickles_are_found_whatever_their_names():
    paths = [str(path.relative_to(SAMPLES)) for path in SAMPLES.rglob("*") if path.is_file()]
    assert {path for path in paths if refusal({"file": content(path)}, "none")} == SAMPLE_PICKLES
    assert refusal({path: content(path) for path in paths}) is None


@pytest.mark.parametrize("compression", [0, *COMPRESSIONS])
def test_joblib_in_each_compression(compression):
    options = {"compress": compression and (compression, 3)}
    assert refusal({"a": dumped(fitted_tree(), **options)}) is None
    assert "posix.getcwd" in refusal({"a": dumped([fitted_tree(), Call()], **options)})


@pytest.mark.parametrize("protocol", range(6))
def test_each_protocol(protocol):
    assert refusal({"a": pickle.dumps(fitted_tree(), protocol)}) is None
    assert "posix.getcwd" in refusal({"a": pickle.dumps([fitted_tree(), Call()], protocol)})
    assert "holds a pickle" in refusal({"a": pickle.dumps({"only": "data"}, protocol)}, "none")


def test_ordinary_files_are_admitted():
    words = numpy.array(["a", None], object)
    files = {
        "pipeline.joblib": dumped(pipeline()),
        "words.joblib": dumped({"words": words, "more": numpy.ones(2)}),
    }
    files |= {"words.npy": saved(numpy.save, words), "words.npz": saved(numpy.savez_compressed, words)}
    files |= {"records.pkl": pickle.dumps(numpy.rec.array([(1, "a")]))}
    assert refusal(files) is None


def test_the_files_of_old_releases_that_joblib_keeps_for_its_own_tests():
    paths = (Path(joblib.__file__).parent / "test/data").glob("joblib_0.1[01].*")
    files = {path.name: path.read_bytes() for path in paths}
    assert len(files) > 30
    assert refusal(files) is None


OBJECTS = numpy.array([Call()], object)
TORCH = zip_of({"net/data.pkl": CALL, "net/version": b"3"})
LEGACY = content("legacy.pt")


@pytest.mark.parametrize(
    "data",
    [
        CALL,
        b"(ios\ngetcwd\n.",
        b"(cos\ngetcwd\no.",
        b"\x80\x04\x8c\x02os\x94\x8c\x06getcwd\x94\x8c\x05numpy\x8c\x05dtype0000h\x00h\x01\x93)R.",
        b"\x80\x04\x8c\x05numpyq\x070\x8c\x02osq\x070h\x07\x8c\x06getcwd\x93)R.",
        b"\x80\x04Vos\nS'getcwd'\n\x93)R.",
        b"\x80\x02" + CALL[:-1] + b"\xff",
        pickle.dumps("first") + CALL,
        LEGACY.replace(b"ccollections\nOrderedDict\n", b"cos\ngetcwd\n"),
        TORCH,
        zip_of({"MAR-INF/MANIFEST.json": b"{}", "weights": TORCH}),
        tar_of({"m/weights": TORCH}, "gz"),
        tar_of({"pickle": CALL}),
        gzip.compress(CALL[:5]) + bytes(3) + gzip.compress(CALL[5:]),
        bz2.compress(lzma.compress(CALL)),
        b"ZF" + hex(len(CALL)).ljust(19).encode() + zlib.compress(CALL),
        saved(numpy.save, OBJECTS),
        saved(numpy.savez_compressed, OBJECTS),
        dumped([numpy.ones(3), OBJECTS]),
    ],
    ids=range(19),
)
def test_an_import_is_named_wherever_it_lies(data):
    assert "getcwd, which --pickles known does not admit" in refusal({"weights.bin": data})
    assert "--pickles is none" in refusal({"weights.bin": data}, "none") or data.endswith(b"\xff")
    assert refusal({"weights.bin": data}, "allow") is None


def unpadded(array, monkeypatch):
    """As joblib wrote arrays before release 1.2."""
    wrapper = joblib.numpy_pickle.NumpyArrayWrapper
    monkeypatch.setattr(wrapper.__init__, "__defaults__", (False, None))
    return dumped(array, protocol=3)


def test_an_arrays_bytes_are_also_read_as_pickle_load_would_read_them(monkeypatch):
    assert refusal({"a": dumped(numpy.frombuffer(CALL, "uint8"))}) is None
    assert refusal({"a": unpadded(numpy.arange(9.0), monkeypatch)}) is None
    assert "os.getcwd" in refusal({"a": unpadded(numpy.frombuffer(CALL, "uint8"), monkeypatch)})


WRAPPED = dumped(numpy.ones(2), protocol=2)


@pytest.mark.parametrize(
    ("name", "data", "phrase"),
    [
        ("a.pkl", b"", "does not end as a pickle does"),
        ("a.PKL", b"not a pickle", "is not a valid pickle"),
        ("a.pkl.zst", b"\x28\xb5\x2f\xfd\0\0", "is not a valid pickle"),
        ("a.pkl", b"\x80\x02\x82\x01.", "extension code"),
        ("a", content("model.joblib")[:5000], "does not end as a pickle does"),
        ("a", content("packed.joblib")[:3000], "zlib stream has no end"),
        ("a", content("state.pt")[:2000], "not a valid zip archive"),
        ("a", tar_of({"a": noise(20_000)})[:2000], "the tar ends inside a member"),
        ("a", b"\x80\x04c_codecs\nencode\n(Vbf\nVrot13\ntR\x8c\x06getcwd\x93.", "imports ?.getcwd"),
        ("a", b"\x80\x04\x8c\x05numpy\x8c\x0bdtype.a.b.c\x93.", "imports numpy.dtype.a.b.c"),
        ("a", b"\x80\x02cnumpy\ndtype\n}b.", "it changes a class"),
        ("a", b"\x80\x04\x95\x02\0\0\0\0\0\0\0\x8c\x02os.", "crosses the end of a frame"),
        ("a", b"\x80\x04Nq\x05\x94.", "numbers its memo in two ways"),
        ("a", WRAPPED.replace(b"X\x02\0\0\0f8", b"X\x02\0\0\0O8"), "unusual type"),
        ("a", WRAPPED.replace(b")\x81q\x01", b")\x81q\x010h\x01"), "used in an unusual way"),
        ("a", WRAPPED.replace(b")\x81", b")R"), "cannot tell"),
    ],
    ids=range(16),
)
def test_what_cannot_be_followed_is_refused(name, data, phrase):
    assert phrase in refusal({name: data})
    assert refusal({name: data}, "none")


def test_more_imports_are_admitted_by_their_whole_names():
    assert refusal({"a": CALL}, extra=["os.getcwd"]) is None
    assert refusal({"a": CALL}, extra=["os", "os.*", "os.get"])
    assert refusal({"a": CALL}, "none", extra=["os.getcwd"])


def test_the_list_holds_none_of_the_usual_gadgets():
    gadgets = {"eval", "exec", "getattr", "setattr", "open", "type", "partial", "load", "loads", "memmap"}
    gadgets |= {"_load_from_bytes", "attrgetter", "methodcaller", "fromfile", "Memory", "runstring"}
    assert [imported for imported in known_imports() if imported.name in gadgets] == []


@pytest.mark.parametrize(
    "text",
    [
        b"cat\ndog\nbird\n",
        b"import os\nimport sys\n",
        b"(in this\nfile)\n",
        b"N.B. read me",
        b"x^2",
        b"BZh, no",
        b"",
    ],
)
def test_text_that_starts_like_a_pickle_is_not_one(text):
    assert refusal({"labels.txt": text, "._model.pkl": b"\0\5\x16\7"}, "none") is None


def test_raw_weights_with_any_first_bytes_are_not_pickles():
    weights = noise(2000)
    starts = [bytes([byte]) for byte in range(256)] + [b"\x80\x02", b"\x78\x9c", b"\x1f\x8b", b"\x5d\0\0\0"]
    files = {f"{start.hex()}-{n}": start + weights[n:] for start in starts for n in range(8)}
    assert refusal(files, "none") is None


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(data=st.data(), path=st.sampled_from(sorted(SAMPLE_PICKLES)))
def test_any_change_to_a_file_ends_in_a_decision(data, path):
    changed = bytearray(tar_of({"a": content(path)}) if data.draw(st.booleans()) else content(path))
    start, new = data.draw(st.integers(-200, len(changed))), data.draw(st.binary(min_size=1, max_size=8))
    changed[start : start + len(new)] = new
    # Whatever `known` refuses, `none` refuses too.
    assert refusal({"a": bytes(changed)}, "none") or not refusal({"a": bytes(changed)})


def test_the_largest_xz_window_is_filled_only_as_far_as_memory_allows():
    def packed(size):
        data = b"\x80\x04B" + size.to_bytes(4, "little") + bytes(size) + b"."
        # In this container the window's size is a plain field of the header.
        return b"\x5d" + (2**26).to_bytes(4, "little") + lzma.compress(data, lzma.FORMAT_ALONE, preset=0)[5:]

    assert refusal({"a": packed(2**20)}) is None
    assert "too much memory" in refusal({"a": packed(40 * 2**20)})


def test_bombs_cost_little_memory():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a", bytes(2**20))
    nested = CALL
    for _ in range(9):
        nested = gzip.compress(nested)
    large = gzip.compress(b"\x80\x04B" + (2**25).to_bytes(4, "little") + bytes(2**25) + CALL, 1)
    tracemalloc.start()
    try:
        assert "other than deflate" in refusal({"a": buffer.getvalue()})
        assert "nested too deeply" in refusal({"a": nested})
        assert "os.getcwd" in refusal({"a": large})
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()
