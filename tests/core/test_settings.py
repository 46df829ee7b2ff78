"""Settings from a program are checked as flags are."""

from pathlib import Path

import pytest

from initializer import BadConfig, Settings


@pytest.mark.parametrize(
    ("name", "given", "expected"),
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
def test_a_value_gets_its_own_type(name, given, expected):
    assert getattr(Settings(**{name: given}), name) == expected


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("compat", "nonsense"),
        ("connections", -1),
        ("connections", 1.5),
        ("allow_patterns", [1]),
        ("allow_patterns", "[" * 5000),
        ("cache_size", "1e999"),
        ("cache_size", "nan"),
        ("wait", float("inf")),
        ("read_timeout", 0),
        ("server", 5),
        ("expect_digest", "abc"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_value_is_named(name, given):
    with pytest.raises(BadConfig, match=f"^{name} is "):
        Settings(**{name: given})
