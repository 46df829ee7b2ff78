"""--allow-sources and --pickles, and the cluster's policy above them."""

import pickle
import textwrap

import pytest

import initializer
from initializer import Settings
from tests.support.command import Exit, run, tree, write_tree
from tests.support.samples import tar_of
from tests.support.warm import forked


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


ODD_PICKLE = pickle.dumps(textwrap.dedent, 4)


@pytest.mark.parametrize("packed", [False, True], ids=["file", "archive"])
def test_a_pickle_in_place_or_in_the_cache_is_held_to_a_new_rule(bucket, dest, tmp_path, packed):
    files = {"model.pkl": ODD_PICKLE}
    bucket.put({"m.tar": tar_of(files)} if packed else files, "m")
    words, env = (bucket.uri("m"), "--cache", tmp_path / "cache"), bucket.env()
    forked(*words, dest, env=env).ok()

    for directory in (dest, tmp_path / "fresh"):
        forked(*words, directory, "--pickles", "known", env=env).fails(Exit.UNSAFE_CONTENT, "textwrap.dedent")
    forked(*words, dest, "--pickles", "known", "--pickle-imports", "textwrap.dedent", env=env).ok()

    assert (tree(dest), tree(tmp_path / "fresh")) == (files, {})


def test_no_option_loosens_the_policy_on_pickles(tmp_path, dest):
    source = write_tree(tmp_path / "m", {"model.pkl": ODD_PICKLE})
    loose = Settings(pickle_imports="textwrap.dedent", enforce=False, allow_broken=True)
    initializer.download(source, dest, loose, {})
    policy = {"STORAGE_POLICY_PICKLES": "known"}

    with pytest.raises(initializer.UnsafeContent, match=r"textwrap\.dedent"):
        initializer.download(source, dest, loose, policy)
    initializer.download(
        source, dest, Settings(), policy | {"STORAGE_POLICY_PICKLE_IMPORTS": "textwrap.dedent"}
    )
