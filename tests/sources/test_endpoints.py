"""Endpoints as people write them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.errors import BadConfig
from initializer.http.client import origin_of
from initializer.sources.endpoints import checked_endpoint


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("store:9000/", "https://store:9000"),
        ("HTTP://my_store.svc./a/", "http://my_store.svc./a"),
        ('"http://[::1]:80"', "http://[::1]:80"),
        ("https://user:word@host/c?sig=a/", "https://user:word@host/c?sig=a/"),
    ],
)
def test_a_usable_endpoint_gets_a_scheme(text: str, expected: str) -> None:
    assert checked_endpoint(text, "VARIABLE").reveal() == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://s3://models/m",
        "https://https://a",
        "gs://a",
        "http://",
        "a b",
        "a:99999",
        "a..b",
        "[::x]",
        "[1]",
    ],
)
def test_a_malformed_endpoint_names_its_setting(text: str) -> None:
    with pytest.raises(BadConfig, match="VARIABLE is not a valid HTTP address"):
        checked_endpoint(text, "VARIABLE")


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["http://", "a", "1", "::1", *":/@[].?# é"]), max_size=8).map("".join))
def test_the_transport_accepts_whatever_passes(text: str) -> None:
    try:
        url = checked_endpoint(text, "VARIABLE")
    except BadConfig:
        return
    assert origin_of(url).host
