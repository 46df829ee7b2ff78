"""Our image under a real kubelet, in pods as KServe and Seldon write them.

A static pod cannot name a Secret or a claim, so credentials are plain variables and a claim is a hostPath.
"""

from collections.abc import Mapping
from typing import Any

import pytest

from tests.cluster.manifests import only, render
from tests.node import store
from tests.node.guest import Guest
from tests.node.images import BUSYBOX, OURS
from tests.node.kubelet import Kubelet, Pod
from tests.support.command import MANIFEST, Exit
from tests.support.minio import ADMIN
from tests.support.samples import digests

MODELS = "/mnt/models"
FILES = {"config.txt": b"layers=2\n", "sub/weights.dat": b"weights"}
# It reads every file that it is given, under a UID of its own.
SERVER = {
    "name": "server",
    "image": BUSYBOX,
    "command": [
        "sh",
        "-c",
        f"cd {MODELS} && find . -type f -exec sha256sum {{}} + && echo loaded && sleep inf",
    ],
    "securityContext": {"runAsUser": 4321},
}
# What KServe makes of a service account's Secret.
KSERVE_ENV = store.ENV | {"S3_ENDPOINT": "127.0.0.1:9000", "S3_USE_HTTPS": "0"}
SELDON_ENV = {
    "RCLONE_CONFIG_S3_TYPE": "s3",
    "RCLONE_CONFIG_S3_PROVIDER": "minio",
    "RCLONE_CONFIG_S3_ENDPOINT": store.ENDPOINT,
    "RCLONE_CONFIG_S3_ACCESS_KEY_ID": ADMIN.access_key,
    "RCLONE_CONFIG_S3_SECRET_ACCESS_KEY": ADMIN.secret_key,
}


def variables(env: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in env.items()]


def kserve_initializer(uri: str, **changes: Any) -> dict[str, Any]:
    """KServe's init container, with our image."""
    return {
        "name": "storage-initializer",
        "image": OURS,
        "args": [uri, MODELS],
        "env": variables(KSERVE_ENV),
        "resources": {
            "requests": {"cpu": "100m", "memory": "100Mi"},
            "limits": {"cpu": "1", "memory": "1Gi"},
        },
        "securityContext": {"runAsNonRoot": True, "capabilities": {"drop": ["ALL"]}},
        **changes,
    }


def seldon_initializer(uri: str, name: str = "classifier") -> dict[str, Any]:
    return {
        "name": f"{name}-model-initializer",
        "image": OURS,
        "args": [uri, MODELS],
        "env": variables(SELDON_ENV),
    }


def serving(*initializers: Mapping, volume: Mapping | None = None, sub_path: str = "", **spec: Any) -> dict:
    mount = {"name": "models", "mountPath": MODELS, "subPath": sub_path}
    return {
        "initContainers": [{**container, "volumeMounts": [mount]} for container in initializers],
        "containers": [SERVER | {"volumeMounts": [mount | {"readOnly": True}]}],
        "volumes": [{"name": "models", **(volume or {"emptyDir": {}})}],
        **spec,
    }


def served(pod: Pod) -> dict[str, str]:
    """The SHA-256 of each file that the server read, but the manifest."""
    lines = pod.wait_for_log("server", "loaded").splitlines()[:-1]
    files = {path.removeprefix("./"): digest for digest, path in map(str.split, lines)}
    assert files.pop(MANIFEST)
    return files


def claim(guest: Guest, name: str) -> dict[str, Any]:
    guest.sh(f"install -d -m 0777 /data/{name}").ok()
    return {"hostPath": {"path": f"/data/{name}"}}


def test_a_pod_as_kserve_writes_it(guest: Guest, kubelet: Kubelet):
    uri = guest.upload(FILES | {"notes.md": b"not for the server"})
    initializer = kserve_initializer(uri, env=variables(KSERVE_ENV | {"STORAGE_IGNORE_PATTERNS": "*.md"}))
    spec = serving(initializer, securityContext={"runAsUser": 1000660000, "fsGroup": 1000660000})
    with kubelet.start(spec) as pod:
        assert served(pod) == digests(FILES)
        assert ADMIN.secret_key not in pod.log()


def test_a_pod_as_seldon_writes_it(guest: Guest, kubelet: Kubelet):
    spec = serving(seldon_initializer(guest.upload(FILES)), securityContext={"runAsUser": 8888})
    with kubelet.start(spec) as pod:
        assert served(pod) == digests(FILES)


