"""Secrets stay out of what a run prints, and the list of them stays out of what it stores."""

import json

import pytest

from tests.pipeline.test_consistency import MODEL, hide_keys
from tests.support.command import IMPATIENT, Exit, manifest, run, tree, write_tree
from tests.support.minio import is_listing
from tests.support.proxy import FaultProxy, Reply


@pytest.mark.parametrize(
    ("template", "code"),
    [
        ("http://{host}/m.bin?sig=it's ZZSECRET", Exit.NOT_FOUND),
        ('"http://{host}/m.bin?sig=ZZSECRET"', Exit.NOT_FOUND),
        ("http://{host}/redirect", Exit.NOT_FOUND),
        ("nope://user:ZZSECRET/ZZSECRET@{host}/m.bin", Exit.BAD_CONFIG),
    ],
    ids=["apostrophe", "quoted", "redirect", "slash-in-password"],
)
@pytest.mark.parametrize("role", ["source", "lock"])
def test_a_signed_address_reaches_neither_log(tmp_path, dest, template, code, role):
    def respond(request):
        if request.path == "/redirect":
            return Reply(302, {"Location": "/m.bin?sig=it's ZZSECRET"})
        return Reply(404, body=request.target.encode())

    log = write_tree(tmp_path, {"log": b"", "m/a": b"1"}) / "log"
    env = IMPATIENT | {"STORAGE_TERMINATION_LOG": log, "STORAGE_LOG_LEVEL": "debug"}
    with FaultProxy(respond) as web:
        uri = template.format(host=web.url.removeprefix("http://"))
        result = run(*([uri, dest] if role == "source" else [tmp_path / "m", dest, "--lock", uri]), env=env)

    result.fails(code, "Fix:")
    assert "ZZSECRET" not in result.output + log.read_text()


def test_a_refused_argument_is_not_repeated_with_its_secret(dest):
    result = run("--lok=https://host/lock?sig=it's%20ZZSECRET", "m", dest).fails(Exit.BAD_CONFIG, "--lok")

    assert "ZZSECRET" not in result.output


def test_a_name_that_equals_a_secret_is_stored_whole(bucket, proxy, dest):
    bucket.put(MODEL, "bert-base")
    uri, env = bucket.uri("bert-base"), bucket.env(proxy.url) | {"MY_TOKEN": "bert-base"}
    run(uri, dest, env=env).ok()
    assert (
        manifest(dest)["sources"][0]["uri"]
        == run("lock", uri, env=env).ok().json()["sources"][0]["uri"]
        == uri
    )
    short = proxy.add(hide_keys(1), is_listing)

    run(uri, dest, env=env).ok()

    assert (short.hits, tree(dest)) == (1, MODEL)


def test_an_older_lock_with_a_blanked_name_still_fetches_past_versions(bucket, dest, tmp_path):
    bucket.enable_versioning()
    bucket.put(MODEL, "bert-base")
    uri, env = bucket.uri("bert-base"), bucket.env() | {"TOKENIZER_NAME": "bert-base"}
    lock = run("lock", uri, env=env).ok().json()
    lock["sources"][0]["uri"] = bucket.uri("***")
    (tmp_path / "lock").write_text(json.dumps(lock))
    bucket.put({"a.bin": b"overwritten"}, "bert-base")

    run(uri, dest, "--lock", tmp_path / "lock", env=env).ok()

    assert tree(dest) == MODEL
