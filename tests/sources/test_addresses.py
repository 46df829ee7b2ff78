"""An address from a console, a browser or another tool works, or the message gives the URI to use."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.errors import BadConfig
from initializer.core.urls import Url
from initializer.sources.addresses import explain, suggestion_for
from tests.support import azurite
from tests.support.command import Exit, manifest, run, tree, write_tree
from tests.support.minio import Bucket
from tests.support.quick import quick

PORTAL = (
    "https://portal.azure.com/#view/Microsoft_Azure_Storage/{}/storageAccountId/%2Fsubscriptions%2F1"
    "%2FresourceGroups%2Fg%2Fproviders%2FMicrosoft.Storage%2FstorageAccounts%2Facct/path/{}"
)
BLOB = "https://acct.blob.core.windows.net"
MLFLOW = " + MLFLOW_TRACKING_URI=http://mlflow:5000"
MINIO = " + AWS_ENDPOINT_URL set to MinIO's API, usually on port 9000"
MEANT = {
    "https://eu-west-1.console.aws.amazon.com/s3/buckets/b1?region=eu-west-1&prefix=a+b/m/": "s3://b1/a b/m/",
    "https://s3.console.aws.amazon.com/s3/object/b1?prefix=m.pt&versionId=3x": "s3://b1/m.pt?versionId=3x",
    "https://console.aws.amazon.com/s3/buckets/b1/m/?tab=overview": "s3://b1/m/",
    "https://b.1.s3.eu-west-1.amazonaws.com/a+b/m.pt": "s3://b.1/a b/m.pt",
    "https://s3-us-west-2.amazonaws.com/b1/m": "s3://b1/m",
    "s3://b1.s3.amazonaws.com/m": "s3://b1/m",
    "arn:aws:s3:::b1/m/*": "s3://b1/m",
    "s3://arn:aws:s3:::b1": "s3://b1",
    "arn:aws:s3:us-east-1:12:accesspoint/p/object/m": "s3://arn:aws:s3:us-east-1:12:accesspoint/p/m",
    "http://minio:9001/browser/b1/a%2Fm%2F": f"s3://b1/a/m/{MINIO}",
    "https://minio.example.com/ui/browser/b1/aXJpcy8=": f"s3://b1/iris/{MINIO}",
    "https://console.cloud.google.com/storage/browser/b1/m;tab=objects?project=p": "gs://b1/m",
    "https://console.cloud.google.com/storage/browser/_details/b1/m%201.pt": "gs://b1/m 1.pt",
    "https://storage.cloud.google.com/b1/m.pt?authuser=1": "gs://b1/m.pt",
    "https://storage.googleapis.com/b1/m.pt?generation=17": "gs://b1/m.pt?generation=17",
    PORTAL.format("ContainerMenuBlade/~/overview", "c1/etag/%220x8%22"): f"{BLOB}/c1",
    PORTAL.format("BlobPropertiesBladeV2", "c1%2Fm.zip/isDeleted~/false/versionId/2024T10%3A59Z/tab~/0"): (
        f"{BLOB}/c1/m.zip + versionid=2024T10:59Z as its query"
    ),
    PORTAL.format(
        "FileShareMenuBlade/~/overview", "s1/protocol/SMB"
    ): "https://acct.file.core.windows.net/s1",
    "https://acct.dfs.core.windows.net/c1/m": f"{BLOB}/c1/m",
    "az://c1/m": "https://ACCOUNT.blob.core.windows.net/c1/m",
    "wasbs://c1@acct.blob.core.windows.net/m": f"{BLOB}/c1/m",
    "https://huggingface.co/acme/m-1.5?library=transformers": "hf://acme/m-1.5",
    "huggingface.co/acme/m/tree/refs%2Fpr%2F7/onnx": "hf://acme/m:refs/pr/7 + STORAGE_ALLOW_PATTERNS=onnx/",
    "https://hf.co/acme/m/blob/main/q4.gguf": "hf://acme/m:main + STORAGE_ALLOW_PATTERNS=q4.gguf",
    "hf://acme/m@v1": "hf://acme/m:v1",
    "hf://models/acme/m": "hf://acme/m",
    "hf://acme/m/q4.gguf": "hf://acme/m + STORAGE_ALLOW_PATTERNS=q4.gguf",
    "hf://acme/m/tree/v1": "hf://acme/m:v1",
    "hf://https://huggingface.co/acme/m": "hf://acme/m",
    "https://www.modelscope.cn/models/acme/m/summary": "modelscope://acme/m",
    "https://github.com/acme/m": "https://github.com/acme/m.git",
    "https://github.com/acme/m/tree/v1/a": "https://github.com/acme/m.git#v1 + STORAGE_ALLOW_PATTERNS=a/",
    "https://github.com/acme/m/blob/v1/m.zip": "https://github.com/acme/m/raw/v1/m.zip",
    "https://git.example.com/a/b/m/-/tree/v1?ref_type=tags": "https://git.example.com/a/b/m.git#v1",
    "git@github.com:acme/m.git": "https://github.com/acme/m.git",
    "ssh://git@git.example.com:2222/acme/m.git#v1": "https://git.example.com/acme/m.git#v1",
    "http://mlflow:5000/#/models/my%20m/versions/3": f"models:/my m/3{MLFLOW}",
    "http://mlflow:5000/#/experiments/1/runs/5e5e/artifacts/model": f"runs:/5e5e/model{MLFLOW}",
    "http://mlflow:5000/#/experiments/1/models/m-5e5e/artifacts": f"models:/m-5e5e{MLFLOW}",
    "docker://ghcr.io/acme/m:1": "oci://ghcr.io/acme/m:1",
    "ghcr.io/acme/m:1": "oci://ghcr.io/acme/m:1",
    "htps://example.com/m.zip": "https://example.com/m.zip",
    "s3//b1/m": "s3://b1/m",
    "s3:b1/m": "s3://b1/m",
    "s3://s3://b1/m": "s3://b1/m",
    "s3:// b1/m": "s3://b1/m",
    "s3://b1/a\\m": "s3://b1/a/m",
    "s3://b1/m\u201d": "s3://b1/m",
    "s3://b1/\u200bm": "s3://b1/m",
    '"/mnt/pvc/m"': "/mnt/pvc/m",
    ".\\models\\m": "./models/m",
}
RIGHT = [
    "s3://b1/a b/it's",
    "s3://https://s3.amazonaws.com/b1/m",
    "https://b1.s3.amazonaws.com/m.pt?X-Amz-Signature=ab",
    "https://github.com/acme/m.git",
    "https://github.com/acme/m/releases/download/v1/m.zip",
    "https://huggingface.co/datasets/acme/d",
    "hf://acme/m:refs/pr/7",
    "hf://models/m",
    f"{BLOB}/c1/m",
    "/mnt/pvc/m",
]


@pytest.mark.parametrize("text", MEANT)
def test_the_uri_that_is_meant(text: str) -> None:
    found = suggestion_for(text)

    assert found and " + ".join(filter(None, found[1:])) == MEANT[text]


@pytest.mark.parametrize("text", RIGHT)
def test_an_address_in_the_right_form_gets_no_suggestion(text: str) -> None:
    assert suggestion_for(text) is None


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.sampled_from([*MEANT, *RIGHT]), st.integers(0, 90), st.text("/?#@:%=\\ '\0\udcff", max_size=3))
def test_a_damaged_address_is_explained_or_left_alone(text: str, at: int, junk: str) -> None:
    error = BadConfig("it failed", "check it.")

    explain(error, Url(text[:at] + junk + text[at:]))

    assert not re.search("[\0\udcff]", str(error))
    assert error.fix.endswith(".")


@pytest.mark.parametrize(
    "form", ["s3a://{}", "\u201cs3://{}\u201d", "\ufeffs3://{}\n", "'\"s3://{}\"'", "<s3://{}>"]
)
def test_a_form_that_can_mean_nothing_else_works(form: str, bucket: Bucket, dest: Path) -> None:
    bucket.put({"m/a": b"1"})
    env = bucket.env() | {"STORAGE_ALLOW_SOURCES": bucket.uri("m")}

    quick(form.format(f"{bucket.name}/m"), dest, env).ok()

    assert (tree(dest), manifest(dest)["sources"][0]["uri"]) == ({"a": b"1"}, bucket.uri("m"))
    quick(form.format(f"{bucket.name}/other"), dest, env).fails(Exit.UNSAFE_CONTENT)


@pytest.mark.parametrize(
    "form", ["wasbs://{}@{}.blob.core.windows.net/m", "abfss://{}@{}.dfs.core.windows.net/m"]
)
def test_hadoops_names_for_azure_work(form: str, container: azurite.Container, dest: Path) -> None:
    container.put({"m/a": b"1"})

    quick(form.format(container.name, azurite.ACCOUNT), dest, container.env()).ok(container.uri("m"))

    assert tree(dest) == {"a": b"1"}


@pytest.mark.parametrize("key", ["m\u200b", "m\u201d", "a\\m", "a /m"])
def test_a_key_that_looks_like_a_slip_is_fetched_as_typed(key: str, bucket: Bucket, dest: Path) -> None:
    bucket.put({f"{key}/a": b"typed", "m/a": b"other", "a/m/a": b"other"})

    quick(bucket.uri(key), dest, bucket.env()).ok()

    assert tree(dest) == {"a": b"typed"}


@pytest.mark.usefixtures("prompt_not_found")
@pytest.mark.parametrize("name", ["s3a", "minio"])
def test_an_rclone_remote_keeps_its_name(name: str, bucket: Bucket, dest: Path) -> None:
    bucket.put({"m/a": b"1"})
    options = {"TYPE": "s3", "ENV_AUTH": "true"}
    env = bucket.env() | {f"RCLONE_CONFIG_{name.upper()}_{option}": text for option, text in options.items()}

    quick(f"{name}://{bucket.name}/m", dest, env).ok(f"{name}://")

    assert "write it as" not in quick(f"{name}://{bucket.name}/n", dest, env).fails(Exit.NOT_FOUND).output


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("C:\\models\\iris", "is a path on Windows"),
        ("file:///C:/models/iris", "is a path on Windows"),
        ("\\\\nas\\models", "is a path on Windows"),
        ("$(MODEL_URI)", "$(MODEL_URI), which was not expanded"),
        ("acme/model", "s3://acme/model, gs://acme/model or hf://acme/model"),
    ],
)
def test_what_stands_for_no_one_uri_is_named(text: str, says: str, dest: Path) -> None:
    quick(text, dest).fails(None, says)


def test_a_local_directory_that_looks_like_a_host_is_read(tmp_path: Path, dest: Path) -> None:
    write_tree(tmp_path / "huggingface.co/acme/m", {"a": b"1"})

    run("huggingface.co/acme/m", dest, cwd=tmp_path).ok()

    assert tree(dest) == {"a": b"1"}


def test_an_address_with_no_scheme_keeps_its_secrets(dest: Path) -> None:
    result = run("acct.blob.core.windows.net/c1/m?sv=1&sig=ZZSECRET", dest)

    result.fails(Exit.NOT_FOUND, f"write it as {BLOB}/c1/m, with the credentials or the query")
    assert "ZZSECRET" not in result.output