def test_the_termination_message_names_the_cause_and_the_fix(kubelet: Kubelet):
    initializer = seldon_initializer(f"s3://{store.BUCKET}/typo")
    with kubelet.start(
        serving(initializer, securityContext={"runAsUser": 8888}, restartPolicy="Never")
    ) as pod:
        ended = pod.failure()
    assert ended["exitCode"] == Exit.NOT_FOUND
    assert "typo" in ended["message"]
    assert "Fix: " in ended["message"]


def test_a_model_too_large_for_a_memory_backed_empty_dir_is_not_oom_killed(kubelet: Kubelet):
    initializer = kserve_initializer(f"s3://{store.BUCKET}/shards", resources={"limits": {"memory": "200Mi"}})
    spec = serving(initializer, volume={"emptyDir": {"medium": "Memory"}}, restartPolicy="Never")
    with kubelet.start(spec) as pod:
        ended = pod.failure()
    assert (ended["exitCode"], ended["reason"]) == (Exit.NO_SPACE, "Error")
    assert "its pages count against the memory limit of 200.0 MiB" in ended["message"]


@pytest.mark.parametrize("volume", ["emptyDir", "claim"])
def test_two_init_containers_fill_one_volume(guest: Guest, kubelet: Kubelet, volume: str):
    """On a claim, the next pod then replaces both with its own model."""
    base, tokenizer, later = {"weights.dat": b"base"}, {"vocab.txt": b"words"}, {"other.dat": b"later"}
    initializers = [
        kserve_initializer(guest.upload(files, f"s3://{store.BUCKET}/{volume}/{name}") + "/", name=name)
        for name, files in (("base", base), ("tokenizer", tokenizer))
    ]
    shared = {"volume": claim(guest, "two"), "sub_path": "models"} if volume == "claim" else {}
    with kubelet.start(serving(*initializers, **shared)) as pod:
        assert served(pod) == digests(base | tokenizer)
    if shared:
        guest.forked("verify", "/data/two/models").ok()
        manifest = guest.manifest("/data/two/models")
        assert {file["path"] for file in manifest["files"]} == {*base, *tokenizer}
        writers = [name.split("/") for part in manifest["parts"] for name in part["containers"]]
        assert sorted(container for _, container in writers) == ["base", "tokenizer"]
        assert len({pod_uid for pod_uid, _ in writers}) == 1
        with kubelet.start(serving(kserve_initializer(guest.upload(later)), **shared)) as pod:
            assert served(pod) == digests(later)


# Plays Triton: it prints the model's code at its start, and whenever it is told to load.
TRITON = """
import http.server
def load():
    print(open("/mnt/models/echo/1/model.py").read(), flush=True)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        load()
        self.do_GET()
load()
http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


def triton_repository(version: str) -> dict[str, bytes]:
    code = f"# {version}\nclass TritonPythonModel:\n    def execute(self, requests):\n        return []\n"
    tensor = '[{name: "x" data_type: TYPE_FP32 dims: [1]}]'
    config = f'backend: "python"\ninput {tensor}\noutput {tensor}\n'
    return {"echo/config.pbtxt": config.encode(), "echo/1/model.py": code.encode()}


def test_the_watch_sidecar_starts_the_server_and_then_updates_it(guest: Guest, kubelet: Kubelet):
    spec = only(render("watch"), "Deployment")["spec"]["template"]["spec"]
    (sidecar,), (server,) = spec["initContainers"], spec["containers"]
    del sidecar["envFrom"], server["args"], server["readinessProbe"], server["resources"]
    sidecar |= {"image": OURS, "env": sidecar["env"] + variables(store.ENV)}
    sidecar["args"] = ["--interval=2" if word.startswith("--interval") else word for word in sidecar["args"]]
    # A pod on the host's network has no address of its own here, and an emulated CPU answers late.
    sidecar["startupProbe"]["httpGet"]["host"] = "127.0.0.1"
    sidecar["startupProbe"]["timeoutSeconds"] = 20
    server |= {"image": OURS, "command": ["/opt/venv/bin/python", "-c", TRITON]}
    uri = guest.upload(triton_repository("first version"), sidecar["args"][1])

    with kubelet.start(spec) as pod:
        pod.wait_for_log("triton", "first version")
        guest.upload(triton_repository("second version"), uri)
        pod.wait_for_log("triton", "second version")
        guest.sh("until curl -sf http://127.0.0.1:8081/ready; do sleep 1; done", timeout=120).ok()
        status = pod.status()
    assert [c["restartCount"] for c in status["initContainerStatuses"] + status["containerStatuses"]] == [
        0,
        0,
    ]
