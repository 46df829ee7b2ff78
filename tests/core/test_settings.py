"""Settings from a program are checked as flags are."""

import contextlib
import dataclasses
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer import BadConfig, Settings
from initializer.core.settings import OPTIONS, variable_for


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("allow_patterns", "*.json", ("*.json",)),
        ("allow_patterns", ["a", " b ", ""], ("a", "b")),
        ("allow_patterns", "[ab]*.bin, *.txt", ("[ab]*.bin", "*.txt")),
        ("ignore_patterns", None, ()),
        ("compat", "RClone", "rclone"),
        ("cache", Path("/cache"), "/cache"),
        ("cache_size", "1.5Ki", 1536),
        ("connections", 0, None),
        ("wait", "30s", 30.0),
        ("md5", "No", False),
        ("expect_digest", "AB" * 32, "sha256:" + "ab" * 32),
    ],
)
def test_a_value_gets_its_own_type(name, value, expected):
    assert getattr(Settings(**{name: value}), name) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("compat", "nonsense"),
        ("connections", -1),
        ("connections", 1.5),
        ("allow_patterns", [1]),
        ("allow_patterns", '["a", ' + "[" * 5000),
        ("cache_size", "1e999"),
        ("cache_size", "nan"),
        ("wait", float("inf")),
        ("read_timeout", 0),
        ("server", 5),
        ("expect_digest", "abc"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_value_is_named(name, value):
    with pytest.raises(BadConfig, match=f"^{name} is "):
        Settings(**{name: value})


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.text() | st.text("019.e-+[]\"',kMis{}", max_size=8))
def test_any_text_is_a_value_or_bad_config(text):
    for name in OPTIONS:
        with contextlib.suppress(BadConfig):
            read = Settings.from_environment({variable_for(name): text})
            assert dataclasses.replace(read) == read


def test_no_retries_means_one_attempt():
    assert Settings.from_environment({"S3_MAX_ATTEMPTS": "0"}).max_attempts == 1
