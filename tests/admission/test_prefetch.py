"""The annotation `prefetch`."""

import subprocess

import pytest

from initializer.commands.status.pods import describe_pod
from tests.admission.admitting import DIGEST, MODELS, Refused, admit, namespace
from tests.cluster import stock
from tests.cluster.manifests import IMAGE
from tests.cluster.stock import URI, annotated
from tests.commands.status.pods import RUNNING, WAITING, crash_looping, ended, succeeded, with_statuses

SIDECAR, PULL, DOWNLOAD = "storage-initializer-prefetch", "storage-initializer-pull", "storage-initializer"
VLLM = {"image": "vllm/vllm-openai:v0.23.0", "args": [MODELS]}
WHOLE = {"cpu": "8", "memory": "64Gi"}


def asking(server=VLLM, **options):
    return annotated(stock.plain(server), **{"uri": URI, "prefetch": "true", **options})


def test_the_sidecar_is_the_download_with_its_credentials_pins_and_gate():
    admitted = admit(asking(secret="store", expect_digest=DIGEST), allow_sources="s3://models")

    sidecar, _, download = admitted.containers
    assert admitted.names == [SIDECAR, PULL, DOWNLOAD]
    assert (sidecar["args"], sidecar["restartPolicy"]) == (["prefetch", URI, MODELS], "Always")
    for field in ("image", "env", "envFrom", "volumeMounts", "securityContext"):
        assert sidecar[field] == download[field]
    assert admitted.options(0).keys() >= {"PREFETCH_DIR", "EXPECT_DIGEST", "POLICY_ALLOW_SOURCES"}


def test_the_servers_image_gets_no_secret_no_model_and_no_gpu():
    gpu = {"resources": {"limits": {"nvidia.com/gpu": 1}}, "env": stock.variables(KEY="secret")}
    server = VLLM | gpu | {"imagePullPolicy": "Always", "securityContext": {"runAsUser": 0}}
    admitted = admit(asking(server, secret="store"))

    _, pull, download = admitted.containers
    assert {
        field: pull[field] for field in ("image", "imagePullPolicy", "securityContext")
    }.items() <= server.items()
    assert (pull["resources"], admitted.options(1)) == (
        download["resources"],
        {"NVIDIA_VISIBLE_DEVICES": "void"},
    )
    assert [(mount["name"], mount["readOnly"]) for mount in pull["volumeMounts"]] == [(SIDECAR, True)]
    assert "envFrom" not in pull


def test_the_hook_provides_the_program_that_the_servers_image_runs(tmp_path):
    sidecar, pull, _ = admit(asking()).containers
    directory = pull["volumeMounts"][0]["mountPath"]
    hook = sidecar["lifecycle"]["postStart"]["exec"]["command"]

    # The hook runs again whenever the sidecar is restarted.
    for words in (hook, hook, pull["command"] + pull["args"]):
        done = subprocess.run([word.replace(directory, str(tmp_path)) for word in words], check=False)
        assert done.returncode == 0


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"requests": WHOLE}, {"requests": {"cpu": "10m", "memory": "16Mi"}}),
        (
            {"requests": {"cpu": "1", "memory": "1Gi"}, "limits": WHOLE},
            {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": WHOLE},
        ),
        (
            {"requests": WHOLE, "limits": WHOLE},
            {kind: {"cpu": "1", "memory": "1Gi"} for kind in ("requests", "limits")},
        ),
    ],
    ids=["no limits", "burstable", "guaranteed"],
)
def test_the_sidecar_reserves_little_and_keeps_the_pods_class(resources, expected):
    admitted = admit(asking(VLLM | {"resources": resources}), server_limits="true")

    assert admitted.containers[0]["resources"] == expected


@pytest.mark.parametrize("controller", stock.PODS)
def test_each_download_of_a_controller_gets_its_own_pair(controller):
    plain = admit(stock.PODS[controller]())
    admitted = admit(stock.PODS[controller](), namespace(prefetch="true"))

    count = len(plain.names)
    assert (admitted.names[2::3], admitted.status) == (plain.names, plain.status)
    assert len({own["volumeMounts"][0]["name"] for own in admitted.containers[1::3]}) == count
    assert admitted.pod["spec"]["containers"] == plain.pod["spec"]["containers"]
    for number in range(count):
        assert (
            admitted.options(3 * number)["SERVER_CONCLUSIONS"] == plain.options(number)["SERVER_CONCLUSIONS"]
        )


def test_it_comes_after_the_pods_own_init_containers_and_works_with_watch():
    pod = asking(watch="true")
    pod["spec"]["initContainers"] = [{"name": "login", "image": "team/login"}]

    assert admit(pod).names == ["login", SIDECAR, PULL, DOWNLOAD, "storage-initializer-watch"]


def test_a_pod_may_decline_its_namespaces_default():
    assert admit(asking(prefetch="false"), namespace(prefetch="true")).names == [DOWNLOAD]
    with pytest.raises(Refused, match="set it to true or false"):
        admit(asking(prefetch="sooner"))


def test_an_authors_container_of_that_name_is_replaced():
    pod = asking()
    pod["spec"]["initContainers"] = [{"name": SIDECAR, "image": "team/own", "restartPolicy": "Always"}]

    assert admit(pod).containers[0]["image"] == IMAGE


def test_an_earlier_release_gets_no_sidecar():
    pod = annotated(stock.kserve(stock.sklearnserver(), {MODELS: URI}), prefetch="true")
    pod["spec"]["initContainers"][0]["image"] = f"{IMAGE.rpartition(':')[0]}:0.2.0"

    admitted = admit(pod)

    assert (admitted.names, "has another tag" in admitted.warnings) == ([DOWNLOAD], True)


NO_IMAGE = {"state": {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}}


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([RUNNING, WAITING, WAITING], [(DOWNLOAD, "pending")]),
        ([RUNNING, NO_IMAGE, WAITING], [(PULL, "failed"), (DOWNLOAD, "pending")]),
        ([RUNNING, ended(), crash_looping("It failed. Fix: mend it.", 3)], [(DOWNLOAD, "failed")]),
        ([crash_looping("", 137) | RUNNING, ended(), succeeded()], [(DOWNLOAD, "ready")]),
    ],
)
def test_status_shows_the_two_containers_only_if_they_hold_the_pod_up(statuses, expected):
    models = describe_pod(with_statuses(admit(asking()).pod, *statuses)).models

    assert [(model.container, model.state) for model in models] == expected
