"""MLflow's names, and where a registry may point."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

import initializer
from initializer.core.errors import BadConfig, Denied, NotFound, UnsafeContent
from initializer.core.urls import Url
from initializer.sources.registries import checked_location
from initializer.sources.registries.mlflow import parse_name
from tests.support import certificates
from tests.support.command import MANIFEST, Exit, manifest, run, tree, write_tree
from tests.support.minio import Bucket
from tests.support.mlflow_stand_in import TOKEN, MlflowStandIn
from tests.support.proxy import FaultProxy, Status

MODEL = {"notes.txt": b"text", "data/weights.bin": b"weights"}
LOGGED = "m-" + "0a" * 16
NAME = Url("models:/churn/1")

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@pytest.fixture
def server() -> MlflowStandIn:
    server = MlflowStandIn()
    server.aliases["churn", "champion"] = server.register("churn", server.put("1/model", MODEL))
    return server


@pytest.fixture
def front(server: MlflowStandIn) -> Iterator[FaultProxy]:
    with FaultProxy(server) as proxy:
        yield proxy


@pytest.fixture
def env(server: MlflowStandIn, front: FaultProxy) -> dict[str, str]:
    return server.env(front.url)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("models:/churn/3", ("version", "churn", "3", "")),
        ("models:/my model/3/data/", ("version", "my model", "3", "data")),
        ("models:/a@b/3", ("version", "a@b", "3", "")),
        ("models://churn@champion", ("alias", "churn", "champion", "")),
        ("models:/churn@champion/model.pkl", ("alias", "churn", "champion", "model.pkl")),
        ("MODELS:/churn/Production", ("stage", "churn", "Production", "")),
        (f"models:/{LOGGED}", ("logged", LOGGED, "", "")),
        ("runs:/abc/model/data", ("run", "abc", "", "model/data")),
        ("mlflow://churn/latest", ("stage", "churn", "latest", "")),
        ("mlflow://churn@champion", ("alias", "churn", "champion", "")),
        ("mlflow://models:/churn/3", ("version", "churn", "3", "")),
        ("mlflow://models/churn/3", ("version", "churn", "3", "")),
        ("mlflow://models:/runs/3", ("version", "runs", "3", "")),
        ("mlflow://runs:/abc/model", ("run", "abc", "", "model")),
        ("mlflow://mlflow-artifacts:/1/model", ("artifacts", "", "", "1/model")),
    ],
)
def test_each_form_of_name(text: str, expected: tuple[str, ...]) -> None:
    assert parse_name(Url(text)) == expected


@pytest.mark.parametrize("text", ["models:/", "models:/churn", "models:/churn@", "runs:/", "runs:/a/../b"])
def test_a_malformed_name_is_shown_the_forms(text: str) -> None:
    with pytest.raises(BadConfig, match="models:/NAME@ALIAS"):
        parse_name(Url(text))


@seeded
@given(
    name=strategies.from_regex(r"[\w][\w .-]{0,8}", fullmatch=True),
    number=strategies.integers(1, 999),
    prefix=strategies.sampled_from(["models:/", "mlflow://models:/"]),
)
def test_any_legal_name_survives_parsing_and_printing(name: str, number: int, prefix: str) -> None:
    for url, kind in (
        (Url(f"{prefix}{name}/{number}"), "version"),
        (Url(f"{prefix}{name}@{number}"), "alias"),
    ):
        assert parse_name(url) == (kind, name, str(number), "")
        assert str(url) == url.reveal()


@pytest.mark.parametrize(
    ("given_as", "fetched_as"),
    [
        ("gs://b/m", "gs://b/m"),
        ("oci://r.io/m:1", "oci://r.io/m:1"),
        ("wasbs://c@acct.blob.core.windows.net/a b", "https://acct.blob.core.windows.net/c/a%20b"),
        ("abfss://c@acct.dfs.core.windows.net/m", "https://acct.blob.core.windows.net/c/m"),
    ],
)
def test_a_location_is_spelt_as_our_sources_spell_it(given_as: str, fetched_as: str) -> None:
    assert checked_location(Url(given_as), NAME) == Url(fetched_as)


@pytest.mark.parametrize(
    "location",
    [
        *("/etc", "./mlruns/0", "mlruns", "", "file:///etc", "FILE:/etc", "pvc://claim/m", r"C:\mlruns"),
        *(
            "remote:bucket/m",
            "remote://bucket/m",
            "s3:bucket/m",
            " s3://b/m",
            "dbfs:/m",
            "ftp://u:secret-1@h/m",
        ),
        *("s3,secret_access_key=secret-1:b/m", ":s3,secret_access_key=secret-1://b/m", "s3,env_auth://b"),
    ],
)
def test_a_path_or_an_rclone_form_is_refused(location: str) -> None:
    with pytest.raises(UnsafeContent, match="a registry may not name") as refusal:
        checked_location(Url(location), NAME)

    assert "secret-1" not in str(refusal.value)


def test_the_manifest_records_the_name_the_version_and_the_location(
    front: FaultProxy, env: dict, dest: Path
) -> None:
    result = run("models:/churn@champion", dest, env=env | {"STORAGE_LOG_LEVEL": "debug"}).ok()

    source = manifest(dest)["sources"][0]
    assert tree(dest) == MODEL
    assert (source["name"], source["version"]) == ("models:/churn@champion", "1")
    assert source["uri"] == "mlflow-artifacts:/1/model"
    assert len(front.seen(lambda request: request.path.endswith("/alias"))) == 1
    assert TOKEN not in result.output + (dest / MANIFEST).read_text()


def test_local_files_are_not_published(server: MlflowStandIn, env: dict, dest: Path, tmp_path: Path) -> None:
    server.register("local", str(write_tree(tmp_path / "private", {"key": b"private"})))

    run("models:/local/1", dest, env=env).fails(Exit.UNSAFE_CONTENT, "--serve-artifacts").left_unpublished(
        dest
    )


def test_a_name_may_lead_to_another_but_not_in_a_circle(server: MlflowStandIn, env: dict, dest: Path) -> None:
    server.register("copy", "models:/churn/1")
    server.register("circle", "models:/circle/1")

    initializer.download("models:/copy/1/data", dest, env=env)
    with pytest.raises(BadConfig, match="other registry names"):
        initializer.download("models:/circle/1", dest, env=env)

    assert tree(dest) == {"weights.bin": b"weights"}


@pytest.mark.parametrize(
    ("uri", "phrase"),
    [("models:/chrun@champion", "no model chrun; it has churn"), ("models:/churn@best", "it has champion")],
)
def test_an_unknown_name_lists_those_that_exist(uri: str, phrase: str, env: dict, dest: Path) -> None:
    with pytest.raises(NotFound, match=phrase):
        initializer.download(uri, dest, env=env)


@pytest.mark.parametrize(
    "form", ["mlflow-artifacts://{}/1/model", "http://{}/api/2.0/mlflow-artifacts/artifacts/1/model"]
)
def test_another_server_gets_no_credentials(form: str, server: MlflowStandIn, env: dict, dest: Path) -> None:
    other = MlflowStandIn()
    other.authorization = None
    other.put("1/model", {"other.bin": b"other"})
    with FaultProxy(other) as elsewhere:
        server.register("far", form.format(elsewhere.address))

        initializer.download("models:/far/1", dest, env=env)

    assert tree(dest) == {"other.bin": b"other"}
    assert elsewhere.seen(lambda request: "authorization" in request.headers) == []


def test_the_location_must_be_allowed_too(
    server: MlflowStandIn, env: dict, bucket: Bucket, dest: Path
) -> None:
    bucket.put(MODEL, "m")
    server.register("stored", bucket.uri("m"))
    env |= bucket.env()

    run("models:/stored/1", dest, "--allow-sources", "models:/stored", env=env).fails(
        Exit.UNSAFE_CONTENT, bucket.name
    )
    run("models:/stored/1", dest, "--allow-sources", f"models:/stored,{bucket.uri()}", env=env).ok()

    assert tree(dest) == MODEL


def test_an_rclone_remote_named_models_wins(front: FaultProxy, env: dict, bucket: Bucket, dest: Path) -> None:
    bucket.put(MODEL, "1")
    options = {"TYPE": "s3", "PROVIDER": "Minio", "ENDPOINT": bucket.minio.url, "ENV_AUTH": "true"}
    env |= bucket.env() | {f"RCLONE_CONFIG_MODELS_{name}": value for name, value in options.items()}

    initializer.download(f"models:/{bucket.name}/1", dest, env=env)

    assert tree(dest) == MODEL
    assert front.seen() == []


def test_an_outage_of_the_registry_is_retried(front: FaultProxy, env: dict, dest: Path) -> None:
    front.add(Status(503), times=2)

    initializer.download("models:/churn@champion", dest, env=env)

    assert tree(dest) == MODEL


@pytest.mark.parametrize("in_address", [False, True])
def test_a_password_a_prefix_a_workspace_and_a_private_ca(
    in_address: bool, server: MlflowStandIn, front: FaultProxy, dest: Path
) -> None:
    server.authorization = "Basic Y2k6bWxmbG93LXBhc3M="
    address = f"{front.tls_url}/team/".replace("//", "//ci:mlflow-pass@" if in_address else "//")
    env = {} if in_address else {"MLFLOW_TRACKING_USERNAME": "ci", "MLFLOW_TRACKING_PASSWORD": "mlflow-pass"}
    env |= {"MLFLOW_TRACKING_SERVER_CERT_PATH": str(certificates.loopback().ca), "MLFLOW_WORKSPACE": "blue"}

    initializer.download("models:/churn/1", dest, env=env | {"MLFLOW_TRACKING_URI": address})

    assert tree(dest) == MODEL
    assert {(seen.path[:10], seen.headers["x-mlflow-workspace"]) for seen in front.seen()} == {
        ("/team/api/", "blue")
    }
    assert "mlflow-pass" not in (dest / MANIFEST).read_text()


def test_the_registry_may_be_another_server_than_the_tracking_one(env: dict, dest: Path) -> None:
    registry = MlflowStandIn()
    registry.register("apart", "mlflow-artifacts:/1/model")
    with FaultProxy(registry) as other:
        initializer.download("models:/apart/1", dest, env=env | {"MLFLOW_REGISTRY_URI": other.url})

    assert tree(dest) == MODEL


@pytest.mark.parametrize(
    ("variables", "error", "phrase"),
    [
        ({"MLFLOW_TRACKING_URI": ""}, BadConfig, "MLFLOW_TRACKING_URI is not set"),
        ({"MLFLOW_TRACKING_URI": "postgresql://u:p@db/m"}, BadConfig, "MLFLOW_TRACKING_URI is not an HTTP"),
        ({"MLFLOW_REGISTRY_URI": "http://http://m"}, BadConfig, "MLFLOW_REGISTRY_URI is not a valid"),
        ({"MLFLOW_TRACKING_TOKEN": "revoked"}, Denied, "with the token from MLFLOW_TRACKING_TOKEN"),
        ({"MLFLOW_TRACKING_TOKEN": ""}, Denied, "anonymously"),
    ],
)
def test_a_failure_names_the_variable_behind_it(
    variables: dict, error: type, phrase: str, env: dict, dest: Path
) -> None:
    with pytest.raises(error, match=phrase):
        initializer.download("models:/churn/1", dest, env=env | variables)
