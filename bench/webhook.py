"""Measures what the webhook adds to an admission, and its memory under a burst of pods.

    python -m bench.webhook

It runs one replica behind a real API server. The added time is the difference between dry runs of one pod
in a namespace that the webhook serves and in one that it does not, so it includes the namespace's lookup.
"""

import argparse
import base64
import contextlib
import http.client
import json
import os
import re
import ssl
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster import apiserver, stock
from tests.cluster.apiserver import Cluster
from tests.cluster.manifests import Object
from tests.support import certificates, tools
from tests.support.webhook import IMAGE, SETTINGS, Webhook, envelope, kubeconfig, mount

SERVED, UNSERVED = "served", "unserved"
# The pods that the controllers write: the smallest, and the largest, which has a script of 9,000 characters.
PODS = {
    "scikit-learn": lambda: stock.kserve(stock.sklearnserver(), {stock.MODELS: "s3://models/iris"}),
    "vLLM": lambda: stock.llm("s3://models/chat"),
}


class Client:
    """One connection to the API server."""

    def __init__(self, port: int, token: str) -> None:
        context = ssl.create_default_context(cafile=certificates.loopback().ca)
        self._headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        self._connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=60, context=context)
        self._connection.connect()

    def create(self, kind: str, namespace: str, query: str = "") -> tuple[float, bool]:
        """Return the seconds that creating a pod took, and whether it got our image."""
        pod = PODS[kind]()
        pod["metadata"]["namespace"] = namespace
        body, started = json.dumps(pod), time.perf_counter()
        self._connection.request("POST", f"/api/v1/namespaces/{namespace}/pods{query}", body, self._headers)
        response = self._connection.getresponse()
        text = response.read().decode()
        if response.status != 201:
            raise RuntimeError(text)
        return time.perf_counter() - started, IMAGE in text


def flow_schema() -> Object:
    """The chart's FlowSchema. Without it, our lookups would queue behind the pods that wait for them."""
    account = {"kind": "ServiceAccount", "serviceAccount": {"name": "default", "namespace": SERVED}}
    lookups = {"verbs": ["get"], "apiGroups": [""], "resources": ["namespaces"], "namespaces": ["*"]}
    return {
        "apiVersion": "flowcontrol.apiserver.k8s.io/v1",
        "kind": "FlowSchema",
        "metadata": {"name": "bench"},
        "spec": {
            "priorityLevelConfiguration": {"name": "exempt"},
            "matchingPrecedence": 1000,
            "rules": [{"subjects": [account], "resourceRules": [lookups | {"clusterScope": True}]}],
        },
    }


@contextlib.contextmanager
def installed(cluster: Cluster, folder: Path) -> Iterator[tuple[Webhook, Callable[[], Client]]]:
    for namespace in (SERVED, UNSERVED):
        cluster.add_namespace(namespace, "privileged")
    account = f"--serviceaccount={SERVED}:default"
    cluster.kubectl("create", "clusterrolebinding", "bench", "--clusterrole=cluster-admin", account)
    token = cluster.kubectl("create", "token", "default", "-n", SERVED).strip()
    config = kubeconfig(folder / "bench-kubeconfig", f"https://127.0.0.1:{cluster.port}", {"token": token})
    port = tools.free_port()
    entry = {
        "name": "bench.storage-initializer.example",
        "clientConfig": {"url": f"https://127.0.0.1:{port}/mutate"},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": SERVED}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    cluster.apply([kind | {"metadata": {"name": "bench"}, "webhooks": [entry]}, flow_schema()])
    env = {"KUBECONFIG": config, "STORAGE_WEBHOOK_NAME": "bench"}
    with Webhook(mount(folder / "settings", SETTINGS | {"pickles": "known"}), env=env, port=port) as webhook:
        tools.wait_until(webhook.is_ready, "the webhook")
        yield webhook, lambda: Client(cluster.port, token)


def cpu_seconds(webhook: Webhook) -> float:
    fields = Path(f"/proc/{webhook.running.process.pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def added_time(webhook: Webhook, client: Client, kind: str, pairs: int) -> str:
    cpu_before = cpu_seconds(webhook)
    samples: dict[str, list[float]] = {SERVED: [], UNSERVED: []}
    for _ in range(pairs):
        for namespace, times in samples.items():
            seconds, is_ours = client.create(kind, namespace, "?dryRun=All")
            assert is_ours == (namespace == SERVED)
            times.append(1000 * seconds)
    added = [with_us - without for with_us, without in zip(*samples.values(), strict=True)]
    median, high = statistics.median(added), statistics.quantiles(added, n=20)[-1]
    cpu = 1000 * (cpu_seconds(webhook) - cpu_before) / pairs
    return f"{median:.1f} ms median, {high:.1f} ms at 95%, with {cpu:.1f} ms of our CPU time"


def burst(count: int, prepare: Callable[[int], Callable[[], bool]]) -> str:
    """Prepare `count` calls, and make them all at one moment."""
    barrier = threading.Barrier(count, timeout=120)

    def call(number: int) -> tuple[float, bool]:
        prepared = prepare(number)
        barrier.wait()
        started = time.perf_counter()
        succeeded = prepared()
        return time.perf_counter() - started, succeeded

    with ThreadPoolExecutor(count) as pool:
        seconds, succeeded = zip(*pool.map(call, range(count)), strict=True)
    return f"{sum(succeeded)} admitted with our image, the slowest in {max(seconds):.2f} s"


def memory(webhook: Webhook, field: str) -> str:
    status = Path(f"/proc/{webhook.running.process.pid}/status").read_text()
    return f"{int(re.findall(rf'{field}:(.*)kB', status)[0]) / 1024:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, default=200, help="dry runs with and without the webhook")
    parser.add_argument("--pods", type=int, default=200, help="pods in a burst")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        apiserver.serve(Path(folder)) as cluster,
        installed(cluster, Path(folder)) as (webhook, connect),
    ):

        def through_the_api(_: int) -> Callable[[], bool]:
            client = connect()
            return lambda: client.create("vLLM", SERVED)[1]

        def directly(_: int) -> Callable[[], bool]:
            body = envelope(PODS["vLLM"](), namespace=SERVED)

            def review() -> bool:
                response = json.loads(webhook.request("POST", "/mutate", body)[1])["response"]
                return IMAGE.encode() in base64.b64decode(response.get("patch", ""))

            return review

        print("| Measure | Result |\n|---|---|")
        print(f"| Memory when idle | {memory(webhook, 'VmRSS')} |")
        for kind in PODS:
            added = added_time(webhook, connect(), kind, options.pairs)
            print(f"| Added to the admission of a {kind} pod | {added} |")
        print(f"| {options.pods} pods created at once | {burst(options.pods, through_the_api)} |")
        print(f"| {options.pods} reviews sent directly | {burst(options.pods, directly)} |")
        print(f"| Peak memory | {memory(webhook, 'VmHWM')} |")


if __name__ == "__main__":
    main()
