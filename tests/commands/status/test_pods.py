"""What `status` makes of one pod, and of its replicas."""

import json

import jsonpatch
import pytest

from initializer import admission
from initializer.commands.status.fleet import flag_replicas
from initializer.commands.status.pods import describe_pod
from initializer.commands.status.results import parse_log
from initializer.core.documents import to_json
from tests.cluster import stock
from tests.commands.status.pods import (
    NEW,
    OLD,
    RUNNING,
    URI,
    WAITING,
    crash_looping,
    ended,
    model_pod,
    owned,
    succeeded,
    watching,
    with_statuses,
)
from tests.support.command import start, write_tree
from tests.support.tools import wait_until
from tests.support.webhook import SETTINGS, mount

STOCK = stock.KSERVE_INITIALIZER
FAILURE = "s3://models/iris holds nothing. Fix: check the URI."
CHECK = [("storage-initializer-verify", "verify", "--in-place", "--source=pvc://claim/m", stock.MODELS)]
CHECKED = ended('{"digest": null, "in_place": true}')
NO_IMAGE = {"state": {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}}
SKIPPED = stock.annotated(stock.kserve(stock.sklearnserver(), "pvc://c/m"), status="skipped: it is a claim")

CASES = {
    "an older release": (model_pod(succeeded()), [("ready", OLD, None)]),
    "a release with no message": (model_pod(ended()), [("unhandled", None, "left no result")]),
    "our image under a stock name": (model_pod(succeeded(), image=STOCK), [("ready", OLD, None)]),
    "not started": (model_pod(), [("pending", None, None)]),
    "fetching": (model_pod(RUNNING), [("running", None, None)]),
    "failed": (model_pod(ended(FAILURE + "\n", 3)), [("failed", None, FAILURE)]),
    "crash-looping": (model_pod(crash_looping(FAILURE, 3)), [("failed", None, FAILURE)]),
    "trying again": (model_pod(crash_looping(FAILURE, 3) | RUNNING), [("failed", None, FAILURE)]),
    "recovered": (model_pod(crash_looping(FAILURE, 3) | succeeded()), [("ready", OLD, None)]),
    "out of memory": (model_pod(ended("", 137, "OOMKilled")), [("failed", None, "memory limit")]),
    "no image": (model_pod(NO_IMAGE), [("failed", None, "ImagePullBackOff: no such image")]),
    "stock": (model_pod(ended(), image=STOCK), [("unhandled", None, f"the stock {STOCK}")]),
    "stock and failing": (model_pod(crash_looping("x", 1), image=STOCK), [("unhandled", None, "with 1")]),
    "no initializer": (SKIPPED, [("unhandled", None, "it is a claim")]),
    "checked in place": (model_pod(ended(), CHECKED, image="own:1", then=CHECK), [("checked", None, None)]),
    "before its sidecar": (watching(RUNNING, WAITING), [("running", None, None)]),
    "failing before its sidecar": (watching(crash_looping(FAILURE, 3), WAITING), [("failed", None, FAILURE)]),
    "watched, so the first digest is stale": (watching(succeeded(), RUNNING), [("watching", None, None)]),
    "a failing sidecar": (watching(succeeded(), crash_looping(FAILURE, 2)), [("failed", None, FAILURE)]),
    "a stopped sidecar": (watching(succeeded(), succeeded(NEW)), [("ready", NEW, None)]),
    "a graph": (
        with_statuses(
            stock.seldon(stock.mlserver_node("a", URI), stock.mlserver_node("b" * 60, URI), image="ours:1"),
            succeeded(),
            crash_looping(FAILURE, 3),
        ),
        [("ready", OLD, None), ("failed", None, FAILURE)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_state_of_each_model(case):
    pod, expected = CASES[case]

    described = describe_pod(pod)

    assert [(model.state, model.digest) for model in described.models] == [row[:2] for row in expected]
    for model, (_, _, cause) in zip(described.models, expected, strict=True):
        assert cause in model.cause if cause else model.cause is None
        assert model.source in (URI, "pvc://claim/m", "pvc://c/m")
    assert described.handled == (expected[0][0] != "unhandled")


def test_the_containers_that_the_webhook_adds_are_recognised(tmp_path):
    pod = stock.annotated(stock.plain(stock.sklearnserver()), uri=URI, watch="true")
    settings = admission.load_settings(str(mount(tmp_path, SETTINGS)))
    pod = jsonpatch.apply_patch(pod, admission.review(pod, None, settings).patch)

    steps = ([RUNNING, WAITING], [ended("", 1), WAITING], [succeeded(), RUNNING])
    shown = [describe_pod(with_statuses(pod, *statuses)).models for statuses in steps]

    assert [[(model.state, model.source) for model in models] for models in shown] == [
        [(state, URI)] for state in ("running", "failed", "watching")
    ]


def test_a_pod_with_no_model_is_left_out():
    plain = {"metadata": {"name": "web"}, "spec": {"initContainers": [{"name": "a"}], "containers": []}}
    transformer = stock.kserve(stock.sklearnserver(), "", component="transformer")

    assert (describe_pod(plain), describe_pod(transformer)) == (None, None)


@pytest.mark.parametrize("wrong", [None, True, -1, "\x1b[2J", [1], {"a": 1}, float("nan")])
def test_a_field_of_the_wrong_kind_does_no_harm(wrong):
    names = ("source", "other_digests", "source_digest", "server", "bytes", "seconds", "warnings")

    (model,) = describe_pod(model_pod(succeeded(**dict.fromkeys(names, wrong)))).models

    assert (model.digest, model.source_digest, model.bytes, model.seconds) == (OLD, None, None, None)
    assert "\\u001b" not in to_json(model)


def test_no_secret_is_shown():
    uri = "https://user:ZZPASSWORD@host/m?signature=ZZSIGNATURE"
    echoing = model_pod(crash_looping("ZZVARIABLE and user:ZZPASSWORD failed. Fix: retry.", 4), uri=uri)
    echoing["spec"]["initContainers"][0]["env"] = stock.variables(HF_TOKEN="ZZVARIABLE")
    flagged, scripted = model_pod(RUNNING), model_pod(RUNNING, image="own:1")
    flagged["spec"]["initContainers"][0]["args"] = ["watch", "--notify", "http://hook/ZZPATH", uri, "/m"]
    scripted["spec"]["initContainers"][0] |= {"command": ["sh", "-c"], "args": ["https://ZZSCRIPT"]}
    pods = [
        echoing,
        flagged,
        scripted,
        model_pod(succeeded(source=uri, warnings=[f"slow: {uri}"])),
        model_pod(
            crash_looping("Traceback: key ZZLOG", 1), image=STOCK, uri="s3,secret_access_key=ZZKEY:b/m"
        ),
        stock.kserve(stock.sklearnserver(), uri),
    ]

    shown = to_json([describe_pod(pod) for pod in pods])

    assert "ZZ" not in shown
    assert shown.count('"source": "https://host/m"') == 4


def ending(pod):
    pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    return pod


def replica(digest, deployment=None, template="5d9c", **options):
    pod = model_pod(succeeded(digest), **options)
    return owned(pod, deployment, template) if deployment else pod


@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        (replica(OLD, "iris"), replica(OLD, "iris"), False),
        (replica(OLD, "iris"), replica(NEW, "iris"), True),
        (replica(OLD, "iris"), replica(NEW, "iris", "77f1", uri="s3://models/2"), True),
        (replica(OLD), replica(NEW), True),
        (replica(OLD, "iris-1"), replica(NEW, "iris-2", uri="s3://models/canary"), False),
        (replica(OLD, "iris"), replica(NEW, "wine", service="wine"), False),
        (replica(OLD, "iris"), ending(replica(NEW, "iris")), False),
        (replica(OLD, "iris"), owned(model_pod(RUNNING), "iris"), False),
        (model_pod(succeeded(other_digests=[OLD])), model_pod(succeeded(other_digests=[NEW])), True),
    ],
    ids=["same", "overwritten", "rollout", "no-owner", "canary", "other", "deleted", "fetching", "adapter"],
)
def test_replicas_that_differ(first, second, differ):
    assert [pod.replicas_differ for pod in flag_replicas([*map(describe_pod, (first, second))])] == [
        differ
    ] * 2


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_the_log_of_watch_gives_its_result(tmp_path, dest, log_format):
    source = write_tree(tmp_path / "m", {"a": b"12"})
    with start("watch", source, dest, "--settle=0", "--log-format", log_format) as running:
        wait_until(lambda: running.finished or "result: " in running.output, "the first version")
        lines = running.output.splitlines()
    digest = json.loads((dest / ".model-manifest").read_text())["digest"]

    result = parse_log(lines)
    assert (result.digest, result.source_digest, result.bytes) == (digest, digest, 2)
    assert parse_log(line for line in lines if "result: " not in line).digest == digest
    assert "store is down" in parse_log([*lines, "2026-01-01T00:00:00.000Z ERROR store is down"]).warnings[-1]
