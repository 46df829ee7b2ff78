"""Times a pod with and without `prefetch`, under the kubelet of `make test-node`. It needs root.

The registry and the store are throttled so that the pull and the download each take about --seconds.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from bench.shapes import MIB
from bench.stores import PROGRAMS
from tests.node import cluster, disks, images, store
from tests.node.guest import Guest
from tests.node.kubelet import Kubelet
from tests.node.prefetching import REGISTRY_PORT, admitted_spec, push_server_image, start_registry

# The largest file that is one request, as the relay throttles each connection.
_BYTES = 8 * MIB
# What the image's one program takes of that, compressed.
_PROGRAM_BYTES = MIB
_SLOW_REGISTRY_PORT, _SLOW_STORE_PORT = 5001, 9001
_RELAY = """
head -c 8 /dev/zero > /tmp/delivered
python3 /tmp/bench/shaper.py $PORT $UPSTREAM 0 $RATE /tmp/delivered > /dev/null 2>&1 &
until curl -s http://127.0.0.1:$PORT > /dev/null; do kill -0 $!; sleep 1; done
"""


def seconds_until_running(guest: Guest, kubelet: Kubelet, prefetch: str) -> float:
    image = f"127.0.0.1:{_SLOW_REGISTRY_PORT}/{push_server_image(guest, _BYTES - _PROGRAM_BYTES)}"
    uri = guest.upload({"weights.dat": os.urandom(_BYTES)})
    spec = admitted_spec(image, uri, f"http://127.0.0.1:{_SLOW_STORE_PORT}", prefetch=prefetch)
    started = time.monotonic()
    with kubelet.start(spec) as pod:
        pod.wait_for_log("kserve-container", "weights.dat")
        seconds = time.monotonic() - started
        print(
            f"prefetch={prefetch}: running after {seconds:.0f} s\n{pod.log('storage-initializer')}",
            flush=True,
        )
    return seconds


def main(directory: Path, seconds: float) -> None:
    disks.require_host()
    checkout = disks.copy_checkout(directory / "checkout")
    checkout_disk = disks.make_disk(checkout.with_suffix(".img"), "64M", checkout)
    kept = images.kept(checkout_disk)
    drives = (f"file={disk},snapshot=on" for disk in (kept / "images.img", cluster.disk()))
    with Guest(directory, checkout_disk, *drives) as guest:
        guest.start_minio()
        start_registry(guest)
        guest.write_tree("/tmp/bench", {"shaper.py": (PROGRAMS / "shaper.py").read_bytes()})
        upstreams = {_SLOW_REGISTRY_PORT: REGISTRY_PORT, _SLOW_STORE_PORT: store.ENDPOINT.rpartition(":")[2]}
        for port, upstream in upstreams.items():
            guest.sh(_RELAY, {"PORT": port, "UPSTREAM": upstream, "RATE": _BYTES / seconds}).ok()
        images.Engines(guest, kept, checkout).start_containerd()
        kubelet = Kubelet(guest)
        # It goes first, so that any cache that a first pod warms helps the other side.
        with_prefetch = seconds_until_running(guest, kubelet, "true")
        without = seconds_until_running(guest, kubelet, "false")
    print(f"With prefetch, the pod is running in {with_prefetch / without:.2f} of the time.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.prefetch", description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="default: 120")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().seconds)
