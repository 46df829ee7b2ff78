"""Several runs fill one volume, as two init containers do, and a new model still replaces the old one."""

import pickle
import uuid
from pathlib import Path

import pytest

import initializer
from initializer.pipeline import container
from tests.fs.mounting import with_mounts
from tests.policy.signature.keys import make_identity
from tests.support.command import MANIFEST, Exit, manifest, manifest_files, published, run, tree, write_tree
from tests.support.minio import is_download
from tests.support.quick import quick
from tests.support.samples import tar_of
from tests.support.warm import forked

SOURCES = {
    "base": {"README.md": b"base", "w.npy": b"weights", "LICENSE": b"same"},
    "tokenizer": {"README.md": b"tokenizer", "vocab.txt": b"words", "LICENSE": b"same"},
    "other-base": {"v.npy": b"other weights"},
    "other-tokenizer": {"merges.txt": b"other words"},
    "labels": {"labels.txt": b"cat"},
    "first": {"first/w.npy": b"1"},
    "second": {"second/w.npy": b"2"},
}


class Volume:
    """Runs the command as one container after another."""

    def __init__(self, tmp_path: Path, dest: Path) -> None:
        self.top, self.dest = tmp_path, dest
        for name, files in SOURCES.items():
            write_tree(tmp_path / name, files)

    def fetch(self, source: str, who: str = "", below: str = "", **settings: object):
        """`who` is POD/CONTAINER as the kubelet's mounts show it, @HOST in a pod, or nothing."""
        pod, _, name = who.partition("/")
        home = f"/var/lib/kubelet/pods/{uuid.uuid5(uuid.NAMESPACE_DNS, pod)}"
        mounts = f"1 0 8:1 {home}/etc-hosts /etc/hosts rw - ext4 /dev/sda1 rw\n"
        mounts += f"2 0 8:1 {home}/containers/{name}/5f3a91c2 /dev/termination-log rw - ext4 /dev/sda1 rw\n"
        (self.top / "mountinfo").write_text(mounts if name else "")
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "HOSTNAME": who[1:]} if who.startswith("@") else {}
        env |= {f"STORAGE_{name.upper()}": value for name, value in settings.items()}
        return quick(str(self.top / source), self.dest / below, env)

    def holds(self, *sources: str) -> None:
        expected = {path: data for source in sources for path, data in tree(self.top / source).items()}
        assert tree(self.dest) == expected
        assert initializer.verify(self.dest).ok
        assert set(manifest_files(self.dest)) == set(expected)
        assert [source["uri"].rpartition("/")[2] for source in manifest(self.dest)["sources"]] == [*sources]
        for path, file in manifest_files(self.dest).items():
            assert (self.top / sources[file["source"]] / path).read_bytes() == expected[path]


@pytest.fixture
def volume(tmp_path, dest, monkeypatch) -> Volume:
    monkeypatch.setattr(container, "_MOUNT_TABLE", str(tmp_path / "mountinfo"))
    return Volume(tmp_path, dest)


@pytest.mark.parametrize("order", [("base", "tokenizer"), ("tokenizer", "base")], ids="-".join)
@pytest.mark.parametrize("pod", ["{}/{}", "@{}-x7k2p", "@{}-0", ""], ids=["uid", "host", "numbered", "none"])
def test_both_containers_files_stay_and_a_new_pod_finds_both_up_to_date(volume, order, pod):
    for source in order:
        volume.fetch(source, pod.format("one", source)).ok("is ready")
    volume.holds(*order)

    for name in ("one", "two"):
        for source in order:
            volume.fetch(source, pod.format(name, source)).ok("is up to date")
            volume.holds(*order)


