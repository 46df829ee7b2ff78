"""Advice about web servers, hubs and HDFS works when it is followed."""

import base64
import gzip
import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, no_faults, row
from tests.support import hubs, webhdfs
from tests.support.certificates import loopback
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit
from tests.support.proxy import Call, FaultProxy, Reply, Request, Rewrite, Status
from tests.support.stand_ins import WebFile
from tests.support.wire import Scripted, head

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


def moved_to(address: str, wants: Callable[[Request], object]) -> dict:
    """The server sends /old, with its own credentials, to another host that has its own demands."""

    def answer(request: Request) -> Reply | None:
        if request.path == "/old/w.bin":
            return Reply(
                302, {"location": f"https://localhost:{request.headers['host'].partition(':')[2]}{address}"}
            )
        return None if wants(request) else Reply(403)

    return fault(Call(answer)) | {
        "SRC": "$url/old/w.bin",
        HEADERS: '{"X-Key": "key-1-9c2e"}',
        "SSL_CERT_FILE": "$ca",
    }


def is_signed_anew(request: Request) -> bool:
    return request.query.get("X-Amz-Signature") == "new-5a1f"


SIGNED = "/w.bin?X-Amz-Signature="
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
    row(
        DENIED,
        "credentials for it in localhost-headers",
        moved_to("/w.bin", lambda r: r.headers.get("x-key") == "key-2-9c2e"),
        {"localhost-headers": '{"X-Key": "key-2-9c2e"}'},
    ),
    row(
        DENIED,
        "check the link's signature",
        moved_to(SIGNED + "old-5a1f", is_signed_anew),
        {"DO": lambda s: (no_faults(s), s.apply(moved_to(SIGNED + "new-5a1f", is_signed_anew)))},
    ),
]


@pytest.mark.parametrize("case", WEB)
def test_advice_on_a_web_server(case: Row, tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    front.upstream = WebFile(b"weights")
    names = {"tls_url": front.tls_url, **loopback()._asdict()}

    Scene(tmp_path, "$url/w.bin", dict(fence), lambda _: None, names, front, model=FILE).follow(case)


def test_a_server_whose_bodies_end_early_states_their_length(tmp_path: Path, fence: dict) -> None:
    headers, sizes = {}, itertools.cycle([3, 4, 5])

    def answer(_: Request) -> list[bytes]:
        return [head(200, headers) + b"weights"[: None if headers else next(sizes)]]

    with Scripted(answer) as web:
        stated = {"DO": lambda _: headers.update({"content-length": 7})}
        scene = Scene(tmp_path, f"{web.url}/w.bin", dict(fence), lambda _: None, model=FILE)
        scene.follow(Row(Exit.UNAVAILABLE, "have the server state a Content-Length", {}, stated, None))


def only_the_newest(scene: Scene) -> None:
    """A mirror that answers for any revision with the one that it has."""
    scene.names |= {"old": scene.store.commit(NOTES), "new": scene.store.commit(MODEL)}

    def redirect(request: Request) -> None:
        request.target = request.target.replace(scene.names["old"], scene.names["new"])

    scene.apply(fault(Call(redirect)))


def limit_strangers(scene: Scene) -> None:
    scene.store.token = None
    scene.apply(fault(Status(429), lambda r: "authorization" not in r.headers and not hubs.is_from_cdn(r)))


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
    row(
        MISSING,
        "name a commit that this one has",
        {"DO": only_the_newest, "SRC": "hf://acme/model:$old"},
        {"SRC": "hf://acme/model:$new"},
    ),
    row(
        Exit.UNAVAILABLE,
        "set HF_TOKEN for a higher rate limit",
        {"DO": limit_strangers, "HF_TOKEN": None},
        {"HF_TOKEN": hubs.TOKEN},
    ),
]
MODELSCOPE = [
    row(
        UNSAFE,
        "spread them over subdirectories",
        {"FILES": {f"{n}.txt": b"text" for n in range(3000)}, "STORAGE_ALLOW_PATTERNS": "0/0.txt"},
        {"FILES": {f"{n // 1500}/{n}.txt": b"text" for n in range(3000)}},
        {"0/0.txt": b"text"},
    ),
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


def test_the_pod_is_let_through_to_a_hubs_cdn(tmp_path: Path, front: FaultProxy) -> None:
    front.upstream = hub = hubs.HuggingFace(token=None)
    hub.cdn.address = "http://cdn.test"
    with CloudProxy({}) as firewall, CloudProxy({"cdn.test": front.url}) as opened:
        scene = Scene(tmp_path, "hf://acme/model", {"HF_ENDPOINT": front.url}, hub.commit)
        scene.follow(
            Row(DENIED, "let the pod reach cdn.test", firewall.proxy_env(), opened.proxy_env(), None)
        )


@pytest.mark.parametrize("case", MODELSCOPE)
def test_advice_on_modelscope(case: Row, tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    front.upstream = hub = hubs.ModelScope()
    env = fence | {"MODELSCOPE_ENDPOINT": front.url, "MODELSCOPE_API_TOKEN": hubs.TOKEN}

    Scene(tmp_path, "modelscope://acme/model", env, hub.commit, front=front).follow(case)


def standby(scene: Scene) -> None:
    reply = webhdfs.remote_exception(403, "StandbyException", "Operation category READ is not supported")
    scene.apply(fault(Call(lambda _: reply), lambda request: not request.secure))


def as_link(scene: Scene) -> None:
    """The empty file at this path is shown as a link."""

    def show(_: Request, reply: Reply) -> None:
        reply.body = reply.body.replace(b'"FILE", "length": 0,', b'"SYMLINK", "length": 0,')

    scene.put({"sub/weights.bin": b""})
    scene.apply(fault(Rewrite(show)))


INVALID_NAME = webhdfs.remote_exception(400, "IllegalArgumentException", "Invalid path name")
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
    row(UNSAFE, "put the file itself there", {"DO": as_link}, {"FILES": MODEL}),
    row(
        CONFIG,
        "leave the name node out",
        fault(Call(lambda _: INVALID_NAME), lambda r: ":" in r.path) | {"SRC": "hdfs://namenode:8020/data/m"},
        {"SRC": "hdfs://data/m"},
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
