"""What MLflow says about an upload, and a run whose own files lie beside its logged model."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.command import Exit, manifest, tree
from tests.support.mlflow_stand_in import RUN, RUN_FOLDER, MlflowStandIn
from tests.support.proxy import ALWAYS, Call, FaultProxy, Request, Status
from tests.support.quick import quick
from tests.support.warm import forked

LOGGED = {"notes.txt": b"logged", "data/weights.bin": b"weights"}
OWN = {"notes.txt": b"the run's", "labels.txt": b"labels", "data/extra.bin": b"extra"}


@pytest.fixture
def server() -> MlflowStandIn:
    return MlflowStandIn()


@pytest.fixture
def front(server: MlflowStandIn) -> Iterator[FaultProxy]:
    with FaultProxy(server) as proxy:
        yield proxy


@pytest.fixture
def env(server: MlflowStandIn, front: FaultProxy) -> dict[str, str]:
    return server.env(front.url)


def is_run_listing(request: Request) -> bool:
    return request.path.endswith("/artifacts/list")


@pytest.mark.parametrize("form", ["models:/{model_id}", f"runs:/{RUN}/model", "models:/churn/1"])
def test_a_failed_upload_is_refused(form: str, server: MlflowStandIn, env: dict, dest: Path) -> None:
    server.log("model", LOGGED)
    model = server.log("model", LOGGED, "LOGGED_MODEL_UPLOAD_FAILED")
    server.register("churn", model["artifact_uri"])

    result = quick(form.format(**model), dest, env)

    result.fails(Exit.CORRUPT, "LOGGED_MODEL_UPLOAD_FAILED", model["model_id"]).left_unpublished(dest)


def test_a_failed_registration_is_refused(server: MlflowStandIn, env: dict, dest: Path) -> None:
    server.statuses["churn", server.register("churn", server.put("1/m", LOGGED))] = "FAILED_REGISTRATION"

    quick("models:/churn/1", dest, env).fails(Exit.CORRUPT, "FAILED_REGISTRATION").left_unpublished(dest)


@pytest.mark.parametrize("pending", ["model", "version"])
def test_a_pending_upload_is_waited_for(
    pending: str, server: MlflowStandIn, front: FaultProxy, env: dict, dest: Path
) -> None:
    def finish(_: Request) -> None:
        server.put(model["artifact_uri"].partition(":/")[2], LOGGED)
        server.statuses.clear()
        model["status"] = "LOGGED_MODEL_READY"

    model = server.log("model", {"notes.txt": b"logged"})
    server.register("churn", model["artifact_uri"])
    if pending == "model":
        model["status"] = "LOGGED_MODEL_PENDING"
    else:
        server.statuses["churn", "1"] = "PENDING_REGISTRATION"
    front.add(Call(finish), lambda request: request.path.endswith("/get-download-uri"), skip=1)

    quick("models:/churn/1", dest, env).ok()

    assert tree(dest) == LOGGED


def test_an_upload_that_was_abandoned_is_refused_at_once(
    server: MlflowStandIn, env: dict, dest: Path
) -> None:
    model = server.log("model", LOGGED, "LOGGED_MODEL_PENDING")
    model["last_updated_timestamp_ms"] = "1700000000000"

    result = quick(f"models:/{model['model_id']}", dest, env)

    result.fails(Exit.SOURCE_CHANGED, "LOGGED_MODEL_PENDING", "finalize_logged_model").left_unpublished(dest)


def test_a_status_that_may_not_be_read_stops_nothing(
    server: MlflowStandIn, front: FaultProxy, env: dict, dest: Path
) -> None:
    server.register("churn", server.log("model", LOGGED)["artifact_uri"])
    front.add(Status(403), lambda r: r.path.endswith("versions/get") or "/logged-" in r.path, times=ALWAYS)

    quick("models:/churn/1", dest, env).ok()

    assert tree(dest) == LOGGED


@pytest.mark.parametrize("server_lists", [True, False])
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("model", OWN | LOGGED),
        ("model/data", {"weights.bin": b"weights", "extra.bin": b"extra"}),
        ("model/notes.txt", {"notes.txt": b"logged"}),
        ("model/labels.txt", {"labels.txt": b"labels"}),
    ],
)
def test_the_logged_model_is_laid_over_the_runs_own_files(
    path: str,
    expected: dict,
    server_lists: bool,
    server: MlflowStandIn,
    front: FaultProxy,
    env: dict,
    dest: Path,
) -> None:
    server.log("model", LOGGED)
    server.put(f"{RUN_FOLDER}/model", OWN)
    front.add(Status(500), is_run_listing, times=0 if server_lists else ALWAYS)

    quick(f"runs:/{RUN}/{path}", dest, env).ok()

    assert tree(dest) == expected


@pytest.mark.parametrize("server_lists", [True, False])
def test_a_logged_model_alone_keeps_its_own_location(
    server_lists: bool, server: MlflowStandIn, front: FaultProxy, env: dict, dest: Path
) -> None:
    model = server.log("model", LOGGED)
    server.put(f"{RUN_FOLDER}/plots", OWN)
    front.add(Status(500), is_run_listing, times=0 if server_lists else ALWAYS)

    quick(f"runs:/{RUN}/model", dest, env).ok()

    assert tree(dest) == LOGGED
    assert manifest(dest)["sources"][0]["uri"] == model["artifact_uri"]


def test_the_runs_files_do_not_stand_in_for_a_missing_model(
    server: MlflowStandIn, env: dict, dest: Path
) -> None:
    server.log("model", {})
    server.put(f"{RUN_FOLDER}/model", OWN)

    quick(f"runs:/{RUN}/model", dest, env).fails(Exit.NOT_FOUND).left_unpublished(dest)


def test_merged_files_pass_the_gate_a_lock_and_a_rerun(
    server: MlflowStandIn, env: dict, dest: Path, tmp_path: Path
) -> None:
    uri, lock = f"runs:/{RUN}/model", tmp_path / "lock"
    model = server.log("model", LOGGED)
    server.put(f"{RUN_FOLDER}/model", OWN)
    forked(uri, dest, "--allow-sources", f"{uri},{model['artifact_uri']}", env=env).fails(
        Exit.UNSAFE_CONTENT, RUN_FOLDER
    )
    forked("lock", uri, "--output", lock, env=env).ok()

    forked(uri, dest, "--lock", lock, env=env).ok()
    forked(uri, dest, "--lock", lock, env=env).ok("up to date")
    assert tree(dest) == OWN | LOGGED

    server.put(f"{RUN_FOLDER}/model", OWN | {"labels.txt": b"others"})
    forked(uri, tmp_path / "other", "--lock", lock, env=env).fails(Exit.MISMATCH, "labels.txt")
    forked(uri, dest, env=env).ok()
    assert tree(dest)["labels.txt"] == b"others"


def test_a_runs_own_location_is_untrusted_too(server: MlflowStandIn, env: dict, dest: Path) -> None:
    server.log("model", LOGGED)
    server.put(f"{RUN_FOLDER}/model", OWN)
    with FaultProxy() as stranger:
        server.run_location = f"s3://{stranger.address}/bucket"
        keys = {"AWS_ACCESS_KEY_ID": "any", "AWS_SECRET_ACCESS_KEY": "any-secret"}
        quick(f"runs:/{RUN}/model", dest, env | keys).fails(Exit.UNSAFE_CONTENT, "S3 credentials")

    assert stranger.seen() == []
