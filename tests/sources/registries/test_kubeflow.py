"""model-registry://, on a stand-in that Kubeflow's own client can fill and read."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

import initializer
from initializer.core.errors import BadConfig, Denied, NotFound, UnsafeContent
from tests.support import tools
from tests.support.command import Exit, manifest, run, tree, write_tree
from tests.support.kubeflow import KubeflowRegistry
from tests.support.minio import Bucket
from tests.support.proxy import FaultProxy
from tests.support.quick import quick

TOKEN = "kubeflow-token-3b7e"

CLIENT = """
import json, sys
from model_registry import ModelRegistry, utils

port, token, bucket = sys.argv[1:]
registry = ModelRegistry("http://127.0.0.1", int(port), author="test", is_secure=False, user_token=token)
for version in ("v1", "v2"):
    uri = utils.s3_uri_from(version, bucket, endpoint="http://127.0.0.1:1", region="r")
    registry.register_model("wine", uri, model_format_name="onnx", model_format_version="1", version=version)
print(json.dumps({
    "uri": registry.get_model_artifact("iris", "v1").uri,
    "unknown": [registry.get_registered_model("absent"), registry.get_model_version("iris", "absent")],
}))
"""


@pytest.fixture
def front() -> Iterator[FaultProxy]:
    with FaultProxy() as proxy:
        yield proxy


def serve(front: FaultProxy, bucket: Bucket, *options: str) -> tuple[KubeflowRegistry, dict[str, str]]:
    front.upstream = registry = KubeflowRegistry(*options)
    for version in ("v1", "v2"):
        bucket.put({"weights.bin": version.encode()}, version)
        registry.register("iris", version, bucket.uri(version))
    return registry, bucket.env() | {"MODEL_REGISTRY_BASE_URL": front.address}


@pytest.mark.servers
@pytest.mark.parametrize(("release", "api_version"), [("0.3.18", "v1"), ("0.3.4", "v1alpha3")])
def test_the_real_client_and_we_read_what_the_other_side_wrote(
    release: str, api_version: str, front: FaultProxy, bucket: Bucket, dest: Path
) -> None:
    _, env = serve(front, bucket, api_version, TOKEN)
    python = tools.python_env(f"model-registry=={release}") / "bin/python"

    answer = json.loads(tools.call(python, "-c", CLIENT, front.port, TOKEN, bucket.name))
    run("model-registry://wine/v1", dest, env=env | {"MODEL_REGISTRY_TOKEN": TOKEN}).ok()

    assert answer == {"uri": bucket.uri("v1"), "unknown": [None, None]}
    assert tree(dest) == {"weights.bin": b"v1"}


@pytest.mark.parametrize(
    ("form", "version"), [("iris/v1", "v1"), ("iris", "v2"), ("HOST/iris", "v2"), ("HOST/iris/v1", "v1")]
)
def test_each_form_of_uri(form: str, version: str, front: FaultProxy, bucket: Bucket, dest: Path) -> None:
    _, env = serve(front, bucket, "v1" if "HOST" in form else "v1alpha3")

    record = initializer.download(f"model-registry://{form.replace('HOST', front.address)}", dest, env=env)

    assert tree(dest) == {"weights.bin": version.encode()}
    assert (record.sources[0].version, record.sources[0].uri) == (version, bucket.uri(version))


def test_a_lock_outlives_a_newer_version(
    front: FaultProxy, bucket: Bucket, dest: Path, tmp_path: Path
) -> None:
    registry, env = serve(front, bucket)
    run("lock", "model-registry://iris", "--output", tmp_path / "lock", env=env).ok()
    registry.register("iris", "v3", bucket.uri("v1"))

    run("model-registry://iris", dest, "--lock", tmp_path / "lock", env=env).ok()
    run("model-registry://iris/v4", dest, env=env).fails(Exit.NOT_FOUND, "it has v1, v2, v3")

    assert tree(dest) == {"weights.bin": b"v2"}
    assert manifest(dest)["sources"][0]["version"] == "v2"


def test_the_newest_model_artifact_is_taken(front: FaultProxy, bucket: Bucket, dest: Path) -> None:
    registry, env = serve(front, bucket)
    owner = {"modelVersionId": registry.register("iris", "v3", bucket.uri("v2"))}
    registry.add("artifacts", uri=bucket.uri("v1"), artifactType="model-artifact", **owner)
    registry.add("artifacts", uri=bucket.uri("notes"), artifactType="doc-artifact", **owner)

    initializer.download("model-registry://iris/v3", dest, env=env)

    assert tree(dest) == {"weights.bin": b"v1"}


def test_the_token_goes_only_to_the_configured_registry(
    front: FaultProxy, bucket: Bucket, dest: Path, tmp_path: Path
) -> None:
    registry, env = serve(front, bucket, "v1", TOKEN)
    env["KF_PIPELINES_SA_TOKEN_PATH"] = str(
        write_tree(tmp_path, {"token": f"{TOKEN}\r\n".encode()}) / "token"
    )

    initializer.download("model-registry://iris/v1", dest, env=env)
    with FaultProxy(registry) as other, pytest.raises(Denied, match="anonymously"):
        initializer.download(f"model-registry://{other.address}/iris/v1", dest, env=env)

    assert tree(dest) == {"weights.bin": b"v1"}


@pytest.mark.parametrize(
    ("name", "variables", "error", "phrase"),
    [
        ("irsi", {}, NotFound, "no model irsi; it has iris"),
        ("empty", {}, NotFound, "has no version"),
        ("local/v1", {}, UnsafeContent, "local path"),
        ("", {}, BadConfig, "names no model"),
        ("iris", {"MODEL_REGISTRY_BASE_URL": ""}, BadConfig, "MODEL_REGISTRY_BASE_URL is not set"),
        ("iris", {"MODEL_REGISTRY_SCHEME": "ftp"}, BadConfig, "MODEL_REGISTRY_SCHEME"),
    ],
)
def test_failures_name_their_cause(
    name: str, variables: dict, error: type, phrase: str, front: FaultProxy, bucket: Bucket, dest: Path
) -> None:
    registry, env = serve(front, bucket)
    registry.add("registered_models", name="empty")
    registry.register("local", "v1", "pvc://claim/model")

    with pytest.raises(error, match=phrase):
        initializer.download(f"model-registry://{name}", dest, env=env | variables)


@pytest.mark.parametrize(
    ("form", "variables", "host"),
    [
        (
            "iris/v1",
            {"MODEL_REGISTRY_BASE_URL": "other.test:9090"},
            "model-registry-service.team-a.svc.cluster.local:9090",
        ),
        ("other.test:1/iris/v1", {}, "model-registry-service.team-a.svc.cluster.local:8080"),
        (
            "iris",
            {"MODEL_REGISTRY_SERVICE_NAME": "mr", "MODEL_REGISTRY_CLUSTER_DOMAIN": "test"},
            "mr.team-a.test:8080",
        ),
    ],
)
def test_a_namespace_chooses_the_registry(
    form: str, variables: dict, host: str, front: FaultProxy, bucket: Bucket, dest: Path
) -> None:
    registry = KubeflowRegistry()
    bucket.put({"weights.bin": b"team-a"}, "m")
    registry.register("iris", "v1", bucket.uri("m"))
    # It stands in for every host, as their proxy.
    front.upstream = lambda request: registry(replace(request, target="/" + request.target.split("/", 3)[3]))
    env = bucket.env() | {"HTTP_PROXY": front.url, "NO_PROXY": "127.0.0.1", "MODEL_REGISTRY_TOKEN": TOKEN}
    uri = f"model-registry://{form}?namespace=team-a"

    quick(uri, dest, env | variables).ok()

    assert tree(dest) == {"weights.bin": b"team-a"}
    assert {(seen.headers["host"], seen.headers.get("authorization")) for seen in front.seen()} == {
        (host, None)
    }
    assert manifest(dest)["sources"][0]["name"] == uri


@pytest.mark.parametrize(
    ("query", "phrase"), [("namespace=a.b", "namespace"), ("version=v1", "NAME/VERSION")]
)
def test_a_query_that_cannot_be_honoured_is_refused(
    query: str, phrase: str, front: FaultProxy, dest: Path
) -> None:
    env = {"MODEL_REGISTRY_BASE_URL": front.address, "HTTP_PROXY": front.url}

    quick(f"model-registry://iris?{query}", dest, env).fails(Exit.BAD_CONFIG, phrase)

    assert front.seen() == []


@pytest.mark.parametrize(
    ("state", "has_uri", "code"), [("ABANDONED", True, Exit.CORRUPT), ("PENDING", False, Exit.NOT_FOUND)]
)
def test_an_older_artifact_does_not_stand_in_for_an_unfinished_one(
    state: str, has_uri: bool, code: Exit, front: FaultProxy, bucket: Bucket, dest: Path
) -> None:
    registry, env = serve(front, bucket)
    owner = {"modelVersionId": registry.register("iris", "v3", bucket.uri("v1"))}
    registry.add(
        "artifacts", uri=bucket.uri("v2") * has_uri, artifactType="model-artifact", state=state, **owner
    )

    quick("model-registry://iris/v3", dest, env).fails(code, "version v3").left_unpublished(dest)
