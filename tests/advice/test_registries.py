"""Advice about MLflow's and Kubeflow's model registries works when it is followed."""

from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, row
from tests.support import hubs, mlflow_stand_in
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit, published
from tests.support.kubeflow import KubeflowRegistry
from tests.support.minio import Bucket
from tests.support.mlflow_server import MlflowServer
from tests.support.proxy import Call, FaultProxy, Reply, Request

CONFIG, MISSING, DENIED, UNSAFE = Exit.BAD_CONFIG, Exit.NOT_FOUND, Exit.DENIED, Exit.UNSAFE_CONTENT
LOCATION = "mlflow-artifacts:/1/model"


class Registries:
    """Both at one address. MLflow has churn/1, and Kubeflow has iris/v1."""

    def __init__(self) -> None:
        self.kubeflow, self.mlflow = KubeflowRegistry(), mlflow_stand_in.MlflowStandIn()
        self.mlflow.put("1/model", MODEL)
        self.mlflow.aliases["churn", "champion"] = self.mlflow.register("churn", LOCATION)
        self.kubeflow.register("iris", "v1", LOCATION)
        self.stages: dict[str, str] = {}

    def __call__(self, request: Request) -> Reply:
        if not request.path.endswith("get-latest-versions"):
            return (self.kubeflow if "/model_registry/" in request.path else self.mlflow)(request)
        name, stage = request.query["name"], request.query.get("stages")
        if stage not in (None, "Staging", "Production"):
            return hubs.json_reply({"message": "Invalid Model Version stage"}, 400)
        numbers = [number for model, number in self.mlflow.versions if model == name]
        found = [{"version": number} for number in numbers if stage in (None, self.stages.get(number))]
        return hubs.json_reply({"model_versions": found} if found else {})


def without_versions(scene: Scene) -> None:
    """The stand-in knows a model by its versions, so the model's own record is given here."""
    scene.store.mlflow.versions.clear()
    record = hubs.json_reply({"registered_model": {"name": "churn"}})
    scene.apply(fault(Call(lambda _: record), lambda request: request.path.endswith("registered-models/get")))


def second_version(**artifact: str) -> dict:
    def register(scene: Scene) -> None:
        version = scene.store.kubeflow.add("versions", name="v2", registeredModelId="1")
        fields = {"artifactType": "model-artifact", "modelVersionId": version["id"], **artifact}
        scene.names["artifact"] = scene.store.kubeflow.add("artifacts", name="iris", **fields)

    return {"DO": register}


def artifact_with(**fields: str) -> dict:
    return {"DO": lambda scene: scene.names["artifact"].update(fields)}


def in_kubeflow(name: str, version: str) -> dict:
    return {"DO": lambda scene: scene.store.kubeflow.register(name, version, LOCATION)}


def located(location: str) -> dict:
    return {"DO": lambda scene: scene.store.mlflow.versions.update({("churn", "1"): scene.filled(location)})}


def in_state(status: str) -> dict:
    return {"DO": lambda scene: scene.store.mlflow.statuses.update({("churn", "1"): status})}


PROXIED = located(LOCATION)
ABANDONED = second_version(uri=LOCATION, state="ABANDONED")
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
        {"DO": lambda s: s.store.mlflow.register("churn", LOCATION), "SRC": "models:/churn/2"},
    ),
    row(
        Exit.CORRUPT,
        "log the model again",
        {
            "DO": lambda s: s.store.mlflow.log("m", MODEL, "LOGGED_MODEL_UPLOAD_FAILED"),
            "SRC": f"models:/m-{0:032x}",
        },
        {"DO": lambda s: s.store.mlflow.log("m", MODEL), "SRC": f"models:/m-{1:032x}"},
    ),
    row(
        MISSING,
        "register a version",
        {"SRC": "models:/churn/latest", "DO": without_versions},
        {"DO": lambda s: s.store.mlflow.register("churn", LOCATION)},
    ),
    row(
        MISSING,
        "move a version to that stage",
        {"SRC": "models:/churn/Production"},
        {"DO": lambda s: s.store.stages.update({"1": "Production"})},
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
            (
                MISSING,
                "register a version",
                {
                    "SRC": "model-registry://new",
                    "DO": lambda s: s.store.kubeflow.add("registered_models", name="new"),
                },
                in_kubeflow("new", "v1"),
            ),
            (MISSING, "register its URI", second_version(), artifact_with(uri=LOCATION)),
            (Exit.CORRUPT, "set the artifact's state to LIVE", ABANDONED, artifact_with(state="LIVE")),
            (Exit.CORRUPT, "register the model again", ABANDONED, in_kubeflow("iris", "v3")),
            (CONFIG, f"check {BASE_URL}", {BASE_URL: "$address/ui"}, {BASE_URL: "$address"}),
        ]
    ),
]


