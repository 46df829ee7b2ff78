"""`inspect`, `plan` and `verify` make each check that they are asked for, with the download's result."""

import hashlib
import json
import os
import pickle

import pytest

import initializer
from initializer import Settings
from tests.layout.samples import PICKLE
from tests.pipeline.dated import DAY, put_earlier
from tests.policy.signature.keys import make_identity
from tests.support.command import Exit, manifest, run, tree, write_tree
from tests.support.minio import is_download
from tests.support.samples import MIB, noise, tar_of
from tests.support.warm import forked

MODEL = {"digits.joblib": PICKLE, "labels.txt": b"0 1"}
SERVER = ("--server", "mlserver")


def sums(files, line="{hash}  {path}\n"):
    lines = (line.format(hash=hashlib.sha256(data).hexdigest(), path=path) for path, data in files.items())
    return "".join(lines).encode()


@pytest.fixture(scope="module")
def signed(tmp_path_factory, model_signer):
    """A signed model, with a right and a wrong value for each option."""
    top = tmp_path_factory.mktemp("signed")
    source, other = write_tree(top / "m", MODEL), write_tree(top / "other", MODEL | {"labels.txt": b"1 0"})
    keys = {}
    for name in ("author", "stranger"):
        (top / name).mkdir()
        keys[name] = make_identity(top / name)
    for directory in (source, other):
        model_signer.with_key(directory, keys["author"])
        forked("lock", directory, "-o", f"{directory}.lock").ok()
    forked(source, top / "dest", *SERVER).ok()
    values = {name: key.public for name, key in keys.items()}
    return top, values | {"top": top, "digest": manifest(top / "dest")["digest"]}


@pytest.mark.parametrize(
    ("option", "code"),
    [
        ("--lock={top}/m.lock", 0),
        ("--lock={top}/other.lock", Exit.MISMATCH),
        ("--expect-digest={digest}", 0),
        ("--expect-digest=" + "0" * 64, Exit.MISMATCH),
        ("--signature-key={author}", 0),
        ("--signature-key={stranger}", Exit.MISMATCH),
        ("--signature-key=/no/such.pem", Exit.BAD_CONFIG),
        ("--pickles=known", 0),
        ("--pickles=none", Exit.UNSAFE_CONTENT),
        ("--require-checksum", Exit.CORRUPT),
        ("--allow-sources={top}", 0),
        ("--allow-sources=s3://approved", Exit.UNSAFE_CONTENT),
    ],
)
def test_every_command_gives_the_result_of_the_download(signed, dest, option, code):
    top, values = signed
    commands = [(top / "m", dest), ("inspect", top / "m"), ("plan", top / "m"), ("verify", top / "dest")]

    results = [forked(*command, *SERVER, option.format(**values)) for command in commands]

    assert [result.code for result in results] == [code] * 4, [result.output for result in results]


def test_verify_applies_the_rules_of_the_cluster_and_says_so_in_its_result(signed):
    result = run("verify", signed[0] / "dest", "--json", env={"STORAGE_POLICY_PICKLES": "none"})

    assert result.fails(Exit.UNSAFE_CONTENT, "model.joblib").json()["ok"] is False


def test_verify_finds_an_unsigned_file_that_a_run_without_the_key_published(signed, tmp_path, dest):
    top, values = signed
    forked(write_tree(tmp_path / "m", tree(top / "m") | {"extra.py": b"print()"}), dest).ok()

    forked("verify", dest, "--signature-key", values["author"]).fails(Exit.MISMATCH, "extra.py")


def test_verify_says_when_it_cannot_make_a_check(tmp_path, dest):
    archive = {"model.tar": tar_of(MODEL)}
    source = write_tree(tmp_path / "m", archive)
    (tmp_path / "sums").write_bytes(sums(archive))
    forked(source, dest, "--lock", tmp_path / "sums").ok()
    forked("lock", source, "-o", tmp_path / "lock").ok()

    forked("verify", dest, "--lock", tmp_path / "sums").fails(Exit.BAD_CONFIG, "cannot be checked here")
    forked("verify", dest, "--lock", tmp_path / "lock").ok()


def test_inspect_looks_for_pickles_without_downloading_other_weights(bucket, proxy):
    bucket.put({"m/weights.dat": b"\0" + noise(4 * MIB), "m/notes.dat": pickle.dumps(os.getcwd)})

    result = forked("inspect", bucket.uri("m"), "--pickles", "known", env=bucket.env(proxy.url))

    result.fails(Exit.UNSAFE_CONTENT, "notes.dat", "getcwd")
    assert proxy.sent(is_download) < MIB


