"""Seldon's rclone form. tests/differential compares what lands with the real rclone."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.errors import BadConfig
from initializer.sources.rclone.config import parse_target
from initializer.sources.rclone.http import child_name
from initializer.sources.rclone.source import BACKENDS
from tests.support import minio, tools
from tests.support.amazon import USER, Amazon
from tests.support.azurite import ACCOUNT, KEY, Container
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit, manifest, run, tree, write_tree
from tests.support.minio import Bucket
from tests.support.proxy import FaultProxy, Reply, Request
from tests.support.quick import quick
from tests.support.rclone import rclone_program, remote, s3_remote
from tests.support.tunnel import Tunnel

MODEL = {"a": b"1", "sub/b": b"2"}
NOWHERE = "http://nowhere.test"  # Only with the tunnel, which refuses it and fails the test.


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.dictionaries(st.from_regex(r"[a-z_]{1,5}", fullmatch=True), st.text(",:'\"a =/", max_size=5)),
    st.text(),
)
def test_quoted_options_come_back_whole(options: dict[str, str], path: str) -> None:
    written = "".join(",{}='{}'".format(name, value.replace("'", "''")) for name, value in options.items())

    assert parse_target(f"my remote{written}:{path}") == ("my remote", options, path)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.text("r,:='\"/", max_size=10))
def test_any_text_is_a_target_a_path_or_a_clear_error(text: str) -> None:
    try:
        target = parse_target(text)
    except BadConfig as error:
        assert "cannot be read" in error.cause
    else:
        assert target is None or (text.startswith(target.name) and text.endswith(f":{target.path}"))


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["/", ".", "..", "%2e", "%2F", "a", "m", "?", "#", "[", ":", "http:"]), max_size=7
    )
)
def test_any_link_names_a_child_of_its_page_or_nothing(pieces: list[str]) -> None:
    name = child_name("http://host/m/", "".join(pieces))

    assert name is None or (name.removesuffix("/") not in ("", ".", "..") and "/" not in name[:-1])


def test_options_rank_as_in_rclone(bucket: Bucket, tunnel: Tunnel, tmp_path: Path) -> None:
    bucket.put(MODEL, "m")
    url = bucket.minio.url
    config = tmp_path / "rclone.conf"
    lines = "; note\n[store]\ntype = s3\n  access_key_id={}\nsecret_access_key = {}\n".format(*minio.ADMIN)
    layers = [
        ("store", url, {}),
        ("store", NOWHERE, {"RCLONE_S3_ENDPOINT": url}),
        ("store", NOWHERE, {"RCLONE_S3_ENDPOINT": NOWHERE} | remote("store", endpoint=url)),
        (f"store,endpoint='{url}'", NOWHERE, remote("store", endpoint=NOWHERE)),
    ]
    for number, (name, in_file, env) in enumerate(layers):
        config.write_text(f"{lines}endpoint = {in_file}\n")

        quick(
            f"{name}:{bucket.name}/m",
            tmp_path / str(number),
            env=tunnel.env() | {"RCLONE_CONFIG": config} | env,
        ).ok()

        assert tree(tmp_path / str(number)) == MODEL


def test_a_remote_named_like_a_scheme_wins_over_aws_variables(
    bucket: Bucket, tunnel: Tunnel, dest: Path
) -> None:
    bucket.put(MODEL, "m")
    aws = {"AWS_ENDPOINT_URL": NOWHERE, "AWS_ACCESS_KEY_ID": "wrong", "AWS_SECRET_ACCESS_KEY": "wrong"}

    quick(bucket.uri("m"), dest, env=s3_remote("s3", bucket.minio.url) | aws | tunnel.env()).ok()

    assert tree(dest) == MODEL


def test_a_connection_string_keeps_its_secret(bucket: Bucket, dest: Path) -> None:
    bucket.put(MODEL, "m")
    name = ":s3,endpoint='{}',access_key_id={},secret_access_key={}".format(bucket.minio.url, *minio.ADMIN)
    env = {"STORAGE_LOG_LEVEL": "debug"}

    results = [
        run(f"{name},x='open:{bucket.name}/m", dest, env=env).fails(Exit.BAD_CONFIG, "cannot be read"),
        run(f"{name}:{bucket.name}/typo", dest, env=env).fails(Exit.NOT_FOUND, f":s3:{bucket.name}/typo"),
        run("plan", "--json", f"{name}:{bucket.name}/m", env=env).ok(),
        run(f"{name}:{bucket.name}/m", dest, env=env).ok(),
    ]

    assert tree(dest) == MODEL
    assert minio.ADMIN.secret_key not in str(manifest(dest)) + "".join(result.output for result in results)


def test_ambient_aws_keys_need_env_auth(bucket: Bucket, dest: Path) -> None:
    bucket.put(MODEL, "m")
    env = remote("my_store", type="s3", endpoint=bucket.minio.url) | minio.ADMIN.env()

    quick(f"my-store:{bucket.name}/m", dest, env=env).fails(Exit.DENIED, "_ENV_AUTH")
    quick(f"my-store://{bucket.name}/m", dest, env=env | remote("my_store", env_auth="true")).ok()

    assert tree(dest) == MODEL


def test_rclones_own_certificate_flags_apply(tls_minio: minio.Minio, dest: Path) -> None:
    bucket = tls_minio.bucket()
    bucket.put(MODEL, "m")
    # With no scheme, an endpoint is https.
    uri, env = f"store:{bucket.name}/m", s3_remote("store", tls_minio.address)

    quick(uri, dest, env=env).fails(Exit.DENIED, "certificate")
    quick(uri, dest, env=env | {"RCLONE_CA_CERT": tls_minio.ca}).ok()
    quick(uri, dest, env=env | {"RCLONE_NO_CHECK_CERTIFICATE": "true"}).ok("not being verified")

    assert tree(dest) == MODEL


@pytest.mark.parametrize(
    ("uri", "env", "phrase"),
    [
        ("s3:b/m", {}, "RCLONE_CONFIG_S3_TYPE"),
        ("s3://b/m", remote("s3", endpoint=NOWHERE), "RCLONE_CONFIG_S3_TYPE"),
        ("minio://b/m", remote("mys3", type="s3"), "RCLONE_CONFIG_MINIO_TYPE"),
        ("r:b/m", remote("r", type="sftp"), "type sftp"),
        ("r:m", remote("r", type="hdfs"), "webhdfs://"),
        ("r:", remote("r", type="s3"), "r:BUCKET/PATH"),
        ("r:b/m", remote("r", type="s3", access_key_id="id"), "RCLONE_CONFIG_R_SECRET_ACCESS_KEY"),
        ("r:b/m", remote("r", type="s3", env_auth="maybe"), "env_auth"),
        ("r:b/m", remote("r", type="s3", version_at="2024-01-01"), "version_at"),
        ("r:b/m", remote("r", type="s3") | {"RCLONE_INCLUDE": "*.bin"}, "STORAGE_ALLOW_PATTERNS"),
        ("r:c/m", remote("r", type="azureblob"), "RCLONE_CONFIG_R_ACCOUNT"),
        ("r:b/m", remote("r", type="s3", endpoint="https://s3://b/m"), "endpoint of the rclone remote r"),
        ("r:b/m", remote("r", type="s3", region="eu west"), "region of the rclone remote r"),
        ("r:m", remote("r", type="http", url="http://[oops"), "url of the rclone remote r"),
        (":http:m", {}, ":http,url=VALUE"),
    ],
)
def test_what_cannot_be_honoured_is_named(
    tunnel: Tunnel, dest: Path, uri: str, env: dict, phrase: str
) -> None:
    quick(uri, dest, env=tunnel.env() | env).fails(Exit.BAD_CONFIG, phrase)


def test_an_encrypted_or_broken_config_file_is_named_but_not_quoted(dest: Path, tmp_path: Path) -> None:
    config = tmp_path / ".config/rclone/rclone.conf"
    for text, phrase in [(b"RCLONE_ENCRYPT_V0:\ncanary", "encrypted"), (b"[r]\ncanary\n", "line 2")]:
        write_tree(config.parent, {config.name: text})

        result = run("r:b/m", dest, env={"HOME": tmp_path}).fails(Exit.BAD_CONFIG, str(config), phrase)

        assert "canary" not in result.output


def test_a_local_folder_with_a_colon_is_still_local(dest: Path, tmp_path: Path) -> None:
    write_tree(tmp_path / "iris:v1", MODEL)

    run("iris:v1", dest, cwd=tmp_path).ok()

    assert tree(dest) == MODEL


def test_every_refused_option_is_one_that_rclone_has() -> None:
    providers = json.loads(tools.call(rclone_program(), "config", "providers", "--config", ""))
    options = {
        provider["Prefix"]: {option["Name"] for option in provider["Options"]} for provider in providers
    }

    for backend in BACKENDS.values():
        assert set(backend.unsupported) <= options[backend.prefix]


@pytest.mark.parametrize("kind", ["container-sas", "account-sas", "connection-string", "emulator"])
def test_azure_remotes(container: Container, tunnel: Tunnel, dest: Path, kind: str) -> None:
    container.put(MODEL, "m")
    endpoint = f"{container.azurite.url}/{ACCOUNT}"
    options = {
        "container-sas": {"sas_url": f"{endpoint}/{container.name}?{container.sas()}"},
        "account-sas": {"sas_url": f"{endpoint}/?{container.azurite.account_sas()}"},
        "connection-string": {
            "connection_string": f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint}"
        },
        "emulator": {"use_emulator": "true", "account": ACCOUNT, "key": KEY, "endpoint": endpoint},
    }[kind]

    quick(f"az:{container.name}/m", dest, env=tunnel.env() | remote("az", type="azureblob", **options)).ok()

    assert tree(dest) == MODEL


@pytest.fixture
def site() -> Iterator[FaultProxy]:
    """Index pages whose links to folders have no slash, among links that lead elsewhere."""
    strays = ["../up", "?C=N", "/other/x", "//nowhere.test/m/x", "%2e%2e/", "sub/b", "#top", "http://["]
    pages = {"/m/": ["./a", "/m/sub", *strays], "/m/sub/": ["b"], "/hollow/": strays[:2]}

    def answer(request: Request) -> Reply:
        if (request.headers.get("x-key"), request.headers.get("authorization")) != (
            "canary,key",
            "Basic dTpw",
        ):
            return Reply(403)
        if links := pages.get(request.path.rstrip("/") + "/"):
            body = "".join(f'<![odd]><a href="{link}">link</a>' for link in links).encode()
            return Reply(200, {"content-type": "text/html"}, body)
        content = MODEL.get(request.path.removeprefix("/m/"))
        return Reply(200, {"etag": '"1"'}, content) if content else Reply(404)

    with FaultProxy(answer) as server:
        yield server


def test_an_http_remote_follows_only_links_below_its_folder(
    site: FaultProxy, tunnel: Tunnel, dest: Path
) -> None:
    env = tunnel.env() | remote(
        "web", type="http", url=f"http://u:p@{site.address}", no_slash="true", headers='X-Key,"canary,key"'
    )

    run("web:hollow", dest, env=env).fails(Exit.NOT_FOUND, "links to no files")
    run("web:typo", dest, env=env).fails(Exit.NOT_FOUND, "typo")
    result = run("web:m", dest, env=env | {"STORAGE_LOG_LEVEL": "debug"}).ok()

    assert tree(dest) == MODEL
    assert "canary" not in result.output + str(manifest(dest))


@pytest.mark.parametrize(
    ("bucket_name", "options", "host"),
    [
        ("models", {"use_dual_stack": "true"}, "models.s3.dualstack.us-east-2.amazonaws.com"),
        ("models", {"use_accelerate_endpoint": "true"}, "models.s3-accelerate.amazonaws.com"),
        (
            "models",
            {"endpoint": "s3.us-east-2.amazonaws.com", "force_path_style": "false"},
            "models.s3.us-east-2.amazonaws.com",
        ),
        (
            "models--use2-az1--x-s3",
            {"directory_bucket": "true"},
            "models--use2-az1--x-s3.s3express-use2-az1.us-east-2.amazonaws.com",
        ),
    ],
)
def test_a_remote_on_amazon_with_a_profile(
    tmp_path: Path, dest: Path, bucket_name: str, options: dict[str, str], host: str
) -> None:
    keys = tmp_path / "keys"
    keys.write_text(f"[team]\naws_access_key_id={USER.access_key}\naws_secret_access_key={USER.secret_key}")
    profile = {"env_auth": "true", "profile": "team", "shared_credentials_file": keys}
    env = remote("aws", type="s3", region="us-east-2", **profile, **options)

    with FaultProxy(Amazon({"m/a": b"1"}, accelerated=True)) as front, CloudProxy({host: front.url}) as cloud:
        quick(f"aws:{bucket_name}/m", dest, env | cloud.env()).ok()

    assert (tree(dest), cloud.take_hosts()) == ({"a": b"1"}, {host})


def test_a_remote_may_sign_with_version_2(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put(MODEL, "m")

    quick(
        f"store:{bucket.name}/m", dest, s3_remote("store", proxy.url) | remote("store", v2_auth="true")
    ).ok()

    assert tree(dest) == MODEL
    assert {request.headers["authorization"].split()[0] for request in proxy.seen()} == {"AWS"}
