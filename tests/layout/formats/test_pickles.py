"""The walk through a pickle's opcodes. Python's own unpicklers judge it, with no real import or call."""

import collections
import datetime
import decimal
import gzip
import io
import pickle
import subprocess
import sys

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from initializer.formats import pickles
from initializer.formats.pickles.machine import UNREADABLE, PickleScan, walk
from initializer.formats.reading import FormatError, ReadBudget, Unchecked
from tests.layout.formats.models import opener, outcome
from tests.layout.samples import dumped

SEEDED = settings(derandomize=True, max_examples=150, deadline=None, database=None)


class Inert:
    """Stands for whatever a pickle imports."""

    def __init__(self, *arguments, **keywords):
        pass

    def __setstate__(self, state):
        pass

    __setitem__ = append = extend = __init__


def really_imported(data, unpickler):
    """The names that the unpickler asks for, and whether it reaches the end."""
    asked = set()

    class Recorder(unpickler):
        def find_class(self, module, name):
            asked.add(f"{module}.{name}")
            return type("Inert", (Inert,), {})

    try:
        Recorder(io.BytesIO(data)).load()
    except Exception:
        return asked, False
    return asked, True


def scanned(data):
    file, scan = io.BytesIO(data), PickleScan()
    walk(file, scan, ReadBudget(steps=10**7))
    return scan, file.tell()


objects = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=300)
    | st.binary(max_size=300)
    | st.sampled_from([len, datetime.date(2020, 1, 1), decimal.Decimal(1), range(3)]),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.builds(collections.OrderedDict, a=inner),
    max_leaves=10,
)


@SEEDED
@given(value=objects, protocol=st.integers(0, 5))
def test_the_imports_of_what_pickle_writes(value, protocol):
    data = pickle.dumps([value, value], protocol)
    scan, end = scanned(data)
    assert (set(map(str, scan.imports)), end) == (really_imported(data, pickle.Unpickler)[0], len(data))


FRAGMENTS = [
    *(b"\x8c\x01a", b"\x8c\x01b", b"Vc\n", b"S'd'\n", b"V\\u0065\n", b"U\x01f", b"C\x01g", b"K\x01", b"N"),
    *(
        b"\x93",
        b"\x93",
        b"cm\nn\n",
        b"(im\no\n",
        b"\x94",
        b"q\x00",
        b"q\x01",
        b"p1\n",
        b"h\x00",
        b"h\x01",
        b"g1\n",
    ),
    *(bytes([opcode]) for opcode in b"(012)]}tlda\x85\x86esuRb\x81o\x90\x8f."),
    *(b"\x80\x04", b"\x95\x03\0\0\0\0\0\0\0", b"\x95\x00\0\0\0\0\0\0\0"),
]


@settings(SEEDED, max_examples=1500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_no_sequence_of_opcodes_hides_an_import_or_is_wrongly_called_damaged(fragments):
    data = b"\x8c\x01x\x94\x8c\x01y\x94" + b"".join(fragments) + b"."
    scan, is_damaged = PickleScan(), False
    try:
        walk(io.BytesIO(data), scan, ReadBudget())
    except Unchecked:
        return
    except FormatError:
        is_damaged = True
    seen = set(map(str, scan.imports))
    for unpickler in (pickle.Unpickler, pickle._Unpickler):
        asked, loads = really_imported(data, unpickler)
        assert asked <= seen or any(UNREADABLE in name for name in seen)
        assert not (loads and is_damaged)


dtypes = (
    arrays.scalar_dtypes()
    | arrays.unicode_string_dtypes()
    | arrays.array_dtypes()
    | st.just(numpy.dtype(object))
)


@SEEDED
@given(dtype=dtypes, shape=arrays.array_shapes(min_dims=0, min_side=0), protocol=st.integers(2, 5))
def test_joblibs_raw_arrays_of_any_type_are_stepped_over(dtype, shape, protocol):
    array = numpy.zeros(shape, dtype)
    data = dumped([array, array.T, decimal.Decimal], protocol=protocol)
    scan, end = scanned(data)
    assert ("decimal.Decimal" in map(str, scan.imports), end) == (True, len(data))


def test_names_from_before_a_large_vocabulary_are_remembered():
    vocabulary = {f"word{number}": number for number in range(60_000)}
    value = [numpy.ones(2), collections.OrderedDict, vocabulary, numpy.ones(3), collections.Counter]
    scan, _ = scanned(dumped(value))
    assert "collections.Counter" in map(str, scan.imports)


def test_a_long_pickle_is_followed_further_if_it_ends_badly():
    data = pickle.dumps([None] * 250_000)
    assert outcome({"a": data}, "pickle") == [("info", "partly-checked")]
    assert outcome({"a": data[:-9]}, "pickle") == [("error", "truncated")]


@pytest.mark.parametrize("protocol", [0, 1])
def test_joblib_in_a_text_protocol_is_not_refused(protocol):
    assert outcome({"a": dumped(numpy.ones(3), protocol=protocol)}, "pickle") == [("info", "partly-checked")]


SCRIPT = """
import sys, {0}
class Scaler:
    def transform(self, x): return helper(x)
def helper(x): return x
sys.stdout.buffer.write({0}.dumps(Scaler()))
"""


@pytest.mark.parametrize(
    ("library", "expected"), [("pickle", [("error", "needs-training-script")]), ("cloudpickle", [])]
)
def test_a_class_from_the_training_script(library, expected):
    data = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(library)], capture_output=True, check=True
    ).stdout
    assert outcome({"a": data}, "pickle") == expected
    assert (
        "__main__" in pickles.describe("a", len(data), opener({"a": data}), 2**20).serialiser.modules
    ) == bool(expected)


def test_a_small_file_of_endless_names_costs_only_its_budget():
    data = gzip.compress(b"\x80\x02" + b"csklearn.tree\nA\n0" * 2**20, 1)
    file = io.BytesIO(data)
    file.close = lambda: None
    assert pickles.describe("a", len(data), lambda _: file, 2**20).serialiser.modules == ("sklearn.tree",)
    assert file.tell() < len(data)
