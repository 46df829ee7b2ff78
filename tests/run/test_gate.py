"""--allow-sources, and the cluster's policy above it."""

import pytest

import initializer
from initializer import Settings
from tests.support.command import Exit, run, tree, write_tree


def test_a_source_that_is_not_allowed_is_never_contacted(bucket, proxy, dest):
    env = bucket.env(proxy.url) | {"STORAGE_ALLOW_SOURCES": f"{bucket.uri('prod')},hf://acme"}

    for words in (
        [bucket.uri("prod-2"), dest],
        *([name, bucket.uri("dev")] for name in ("plan", "inspect", "lock")),
    ):
        run(*words, env=env).fails(Exit.UNSAFE_CONTENT, "not among the allowed", "STORAGE_ALLOW_SOURCES")

    assert (proxy.seen(), list(dest.iterdir())) == ([], [])


def test_a_setting_can_narrow_the_policy_and_never_widen_it(tmp_path, dest):
    one, two, other = (write_tree(tmp_path / name, {"a": b"1"}) for name in ("prod/1", "prod/2", "dev"))
    policy = {"STORAGE_POLICY_ALLOW_SOURCES": str(tmp_path / "prod")}

    with pytest.raises(initializer.UnsafeContent, match="STORAGE_POLICY_ALLOW_SOURCES"):
        initializer.download(other, dest, Settings(allow_sources=(str(other),)), policy)
    with pytest.raises(initializer.UnsafeContent, match="STORAGE_ALLOW_SOURCES"):
        initializer.download(two, dest, Settings(allow_sources=(str(one),)), policy)
    initializer.download(one, dest, Settings(), policy)

    assert tree(dest) == {"a": b"1"}


def test_a_model_that_is_already_in_place_is_held_to_a_new_rule(tmp_path, dest):
    source = write_tree(tmp_path / "dev", {"a": b"1"})
    initializer.download(source, dest, Settings(), {})

    with pytest.raises(initializer.UnsafeContent):
        initializer.download(source, dest, Settings(allow_sources=("s3://",)), {})
