"""Advice about web servers, hubs, git, HDFS and model registries works when it is followed."""

import base64
import gzip
import hashlib
import json
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, row
from tests.support import git_server, hubs, mlflow_stand_in, webhdfs
from tests.support.certificates import loopback
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit, published
from tests.support.kubeflow import KubeflowRegistry
from tests.support.mlflow_server import MlflowServer
from tests.support.proxy import Call, FaultProxy, Reply, Status
from tests.support.stand_ins import WebFile

CONFIG, MISSING, DENIED, UNSAFE = Exit.BAD_CONFIG, Exit.NOT_FOUND, Exit.DENIED, Exit.UNSAFE_CONTENT
FILE = {"w.bin": b"weights"}
NOTES = {"notes.txt": b"text"}
SHA256 = hashlib.sha256(b"weights").hexdigest()
PRIVATE = fault(Status(401), lambda request: request.headers.get("authorization") != "Basic dTpw")
HEADERS = "127.0.0.1-headers"


def encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def gzipped(scene: Scene) -> None:
    scene.front.upstream = WebFile(gzip.compress(b"weights"), {"content-encoding": "gzip"})


WEB = [
    row(CONFIG, "give the address of one file", {"SRC": "$url/"}),
    row(CONFIG, "write it as https://host[:port]/path", {"SRC": "http://127.0.0.1:port/w.bin"}),
    row(
        MISSING,
        "check the URI",
        fault(Status(404), lambda r: "v2" in r.path) | {"SRC": "$url/v2"},
        {"SRC": "$url/w.bin"},
    ),
    row(
        MISSING,
        "give the file's direct address",
        fault(Status(200, {"content-type": "text/html"}, b"<p>"), lambda r: "view" in r.path)
        | {"SRC": "$url/view"},
        {"SRC": "$url/w.bin"},
    ),
    row(
        CONFIG,
        "give the final address",
        fault(Status(302, {"location": "/old"}), lambda r: r.path == "/old") | {"SRC": "$url/old"},
        {"SRC": "$url/w.bin"},
    ),
    row(CONFIG, "correct the server's redirect", fault(Status(302, {"location": "ftp://host/w.bin"}))),
    row(CONFIG, "correct the address", {"SRC": "$url/\ud800"}),
    row(
        CONFIG,
        "write it as Name,value",
        {"SRC": ":http,url='$url',headers=A:w.bin"},
        {"SRC": ":http,url='$url',headers='A,b':w.bin"},
    ),
    row(CONFIG, "write :http,url=VALUE:PATH", {"SRC": ":http:w.bin"}, {"SRC": ":http,url='$url':w.bin"}),
    row(CONFIG, "name one file", {"SRC": ":http,url='$url':"}, {"SRC": ":http,url='$url':w.bin"}),
    row(
        CONFIG,
        "give a PEM certificate and its unencrypted key",
        {"SRC": ":http,url='$tls_url':w.bin", "SSL_CERT_FILE": "$ca", "RCLONE_CLIENT_CERT": "$certificate"},
        {"RCLONE_CLIENT_KEY": "$key"},
    ),
    row(DENIED, HEADERS, PRIVATE, {HEADERS: '{"Authorization": "Basic dTpw"}'}),
    row(
        DENIED,
        "NETRC",
        PRIVATE,
        {"NETRC": "$tmp/netrc", "$tmp/netrc": "machine 127.0.0.1 login u password p"},
    ),
    row(CONFIG, "remove line breaks", {HEADERS: '{"X-Key": "a\\nb"}'}, {HEADERS: '{"X-Key": "ab"}'}),
    row(
        CONFIG,
        "write it as #sha256=HEX",
        {"SRC": "$url/w.bin#sha256=ab"},
        {"SRC": f"$url/w.bin#sha256={SHA256}"},
    ),
    row(
        CONFIG,
        "remove the fragment, and pin the file with --lock",
        {"DO": gzipped, "SRC": f"$url/w.bin#sha256={SHA256}"},
        {"SRC": "$url/w.bin", "STORAGE_LOCK": "$tmp/lock", "$tmp/lock": f"{SHA256}  w.bin"},
    ),
    row(DENIED, "SSL_CERT_FILE", {"SRC": "$tls_url/w.bin"}, {"SSL_CERT_FILE": "$ca"}),
    row(
        DENIED,
        "list the host in NO_PROXY",
        {"SRC": "$tls_url/w.bin", "SSL_CERT_FILE": "$ca", "NO_PROXY": None},
        {"NO_PROXY": "localhost"},
    ),
    row(
        CONFIG,
        "write it as http://host:port",
        {"HTTP_PROXY": "ftp://proxy", "NO_PROXY": None},
        {"HTTP_PROXY": "$url"},
    ),
]


