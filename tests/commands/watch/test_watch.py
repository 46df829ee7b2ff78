"""`watch` follows a source in MinIO, and tells the server."""

import gc
import json
import os
import signal
import urllib.request
from pathlib import Path

import pytest

from tests.commands.watch.sidecar import NEW, OLD, Sidecar, errors, model_in, triton_repository
from tests.layout.samples import ADAPTER, safetensors, under
from tests.policy.signature.keys import make_identity
from tests.support.command import Exit, manifest, run, start, tree, write_tree
from tests.support.minio import is_download, is_listing
from tests.support.proxy import ALWAYS, Call, Reply, Reset, Status
from tests.support.samples import tar_of
from tests.support.tools import answers, free_port, wait_until
from tests.support.warm import forked


def test_an_idle_round_is_one_listing(watching, proxy, dest):
    watcher = watching(OLD)
    proxy.forget()

    watcher.rounds(3)

    assert tree(dest) == OLD
    assert len(proxy.seen()) == len(proxy.seen(is_listing)) == 3


def test_a_change_is_published_once_it_has_held_still(watching, bucket, proxy, server, dest):
    watcher, before = watching(OLD, notify=f"{server.url}/hook"), manifest(dest)["digest"]
    proxy.forget()
    for name in ("a.txt", "c.txt"):
        bucket.put({name: NEW[name]}, "m")
        watcher.rounds(1)
        assert (model_in(dest), watcher.state) == (OLD, (200, {"uploading"}))

    watcher.rounds(3)

    assert (model_in(dest), len(proxy.seen(is_download))) == (NEW, 2)
    _, posted = (json.loads(request.body) for request in server.seen())
    assert (posted["previous_digest"], posted["digest"]) == (before, manifest(dest)["digest"])


def test_an_upload_that_resumes_during_the_download_has_to_hold_still_again(watching, bucket, proxy, dest):
    watcher = watching(OLD)
    bucket.put({"a.txt": b"new"}, "m")
    proxy.add(Call(lambda _: bucket.put({"c.txt": b"added"}, "m")), is_download)

    watcher.rounds(3)
    assert tree(dest) == OLD
    watcher.rounds(1)

    assert tree(dest) == NEW


def test_a_bad_version_is_fetched_and_reported_once(watching, bucket, proxy, server, dest, caplog):
    watcher = watching({"m.tar": tar_of(OLD)}, notify=server.url)
    bucket.put({"m.tar": tar_of({"../outside": b"1"})}, "m")
    proxy.forget()

    watcher.rounds(6)

    (report,) = errors(caplog)
    assert "stays in place" in report and "outside" in report
    assert (model_in(dest), len(proxy.seen(is_download)), len(server.seen())) == (OLD, 1, 1)
    bucket.put({"m.tar": tar_of(NEW)}, "m")
    watcher.rounds(2)
    assert (model_in(dest), len(server.seen())) == (NEW, 2)


@pytest.mark.parametrize("failing", [is_listing, is_download], ids=["listing", "download"])
def test_an_outage_is_reported_once_and_outlasted(watching, bucket, proxy, dest, caplog, failing):
    watcher = watching(OLD)
    bucket.put(NEW, "m")
    outage = proxy.add(Status(503), failing, times=ALWAYS)

    watcher.rounds(4)
    assert (len(errors(caplog)), tree(dest)) == (1, OLD)
    proxy.remove(outage)
    watcher.rounds(2)

    assert tree(dest) == NEW


def test_a_version_waits_for_its_signature(watching, bucket, dest, tmp_path, model_signer):
    author, directory = make_identity(tmp_path), write_tree(tmp_path / "signed", OLD)
    model_signer.with_key(directory, author)
    watcher, first = watching(tree(directory), signature_key=author.public), tree(directory)
    bucket.put(NEW, "m")

    watcher.rounds(3)
    assert model_in(dest) == first
    model_signer.with_key(write_tree(directory, NEW), author)
    bucket.put({"model.sig": tree(directory)["model.sig"]}, "m")
    watcher.rounds(2)

    assert model_in(dest) == tree(directory)


def test_it_follows_a_lock_that_is_replaced(watching, bucket, dest, tmp_path):
    lock = ("lock", bucket.uri("m/"), "--output", tmp_path / "lock")
    bucket.put(OLD, "m")
    run(*lock, env=bucket.env()).ok()
    watcher = watching({"c.txt": b"added"}, lock=tmp_path / "lock", cache=tmp_path / "cache")
    assert model_in(dest) == OLD

    run(*lock, env=bucket.env()).ok()
    watcher.rounds(1)

    assert model_in(dest) == OLD | {"c.txt": b"added"}


