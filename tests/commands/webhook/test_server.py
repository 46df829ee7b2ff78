"""The webhook's process, with no cluster or with a stand-in for the API server's namespaces."""

import contextlib
import json
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from initializer import BadConfig, Settings
from initializer.commands.webhook.server import serve
from initializer.core.environment import Environment
from tests.cluster import stock
from tests.support import tools
from tests.support.command import Exit, run, write_tree
from tests.support.proxy import ALWAYS, FaultProxy, Reset, Rewrite, Status
from tests.support.webhook import (
    IMAGE,
    SETTINGS,
    Webhook,
    envelope,
    kubeconfig,
    loopback_certificate,
    mount,
    patched,
)
from tests.support.wire import Reply

DIGEST = "sha256:" + "ab" * 32
GATE = SETTINGS | {"pickles": "none"}


def model_pod(**options):
    return stock.annotated(stock.llm("s3://models/chat"), **options)


def variables(pod):
    return {one["name"]: one.get("value") for one in pod["spec"]["initContainers"][0]["env"]}


def admitted_variables(webhook, **request):
    pod = model_pod()
    return variables(patched(pod, webhook.review(pod, **request)))


class Namespaces(FaultProxy):
    """Answers GET /api/v1/namespaces/NAME."""

    def __init__(self):
        self.annotations = {}
        super().__init__(self._answer)

    def _answer(self, request):
        name = request.path.removeprefix("/api/v1/namespaces/")
        metadata = {"name": name, "annotations": self.annotations.get(name, {})}
        return Reply(body=json.dumps({"metadata": metadata}).encode())


@pytest.fixture(scope="module")
def api():
    with Namespaces() as api:
        yield api


@pytest.fixture(scope="module")
def webhook(api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("webhook")
    env = {"KUBECONFIG": kubeconfig(folder / "config", api.tls_url, {"token": "t"})}
    with Webhook(mount(folder / "settings", SETTINGS), "--log-level=debug", env=env) as webhook:
        yield webhook


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_model_pod_gets_our_image(webhook, dry_run):
    pod, before = model_pod(), webhook.metric("reviews_total", result="admitted")

    response = webhook.review(pod, dryRun=dry_run)

    assert (response["uid"], response["patchType"]) == ("705ab4f5", "JSONPatch")
    assert patched(pod, response)["spec"]["initContainers"][0]["image"] == IMAGE
    assert webhook.metric("reviews_total", result="admitted") == before + 1


def test_the_review_in_the_manual_gets_an_initializer(webhook):
    (body,) = re.findall(r"--data '(.*?)'", (tools.ROOT / "docs/commands/webhook.md").read_text(), re.DOTALL)

    response = json.loads(webhook.request("POST", "/mutate", body)[1])["response"]

    pod = patched(json.loads(body)["request"]["object"], response)
    assert pod["spec"]["initContainers"][0]["args"][0] == "s3://models/chat"


@pytest.mark.parametrize(
    "request_fields",
    [{"operation": "UPDATE"}, {"subResource": "binding"}, {"kind": {"group": "apps", "kind": "Deployment"}}],
)
def test_only_the_creation_of_a_pod_is_changed(webhook, request_fields):
    assert webhook.review(model_pod(), **request_fields) == {"uid": "705ab4f5", "allowed": True}


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"", 400, "not JSON"),
        (b"\xff\xfe{", 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        (b"[]", 400, "not an AdmissionReview"),
        (envelope({}).replace(b"k8s.io/v1", b"k8s.io/v1beta1"), 400, "of admission.k8s.io/v1"),
        (envelope({}, uid=None), 400, "no request with a uid"),
        (b" " * 5 * 2**20, 413, "larger than 4.0 MiB"),
        ([b" " * 2**20] * 5, 413, "larger than 4.0 MiB"),
    ],
    ids=["empty", "binary", "deep", "list", "beta", "no-uid", "large", "large-and-chunked"],
)
def test_a_body_that_is_no_review_is_refused(webhook, body, status, reason):
    answer = webhook.request("POST", "/mutate", body)

    assert answer[0] == status and reason in answer[1]


def test_an_oversized_review_is_refused_before_it_is_sent(webhook):
    with webhook.connect() as connection:
        connection.request("POST", "/mutate", headers={"content-length": str(2**40)})

        assert connection.getresponse().status == 413


