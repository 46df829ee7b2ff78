"""Whatever Cloud Storage says about an object, its entry is valid or the response is rejected."""

import base64
import json
from collections.abc import Iterator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer import Settings, Unavailable
from initializer.core.environment import Environment
from initializer.core.retry import Retry
from initializer.core.types import Checksum, Entry
from initializer.core.urls import Url
from initializer.sources.base import Context
from initializer.sources.gcs.source import checksum_in, create
from tests.support.command import clean_environment
from tests.support.proxy import FaultProxy, Reply

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def server() -> Iterator[FaultProxy]:
    with FaultProxy() as proxy:
        yield proxy


def listed(server: FaultProxy, item: dict) -> list[Entry]:
    server.upstream = lambda _: Reply(200, body=json.dumps({"items": [item]}).encode())
    env = Environment(clean_environment({"STORAGE_EMULATOR_HOST": server.url}))
    context = Context(env, Settings(), Retry(Settings(max_attempts=1)), "/nonexistent")
    try:
        return list(create(Url("gs://bucket"), context).walk(""))
    finally:
        context.retry.cancel()


def encoded(size: int) -> st.SearchStrategy[str | None]:
    return st.none() | st.binary(min_size=size, max_size=size).map(
        lambda data: base64.b64encode(data).decode()
    )


NUMBER = st.integers(0, 2**63 - 1).flatmap(
    lambda number: st.sampled_from([number, str(number), f"0{number}"])
)
DATE = st.sampled_from(
    [None, "2024-01-02T03:04:05.678Z", "2024-01-02T03:04:06Z", "2024-01-02T03:04:05.123456Z"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
REQUIRED = {"name": st.text(min_size=1, max_size=8), "size": NUMBER, "generation": NUMBER}
OPTIONAL = {
    "crc32c": encoded(4),
    "md5Hash": encoded(16),
    "contentEncoding": st.sampled_from([None, "", "gzip", "identity"]),
    "timeCreated": DATE,
    "updated": DATE,
    "fromTheFuture": st.just({"name": ["no"]}),
}
OBJECT = st.fixed_dictionaries(REQUIRED, optional=OPTIONAL)


@settings(QUICK, max_examples=150)
@given(OBJECT, st.sampled_from([*REQUIRED, *OPTIONAL]), JSON)
def test_any_value_in_any_field_is_read_or_refused(
    server: FaultProxy, item: dict, field: str, value: object
) -> None:
    try:
        (entry,) = listed(server, item | {field: value})
    except Unavailable:
        return
    assert entry.key
    assert 0 <= entry.size < 2**63


def test_a_date_in_an_emulators_own_form_does_not_fail_the_listing(server: FaultProxy) -> None:
    item = {"name": "a", "size": "1", "generation": "1", "timeCreated": "2024-01-02T03:04:05+01:00"}

    assert [entry.key for entry in listed(server, item)] == ["a"]


@QUICK
@given(st.binary(min_size=4, max_size=4), st.text(max_size=8).filter(lambda text: "crc32c" not in text))
def test_the_crc_is_found_among_other_hashes(crc: bytes, other: str) -> None:
    header = f"md5={'A' * 22}==,{other}, crc32c={base64.b64encode(crc).decode()}"

    assert checksum_in(header) == Checksum("crc32c", crc)
    assert checksum_in(other) is None