def test_a_notification_is_sent_until_it_is_accepted(watching, server, caplog):
    refusal = server.add(Status(503), times=2)
    watcher = watching(OLD, notify=server.url.replace("//", "//:ZZSECRET@") + "/hook?key=ZZSECRET")

    assert (watcher.state, watcher.metric("notifications_waiting")) == ((200, {"unanswered"}), 1)
    watcher.rounds(4)

    assert (refusal.hits, len(server.seen())) == (2, 3)
    assert server.seen()[-1].headers["authorization"] == "Bearer ZZSECRET"
    assert "HTTP 503" in caplog.text and "ZZSECRET" not in caplog.text


def test_triton_is_told_only_of_the_models_that_changed(watching, bucket, server):
    watcher = watching(triton_repository(a=b"1", b=b"1", c=b"1"), server="triton", notify=server.url)
    server.forget()
    bucket.put(triton_repository(b=b"2"), "m")
    bucket.delete("m/c/config.pbtxt", "m/c/1/model.py")

    watcher.rounds(2)

    assert [r.path for r in server.seen()] == [
        "/v2/repository/models/c/unload",
        "/v2/repository/models/b/load",
    ]


def test_vllm_is_told_of_each_adapter_that_came_changed_or_went(watching, bucket, server, dest):
    files = under("kept", ADAPTER) | under("changed", ADAPTER) | under("gone", ADAPTER)
    watcher = watching(files, server="vllm", notify=server.url)
    assert sorted(server.loaded) == ["changed", "gone", "kept"]
    server.forget()
    bucket.put({"changed/adapter_model.safetensors": safetensors(3)}, "m")
    bucket.delete(*under("m/gone", ADAPTER))

    watcher.rounds(2)

    unload, load = ((request.path, json.loads(request.body)) for request in server.posts())
    assert unload == ("/v1/unload_lora_adapter", {"lora_name": "gone"})
    assert os.path.normpath(load[1].pop("lora_path")) == str(dest / "changed")
    assert load == ("/v1/load_lora_adapter", {"lora_name": "changed", "load_inplace": True})
    bucket.put({"changed/adapter_model.safetensors": safetensors(3)[:-1]}, "m")
    watcher.rounds(2)
    assert (len(server.posts()), tree(dest)["changed/adapter_model.safetensors"]) == (2, safetensors(3))


@pytest.mark.parametrize(
    ("version", "steps"),
    [
        ("0.35.0", ["in place"]),
        ("0.32.0+cpu", ["in place", "unload", "load"]),
        ("0.1.dev1+gabcdef", ["in place", "unload", "load"]),
        ("0.11.2", ["unload", "load"]),
    ],
)
def test_vllm_is_not_left_to_remember_load_inplace(watching, bucket, server, version, steps):
    server.vllm_version = version
    watcher = watching(ADAPTER, notify_server="vllm", notify_model="chat", notify=server.url)
    bucket.put({"adapter_model.safetensors": safetensors(3)}, "m")

    watcher.rounds(2)

    bodies = [json.loads(request.body) for request in server.posts()]
    sent = ["in place" if "load_inplace" in b else "load" if "lora_path" in b else "unload" for b in bodies]
    assert sent == ["load", *steps]
    assert server.loaded["chat"]["adapter_model.safetensors"] == safetensors(3)


def test_a_server_that_cannot_reload_is_no_value_for_notify_server(tmp_path, dest):
    result = run("watch", tmp_path, dest, "--notify-server=llamacpp", "--notify=http://127.0.0.1:9")
    result.fails(Exit.BAD_CONFIG, "one of mlserver, triton, vllm")


def test_vllm_never_gets_one_path_twice_as_its_prefix_cache_is_keyed_by_it(watching, bucket, server, dest):
    watcher = watching(under("a", ADAPTER), server="vllm", notify=server.url)
    for weights in (safetensors(3), ADAPTER["adapter_model.safetensors"]):
        bucket.put({"a/adapter_model.safetensors": weights}, "m")
        watcher.rounds(2)
        assert server.loaded["a"]["adapter_model.safetensors"] == weights

    paths = {json.loads(request.body)["lora_path"] for request in server.posts()}
    assert len(paths) == 3 and all(os.path.samefile(path, dest / "a") for path in paths)


def test_a_vllm_that_has_restarted_gets_its_adapters_again(watching, server):
    watcher = watching(under("a", ADAPTER) | under("b", ADAPTER), server="vllm", notify=server.url)
    watcher.rounds(2)
    assert len(server.posts()) == 2
    server.loaded.clear()

    watcher.rounds(1)

    assert server.loaded == {"a": ADAPTER, "b": ADAPTER}


