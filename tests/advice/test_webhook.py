"""Advice from `webhook` to its operator works when it is followed: the webhook then admits a pod."""

import asyncio
import json
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest

from initializer import BadConfig, Unavailable
from initializer.admission import load_settings, review
from initializer.cli import arguments
from initializer.commands.cluster.client import connect
from initializer.commands.cluster.kubeconfig import read_kubeconfig
from initializer.commands.webhook import namespaces
from initializer.commands.webhook.server import serve
from initializer.core.environment import Environment
from tests.cluster import stock
from tests.support import certificates
from tests.support.command import Exit, run
from tests.support.proxy import ALWAYS, FaultProxy, Stall, Status
from tests.support.tools import free_port, wait_until
from tests.support.webhook import IMAGE, SETTINGS, Webhook, kubeconfig, mount, patched
from tests.support.wire import Reply, Request

NAME = "storage-initializer"
POD = stock.llm(stock.URI)


def is_watch(request: Request) -> bool:
    return "watch" in request.query


class Api(FaultProxy):
    """A stand-in that has every namespace, and a MutatingWebhookConfiguration with these `webhooks`."""

    def __init__(self) -> None:
        self.webhooks: list[dict] = []
        super().__init__(self._answer)

    def _answer(self, request: Request) -> Reply:
        kind, name = request.path.split("/")[-2:]
        if is_watch(request):
            return Reply()
        if request.method == "POST":
            return Reply(201, body=request.body)
        if kind in ("namespaces", "mutatingwebhookconfigurations"):
            return Reply(body=json.dumps({"metadata": {"name": name}, "webhooks": self.webhooks}).encode())
        return Reply(404, {"content-type": "application/json"}, b'{"kind": "Status", "code": 404}')


@pytest.fixture
def api() -> Iterator[Api]:
    with Api() as api:
        yield api


@pytest.fixture
def cluster(api: Api, tmp_path: Path) -> dict[str, str]:
    return {"KUBECONFIG": str(kubeconfig(tmp_path / "config", api.tls_url, {"token": "t"}))}


def admits(webhook: Webhook) -> bool:
    return stock.images(patched(POD, webhook.review(POD))) == [IMAGE]


def fix_at_start(*words: object, **variables: str) -> str:
    env = Environment(variables)
    with pytest.raises(BadConfig) as raised:
        serve(arguments.parse(["webhook", *map(str, words)], env).settings, env)
    return raised.value.fix


@pytest.mark.parametrize(
    ("advice", "broken", "followed"),
    [
        ("correct it in the settings", {"pickles": "no"}, {"pickles": "none"}),
        ("shorten it", {"allow-sources": "s3://models/\n" * 10_000}, {"allow-sources": "s3://models/"}),
        ("save it as UTF-8", {"pickles": "none".encode("utf-16")}, {"pickles": "none".encode("utf-8-sig")}),
        ("allow-sources, pickles,", {"pickle": "none"}, {"pickles": "none"}),
    ],
)
def test_advice_on_a_setting(tmp_path: Path, advice: str, broken: dict, followed: dict) -> None:
    assert advice in fix_at_start("--settings", mount(tmp_path, SETTINGS | broken), "--listen=127.0.0.1:0")

    settings = load_settings(mount(tmp_path, SETTINGS | followed))

    assert settings.gate
    assert review(POD, None, settings).refusal is None


def test_advice_on_each_option_leads_to_a_webhook_that_serves(tmp_path: Path, cluster: dict) -> None:
    """Each step follows the advice of the one before, and so gets further."""
    tls, settings = certificates.loopback(), tmp_path / "settings"
    assert fix_at_start() == "see storage-initializer webhook --help."
    run("webhook", "--help").ok("--settings DIR", "--listen [HOST]:PORT")

    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = f"127.0.0.1:{other.getsockname()[1]}"
        words = ("--settings", settings, "--listen", taken)
        assert fix_at_start(*words, "--tls-cert", tls.key) == "give both or neither."
        for certificate, key in ((tls.key, tmp_path / "missing"), (tls.key, tls.certificate)):
            fix = fix_at_start(*words, "--tls-cert", certificate, "--tls-key", key)
            assert "give --tls-cert a certificate and --tls-key its key" in fix
        pair = ("--tls-cert", tls.certificate, "--tls-key", tls.key)
        assert "mount the ConfigMap at the directory that --settings names" in fix_at_start(*words, *pair)
        mount(settings, SETTINGS)
        assert "set KUBECONFIG outside a cluster" in fix_at_start(*words, *pair, STORAGE_WEBHOOK_NAME=NAME)
        env = cluster | {"STORAGE_WEBHOOK_NAME": NAME, "STORAGE_WEBHOOK_METRICS": taken}
        assert "set --listen to a free" in fix_at_start(*words, *pair, **env)
        failed = run(
            "webhook", "--settings", settings, "--listen", f"127.0.0.1:{free_port()}", *pair, env=env
        )
        failed.fails(Exit.BAD_CONFIG, "Fix: set STORAGE_WEBHOOK_METRICS to a free")
        env["STORAGE_WEBHOOK_METRICS"] = f"127.0.0.1:{free_port()}"

        with Webhook(settings, *pair, env=env) as webhook:
            assert admits(webhook)


def test_advice_from_a_running_webhook_needs_no_restart(api: Api, cluster: dict, tmp_path: Path) -> None:
    settings = mount(tmp_path / "settings", SETTINGS | {"pickle": "none"})
    no_watching = api.add(Status(403), is_watch, times=ALWAYS)

    with Webhook(settings, env=cluster | {"STORAGE_WEBHOOK_NAME": NAME}) as webhook:
        assert "Fix: use one of image," in webhook.review(POD)["status"]["message"]
        webhook.wait_for("has no webhooks. Fix: install it again.")
        webhook.wait_for("cannot watch the certificate: HTTP 403: Forbidden. Fix: grant that permission.")

        mount(settings, SETTINGS | {"pickles": "none"})
        api.remove(no_watching)
        entry = {"name": "pods", "admissionReviewVersions": ["v1"], "sideEffects": "None"}
        api.webhooks = [entry | {"clientConfig": {"url": f"https://127.0.0.1:{webhook.port}/mutate"}}]

        webhook.wait_for("loaded the settings")
        webhook.wait_for("wrote the caBundle")
        wait_until(lambda: any(watch.status == 200 for watch in api.seen(is_watch)), "a watch")
        assert admits(webhook)


def test_advice_on_an_api_server_that_hangs(api: Api, cluster: dict, monkeypatch) -> None:
    async def read() -> dict:
        async with connect(read_kubeconfig(cluster["KUBECONFIG"], None, Environment({}))) as client:
            return await namespaces.NamespaceReader(client).read("team")

    hang = api.add(Stall(), times=ALWAYS)
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="Fix: check the API server"):
        patch.setattr(namespaces, "_ATTEMPT_SECONDS", (0.05,))
        asyncio.run(read())

    api.remove(hang)

    assert asyncio.run(read())["metadata"]["name"] == "team"