@pytest.fixture
def scene(tmp_path: Path, front: FaultProxy, fence: dict) -> Scene:
    front.upstream = registries = Registries()
    env, names = fence | registries.mlflow.env(front.url), {"address": front.address}
    return Scene(tmp_path, "models:/churn/1", env, lambda _: None, names, front, registries)


@pytest.mark.parametrize("case", REGISTRIES)
def test_advice_on_a_registry(case: Row, scene: Scene) -> None:
    scene.follow(case)


def test_advice_on_a_namespace(scene: Scene) -> None:
    broken, followed = ({"SRC": f"model-registry://iris?namespace={name}"} for name in ("team.a", "team-a"))
    with CloudProxy({"model-registry-service.team-a.svc.cluster.local": scene.front.url}) as dns:
        scene.env |= dns.proxy_env()
        scene.follow(Row(CONFIG, "write it as ?namespace=team-a", broken, followed, None))


ENDPOINT = "AWS_ENDPOINT_URL"
PLAIN = located("s3://$bucket/m")
LOCATIONS = [
    row(UNSAFE, "register it as s3://BUCKET/PATH", located("s3://$address/$bucket/m"), PLAIN),
    row(
        UNSAFE,
        f"name it in {ENDPOINT}",
        located("s3://$store/$bucket/m") | {ENDPOINT: None},
        {ENDPOINT: "$store"},
    ),
    row(
        UNSAFE,
        "register it as s3://BUCKET/PATH",
        located("s3://http://store.test/$address/$bucket/m") | {ENDPOINT: "https://store.test"},
        PLAIN,
    ),
    row(
        CONFIG,
        f"set {ENDPOINT} to that store",
        located("s3://$bucket/m?endpoint=$store") | {ENDPOINT: None},
        {ENDPOINT: "$store"},
    ),
]


@pytest.mark.parametrize("case", LOCATIONS)
def test_advice_on_a_location_in_s3(case: Row, scene: Scene, bucket: Bucket) -> None:
    scene.put = lambda files: bucket.put(files, "m")
    scene.names |= {"bucket": bucket.name, "store": bucket.minio.url}
    with CloudProxy({"store.test": bucket.minio.url}) as dns:
        scene.env |= bucket.env() | dns.env()
        scene.follow(case)


def test_a_runs_lock_file_is_written_again(scene: Scene, bucket: Bucket) -> None:
    def lock(scene: Scene) -> None:
        scene.run(f"lock {scene.src} -o $tmp/lock").ok()

    def delete_the_logged_model(scene: Scene) -> None:
        bucket.put({"old.bin": b"1"}, "logged")
        mlflow.log("model", {})["artifact_uri"] = bucket.uri("logged")
        lock(scene)
        mlflow.logged.clear()

    bucket.enable_versioning()
    mlflow = scene.store.mlflow
    mlflow.put(f"{mlflow_stand_in.RUN_FOLDER}/model", MODEL)  # What the server lists for the run.
    mlflow.run_location, scene.put = bucket.uri("run"), lambda files: bucket.put(files, "run/model")
    scene.apply(bucket.env() | {"SRC": f"runs:/{mlflow_stand_in.RUN}/model"})
    broken = {"DO": delete_the_logged_model, "WORDS": f"{scene.src} $tmp/dest --lock $tmp/lock"}

    scene.follow(Row(MISSING, "write the lock file again", broken, {"DO": lock}, None))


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
