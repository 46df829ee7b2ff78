"""How `status` reaches a cluster, against a stand-in that lists pods. tests/cluster has the real one."""

import base64
import json
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from initializer import BadConfig, Denied, Settings, Unavailable
from initializer.commands.status.fleet import read_fleet
from initializer.core.environment import Environment
from tests.cluster import stock
from tests.commands.status.pods import NEW, OLD, crash_looping, ended, model_pod, owned, succeeded
from tests.support import certificates, tools
from tests.support.command import Exit, run, write_tree
from tests.support.forward_proxy import ForwardProxy
from tests.support.proxy import ALWAYS, FaultProxy, Status
from tests.support.webhook import kubeconfig
from tests.support.wire import Reply

PODS = [
    owned(model_pod(succeeded(OLD, server="mlserver", source_digest=NEW, warnings=["old\x1b[2J"])), "iris"),
    owned(model_pod(succeeded(NEW)), "iris"),
    model_pod(crash_looping("it holds nothing. Fix: check the URI.", 3), service="typo"),
    model_pod(ended(), image=stock.KSERVE_INITIALIZER, service="stock"),
]
for number, pod in enumerate(PODS):
    pod["metadata"]["name"] = f"pod-{number}"


def one_pod_a_page(request):
    position = int(request.query.get("continue", 0))
    metadata = {"continue": str(position + 1)} if position + 1 < len(PODS) else {}
    return Reply(body=json.dumps({"metadata": metadata, "items": [PODS[position]]}).encode())


@pytest.fixture
def api():
    with FaultProxy(one_pod_a_page) as api:
        yield api


def read(paths, **options):
    return read_fleet(Settings(**options), Environment({"KUBECONFIG": str(paths)}))


def plugin(code, **fields):
    described = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    return {"exec": described | {"args": ["-c", code]} | fields}


def test_the_table(api, tmp_path):
    kubeconfig(write_tree(tmp_path / ".kube", {}) / "config", api.tls_url, {"token": "t"})

    assert run("status", env={"HOME": tmp_path}).ok().stdout.splitlines() == [
        "NAMESPACE  POD    STATE      SERVER    DIGEST               SOURCE DIGEST        SOURCE",
        "team       pod-0  ready      mlserver  sha256:aaaaaaaaaaaa  sha256:bbbbbbbbbbbb  s3://models/iris",
        "  replicas differ: the pods of Deployment/iris do not all run one digest",
        "  warning: old\\x1b[2J",
        "team       pod-1  ready      -         sha256:bbbbbbbbbbbb  -                    s3://models/iris",
        "  replicas differ: the pods of Deployment/iris do not all run one digest",
        "team       pod-2  failed     -         -                    -                    s3://models/iris",
        "  error (exit code 3, 4 restarts): it holds nothing. Fix: check the URI.",
        "team       pod-3  unhandled  -         -                    -                    s3://models/iris",
        f"  not handled: it runs the stock {stock.KSERVE_INITIALIZER}: the webhook has not swapped it",
        "",
        "4 model pods, 1 failed, 1 not handled, 2 with replicas that differ",
    ]


def test_with_no_kubeconfig_it_tries_no_other_cluster(api):
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": api.port}

    run("status", env=env).fails(Exit.BAD_CONFIG, "there is no kubeconfig at /nonexistent/.kube/config")

    assert api.seen() == []


def test_files_are_merged_and_the_first_one_wins(api, tmp_path):
    shared = kubeconfig(tmp_path / "shared", api.tls_url, {"token": "shared"})
    own = "\ufeffusers:\r\n- name: u\r\n  user: {tokenFile: token}\r\n- {name: v, user: {token: other}}\r\n"
    own += "contexts:\r\n- {name: second, context: {cluster: c, user: v}}\r\n"
    write_tree(tmp_path / "own", {"config": own.encode(), "token": b"own\n"})
    paths = f"{tmp_path}/missing::{tmp_path}/own/config:{shared}"

    for context, token in ((None, "own"), ("second", "other")):
        assert len(read(paths, context=context).pods) == len(PODS)
        assert api.seen()[-1].headers["authorization"] == f"Bearer {token}"
    with pytest.raises(BadConfig, match=r"no context named third.*second, main"):
        read(paths, context="third")


