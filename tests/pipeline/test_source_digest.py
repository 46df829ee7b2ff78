"""One digest names a model wherever it lands and however it is arranged."""

import hashlib
import json

import pytest

import initializer
from initializer import BadConfig, BadLayout, Mismatch, Settings
from initializer.commands.download import download_all
from initializer.commands.lock import make_lock
from initializer.core import documents
from initializer.core.environment import Environment
from initializer.pipeline.checked import open_checked
from initializer.pipeline.setup import Job
from tests.pipeline.released import digest_of
from tests.support.command import MANIFEST, manifest, published, tree, write_tree
from tests.support.samples import tar_of

MODEL = {"digits.joblib": b"\x80\x04}\x94.", "labels.txt": b"0 1"}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def download(source, dest, env=None, **options):
    return initializer.download(source, dest, Settings(**options), env or {})


@pytest.fixture(params=["directory", "archive"])
def source(request, tmp_path):
    files = MODEL if request.param == "directory" else {"model.tar": tar_of(MODEL)}
    return write_tree(tmp_path / "source", files)


def test_arranging_changes_the_digest_and_not_the_source_digest(source, dest):
    plain = download(source, dest)
    arranged = download(source, dest, server="mlserver", model_name="iris")
    (locked,) = make_lock([str(source)], Settings(server="mlserver"), Environment({})).sources

    assert plain.digest == digest_of(MODEL) != arranged.digest
    assert plain.source_digest == arranged.source_digest == locked.source_digest == digest_of(MODEL)


def test_either_digest_may_be_expected(source, tmp_path):
    arranged = download(source, tmp_path / "first", server="mlserver").digest

    for number, expected in enumerate((arranged, digest_of(MODEL))):
        for _ in range(2):
            found = download(source, tmp_path / str(number), server="mlserver", expect_digest=expected)
            assert found.digest == arranged
    with pytest.raises(Mismatch, match=arranged):
        download(source, tmp_path / "first", server="mlserver", expect_digest=digest_of({"a": b""}))


def test_each_source_keeps_its_digest_beside_others(source, dest, tmp_path):
    extra = write_tree(tmp_path / "extra", tokenizer := {"tokenizer_config.json": b"{}"})
    pairs = [(str(extra), str(dest)), (str(source), f"{dest}/inner")]

    together = download_all(Job.of(pairs, Settings(), Environment({}))).manifests[str(dest)]
    download(extra, tmp_path / "shared")
    job = Job.of(
        [(str(source), f"{tmp_path}/shared")], Settings(expect_digest=digest_of(MODEL)), Environment({})
    )

    assert [one.source_digest for one in together.sources] == [digest_of(tokenizer), digest_of(MODEL)]
    assert download_all(job).source_digest == digest_of(MODEL)
    assert manifest(tmp_path / "shared")["source_digest"] == digest_of(MODEL)
    assert tree(tmp_path / "shared") == MODEL | tokenizer
    # It would leave the run's other source unchecked.
    with pytest.raises(Mismatch):
        download_all(Job.of(pairs, Settings(expect_digest=digest_of(tokenizer)), Environment({})))


def test_a_manifest_with_no_source_digest_stays_up_to_date_and_gains_one_when_asked(store, dest):
    store.files = {"model.tar": tar_of(MODEL)}
    download(store.uri, dest)
    older = manifest(dest)
    del older["source_digest"], older["sources"][0]["source_digest"]
    (dest / MANIFEST).write_text(json.dumps(older))

    assert download(store.uri, dest).source_digest is None
    assert download(store.uri, dest, server="mlserver").source_digest == digest_of(MODEL)
    assert store.reads == {"model.tar": 1}


def test_a_lock_may_have_upper_case_hex(source, dest, tmp_path):
    lock = json.loads(documents.to_json(make_lock([str(source)], Settings(), Environment({}))))
    for file in lock["files"]:
        file["sha256"] = file["sha256"].upper()
    (tmp_path / "lock").write_text(json.dumps(lock))

    assert download(source, dest, lock=f"{tmp_path}/lock").source_digest == digest_of(MODEL)


ARCHIVE = tar_of({"w.bin": b"weights"})


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"w.bin": b"weights"}, "sha256:" + sha256(b"weights")),
        ({"w.bin": b"weights"}, sha256(b"weights").upper()),
        ({"m.tar": ARCHIVE}, "sha256:" + sha256(ARCHIVE)),
        ({"m.tar": ARCHIVE}, "sha256:" + sha256(b"weights")),
        (MODEL, digest_of(MODEL)),
    ],
    ids=["file", "bare hex", "archive", "sole member", "several files"],
)
def test_kserves_verification_digest_is_checked_on_every_run(store, dest, files, expected):
    store.files, wrong = files, {"VERIFICATION_DIGEST": "sha256:" + sha256(MODEL["labels.txt"])}

    with pytest.raises(Mismatch, match="VERIFICATION_DIGEST"):
        download(store.uri, dest, wrong)
    assert published(dest) == {}
    for options in ({}, {}, {"max_files": 9}):
        assert download(store.uri, dest, {"VERIFICATION_DIGEST": expected}, **options).all_parts[0].pinned
    with pytest.raises(Mismatch, match="VERIFICATION_DIGEST"):
        download(store.uri, dest, wrong)
    with pytest.raises(BadConfig, match="VERIFICATION_DIGEST"):
        download(store.uri, dest, {"VERIFICATION_DIGEST": "md5:00"})


def test_a_checked_model_has_the_unarranged_files_and_copies_no_local_one(source, tmp_path):
    scratch = write_tree(tmp_path / "tmp", {})
    env = Environment({"TMPDIR": str(scratch)})

    with open_checked(Job.of([(str(source), "/mnt/models")], Settings(server="mlserver"), env)) as model:
        for path, file in model.files.items():
            with open(file.location, "rb") as stream:
                assert (stream.read(), file.sha256) == (MODEL[path], sha256(MODEL[path]))
        assert (list(model.files), model.source_digest) == (list(MODEL), digest_of(MODEL))
        assert set(tree(scratch).values()).isdisjoint(tree(source).values())

    assert list(scratch.iterdir()) == []
    with (
        pytest.raises(BadLayout),
        open_checked(Job.of([(str(source), "/mnt/models")], Settings(server="tfserving"), env)),
    ):
        pass
