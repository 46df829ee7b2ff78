"""Registry names through the command, on a real `mlflow server`, as far as a prediction."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import pytest

from tests.policy.signature.keys import make_identity
from tests.policy.signature.signer import Signer
from tests.servers.serving import DIGITS, post
from tests.support import tools
from tests.support.command import Exit, manifest, manifest_files, run, tree, write_tree
from tests.support.minio import Minio
from tests.support.mlflow_server import OFFLINE, MlflowServer, environment
from tests.support.mlflow_stand_in import is_read
from tests.support.proxy import ALWAYS, FaultProxy, Status
from tests.support.samples import MIB, digests, noise

pytestmark = pytest.mark.servers

FIRST = {"notes.txt": b"first", "data/weights.bin": b"first weights", "data/a b+c.txt": b"", "é.txt": b"e"}
SECOND = FIRST | {"notes.txt": b"newer"}

TRAIN = """
from sklearn.datasets import load_digits
from sklearn.svm import SVC

features, labels = load_digits(return_X_y=True)
model, logged = SVC().fit(features, labels), {}
for name, location in LOCATIONS.items():
    with mlflow.start_run(experiment_id=mlflow.create_experiment(name, location)) as run:
        mlflow.log_text("a note", "notes/note.txt")
        info = mlflow.sklearn.log_model(
            model, "model", registered_model_name=name, pip_requirements=[], serialization_format="pickle"
        )
    mlflow.MlflowClient().set_registered_model_alias(name, "champion", "1")
    mlflow.MlflowClient().transition_model_version_stage(name, "1", "Production")
    mlflow.MlflowClient().copy_model_version(f"models:/{name}/1", f"{name}-copy")
    own = mlflow.artifacts.download_artifacts(f"models:/{name}/1", dst_path=f"own/{name}")
    logged[name] = {"run": run.info.run_id, "uri": info.model_uri, "own": own}
print(json.dumps(logged | {"rows": features[[0, 7]].tolist()}))
"""


def train(server: MlflowServer) -> dict[str, Any]:
    """Log one model with MLflow's own client, behind the proxy and straight into the bucket."""
    locations = {"proxied": None, "direct": server.bucket.uri("direct")}
    return server.client(f"LOCATIONS = {locations!r}\n{TRAIN}")


def fetched_by_mlflow(server: MlflowServer, logged: dict[str, str]) -> dict[str, str]:
    files = tree(server.folder / logged["own"])
    files.pop("registered_model_meta", None)  # The client writes this itself.
    return digests(files)


@pytest.fixture(scope="session")
def trained(mlflow_on_minio: MlflowServer) -> dict[str, Any]:
    return train(mlflow_on_minio)


@pytest.fixture
def name() -> str:
    return f"model-{uuid.uuid4().hex[:8]}"


def env_for(server: MlflowServer, direct: bool) -> dict[str, str]:
    """Behind the proxy, the command gets no keys for the bucket."""
    return server.env() | (server.bucket.env() if direct else {})


@pytest.mark.parametrize("where", ["proxied", "direct"])
@pytest.mark.parametrize(
    "form",
    [
        *(
            "models:/{name}/1",
            "models:/{name}@champion",
            "models:/{name}/latest",
            "models:/{name}/production",
        ),
        *(
            "{uri}",
            "runs:/{run}/model",
            "models:/{name}-copy/1",
            "mlflow://{name}@champion",
            "mlflow://{uri}",
        ),
    ],
)
def test_each_form_gives_the_files_that_mlflow_itself_downloads(
    form: str, where: str, mlflow_on_minio: MlflowServer, trained: dict, dest: Path
) -> None:
    run(form.format(name=where, **trained[where]), dest, env=env_for(mlflow_on_minio, where == "direct")).ok()

    assert digests(tree(dest)) == fetched_by_mlflow(mlflow_on_minio, trained[where])
    location = manifest(dest)["sources"][0]["uri"]
    assert location.startswith("s3://" if where == "direct" else "mlflow-artifacts:/")


@pytest.mark.parametrize("path", ["notes", "notes/note.txt"])
def test_a_runs_other_artifacts(path: str, mlflow_on_minio: MlflowServer, trained: dict, dest: Path) -> None:
    run(f"runs:/{trained['proxied']['run']}/{path}", dest, env=mlflow_on_minio.env()).ok()

    assert tree(dest) == {"note.txt": b"a note"}


