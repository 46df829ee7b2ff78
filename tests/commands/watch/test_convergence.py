"""After a kill, an outage or damage, the source, DEST and the server agree, or the status says why not."""

import itertools
import shutil
import signal

import pytest
import trustme

import initializer
from tests.commands.watch.sidecar import NEW, OLD, PATIENT, Sidecar, errors, model_in, triton_repository
from tests.layout.samples import content
from tests.pipeline.dated import DAY, put_earlier, sharded_model, shards, weights
from tests.policy.signature.keys import make_identity
from tests.support import certificates
from tests.support.command import manifest, published, tree, write_tree
from tests.support.minio import is_download
from tests.support.model_server import ModelServer
from tests.support.proxy import ALWAYS, Cut, Reset, Status
from tests.support.samples import MIB, noise, tar_of
from tests.support.stand_ins import s3_error
from tests.support.warm import forked

NO_SUCH_KEY = s3_error(404, "NoSuchKey")


def test_a_single_file_is_delivered_with_the_files_that_it_names(watching, bucket, proxy, dest):
    files = {name: content(name) for name in ("net.onnx", "net.onnx.data")}
    watcher = watching(files, "m/net.onnx")
    assert tree(dest) == files
    proxy.forget()
    watcher.rounds(3)
    assert (proxy.seen(is_download), watcher.state) == ([], (200, set()))

    bucket.put(newer := {"net.onnx.data": bytes(len(files["net.onnx.data"]))}, "m")
    watcher.rounds(2)

    assert tree(dest) == files | newer


def test_a_locked_file_that_is_missing_for_a_while_is_fetched_later(watching, bucket, proxy, dest, tmp_path):
    bucket.put(OLD, "m")
    forked("lock", bucket.uri("m/"), "--output", tmp_path / "lock", env=bucket.env()).ok()
    outage = proxy.add(NO_SUCH_KEY, is_download, times=ALWAYS)
    watcher = watching({}, lock=tmp_path / "lock")
    assert watcher.state == (503, {"no_model", "failing"})

    proxy.remove(outage)
    watcher.rounds(1)

    assert (model_in(dest), watcher.state) == (OLD, (200, set()))


def test_a_listed_key_that_cannot_be_read_is_counted_logged_and_backed_off(
    watching, bucket, proxy, dest, caplog
):
    watcher = watching(OLD, **PATIENT)
    bucket.put(NEW, "m")
    proxy.add(NO_SUCH_KEY, is_download, times=ALWAYS)
    watcher.rounds(2)
    proxy.forget()

    watcher.rounds(3)

    assert (tree(dest), proxy.seen(is_download), watcher.state) == (OLD, [], (200, {"failing"}))
    assert len(errors(caplog)) == watcher.metric("failures_total", exit_code=7) == 1


def test_a_model_that_was_deleted_while_watch_was_down_is_unloaded(watching, bucket, server):
    watching(triton_repository(a=b"1", b=b"1"), server="triton", notify=server.url)
    bucket.delete("m/b/config.pbtxt", "m/b/1/model.py")
    outage = server.add(Reset(), times=ALWAYS)
    watching({}, server="triton", notify=server.url).rounds(1)
    server.remove(outage)

    watching({}, server="triton", notify=server.url)

    assert list(server.loaded) == ["a"]


def test_the_server_hears_of_dest_though_the_source_has_since_gone_bad(watching, bucket, server):
    watcher = watching({"m.tar": tar_of(OLD)}, notify=server.url)
    outage = server.add(Reset(), times=ALWAYS)
    bucket.put({"m.tar": tar_of(NEW)}, "m")
    watcher.rounds(2)
    server.remove(outage)

    watcher = watching({"m.tar": tar_of({"../outside": b"1"})}, notify=server.url)
    watcher.rounds(1)

    assert (server.loaded, watcher.state) == ({"": NEW}, (200, {"failing"}))


def test_an_update_that_was_killed_is_mended_while_the_store_is_down(tmp_path):
    # Somebody else's directory makes the update a list of renames, as on a mount point.
    source, foreign = tmp_path / "m", {"theirs/x": b"not ours"}
    old, new = ({f"{number}.txt": version for number in range(8)} for version in (b"old", b"new"))
    initializer.download(write_tree(source, old), write_tree(tmp_path / "start", foreign), env={})
    for point in itertools.count(12, 12):
        dest = shutil.copytree(tmp_path / "start", tmp_path / f"volume-{point}/models")
        result = forked(write_tree(source, new), dest, kill_at=point, live=True)
        assert result.code == -signal.SIGKILL, result.output
        if published(dest) not in (old | foreign, new | foreign):
            break
    shutil.rmtree(source)

    watcher = Sidecar(source, dest)

    assert (published(dest), watcher.state) == (old | foreign, (200, {"failing"}))
    assert initializer.verify(dest).ok


def test_a_restart_keeps_what_an_update_had_downloaded(watching, bucket, proxy, dest):
    watcher = watching(OLD)
    bucket.put({"weights": noise(24 * MIB)}, "m")
    outage = proxy.add(Cut(at=24 * MIB - 1), is_download, times=ALWAYS)
    watcher.rounds(2)
    assert watcher.state == (200, {"failing"})
    proxy.remove(outage)
    proxy.forget()

    watching({}).rounds(1)

    assert "weights" in tree(dest) and proxy.sent(is_download) < 24 * MIB