def test_a_plugin_gets_its_request_and_runs_once(api, tmp_path):
    code = f"""import json, os
open({str(tmp_path / "requests")!r}, "a").write(os.environ["KUBERNETES_EXEC_INFO"])
print(json.dumps({{"status": {{"token": os.environ["WHO"]}}}}))"""
    user = plugin(code, env=[{"name": "WHO", "value": "me"}], provideClusterInfo=True)

    read(kubeconfig(tmp_path / "config", api.tls_url, user | {"as": "auditor", "as-groups": ["a"]}))

    assert json.loads((tmp_path / "requests").read_text())["spec"]["cluster"]["server"] == api.tls_url
    headers = api.seen()[-1].headers
    assert (headers["authorization"], headers["impersonate-user"]) == ("Bearer me", "auditor")


class NoPods(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b'HTTP/1.1 200 OK\r\ncontent-length: 13\r\n\r\n{"items": []}')


@pytest.mark.parametrize("given", ["inline", "by a plugin"])
def test_a_client_certificate(tmp_path, given):
    authority, context = trustme.CA(), certificates.loopback().server_context()
    authority.configure_trust(context)
    context.verify_mode, issued = ssl.CERT_REQUIRED, authority.issue_cert("me")
    pem, key = issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()
    inline = {"client-certificate-data": pem, "client-key-data": key}
    printed = json.dumps({"status": {"clientCertificateData": pem.decode(), "clientKeyData": key.decode()}})
    users = {
        "inline": {name: base64.b64encode(data).decode() for name, data in inline.items()},
        "by a plugin": plugin(f"print({printed!r})"),
    }

    with HTTPServer(("127.0.0.1", 0), NoPods) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        path = kubeconfig(tmp_path / "config", f"https://127.0.0.1:{server.server_port}", users[given])

        assert read(path).pods == ()


def test_an_inline_authority_a_proxy_and_a_server_name(api, tmp_path):
    authority = base64.b64encode(certificates.loopback().ca.read_bytes()).decode()
    inline = {"certificate-authority": "", "certificate-authority-data": authority}

    with ForwardProxy() as gateway:
        read(kubeconfig(tmp_path / "config", api.tls_url, {}, **inline, **{"proxy-url": gateway.url}))
        assert gateway.requests[0].method == "CONNECT"
    with pytest.raises(Denied, match="is not trusted"):
        read(kubeconfig(tmp_path / "config", api.tls_url, {}, **{"tls-server-name": "other.example"}))


@pytest.mark.parametrize(
    ("user", "cluster", "error", "cause"),
    [
        (plugin("exit(3)"), {}, Denied, "exited with 3"),
        (plugin("print('ZZSECRET')"), {}, Denied, "printed no ExecCredential"),
        (plugin("", command="no-such-plugin", installHint="Get\nit."), {}, BadConfig, "Fix: Get it."),
        ({"client-certificate-data": "WlpTRUNSRVQ="}, {}, BadConfig, "cannot be used"),
        ({"tokenFile": "missing"}, {}, BadConfig, "missing"),
        ({"token": "ZZSECRET\nZZSECRET"}, {}, BadConfig, "token"),
        ({}, {"certificate-authority": "missing"}, BadConfig, "cannot read"),
        ({}, {"certificate-authority": ""}, Denied, "is not trusted"),
        ({}, {"server": ""}, BadConfig, "not a valid HTTP address"),
        ({}, {"server": f"https://127.0.0.1:{tools.free_port()}"}, Unavailable, "no response from"),
    ],
)
def test_a_context_that_cannot_be_used(api, tmp_path, user, cluster, error, cause):
    path = kubeconfig(tmp_path / "config", user=user, **{"server": api.tls_url} | cluster)

    with pytest.raises(error, match=cause) as raised:
        read(path)

    assert "ZZSECRET" not in str(raised.value)


@pytest.mark.parametrize("text", ["token: ZZSECRET: [", "- ZZSECRET", "contexts: ZZSECRET", ""])
def test_a_file_that_is_no_kubeconfig(tmp_path, text):
    with pytest.raises(BadConfig, match="kubeconfig") as raised:
        read(write_tree(tmp_path, {"config": text.encode()}) / "config")

    assert "ZZSECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (Status(401), Denied),
        (Status(403), Denied),
        (Status(410), Unavailable),
        (Status(502, body=b"<html>"), Unavailable),
        (Status(200, body=b"<html>"), Unavailable),
        (Status(200, body=b"{}"), Unavailable),
    ],
)
def test_a_listing_that_fails_on_a_later_page_shows_nothing(api, tmp_path, fault, error):
    api.add(fault, skip=1, times=ALWAYS)

    with pytest.raises(error, match="cannot list the pods"):
        read(kubeconfig(tmp_path / "config", api.tls_url, {}))