@pytest.mark.parametrize(
    ("pod", "fields"),
    [
        (None, {}),
        ({"metadata": []}, {}),
        (model_pod() | {"spec": {"containers": 3}}, {}),
        (model_pod(), {"namespace": "../secrets"}),
    ],
)
def test_a_review_of_no_pod_is_denied(webhook, pod, fields):
    response = webhook.review(pod, **fields)

    assert not response["allowed"] and response["status"]["message"]


def test_nothing_of_a_pod_reaches_the_log(webhook):
    pod = model_pod(pickles="ZZVALUE", zzname="x")
    pod["spec"]["containers"][0]["args"] = ["--api-key=ZZKEY"]

    webhook.review(pod, uid="the-last")
    webhook.request("POST", "/mutate?ZZQUERY", envelope(pod)[:-1])

    webhook.wait_for("the review the-last")
    assert "zz" not in webhook.running.output.lower()


def test_a_lookup_that_began_before_the_review_is_not_used_for_it(webhook, api):
    has_read, may_answer = threading.Event(), threading.Event()
    api.add(Rewrite(lambda *_: (has_read.set(), may_answer.wait(60))))

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(admitted_variables, webhook, namespace="fresh")
        assert has_read.wait(60)
        api.annotations["fresh"] = {"storage-initializer/expect-digest": DIGEST}
        second = admitted_variables(webhook, namespace="fresh")
        may_answer.set()

    assert second["STORAGE_EXPECT_DIGEST"] == DIGEST
    assert first.result()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Status(403, body=b'{"message": "forbidden"}'), "HTTP 403: forbidden"),
        (Status(200, body=b"{}"), "not that of a Kubernetes API server"),
        (Reset(), "no response from"),
    ],
)
def test_a_pod_whose_namespace_cannot_be_read_is_refused(webhook, api, fault, cause):
    rule = api.add(fault, times=ALWAYS)
    try:
        response, plain = webhook.review(model_pod()), webhook.review(stock.llm("s3://m") | {"metadata": {}})
    finally:
        api.remove(rule)

    assert not response["allowed"]
    assert "cannot read the namespace team" in response["status"]["message"]
    assert cause in response["status"]["message"]
    assert plain["allowed"]


def test_one_failed_lookup_is_tried_again(webhook, api):
    rule = api.add(Status(503))

    assert webhook.review(model_pod())["allowed"] and rule.hits == 1


def test_200_reviews_at_once_are_all_answered(webhook):
    with ThreadPoolExecutor(200) as pool:
        responses = list(pool.map(lambda number: webhook.review(model_pod(), uid=str(number)), range(200)))

    assert [(one["uid"], one["allowed"]) for one in responses] == [(str(n), True) for n in range(200)]


def test_clients_that_send_nothing_do_not_lock_others_out(webhook):
    with contextlib.ExitStack() as silent:
        for _ in range(30):
            silent.enter_context(webhook.connect())

        assert webhook.review(model_pod())["allowed"]


def test_swapped_files_are_loaded_and_a_mistake_changes_nothing(tmp_path):
    def issue():
        issued = trustme.CA().issue_cert("localhost")
        return {"tls.crt": issued.cert_chain_pems[0].bytes(), "tls.key": issued.private_key_pem.bytes()}

    first, second = issue(), issue()
    settings, tls = mount(tmp_path / "settings", SETTINGS), mount(tmp_path / "tls", first)
    with Webhook(settings, "--tls-cert", tls / "tls.crt", "--tls-key", tls / "tls.key") as webhook:
        assert webhook.certificate().encode() == first["tls.crt"]
        mount(settings, GATE)
        mount(tls, second)
        webhook.wait_for("loaded the settings", times=2)
        tools.wait_until(lambda: webhook.certificate().encode() == second["tls.crt"], "the new certificate")

        mount(tls, first | {"tls.key": second["tls.key"]})
        for count, mistake in enumerate([SETTINGS | {"pickles": "nnoe"}, SETTINGS | {"pickle": "none"}, {}]):
            mount(settings, mistake)
            webhook.wait_for("the last good ones stay in force", times=count + 1)
            assert admitted_variables(webhook)["STORAGE_POLICY_PICKLES"] == "none"
        assert "settings have a mistake" in webhook.review(model_pod())["warnings"][0]
        assert (webhook.metric("settings_valid"), webhook.is_ready()) == (0, True)
        webhook.wait_for("not a certificate and its unencrypted key")
        assert webhook.certificate().encode() == second["tls.crt"]

        mount(settings, SETTINGS)
        tools.wait_until(lambda: webhook.metric("settings_valid") == 1, "the corrected settings")
        assert "STORAGE_POLICY_PICKLES" not in admitted_variables(webhook)