# Each run as SOURCE:WHO, and the sources that DEST then holds.
HISTORIES = {
    "two models of one pod": ("first:p/a second:p/b", "first second"),
    "two models of one host": ("first:@p second:@p", "first second"),
    "a new pod": ("base:p/a tokenizer:p/b other-base:q/a", "other-base"),
    "a new pod that wants no weights": ("base:p/a tokenizer:q/a", "tokenizer"),
    "a new host": ("base:@p tokenizer:@q", "tokenizer"),
    "a StatefulSet's new pod": ("first:@web-0 second:@web-0", "second"),
    "one host with another model": ("base:@p other-base:@p", "other-base"),
    "a person in a pod": ("first:p/a second:p/a", "second"),
    "a script in one container": ("base:p/a tokenizer:p/a", "base tokenizer"),
    "a person": ("first: second:", "second"),
    "a person after two parts": ("base: tokenizer: other-base:", "other-base"),
    "a new base after its tokenizer": ("labels: base: labels: other-base:", "labels other-base"),
    "three parts": ("tokenizer: labels: base:", "tokenizer labels base"),
    "a new tokenizer": ("other-base: tokenizer: other-tokenizer:", "other-base other-tokenizer"),
    "a new pod's second URI": ("first:p/a base:p/b first:q/a second:q/b", "first second"),
    "a new pod's first URI": (
        "tokenizer:p/a other-base:p/b other-tokenizer:q/a",
        "other-tokenizer other-base",
    ),
    "replicas that overtake each other": ("first:p/a first:q/a second:p/b second:q/b", "first second"),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_a_source_joins_or_replaces_what_is_there(volume, history):
    runs, expected = HISTORIES[history]

    for word in runs.split():
        volume.fetch(*word.split(":")).ok()

    volume.holds(*expected.split())


def test_the_kubelets_mounts_name_the_container(volume):
    home = volume.top / f"pods/{uuid.uuid4()}/containers"
    log = write_tree(volume.top, {"log": b""}) / "log"
    for name in ("first", "second"):
        write_tree(home / name, {"0c1d2e3f": b""})
        run(
            volume.top / name, volume.dest, command=with_mounts(f"mount --bind {home}/{name}/0c1d2e3f {log}")
        ).ok()

    assert tree(volume.dest) == SOURCES["first"] | SOURCES["second"]


def test_a_source_whose_weights_come_late_replaces_the_old_model_then(volume):
    for source in ("base", "labels"):
        volume.fetch(source).ok()
    write_tree(volume.top / "labels", SOURCES["other-base"])

    volume.fetch("labels").ok()

    volume.holds("labels")


def test_two_containers_may_filter_one_source(volume):
    for pod in ("p", "q"):
        volume.fetch("base", f"{pod}/a", allow_patterns="*.npy,LICENSE").ok()
        result = volume.fetch("base", f"{pod}/b", allow_patterns="*.md,LICENSE").ok()

    result.says("is up to date")
    assert tree(volume.dest) == SOURCES["base"]


@pytest.mark.parametrize("live", [False, True], ids=["once", "live"])
def test_an_update_of_the_first_part_leaves_the_second_its_paths(volume, live):
    for source in ("base", "tokenizer"):
        volume.fetch(source).ok()
    (volume.top / "base/w.npy").rename(volume.top / "base/renamed.npy")

    forked(volume.top / "base", volume.dest, live=live).ok("keeping the files of")

    volume.holds("base", "tokenizer")


def test_a_file_that_replaced_the_first_parts_stays_until_that_is_fetched_again(volume):
    for source in ("base", "tokenizer", "other-tokenizer"):
        result = volume.fetch(source).ok()
    result.says("README.md stays")
    assert initializer.verify(volume.dest).ok

    for source in ("base", "other-tokenizer"):
        volume.fetch(source).ok()

    volume.holds("base", "other-tokenizer")


def test_an_edit_in_another_part_is_left_for_that_parts_run(volume):
    for source in ("base", "tokenizer"):
        volume.fetch(source).ok()
    write_tree(volume.dest, {"w.npy": b"trained"})

    volume.fetch("tokenizer").ok("must be fetched again", "w.npy")
    assert (tree(volume.dest)["w.npy"], initializer.verify(volume.dest).extra) == (b"trained", ("w.npy",))

    volume.fetch("base").ok("w.npy.kept")
    assert published(volume.dest) == SOURCES["base"] | SOURCES["tokenizer"]


def test_a_new_pod_downloads_neither_archive_again(bucket, proxy, dest):
    bucket.put({f"{name}.tar": tar_of(SOURCES[name]) for name in ("base", "tokenizer")})
    for pod in ("one", "two"):
        proxy.forget()
        env = bucket.env(proxy.url) | {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "HOSTNAME": pod}
        for name in ("base", "tokenizer"):
            quick(bucket.uri(f"{name}.tar"), dest, env).ok()

    assert (tree(dest), proxy.seen(is_download)) == (SOURCES["base"] | SOURCES["tokenizer"], [])


def test_a_named_server_is_asked_about_the_union(volume):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    weights = len(header).to_bytes(8, "little") + header + b"1"
    config = b'{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 8}'
    write_tree(volume.top / "llama", {"config.json": config, "model.safetensors": weights})
    write_tree(volume.top / "words", {"tokenizer.json": b"{}"})
    for alone in ("llama", "words"):
        volume.fetch(alone, server="vllm").fails(Exit.BAD_LAYOUT)

    volume.fetch("llama", "p/a").ok()
    volume.fetch("words", "p/b", server="vllm").ok()

    volume.holds("llama", "words")
    assert manifest(volume.dest)["layout"]["server"] == "vllm"


def test_each_part_is_held_to_its_own_digest(volume):
    digests = {}
    for name in ("base", "tokenizer"):
        digests[name] = initializer.download(volume.top / name, volume.top / f"alone-{name}", env={}).digest

    for outcome in ("is ready", "is up to date"):
        for name, digest in digests.items():
            volume.fetch(name, expect_digest=digest).ok(outcome)

    volume.holds("base", "tokenizer")
    volume.fetch("tokenizer", expect_digest=digests["base"]).fails(Exit.MISMATCH)


def test_a_source_that_nothing_vouches_for_cannot_replace_a_locked_file(volume):
    forked("lock", volume.top / "base", "--output", lock := volume.top / "lock").ok()
    volume.fetch("base", lock=lock).ok()

    volume.fetch("tokenizer").fails(Exit.MISMATCH, "README.md", "STORAGE_IGNORE_PATTERNS")
    volume.fetch("labels").ok()

    volume.fetch("base", lock=lock).ok("is up to date")
    volume.holds("base", "labels")


def test_a_signed_model_takes_in_no_unsigned_files_of_an_unknown_run(volume, model_signer):
    author = make_identity(volume.top)
    for name in ("other-base", "other-tokenizer"):
        model_signer.with_key(volume.top / name, author)
    volume.fetch("base").ok()
    volume.fetch("other-tokenizer", signature_key=author.public).fails(Exit.MISMATCH, "unsigned model")
    volume.fetch("labels").ok()

    volume.fetch("other-base", signature_key=author.public).ok()
    volume.holds("other-base")

    volume.fetch("other-tokenizer", signature_key=author.public).ok()
    volume.holds("other-base", "other-tokenizer")


def test_the_pickle_gate_sees_every_part(volume):
    write_tree(volume.top / "pickled", {"model.pkl": pickle.dumps({"a": 1})})
    volume.fetch("pickled").ok()

    volume.fetch("labels", pickles="none").fails(Exit.UNSAFE_CONTENT, "model.pkl")


def test_a_refused_part_does_not_stop_the_container_before_the_one_that_replaces_it(volume):
    write_tree(volume.top / "pickled", {"model.pkl": pickle.dumps({"a": 1})})
    volume.fetch("labels", "p/a").ok()
    volume.fetch("pickled", "p/b").ok()

    volume.fetch("labels", "q/a", pickles="none").ok()

    volume.holds("labels")


@pytest.mark.parametrize("inner_first", [False, True], ids=["outer-first", "inner-first"])
@pytest.mark.parametrize("shared", [{}, {"sub/vocab.txt": b"older", "sub/LICENSE": b"same"}], ids=len)
def test_a_destination_inside_another_leaves_two_true_manifests(volume, inner_first, shared):
    write_tree(volume.top / "base", shared)
    runs = [("base", "p/a", ""), ("tokenizer", "p/b", "sub")][:: -1 if inner_first else 1]

    for outcome in ("is ready", "is up to date"):
        for arguments in runs:
            volume.fetch(*arguments).ok(outcome)

    inner = {f"sub/{path}": data for path, data in SOURCES["tokenizer"].items()}
    files = {path: data for path, data in tree(volume.dest).items() if path != f"sub/{MANIFEST}"}
    assert files == SOURCES["base"] | inner
    assert initializer.verify(volume.dest).ok
    assert initializer.verify(volume.dest / "sub").ok