@pytest.mark.parametrize("command", ["inspect", "plan"])
def test_pickles_are_found_in_an_archive_and_ciphertext_is_refused(tmp_path, command):
    packed = write_tree(tmp_path / "packed", {"model.tar": tar_of(MODEL)})
    encrypted = write_tree(tmp_path / "encrypted", {"model.joblib.jwe": b"a.b.c.d.e"})

    forked(command, packed, "--pickles", "none").fails(Exit.UNSAFE_CONTENT, "digits.joblib")
    forked(command, encrypted).fails(Exit.BAD_CONFIG, "CONFIDENTIAL_ENABLED")


def test_the_servers_image_is_a_flag(tmp_path):
    source = write_tree(tmp_path / "m", {"labels.txt": b"0 1"})

    forked("inspect", source).ok()
    forked("inspect", source, "--server-image", "kserve/xgbserver:v0.15.0").fails(Exit.BAD_LAYOUT)


@pytest.mark.parametrize("name", ["STORAGE_POLICY_SIGNATURE_KEY", "STORAGE_EXPECTED_DIGEST"])
def test_a_check_under_an_unknown_name_stops_the_run(tmp_path, dest, name):
    result = forked(write_tree(tmp_path / "m", MODEL), dest, env={name: "x"})

    result.fails(Exit.BAD_CONFIG, name, "Fix:").left_unpublished(dest)


def test_a_service_named_storage_policy_stops_nothing(tmp_path, dest):
    env = {"STORAGE_POLICY_SERVICE_HOST": "127.0.0.1", "STORAGE_POLICY_PORT_80_TCP_PORT": 80}

    forked(write_tree(tmp_path / "m", MODEL), dest, env=env).ok()


@pytest.mark.parametrize("text", ["*.bin\n*.md\n", "\ufeff*.bin\r\n\r\n*.md", "*.bin,\n*.md"])
def test_patterns_may_be_on_lines_of_their_own(tmp_path, dest, text):
    source = write_tree(tmp_path / "m", {"a.bin": b"1", "b.md": b"2", "c.txt": b"3"})

    initializer.download(source, dest, Settings(ignore_patterns=text), {})

    assert tree(dest) == {"c.txt": b"3"}


def test_a_pattern_that_matches_nothing_is_named(tmp_path, dest):
    source = write_tree(tmp_path / "m", {"a.bin": b"1", "b.md": b"2"})

    result = forked(source, dest, "--ignore-patterns", json.dumps(["**/*.bin", "*.md"]))

    assert "pattern *.md" not in result.ok("the pattern **/*.bin matches no file").output
    assert tree(dest) == {"a.bin": b"1"}


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("SHA256SUMS", "{hash}  {path}\n"),
        ("sha256sums.txt", "\ufeff{hash} *.\\{path}\r\n"),
        ("checksums.txt", "SHA256 ({path}) = {hash}\n"),
        ("a.bin.sha256", "{hash}\n"),
    ],
)
def test_weights_are_held_to_the_list_that_came_with_them(bucket, dest, name, line):
    put_earlier(bucket, {"a.bin": b"damaged", name: sums({"a.bin": b"right"}, line)}, DAY)

    forked("inspect", bucket.uri("m"), env=bucket.env()).fails(Exit.MISMATCH, "a.bin")
    forked(bucket.uri("m"), dest, env=bucket.env()).fails(Exit.MISMATCH, name, "a.bin").left_unpublished(dest)


def test_a_list_that_is_out_of_date_refuses_nothing(bucket, dest):
    listed = sums({"a.bin": b"old", "b.bin": b"kept", "labels.txt": b"old"})
    put_earlier(bucket, {"SHA256SUMS": listed, "b.bin": b"kept", "labels.txt": b"edited"}, 2 * DAY)
    put_earlier(bucket, {"a.bin": b"retrained"}, DAY)

    forked(bucket.uri("m"), dest, env=bucket.env()).ok("SHA256SUMS is out of date for a.bin, labels.txt")


def test_a_list_of_checksums_is_a_lock(tmp_path, dest):
    source = write_tree(tmp_path / "m", MODEL | {"added.txt": b""})
    (lock := tmp_path / "SHA256SUMS").write_bytes(sums(MODEL | {"SHA256SUMS": b""}, "{hash}  ./{path}\r\n"))

    forked(source, dest, "--lock", lock).ok()
    forked("verify", dest, "--lock", lock).ok()
    write_tree(source, {"labels.txt": b"1 0"})
    forked(source, dest, "--lock", lock).fails(Exit.MISMATCH, "labels.txt (changed)")

    assert tree(dest) == MODEL