def test_with_no_cluster_it_asks_none_and_answers_what_is_under_way_before_it_stops(tmp_path, api):
    kubeconfig(write_tree(tmp_path / ".kube", {}) / "config", api.tls_url, {"token": "t"})
    metrics, body = tools.free_port(), envelope(model_pod())
    env = {"HOME": tmp_path, "KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": api.port}
    env["STORAGE_WEBHOOK_METRICS"] = f"127.0.0.1:{metrics}"
    api.forget()

    with Webhook(mount(tmp_path / "settings", SETTINGS), env=env) as webhook, webhook.connect() as connection:
        connection.request("POST", "/mutate", body[:10], {"content-length": str(len(body))})
        assert all(tools.answers(metrics, path) for path in ("/ready", "/live", "/metrics"))
        webhook.running.send(signal.SIGTERM)
        webhook.wait_for("stopping on SIGTERM")
        assert not webhook.is_ready()
        connection.send(body[10:])

        assert json.load(connection.getresponse())["response"]["allowed"]
        webhook.running.wait().ok("the annotations of namespaces are not read")
    assert api.seen() == []


def test_a_bug_admits_only_a_pod_with_no_pin(tmp_path):
    broken = "from initializer import admission, cli; admission.review = lambda p, *_: {}[str(p)]; cli.run()"
    pod = model_pod(admitted="forged")

    with Webhook(mount(tmp_path / "s", SETTINGS), command=(sys.executable, "-c", broken)) as webhook:
        pinned, plain = webhook.review(model_pod(expect_digest=DIGEST)), webhook.review(pod)

        assert not pinned["allowed"] and "internal error: KeyError" in pinned["status"]["message"]
        assert patched(pod, plain)["metadata"]["annotations"] == {}
        assert "internal error" in plain["warnings"][0]
        assert "s3://models/chat" not in webhook.running.output


def test_an_installed_webhook_that_starts_with_a_misspelt_key_refuses_pods(tmp_path, api):
    env = {"KUBECONFIG": kubeconfig(tmp_path / "c", api.tls_url, {}), "STORAGE_WEBHOOK_NAME": "ours"}
    settings = mount(tmp_path / "settings", SETTINGS | {"allow-source": "s3://models/"})

    with Webhook(settings, *loopback_certificate(), env=env) as webhook:
        response = webhook.review(model_pod())
        assert webhook.is_ready() and not response["allowed"]
        assert "allow-source" in response["status"]["message"]

        mount(settings, SETTINGS)
        tools.wait_until(lambda: webhook.review(model_pod())["allowed"], "the corrected settings")


@pytest.mark.parametrize(
    ("files", "options", "env", "cause"),
    [
        (SETTINGS | {"pickles": "nnoe"}, (), {}, "pickles"),
        (SETTINGS | {"allow-source": "s3://a/"}, (), {}, "allow-source"),
        (SETTINGS, ("--tls-cert=x",), {}, "both or neither"),
        (SETTINGS, ("--tls-cert=x", "--tls-key=y"), {}, "cannot read x"),
        (SETTINGS, ("--listen=127.0.0.1:http",), {}, "cannot listen on"),
        (SETTINGS, (), {"KUBECONFIG": "/nonexistent"}, "no kubeconfig at /nonexistent"),
        (SETTINGS, (), {"STORAGE_WEBHOOK_NAME": "ours"}, "service account"),
    ],
)
def test_it_does_not_start_with_a_mistake(tmp_path, files, options, env, cause):
    given = {"settings": str(mount(tmp_path, files)), "listen": "127.0.0.1:0"}
    given |= {name[2:].replace("-", "_"): value for name, value in (one.split("=") for one in options)}

    with pytest.raises(BadConfig, match=cause):
        serve(Settings(**given), Environment(env))


def test_a_mistake_at_the_start_is_the_termination_message(tmp_path):
    log = write_tree(tmp_path, {"log": b""}) / "log"
    words = ("--settings", tmp_path / "missing", "--listen=127.0.0.1:0", "--termination-log", log)

    run("webhook", *words, timeout=60).fails(Exit.BAD_CONFIG)

    assert "missing" in log.read_text()


def test_a_download_imports_none_of_the_servers_libraries(tmp_path, dest):
    source = write_tree(tmp_path / "m", {"a": b"1"})

    log = run(source, dest, "--server=auto", env={"PYTHONPROFILEIMPORTTIME": "1"}).ok().stderr

    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "initializer" in imported
    assert not imported & {"aiohttp", "lightkube", "httpx2", "prometheus_client", "cryptography", "jsonpatch"}