BESIDE = """
with mlflow.start_run(experiment_id=mlflow.create_experiment(NAME, LOCATION)) as run:
    for path in ("model/labels.txt", "model/data/extra.txt", "model/requirements.txt"):
        mlflow.log_text("the run's own", path)
    info = mlflow.pyfunc.log_model("model", python_model=lambda rows: rows, pip_requirements=["numpy"])
mlflow.register_model(info.model_uri, NAME)
own = mlflow.artifacts.download_artifacts(f"runs:/{run.info.run_id}/model", dst_path=f"own/{NAME}")
print(json.dumps({"run": run.info.run_id, "id": info.model_id, "own": own}))
"""


@pytest.mark.parametrize("direct", [False, True])
def test_a_runs_own_files_beside_its_model_and_then_a_failed_upload(
    direct: bool, mlflow_on_minio: MlflowServer, name: str, dest: Path
) -> None:
    server, env = mlflow_on_minio, mlflow_on_minio.env()
    if direct:
        env |= server.bucket.env()
        env["MLFLOW_S3_ENDPOINT_URL"] = env.pop("AWS_ENDPOINT_URL")
    logged = server.client(
        f"NAME, LOCATION = {name!r}, {server.bucket.uri(name) if direct else None!r}\n{BESIDE}"
    )

    run(f"runs:/{logged['run']}/model", dest, env=env).ok()

    assert digests(tree(dest)) == fetched_by_mlflow(server, logged)
    assert {"labels.txt", "data/extra.txt", "MLmodel"} <= set(tree(dest))

    failed = {"model_id": logged["id"], "status": "LOGGED_MODEL_UPLOAD_FAILED"}
    server.api("PATCH", f"mlflow/logged-models/{logged['id']}", failed)
    for uri in (f"runs:/{logged['run']}/model", f"models:/{logged['id']}", f"models:/{name}/1"):
        run(uri, dest, env=env).fails(Exit.CORRUPT, "LOGGED_MODEL_UPLOAD_FAILED")


@pytest.mark.parametrize("where", ["proxied", "direct"])
def test_an_alias_leads_to_a_prediction(
    where: str, mlflow_on_minio: MlflowServer, trained: dict, dest: Path, tmp_path: Path
) -> None:
    env = env_for(mlflow_on_minio, where == "direct")
    run(f"models:/{where}@champion", dest, "--server", "mlflow", env=env).ok()

    programs, port = mlflow_on_minio.programs, tools.free_port()
    command = [programs / "mlflow", "models", "serve", "-m", dest, "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", port]
    env = OFFLINE | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    with tools.Server(
        command, port=port, log=tmp_path / "log", env=env, cwd=tmp_path, health="/ping"
    ) as server:
        assert post(f"{server.url}/invocations", {"inputs": trained["rows"]}) == {"predictions": DIGITS}


@pytest.mark.parametrize(
    ("uri", "phrase"),
    [
        ("models:/proxeid/1", "no model proxeid; it has proxied"),
        ("models:/proxied@best", "no alias best; it has champion"),
        ("models:/proxied/7", "no version 7; it has 1"),
        ("models:/proxied/Staging", "no stage Staging; it has Production"),
        ("models:/proxied/champion", "models:/proxied@champion"),
        (f"models:/m-{'0' * 32}", f"m-{'0' * 32}"),
        (f"runs:/{'0' * 32}/model", "0" * 32),
    ],
)
def test_an_unknown_name_lists_those_that_exist(
    uri: str, phrase: str, mlflow_on_minio: MlflowServer, trained: dict, dest: Path
) -> None:
    run(uri, dest, env=mlflow_on_minio.env()).fails(Exit.NOT_FOUND, phrase).left_unpublished(dest)


@pytest.mark.parametrize("direct", [False, True])
def test_a_lock_outlives_a_moved_alias_and_a_rerun_follows_it(
    direct: bool, mlflow_on_minio: MlflowServer, name: str, dest: Path, tmp_path: Path
) -> None:
    server, uri, lock = mlflow_on_minio, f"models:/{name}@champion", tmp_path / "lock"
    env = env_for(server, direct)
    server.set_alias(name, "champion", server.register(name, FIRST, direct=direct))
    run("lock", uri, "--output", lock, env=env).ok()
    server.set_alias(name, "champion", server.register(name, SECOND, direct=direct))

    run(uri, dest, "--lock", lock, env=env).ok()
    assert (tree(dest), manifest(dest)["sources"][0]["version"]) == (FIRST, "1")
    assert json.loads(lock.read_text())["sources"][0]["location"] == manifest(dest)["sources"][0]["uri"]

    run(uri, dest, env=env).ok()
    assert (tree(dest), manifest(dest)["sources"][0]["version"]) == (SECOND, "2")
    run(uri, dest, env=env).ok("up to date")


