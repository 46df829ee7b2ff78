"""When a request fails, the message says what the server said, and none of our secrets."""

import json
from pathlib import Path

import pytest

from initializer.core.urls import Url
from initializer.http.explanation import explanation_in
from tests.support import azurite
from tests.support.command import Exit, run
from tests.support.proxy import FaultProxy, Reply
from tests.support.quick import quick
from tests.support.stand_ins import odd_env
from tests.support.tunnel import Tunnel

SAID = "Blocked by rule 17"
# The trailing slashes make the first request a listing, as the response to a HEAD has no body.
STORES = {
    "s3": lambda url: ("s3://odd/m/", odd_env(url)),
    "gcs": lambda url: ("gs://odd/m", {"STORAGE_EMULATOR_HOST": url}),
    "azure": lambda url: (
        f"https://{azurite.HOST}/odd/m/",
        {"AZURE_SERVICE_URL": f"{url}/{azurite.ACCOUNT}"},
    ),
    "web": lambda url: (f"{url}/m.bin", {}),
    "index": lambda url: (f":http,url='{url}':m/", {}),
    "git": lambda url: (f"{url}/m.git", {}),
    "hf": lambda url: ("hf://acme/m", {"HF_ENDPOINT": url}),
    "modelscope": lambda url: ("modelscope://acme/m", {"MODELSCOPE_ENDPOINT": url}),
    "oci": lambda url: (f"oci://{url[7:]}/m:1", {"KSERVE_OCI_INSECURE_REGISTRY": "true"}),
    "hdfs": lambda url: ("hdfs://m", {"STORAGE_CONFIG": json.dumps({"type": "hdfs", "HDFS_NAMENODE": url})}),
    "mlflow": lambda url: ("models:/m/1", {"MLFLOW_TRACKING_URI": url}),
    "kubeflow": lambda url: ("model-registry://m", {"MODEL_REGISTRY_BASE_URL": url}),
}


@pytest.mark.parametrize("store", STORES)
def test_a_gateways_words_reach_the_message(store: str, dest: Path) -> None:
    with FaultProxy() as gateway, Tunnel() as fence:
        uri, env = STORES[store](gateway.url)
        for status, body in [(403, SAID), (502, f"<html><head><title>{SAID}</title></head><hr></html>")]:
            gateway.upstream = lambda _, status=status, body=body: Reply(status, {}, body.encode())

            result = quick(uri, dest, env | fence.env() | {"STORAGE_RETRY_SECONDS": 0})

            result.fails(Exit.DENIED if status == 403 else Exit.UNAVAILABLE, SAID)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"error": {"code": 403, "message": "No access"}}', "No access"),
        ('{"errors": [{"code": "DENIED"}]}', "DENIED"),
        ('{"error": "invalid_grant", "error_description": "Expired", "assertion": "x"}', "Expired"),
        ('{"request": "anything"}', ""),
        (
            "<Error><Code>A</Code><Message>b &amp; c\nRequestId:1</Message><Signed>x</Signed></Error>",
            "A: b & c",
        ),
        ("<!DOCTYPE html><H1 class=a>Forbidden</H1>", "Forbidden"),
        ("two\r\n  lines \x1b[31m", "two lines \\x1b[31m"),
        ("\x1f\ufffd\x08\0", ""),
        ("x" * 9000, "x" * 297 + "..."),
        ("[" * 9000, ""),
        ("bad signature ZZ/SECRET+1 in /m?other=ZZ", "bad signature *** in /m"),
    ],
    ids=range(11),
)
def test_a_body_is_reduced_to_one_safe_line(body: str, expected: str) -> None:
    assert explanation_in(body, Url("https://host/m?sig=ZZ%2FSECRET%2B1")) == expected


def test_a_server_that_repeats_the_request_leaks_nothing(dest: Path) -> None:
    def echo(request) -> Reply:
        return Reply(403, {}, f"refused {request.target} {request.headers.get('authorization')}".encode())

    with FaultProxy(echo) as server:
        result = run(f"http://user:ZZpassword@{server.address}/m.bin?token=ZZtoken", dest)

    result.fails(Exit.DENIED, "refused /m.bin")
    assert "ZZ" not in result.output and "dXNlcj" not in result.output