@pytest.mark.parametrize("difference", ["uri", "digest", "signature"])
def test_a_model_that_was_not_asked_for_is_not_ready(watching, bucket, server, dest, tmp_path, difference):
    watching(OLD)
    options = {
        "uri": {"path": "typo/"},
        "digest": {"expect_digest": "sha256:" + "0" * 64},
        "signature": {"signature_key": make_identity(tmp_path).public},
    }

    watcher = watching({}, notify=server.url, **options[difference])
    watcher.rounds(2)

    assert (watcher.state, server.seen()) == ((503, {"wrong_model", "failing"}), [])
    assert watcher.metric("last_success_timestamp_seconds") == 0


def test_a_restart_during_an_outage_is_ready_with_the_model_that_passed(
    watching, bucket, proxy, dest, tmp_path
):
    bucket.put(OLD, "m")
    forked("lock", bucket.uri("m/"), "--output", tmp_path / "lock", env=bucket.env()).ok()
    forked(bucket.uri("m/"), dest, "--lock", tmp_path / "lock", env=bucket.env()).ok()
    options = {"lock": tmp_path / "lock", "expect_digest": manifest(dest)["digest"]}
    assert watching({}, **options).state == (200, set())
    proxy.add(Status(503), times=ALWAYS)

    assert watching({}, **options).state == (200, {"failing"})


@pytest.mark.parametrize("damage", ["deleted", "edited", "emptied"])
def test_damaged_files_are_put_back_and_until_then_it_is_not_ready(watching, proxy, dest, damage):
    watcher = watching(OLD)
    synced = watcher.metric("last_success_timestamp_seconds")
    outage = proxy.add(Status(503), is_download, times=ALWAYS)
    if damage == "emptied":
        shutil.rmtree(dest)
    else:
        (dest / "a.txt").unlink() if damage == "deleted" else (dest / "a.txt").write_bytes(b"odd")

    watcher.rounds(2)
    assert watcher.state == (503, {"no_model" if damage == "emptied" else "damaged", "failing"})
    assert watcher.metric("last_success_timestamp_seconds") == synced
    proxy.remove(outage)
    watcher.rounds(1)

    assert (published(dest), watcher.state) == (OLD, (200, set()))


def test_older_weights_that_appear_in_dest_do_not_go_on_hiding_the_model(watching, dest):
    watcher = watching(sharded_model(2))
    write_tree(dest, {"model.safetensors": weights(1)})

    watcher.rounds(1)

    assert (published(dest), watcher.state) == (sharded_model(2), (200, set()))


def test_a_log_that_never_stops_growing_holds_back_no_model(watching, bucket, dest):
    watcher = watching(OLD)
    bucket.put(NEW, "m")

    for line in range(5):
        bucket.put({"train.log": b"%d" % line}, "m")
        watcher.rounds(1)

    assert tree(dest) == NEW | {"train.log": b"1"}


def test_an_upload_in_flight_is_no_failure_and_is_published_once_it_ends(bucket, dest, caplog):
    caplog.set_level("INFO", "initializer")
    put_earlier(bucket, sharded_model(1), DAY)
    watcher, newer = Sidecar(bucket.uri("m/"), dest, bucket.env(), settle=600, **PATIENT), shards(2)
    for name, data in list(newer.items())[:-1]:
        bucket.put({name: data}, "m")
        watcher.rounds(3)
        assert (tree(dest), watcher.state) == (sharded_model(1), (200, {"uploading"}))

    bucket.put(sharded_model(2), "m")
    watcher.rounds(2)

    assert (tree(dest), watcher.state, errors(caplog)) == (sharded_model(2), (200, set()), [])
    assert "waiting for the upload to end" in caplog.text


def test_an_idle_round_writes_nothing(watching, server, dest):
    def times():
        return {path: path.stat().st_ctime_ns for path in (dest.parent, *dest.parent.rglob("*"))}

    watcher = watching(OLD, notify=server.url)
    before = times()

    watcher.rounds(3)

    assert times() == before


def test_a_file_with_no_usable_checksum_is_not_fetched_in_every_round(minio_no_compat, dest):
    bucket = minio_no_compat.bucket()
    minio_no_compat.plain_client.put_object(Bucket=bucket.name, Key="m/a.txt", Body=b"12345")
    watcher = Sidecar(bucket.uri("m/"), dest, bucket.env())

    watcher.rounds(4)

    assert (watcher.metric("fetched_bytes_total"), watcher.state) == (5, (200, set()))


def test_two_sidecars_on_one_volume_each_tell_their_own_server(watching, bucket, server, dest):
    with ModelServer(dest) as other:
        first, second = watching(OLD, notify=server.url), watching({}, notify=other.url)
        bucket.put(NEW, "m")

        first.rounds(2)
        second.rounds(1)

        assert server.loaded == other.loaded == {"": NEW}
        assert (model_in(dest), first.state, second.state) == (NEW, (200, set()), (200, set()))


def test_a_ca_that_is_added_to_the_bundle_is_trusted_without_a_restart(bucket, proxy, dest, tmp_path):
    bucket.put(OLD, "m")
    bundle = write_tree(tmp_path, {"ca.pem": trustme.CA().cert_pem.bytes()}) / "ca.pem"
    watcher = Sidecar(bucket.uri("m/"), dest, bucket.env(proxy.tls_url) | {"AWS_CA_BUNDLE": str(bundle)})
    assert watcher.metric("failures_total", exit_code=4) == 1

    bundle.write_bytes(bundle.read_bytes() + certificates.loopback().ca.read_bytes())
    watcher.rounds(1)

    assert tree(dest) == OLD