def test_a_new_version_at_the_same_location_is_recorded(
    mlflow_on_minio: MlflowServer, name: str, dest: Path
) -> None:
    for version in ("1", "2"):
        mlflow_on_minio.register(name, FIRST if version == "1" else mlflow_on_minio.location(name, "1"))

        run(f"models:/{name}/latest", dest, env=mlflow_on_minio.env()).ok()

        assert manifest(dest)["sources"][0]["version"] == version


def test_filters_a_signature_and_the_cache(
    mlflow_on_disk: MlflowServer, model_signer: Signer, name: str, tmp_path: Path
) -> None:
    author, files = make_identity(tmp_path), FIRST | {"data/weights.bin": noise(2 * MIB)}
    model_signer.with_key(model := write_tree(tmp_path / "model", files), author)
    mlflow_on_disk.register(name, tree(model))
    mlflow_on_disk.register(name, tree(model) | {"notes.txt": b"forged"})
    options = ("--signature-key", author.public, "--cache", tmp_path / "cache", "--ignore-patterns", "é*")
    with FaultProxy(mlflow_on_disk.url) as front:
        env = mlflow_on_disk.env(front.url)
        for pod in ("first", "second"):
            run(f"models:/{name}/1", tmp_path / pod, *options, env=env).ok("signature verified")
        assert 2 * MIB < front.sent(is_read) < 3 * MIB

        run(f"models:/{name}/2", tmp_path / "second", *options, env=env).fails(Exit.MISMATCH, "notes.txt")

    assert tree(tmp_path / "second")["notes.txt"] == b"first"
    assert set(manifest_files(tmp_path / "second")) == set(tree(model)) - {"é.txt"}


def test_signed_links_bring_a_checksum_and_a_server_without_them_still_serves(
    mlflow_on_minio: MlflowServer, name: str, dest: Path
) -> None:
    location = mlflow_on_minio.upload(f"0/{name}", FIRST)
    with FaultProxy(mlflow_on_minio.url) as front:
        run(location, dest, env=mlflow_on_minio.env(front.url)).ok()
        assert front.seen(is_read) == []
        assert manifest_files(dest)["notes.txt"]["verified_by"] == "md5"

        front.add(Status(404), lambda request: "/presigned/" in request.path, times=ALWAYS)
        for files in (SECOND, FIRST):
            mlflow_on_minio.upload(f"0/{name}", files)
            run(location, dest, env=mlflow_on_minio.env(front.url)).ok()
            assert tree(dest) == files


def test_the_proxys_own_address_for_a_folder(mlflow_on_minio: MlflowServer, name: str, dest: Path) -> None:
    mlflow_on_minio.upload(f"0/{name}", FIRST)

    run(f"{mlflow_on_minio.url}/api/2.0/mlflow-artifacts/artifacts/0/{name}", dest).ok()

    assert tree(dest) == FIRST


def test_a_server_that_allows_only_signed_links(minio: Minio, dest: Path, tmp_path: Path) -> None:
    bucket = minio.bucket()
    bucket.put(FIRST, "proxied/0/model")
    with MlflowServer(tmp_path / "server", bucket=bucket, options=["--artifacts-presigned-only"]) as server:
        run("mlflow-artifacts:/0/model", dest, env=server.env()).ok()

    assert tree(dest) == FIRST


def test_mlflow_2(minio: Minio, tmp_path: Path) -> None:
    with MlflowServer(tmp_path / "server", bucket=minio.bucket(), prefix=environment("2.22.1")) as server:
        trained = train(server)
        for where in ("proxied", "direct"):
            for number, uri in enumerate(
                (f"models:/{where}@champion", f"runs:/{trained[where]['run']}/model")
            ):
                run(uri, dest := tmp_path / f"{where}-{number}", env=env_for(server, where == "direct")).ok()

                assert digests(tree(dest)) == fetched_by_mlflow(server, trained[where])