@pytest.mark.parametrize("failure", ["none", "echo", "reset", "closed"])
def test_only_the_origin_of_the_notification_address_is_logged(server, tmp_path, dest, failure):
    if failure == "echo":
        server.add(Call(lambda request: Reply(500, body=request.target.encode())), times=ALWAYS)
    elif failure == "reset":
        server.add(Reset(), times=ALWAYS)
    origin = f"http://127.0.0.1:{free_port()}" if failure == "closed" else server.url
    words = ("--notify", f"{origin}/hooks/ZZTOKEN", "--log-level=debug", "--interval=0.001")

    result = forked("watch", write_tree(tmp_path / "m", OLD), dest, *words, rounds=2).ok(origin)

    assert "ZZTOKEN" not in result.output and "/hooks" not in result.output


@pytest.mark.parametrize("address", ["ftp://host/ZZTOKEN", "host/ZZTOKEN"])
def test_an_unusable_notification_address_is_not_repeated(tmp_path, dest, address):
    result = forked("watch", write_tree(tmp_path / "m", OLD), dest, "--notify", address, rounds=1)

    assert "ZZTOKEN" not in result.fails(Exit.BAD_CONFIG, "STORAGE_NOTIFY").output


@pytest.mark.parametrize(
    ("updates", "idle_rounds"), [(30, 2), pytest.param(60, 20, marks=pytest.mark.servers)]
)
def test_its_memory_is_flat_over_many_updates_from_s3(bucket, proxy, dest, updates, idle_rounds):
    bucket.put(OLD, "m")
    resident, env = [], bucket.env(proxy.url) | {"STORAGE_SETTLE": 0}

    with start("watch", bucket.uri("m/"), dest, "--interval", 0.001, env=env) as running:
        for version in range(updates):
            bucket.put({"m/a.txt": b"%d" % version})
            wait_until(
                lambda v=version: running.finished or running.output.count("is ready") > v, "the update"
            )
            proxy.forget()
            wait_until(lambda: running.finished or len(proxy.seen()) >= idle_rounds, "idle rounds")
            resident.append(int(Path(f"/proc/{running.process.pid}/statm").read_text().split()[1]) * 4096)

    assert max(resident[-10:]) < min(max(resident[5:15]) + 3 * 2**20, 100 * 2**20), resident


def test_nothing_piles_up_over_a_thousand_rounds(tmp_path, dest, caplog):
    source = write_tree(tmp_path / "m", OLD)
    watcher = Sidecar(source, dest)
    held = []
    for number in range(1100):
        if number % 50 == 0:
            write_tree(source, {"a.txt": b"%d" % number})
        watcher.rounds(1)
        if number in (99, 1099):
            caplog.clear()
            gc.collect()
            held.append((len(gc.get_objects()), len(os.listdir("/proc/self/fd"))))

    assert tree(dest)["a.txt"] == b"1050"
    assert held[1][0] - held[0][0] < 200 and held[1][1] <= held[0][1]


def test_the_command_serves_readiness_and_metrics_and_stops_with_exit_0(bucket, dest, tmp_path):
    port, log = free_port(), write_tree(tmp_path, {"log": b""}) / "log"
    words = ("watch", bucket.uri("m"), dest, "--interval", 0.1, "--listen", f"127.0.0.1:{port}")

    def metrics():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()

    with start(*words, env=bucket.env() | {"STORAGE_TERMINATION_LOG": log}) as running:
        wait_until(lambda: running.finished or "no model is in place yet" in running.output, "a failed round")
        assert not answers(port, "/ready")
        bucket.put({"m/a.txt": b"12345"})
        wait_until(lambda: running.finished or answers(port, "/ready"), "readiness")
        shown = metrics()
        running.send(signal.SIGTERM)
        running.wait().ok()

    digest = manifest(dest)["digest"]
    assert json.loads(log.read_text())["digest"] == digest
    assert f'storage_initializer_model_info{{digest="{digest}",revision=""}} 1.0' in shown
    assert "storage_initializer_fetched_bytes_total 5.0" in shown
    assert 'storage_initializer_failures_total{exit_code="3"}' in shown
    assert "storage_initializer_last_success_timestamp_seconds 0.0" not in shown


@pytest.mark.parametrize(
    "words", [["--listen", "nowhere"], ["--notify", "ftp://x"], ["--lock", "/"]], ids=str
)
def test_a_bad_option_ends_it_at_once(tmp_path, dest, words):
    source = write_tree(tmp_path / "m", OLD)
    words = [str(source) if word == "/" else word for word in words]

    run("watch", source, dest, *words, timeout=60).fails(Exit.BAD_CONFIG, "Fix:")