@pytest.mark.parametrize("case", WEB)
def test_advice_on_a_web_server(case: Row, tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    front.upstream = WebFile(b"weights")
    names = {"tls_url": front.tls_url, **loopback()._asdict()}

    Scene(tmp_path, "$url/w.bin", dict(fence), lambda _: None, names, front, model=FILE).follow(case)


HUB = [
    row(CONFIG, "write it as hf://owner/name[:revision]", {"SRC": "hf://model"}),
    row(MISSING, "check the name", {"SRC": "hf://acme/modle"}),
    row(
        MISSING,
        "name a branch, a tag or a commit",
        {"SRC": "hf://acme/model:master"},
        {"SRC": "hf://acme/model:main"},
    ),
    row(MISSING, "set HF_TOKEN", {"HF_TOKEN": None}),
    row(
        MISSING,
        "HF_TOKEN_PATH to a file",
        {"HF_TOKEN": None},
        {"HF_TOKEN_PATH": "$tmp/t", "$tmp/t": hubs.TOKEN},
    ),
    row(
        CONFIG, "mount the token there", {"HF_TOKEN": None, "HF_TOKEN_PATH": "$tmp/t"}, {"$tmp/t": hubs.TOKEN}
    ),
    row(MISSING, "unset HF_HUB_DISABLE_IMPLICIT_TOKEN", {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}),
    row(DENIED, "decode it once", {"HF_TOKEN": encoded(hubs.TOKEN)}),
    row(DENIED, "keep only what follows the equals sign", {"HF_TOKEN": f"HF_TOKEN={hubs.TOKEN}"}),
    row(DENIED, "accept its terms", {"HF_TOKEN": None, "DO": lambda s: setattr(s.store, "gated", True)}),
    row(MISSING, "that the upload has finished", {"FILES": {}}),
    row(CONFIG, "check HF_ENDPOINT", fault(Status(200, body=b"[]"))),
    row(DENIED, "write it as hf://acme/model.", {"SRC": "https://huggingface.co/acme/model"}),
    row(
        CONFIG,
        "write it as hf://acme/model:main, with STORAGE_ALLOW_PATTERNS=notes.txt.",
        {"SRC": "hf://acme/model/blob/main/notes.txt"},
        {"SRC": "hf://acme/model:main", "STORAGE_ALLOW_PATTERNS": "notes.txt"},
        NOTES,
    ),
]
MODELSCOPE = [
    row(DENIED, "set MODELSCOPE_API_TOKEN", {"MODELSCOPE_API_TOKEN": None}),
    row(MISSING, "check the name and the revision", {"SRC": "modelscope://acme/model:main"}),
    row(
        DENIED,
        "write it as modelscope://acme/model.",
        {"SRC": "https://modelscope.cn/models/acme/model/files"},
    ),
]


@pytest.mark.parametrize("case", HUB)
def test_advice_on_the_hub(case: Row, tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    front.upstream = hub = hubs.HuggingFace()
    env = fence | {"HF_ENDPOINT": front.url, "HF_TOKEN": hubs.TOKEN}

    Scene(tmp_path, "hf://acme/model", env, hub.commit, front=front, store=hub).follow(case)


@pytest.mark.parametrize("case", MODELSCOPE)
def test_advice_on_modelscope(case: Row, tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    front.upstream = hub = hubs.ModelScope()
    env = fence | {"MODELSCOPE_ENDPOINT": front.url, "MODELSCOPE_API_TOKEN": hubs.TOKEN}

    Scene(tmp_path, "modelscope://acme/model", env, hub.commit, front=front).follow(case)


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{SHA256}\nsize 7\n".encode()
IN_LFS = {"FILES": MODEL | {"sub/weights.bin": POINTER}}


def linked(code: Exit, advice: str, name: str, target: str):
    return row(code, advice, {"FILES": NOTES | {name: git_server.link(target)}})


GIT = [
    row(DENIED, "set GIT_USERNAME and GIT_PASSWORD", dict.fromkeys(git_server.LOGIN)),
    row(DENIED, "remove the quotes", {"GIT_PASSWORD": f"'{git_server.PASSWORD}'"}),
    row(MISSING, "add #BRANCH", {"SRC": "$url/model.git#main"}, {"SRC": "$url/model.git#trunk"}),
    row(
        CONFIG, "remove the query", {"SRC": "$url/model.git?version=GBtrunk"}, {"SRC": "$url/model.git#trunk"}
    ),
    row(
        MISSING,
        "name a branch or a tag",
        {"SRC": f"$url/model.git#{'1' * 40}"},
        {"SRC": "$url/model.git#trunk"},
    ),
    row(CONFIG, "the address that the host gives for cloning", fault(Status(200, body=b"refs"))),
    row(
        MISSING,
        "enable LFS on the server",
        {"FILES": MODEL | {"w.bin": POINTER}} | fault(Status(404), lambda r: "/lfs/" in r.path),
    ),
    row(MISSING, "that the model was pushed", {"FILES": {}}),
    row(MISSING, "git lfs push", IN_LFS, {"DO": lambda s: s.store.pointer(b"weights")}),
    row(Exit.CORRUPT, "commit the file again", {"FILES": {"w.bin": POINTER[:-8]}}),
    row(CONFIG, "commit it without the extension", {"FILES": {"w.bin": POINTER + b"ext-0-zip sha256:0\n"}}),
    row(
        UNSAFE,
        "raise STORAGE_MAX_UNPACKED_SIZE",
        {"STORAGE_MAX_UNPACKED_SIZE": 3},
        {"STORAGE_MAX_UNPACKED_SIZE": "1M"},
    ),
    linked(UNSAFE, "commit the file itself", "w.bin", "../w.bin"),
    linked(MISSING, "commit the file itself, or keep it in Git LFS", "w.safetensors", "annex/w"),
    linked(UNSAFE, "remove the link", "loop", "loop"),
    linked(UNSAFE, "remove the link", "sub/up", ".."),
    row(MISSING, "or commit its files", {"FILES": NOTES | {"sub": git_server.Special("160000", b"1" * 40)}}),
    row(
        CONFIG,
        "write it as $url/model.git#trunk.",
        {"SRC": "git+$url/model.git@trunk"},
        {"SRC": "$url/model.git#trunk"},
    ),
]


@pytest.mark.parametrize("case", GIT)
def test_advice_on_git(case: Row, tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    front.upstream = server = git_server.GitServer(tmp_path)

    Scene(tmp_path, "$url/model.git", fence | git_server.LOGIN, server.commit, {}, front, server).follow(case)


def standby(scene: Scene) -> None:
    reply = webhdfs.remote_exception(403, "StandbyException", "Operation category READ is not supported")
    scene.apply(fault(Call(lambda _: reply), lambda request: not request.secure))


NAMENODE = "$tmp/secret/HDFS_NAMENODE"
HDFS = [
    row(CONFIG, "set it to the WebHDFS address", {NAMENODE: "hdfs://namenode:8020"}, {NAMENODE: "$url"}),
    row(CONFIG, "write it as hdfs://path/to/model", {"SRC": "hdfs://data/m?user.name=me"}),
    row(MISSING, "check the path", {"SRC": "hdfs://none/#LATEST"}),
    row(
        CONFIG,
        'write it as {"name": "value"}',
        {"$tmp/secret/HEADERS": "a: b"},
        {"$tmp/secret/HEADERS": '{"a": "b"}'},
    ),
    row(
        DENIED,
        "let this user read it",
        fault(Call(lambda _: webhdfs.remote_exception(403, "AccessControlException", "no"))),
    ),
    row(CONFIG, "mount the secret as a directory", {"HDFS_SECRET_DIR": NAMENODE}),
    row(
        Exit.UNAVAILABLE,
        "list every name node",
        {"DO": standby},
        {NAMENODE: "$url;$tls_url", "SSL_CERT_FILE": "$ca"},
    ),
    row(
        CONFIG,
        "encode the file with `base64`",
        {"STORAGE_CONFIG": json.dumps({"type": "hdfs", "HDFS_NAMENODE": "$tls_url", "TLS_CA": "-----BEGIN"})},
        {
            "STORAGE_CONFIG": json.dumps(
                {"type": "hdfs", "HDFS_NAMENODE": "$tls_url", "TLS_CA": "$encoded_ca"}
            )
        },
    ),
]


@pytest.mark.parametrize("case", HDFS)
def test_advice_on_hdfs(case: Row, tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    front.upstream = cluster = webhdfs.WebHdfs()
    names = {"tls_url": front.tls_url, "ca": loopback().ca, "encoded_ca": encoded(loopback().ca.read_text())}

    def put(files: dict[str, bytes]) -> None:
        cluster.write({f"/data/m/{path}": content for path, content in files.items()})

    scene = Scene(tmp_path, "hdfs://data/m", fence | {"HDFS_SECRET_DIR": "$tmp/secret"}, put, names, front)
    scene.apply({NAMENODE: "$url"})
    scene.follow(case)


def located(location: str) -> dict:
    return {"DO": lambda scene: scene.store.versions.update({("churn", "1"): scene.filled(location)})}


def in_state(status: str) -> dict:
    return {"DO": lambda scene: scene.store.statuses.update({("churn", "1"): status})}


PROXIED = located("mlflow-artifacts:/1/model")
BASE_URL = "MODEL_REGISTRY_BASE_URL"
REGISTRIES = [
    row(CONFIG, "set it to the MLflow server's HTTP address", {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}),
    row(DENIED, "set MLFLOW_TRACKING_TOKEN", {"MLFLOW_TRACKING_TOKEN": None}),
    row(CONFIG, "write it as models:/NAME/3", {"SRC": "models:/churn"}),
    row(MISSING, "name one that exists", {"SRC": "models:/chrun/1"}),
    row(
        MISSING,
        "write it as models:/churn@champion.",
        {"SRC": "models:/churn/champion"},
        {"SRC": "models:/churn@champion"},
    ),
    row(
        Exit.CORRUPT,
        "register the model again, and name the new version",
        in_state("FAILED_REGISTRATION"),
        {"DO": lambda s: s.store.register("churn", "mlflow-artifacts:/1/model"), "SRC": "models:/churn/2"},
    ),
    row(
        Exit.CORRUPT,
        "log the model again",
        {"DO": lambda s: s.store.log("m", MODEL, "LOGGED_MODEL_UPLOAD_FAILED"), "SRC": f"models:/m-{0:032x}"},
        {"DO": lambda s: s.store.log("m", MODEL), "SRC": f"models:/m-{1:032x}"},
    ),
    row(UNSAFE, "--serve-artifacts", located("/mlruns/1/model"), PROXIED),
    row(UNSAFE, "register a location with one of the schemes", located("ftp://host/m"), PROXIED),
    row(CONFIG, "register the files' own location", located("models:/churn/1"), PROXIED),
    row(
        CONFIG,
        "write it as models:/churn/1, with MLFLOW_TRACKING_URI=$url.",
        {"SRC": "$url/#/models/churn/versions/1"},
    ),
    row(
        CONFIG,
        "set it to the registry's host and port",
        {"SRC": "model-registry://iris"},
        {BASE_URL: "$address"},
    ),
    row(
        CONFIG,
        "put them in the URI",
        {"SRC": "model-registry://iris"},
        {"SRC": "model-registry://$address/iris"},
    ),
    *(
        row(code, advice, {BASE_URL: "$address", "SRC": "model-registry://iris"} | broken, followed)
        for code, advice, broken, followed in [
            (
                CONFIG,
                "model-registry://NAME/VERSION",
                {"SRC": "model-registry://iris?version=v1"},
                {"SRC": "model-registry://iris/v1"},
            ),
            (
                CONFIG,
                "model-registry://[HOST:PORT/]NAME",
                {"SRC": "model-registry://"},
                {"SRC": "model-registry://iris"},
            ),
            (
                MISSING,
                "name one that exists",
                {"SRC": "model-registry://iris/v2"},
                {"SRC": "model-registry://iris/v1"},
            ),
            (
                CONFIG,
                "set it to one of them",
                {"MODEL_REGISTRY_SCHEME": "grpc"},
                {"MODEL_REGISTRY_SCHEME": "http"},
            ),
            (CONFIG, f"check {BASE_URL}", {BASE_URL: "$address/ui"}, {BASE_URL: "$address"}),
        ]
    ),
]


@pytest.mark.parametrize("case", REGISTRIES)
def test_advice_on_a_registry(case: Row, tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    kubeflow, mlflow = KubeflowRegistry(), mlflow_stand_in.MlflowStandIn()

    def route(request) -> Reply:
        if request.path.endswith("get-latest-versions"):
            return hubs.json_reply({"message": "Invalid Model Version stage"}, 400)
        return (kubeflow if "/model_registry/" in request.path else mlflow)(request)

    front.upstream, location = route, mlflow.put("1/model", MODEL)
    mlflow.aliases["churn", "champion"] = mlflow.register("churn", location)
    kubeflow.register("iris", "v1", location)
    env, names = fence | mlflow.env(front.url), {"address": front.address}

    Scene(tmp_path, "models:/churn/1", env, lambda _: None, names, front, mlflow).follow(case)


@pytest.mark.servers
def test_mlflow_answers_to_a_services_name_once_that_is_allowed(tmp_path: Path) -> None:
    def download(*options: str):
        with (
            MlflowServer(tmp_path / "mlflow", options=options) as mlflow,
            CloudProxy({"mlflow": mlflow.url}) as dns,
        ):
            version = mlflow.register("churn", MODEL)
            env = dns.proxy_env() | {"MLFLOW_TRACKING_URI": "http://mlflow:5000"}
            return Scene(tmp_path, f"models:/churn/{version}", env, print).run()

    download().fails(DENIED, "Invalid Host header", "add mlflow:5000 to the server's --allowed-hosts")

    download("--allowed-hosts", "mlflow:5000,127.0.0.1:*").ok()
    assert published(tmp_path / "dest") == MODEL
