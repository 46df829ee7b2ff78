"""Fetching until the listing holds still."""

import hashlib

import pytest

import initializer
from initializer import Settings
from initializer.core.errors import changed
from initializer.core.manifest import model_digest
from initializer.core.settings import OPTIONS
from tests.support.command import published, tree
from tests.support.samples import tar_of


def fetch(store, dest, **options):
    return initializer.download(store.uri, dest, Settings(**options), {})


def test_a_steady_source_is_listed_twice_and_read_once(store, dest):
    store.files = {"a": b"1", "b": b"2"}

    fetch(store, dest)

    assert (tree(dest), store.listings, store.reads) == (store.files, 2, {"a": 1, "b": 1})


def test_a_later_round_fetches_only_the_difference(store, dest):
    store.files = {"a": b"1"}
    store.after_listing = [lambda: store.files.update(b=b"2"), lambda: store.files.update(b=b"3")]

    fetch(store, dest)

    assert (tree(dest), store.reads) == ({"a": b"1", "b": b"3"}, {"a": 1, "b": 1})


def test_a_change_that_the_filters_leave_out_starts_no_round(store, dest):
    store.files = {"a.bin": b"1"}
    store.after_listing = [lambda: store.files.update({"train.log": b"2"})]

    fetch(store, dest, ignore_patterns="*.log")

    assert (tree(dest), store.listings) == ({"a.bin": b"1"}, 2)


def test_rounds_end_after_five_changes(store, dest):
    store.files = {"a": b"1"}
    store.after_listing = [lambda: store.files.update(a=store.files["a"] + b"1")] * 100

    with pytest.raises(initializer.SourceChanged, match="for 5 tries"):
        fetch(store, dest)

    assert (published(dest), store.listings) == ({}, 6)


def test_a_rerun_lists_once_and_reads_nothing(store, dest):
    store.files = {"a": b"1"}
    first = fetch(store, dest)

    assert (fetch(store, dest, connections=3), store.listings, store.reads) == (first, 3, {"a": 1})


@pytest.mark.parametrize("change", [{"md5": False}, {"max_depth": 9}, {"allow_broken": True}], ids=str)
def test_an_option_that_affects_the_result_is_in_the_fingerprint(store, dest, change):
    store.files = {"a": b"1"}

    assert {OPTIONS[name].affects for name in change} == {"result"}
    assert fetch(store, dest).fingerprint != fetch(store, dest, **change).fingerprint
    assert store.reads == {"a": 1}


@pytest.mark.parametrize("checked", [True, False], ids=["with-checksums", "without"])
def test_waiting_for_files_that_arrive_in_turn_reads_each_once(store, dest, tmp_path, checked):
    shards = {f"shard-{number}": b"%d" % number for number in range(5)}
    digest = model_digest({name: hashlib.sha256(content).hexdigest() for name, content in shards.items()})
    store.has_checksums = checked
    for name in shards:
        store.after_listing += [
            lambda name=name: store.files.update({name: shards[name]}),
            lambda: None,
            lambda: None,
        ]

    fetch(store, dest, wait=600, expect_digest=digest)

    assert (tree(dest), store.reads) == (shards, dict.fromkeys(shards, 1))


def test_an_archive_that_is_overwritten_while_its_old_members_are_checked_is_fetched(store, dest):
    store.has_checksums = False
    store.files = {"model.tar": tar_of({"a": b"old"})}
    fetch(store, dest, md5=False)

    def overwritten(entry):
        del store.checksum
        store.files = {"model.tar": tar_of({"a": b"new"})}
        raise changed(entry.key)

    store.checksum = overwritten
    fetch(store, dest)

    assert tree(dest) == {"a": b"new"}


def test_a_refused_pickle_has_the_name_that_its_source_gave(store, dest):
    store.files = {"digits.joblib": b"\x80\x04}\x94."}

    with pytest.raises(initializer.UnsafeContent, match=r"^digits\.joblib holds a pickle"):
        initializer.download(store.uri, dest, initializer.Settings(server="mlserver", pickles="none"), {})
