"""`prefetch` under a real kubelet, with a server's image that has no shell on its PATH and no libraries."""

import hashlib
import json

import pytest

from tests.node import store
from tests.node.prefetching import REGISTRY_PORT, admitted_spec, push_server_image, start_registry
from tests.support.command import Exit
from tests.support.tools import wait_until

SERVER, SIDECAR = "kserve-container", "storage-initializer-prefetch"
FIRST = b"the first weights"


@pytest.fixture(scope="module")
def registry(guest):
    start_registry(guest)
    return f"127.0.0.1:{REGISTRY_PORT}"


def sidecar_status(pod):
    return next(one for one in pod.status()["initContainerStatuses"] if one["name"] == SIDECAR)


def test_the_image_is_pulled_during_the_download_and_a_restart_changes_nothing(guest, kubelet, registry):
    image, uri = f"{registry}/{push_server_image(guest)}", f"s3://{store.BUCKET}/prefetched"
    with kubelet.start(admitted_spec(image, uri, store.ENDPOINT, prefetch="true", wait="10m")) as pod:
        # The model is not there yet, so without the annotation no image would be pulled.
        pod.wait_for_log("storage-initializer", "waiting for the other container")
        assert image in guest.sh("ctr --namespace k8s.io images list --quiet").stdout
        assert pod.log(SERVER) == ""

        guest.upload({"weights.dat": FIRST}, uri)
        pod.wait_for_log(SERVER, hashlib.sha256(FIRST).hexdigest())
        assert json.loads(pod.exits()[-1]["message"])["fetched_bytes"] == len(FIRST)
        pid = guest.sh("pgrep --full 'signal[.]sigwait'").ok().stdout.strip()
        assert int(guest.sh(f"awk '/RssAnon/ {{print $2}}' /proc/{pid}/status").ok().stdout) < 16 * 1024

        guest.upload({"weights.dat": b"the second weights"}, uri)
        guest.sh(f"kill {pid}").ok()
        pod.wait_for_log(SIDECAR, "nothing to prefetch")
        lines = pod.log(SERVER).count("\n")
        wait_until(lambda: pod.log(SERVER).count("\n") > lines + 1, "the server to read again")
        assert {line.split()[0] for line in pod.log(SERVER).splitlines()} == {
            "started",
            hashlib.sha256(FIRST).hexdigest(),
        }


def test_a_failure_stops_the_pod_in_its_usual_init_container(guest, kubelet, registry):
    image, uri = f"{registry}/{push_server_image(guest)}", f"s3://{store.BUCKET}/no-such-model"
    with kubelet.start(admitted_spec(image, uri, store.ENDPOINT, prefetch="true")) as pod:
        failed = pod.failure()

        assert (failed["exitCode"], "no-such-model" in failed["message"]) == (Exit.NOT_FOUND, True)
        assert " Fix: " in failed["message"]
        assert (sidecar_status(pod)["restartCount"], pod.log(SERVER)) == (0, "")
