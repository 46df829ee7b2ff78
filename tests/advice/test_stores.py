"""Advice about S3, rclone remotes, Cloud Storage and Azure works when it is followed."""

import base64
import gzip
import json
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, row
from tests.layout.formats.models import content
from tests.support import azure_files, azurite, gcs, tools
from tests.support.certificates import loopback
from tests.support.command import Exit, published
from tests.support.minio import ADMIN, Bucket, Minio, allow, is_download, is_listing
from tests.support.proxy import Call, FaultProxy, Flip, Reply, Request, Rewrite, Status
from tests.support.stand_ins import s3_error

CONFIG, MISSING, DENIED, DOWN = Exit.BAD_CONFIG, Exit.NOT_FOUND, Exit.DENIED, Exit.UNAVAILABLE
SECRET, KEY_ID, ENDPOINT = "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL"
KEYLESS = {KEY_ID: None, SECRET: None}
INI = f"[default]\naws_access_key_id = {ADMIN.access_key}\naws_secret_access_key = {{}}\n"
FROM_FILE = KEYLESS | {"AWS_SHARED_CREDENTIALS_FILE": "$tmp/aws"}
TEXT = b"vocabulary " * 100


def encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def as_user(*actions: str) -> dict:
    def sign_in(scene: Scene) -> None:
        name = scene.store.name
        rights = [allow(action, name if action == "s3:ListBucket" else f"{name}/*") for action in actions]
        scene.env |= scene.store.minio.add_user(rights).env()

    return {"DO": sign_in}


def redirect(status: int, **headers: str):
    def to_store(scene: Scene) -> None:
        def answer(request: Request) -> Reply:
            return Reply(status, {"location": scene.store.minio.url + request.target, **headers})

        scene.apply(fault(Call(answer)))

    return row(CONFIG, "set AWS_ENDPOINT_URL to $direct,", {"DO": to_store}, {ENDPOINT: "$direct"})


def inflating(*, etag: bool, length: bool) -> dict:
    """A CDN that inflates, and does not mark that with a weak ETag."""

    def inflate(_: Request, reply: Reply) -> None:
        if reply.headers.pop("content-encoding", None):
            reply.status, reply.body = 200, TEXT
            for name in ("content-range", *(() if etag else ["etag"])):
                reply.headers.pop(name, None)
            reply.headers |= {} if length else {"transfer-encoding": "chunked"}

    def set_up(scene: Scene) -> None:
        scene.store.put({"m/notes.txt": gzip.compress(TEXT, mtime=0)}, ContentEncoding="gzip")
        scene.apply(fault(Rewrite(inflate)))

    return {"DO": set_up}


def pinned(key: str, files: dict[str, bytes], then: dict[str, bytes]) -> Callable[[Scene], None]:
    """Name the version of `key` in `files`, in a bucket with versioning, and upload `then` over them."""

    def upload(scene: Scene) -> None:
        scene.store.enable_versioning()
        scene.put(files)
        version = scene.store.minio.client.head_object(Bucket=scene.store.name, Key=f"m/{key}")["VersionId"]
        scene.put(then)
        scene.src = f"s3://$bucket/m/{key}?versionId={version}"

    return upload


def behind_a_cache_that_drops_queries(scene: Scene) -> None:
    def drop(request: Request) -> None:
        # What a cache has for the bare key, as the store would refuse a signature for another query.
        request.target = request.target.partition("?")[0]
        del request.headers["authorization"]

    scene.store.make_public()
    pinned("notes.txt", MODEL, {"notes.txt": b"later"})(scene)
    scene.apply(fault(Call(drop), lambda request: "versionId" in request.query))


def empty_pages(request: Request) -> Reply:
    following = int(request.query.get("continuation-token", 0)) + 1
    token = f"<NextContinuationToken>{following}</NextContinuationToken>".encode()
    return Reply(200, {}, ENDLESS.replace(b"</ListB", token + b"</ListB"))


# As older releases of the console word it.
WRONG_PORT = (
    b"<Error><Code>AccessDenied</Code><Message>S3 API Request made to Console port.</Message></Error>"
)
ENDLESS = b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
AS_STORED = {"notes.txt": gzip.compress(TEXT, mtime=0)}
S3 = [
    row(CONFIG, "write s3://bucket/path", {"SRC": "s3://key:secret@$bucket/m"}),
    row(MISSING, "check the bucket's name", {"SRC": "s3://no-$bucket/m"}),
    row(MISSING, "check the path, and that the upload has finished", {"SRC": "s3://$bucket/n"}),
    row(CONFIG, "give one version, or leave the parameter out", {"SRC": "s3://$bucket/m?versionId="}),
    row(
        CONFIG,
        "name one object",
        {"SRC": "s3://$bucket/m?versionId=null"},
        {"SRC": "s3://$bucket/m/notes.txt?versionId=null"},
        {"notes.txt": b"text"},
    ),
    row(CONFIG, "write it as https://host[:port][/path]", {ENDPOINT: "http://s3://minio"}),
    row(
        CONFIG,
        "correct AWS_DEFAULT_REGION",
        {"AWS_DEFAULT_REGION": "US East"},
        {"AWS_DEFAULT_REGION": "us-east-1"},
    ),
    row(CONFIG, "set both, or neither", {SECRET: None}),
    row(
        CONFIG,
        'write it as {"name": "value"}',
        {"STORAGE_CONFIG": "type: s3"},
        {"STORAGE_CONFIG": '{"type": "s3"}'},
    ),
    row(
        CONFIG,
        "decode it once",
        {"STORAGE_CONFIG": encoded('{"type": "s3"}')},
        {"STORAGE_CONFIG": '{"type": "s3"}'},
    ),
    row(CONFIG, "S3_USE_HTTPS=0", {ENDPOINT: "$address"}, {"S3_USE_HTTPS": "0"}),
    row(DENIED, "name its CA in AWS_CA_BUNDLE", {ENDPOINT: "$tls_url"}, {"AWS_CA_BUNDLE": "$ca"}),
    row(
        CONFIG,
        "mount a PEM file there",
        {ENDPOINT: "$tls_url", "AWS_CA_BUNDLE": "$tmp/ca"},
        {"DO": lambda s: (s.tmp / "ca").write_bytes(s.names["ca"].read_bytes())},
    ),
    row(DENIED, "give the pod its Secret", KEYLESS | {ENDPOINT: None}),
    row(DENIED, "make the objects public", KEYLESS, {"DO": lambda s: s.store.make_public()}),
    row(DENIED, "give credentials in place of awsAnonymousCredential", {"awsAnonymousCredential": "true"}),
    row(DENIED, "check the key, and that the endpoint is the store", {KEY_ID: "stranger"}),
    row(DENIED, "check its secret key", {SECRET: "another-secret"}),
    row(DENIED, "check AWS_SESSION_TOKEN", {"AWS_SESSION_TOKEN": "of-other-keys"}),
    row(DENIED, "remove the quotes", {SECRET: f'"{ADMIN.secret_key}"'}),
    row(DENIED, "remove the quotes", {KEY_ID: f"'{ADMIN.access_key}'"}),
    row(DENIED, "decode it once", {SECRET: encoded(f"{ADMIN.secret_key}\n")}),
    row(DENIED, "remove the quotes", FROM_FILE | {"$tmp/aws": INI.format(f'"{ADMIN.secret_key}"')}),
    row(
        CONFIG,
        "as UTF-8 with no byte order mark",
        FROM_FILE | {"$tmp/aws": "\ufeff" + INI.format(ADMIN.secret_key)},
        {"$tmp/aws": INI.format(ADMIN.secret_key)},
    ),
    row(DENIED, "restore it", fault(s3_error(403, "InvalidObjectState"), is_download)),
    row(CONFIG, "correct the URI", {"SRC": "s3://$bucket/\udcff"}),
    row(MISSING, "check the key and its version", {"SRC": "s3://$bucket/n?versionId=null"}),
    row(DOWN, "drops the query string", fault(Status(200, body=ENDLESS), is_listing), {ENDPOINT: "$direct"}),
    redirect(301),
    redirect(302),
    redirect(301, **{"x-amz-bucket-region": "eu-west-1"}),
    row(
        CONFIG, "the store's own address", fault(Status(302, {"location": "/sign-in"})), {ENDPOINT: "$direct"}
    ),
    row(
        CONFIG,
        "the API's port",
        fault(Status(403, body=WRONG_PORT)),
        {ENDPOINT: "$direct"},
    ),
    row(DOWN, "check that the endpoint is right and running", fault(Status(503))),
    row(Exit.CORRUPT, "check any proxy on the way", fault(Flip(1), is_download), {ENDPOINT: "$direct"}),
    row(
        Exit.SOURCE_CHANGED,
        "Content-Encoding: gzip, read from the store itself",
        inflating(etag=True, length=True),
        {ENDPOINT: "$direct"},
        MODEL | AS_STORED,
    ),
    row(
        Exit.CORRUPT,
        "upload the object with no encoding",
        inflating(etag=False, length=False),
        {"FILES": MODEL},
    ),
    row(
        Exit.CORRUPT,
        "Content-Encoding: gzip",
        inflating(etag=True, length=True) | {"SRC": "s3://$bucket/m/notes.txt"},
        {ENDPOINT: "$direct"},
        AS_STORED,
    ),
    row(MISSING, "write it as s3://$bucket/m.", {"SRC": "s3://$bucket/m\u200b"}),
    row(MISSING, "write it as s3://$bucket/m,", {"SRC": "s3://$bucket/m /mnt/models"}),
    row(MISSING, "write it as s3://$bucket/m,", {"SRC": "$bucket/m"}),
    row(CONFIG, "write it as s3://$bucket/m.", {"SRC": "arn:aws:s3:::$bucket/m/*"}),
    row(
        DENIED,
        "write it as s3://$bucket/m/.",
        {"SRC": "https://s3.console.aws.amazon.com/s3/buckets/$bucket?region=us-east-1&prefix=m/"},
        {"SRC": "s3://$bucket/m/"},
    ),
    row(
        CONFIG,
        "no proxy or cache drops the query string",
        {"DO": behind_a_cache_that_drops_queries},
        {ENDPOINT: "$direct"},
        {"notes.txt": b"text"},
    ),
    row(DOWN, "check the endpoint", fault(Call(empty_pages), is_listing), {ENDPOINT: "$direct"}),
    row(
        CONFIG,
        "to those of the bucket's own region",
        fault(s3_error(301, "PermanentRedirect")),
        {ENDPOINT: "$direct", "AWS_DEFAULT_REGION": "us-east-1"},
    ),
    row(
        MISSING,
        "check the bucket's name",
        {"SRC": "s3://no-$bucket/m", "S3_USER_VIRTUAL_BUCKET": "1"},
        {"SRC": "s3://$bucket/m"},
    ),
    row(
        MISSING,
        "define that variable, or write its value",
        {"SRC": "s3://$bucket/$(MODEL)"},
        {"SRC": "s3://$bucket/m"},
    ),
    row(
        DOWN,
        "check that the endpoint is right",
        fault(Status(503)) | {"S3_USER_VIRTUAL_BUCKET": "1"},
        {ENDPOINT: "$direct"},
    ),
]

REMOTE = {"SRC": "store:$bucket/m", "RCLONE_CONFIG_STORE_TYPE": "s3", "RCLONE_CONFIG_STORE_ENDPOINT": "$url"}
REMOTE_KEYS = {f"RCLONE_CONFIG_STORE_{name[4:]}": value for name, value in ADMIN.env().items()}
WHOLE = REMOTE | REMOTE_KEYS
CONF = "[store]\ntype = s3\nendpoint = $url\nenv_auth = true\n"
IN_FILE = {"SRC": "store:$bucket/m", "RCLONE_CONFIG": "$tmp/conf"}
RCLONE = [
    row(CONFIG, "set RCLONE_CONFIG_STORE_TYPE", {"SRC": "store:$bucket/m"}, WHOLE),
    row(CONFIG, "name a file in RCLONE_CONFIG", {"SRC": "store:$bucket/m"}, IN_FILE | {"$tmp/conf": CONF}),
    row(CONFIG, "define a remote in RCLONE_CONFIG_STORE_TYPE", {"SRC": "store://$bucket/m"}, WHOLE),
    row(CONFIG, "write it as name = value", IN_FILE | {"$tmp/conf": "[store]\ntype s3"}, {"$tmp/conf": CONF}),
    row(
        CONFIG, "rclone config show", IN_FILE | {"$tmp/conf": "RCLONE_ENCRYPT_V0:\nabc"}, {"$tmp/conf": CONF}
    ),
    row(CONFIG, "UTF-8", IN_FILE | {"$tmp/conf": CONF.encode("utf-16")}, {"$tmp/conf": CONF}),
    row(CONFIG, "in lower case", IN_FILE | {"$tmp/conf": CONF.replace("type", "Type")}, {"$tmp/conf": CONF}),
    row(CONFIG, "Unix line ends", IN_FILE | {"$tmp/conf": CONF.replace("\n", "\r")}, {"$tmp/conf": CONF}),
    row(CONFIG, "correct RCLONE_CONFIG", IN_FILE | {"$tmp/conf": CONF, "RCLONE_CONFIG": "$tmp"}, IN_FILE),
    row(CONFIG, "use s3, gcs", WHOLE | {"RCLONE_CONFIG_STORE_TYPE": "minio"}, REMOTE),
    row(CONFIG, "write the URI as store:BUCKET/PATH", WHOLE | {"SRC": "store:"}, REMOTE),
    row(
        CONFIG,
        "write the URI as store:$bucket/PATH",
        WHOLE | KEYLESS | {ENDPOINT: None, "SRC": "s3://$bucket/m"},
        REMOTE,
    ),
    row(
        CONFIG,
        "set RCLONE_CONFIG_STORE_SECRET_ACCESS_KEY",
        REMOTE | {"RCLONE_S3_ACCESS_KEY_ID": "k"},
        REMOTE_KEYS,
    ),
    row(DENIED, "RCLONE_CONFIG_STORE_ENV_AUTH", REMOTE, {"RCLONE_CONFIG_STORE_ENV_AUTH": "true"}),
    row(
        DENIED,
        "remove the quotes",
        WHOLE | {"RCLONE_CONFIG_STORE_SECRET_ACCESS_KEY": f'"{ADMIN.secret_key}"'},
        WHOLE,
    ),
    row(
        CONFIG,
        "remove it, or keep rclone",
        WHOLE | {"RCLONE_S3_VERSIONS": "true"},
        {"RCLONE_S3_VERSIONS": None},
    ),
    row(
        CONFIG,
        "choose files with STORAGE_ALLOW_PATTERNS",
        WHOLE | {"RCLONE_INCLUDE": "*.txt"},
        {"RCLONE_INCLUDE": None, "STORAGE_ALLOW_PATTERNS": "*.txt"},
        {"notes.txt": b"text"},
    ),
    row(
        CONFIG,
        "with quotes around a value",
        {"SRC": ":s3,env_auth,endpoint='$url:$bucket/m"},
        {"SRC": ":s3,env_auth,endpoint='$url':$bucket/m"},
    ),
]


def s3_scene(tmp: Path, bucket: Bucket, front: FaultProxy, fence: dict) -> Scene:
    front.upstream = bucket.minio.url
    names = {"bucket": bucket.name, "direct": bucket.minio.url, "address": bucket.minio.address}
    names |= {"tls_url": front.tls_url, "ca": loopback().ca}
    env = fence | bucket.env(front.url)
    return Scene(tmp, "s3://$bucket/m", env, lambda files: bucket.put(files, "m"), names, front, bucket)


@pytest.mark.parametrize("case", [*S3, *RCLONE])
def test_advice_on_s3(case: Row, tmp_path: Path, bucket: Bucket, front: FaultProxy, fence: dict) -> None:
    s3_scene(tmp_path, bucket, front, fence).follow(case)


def test_advice_on_a_past_version_with_a_companion(tmp_path, bucket, front, fence) -> None:
    first = {name: content(name) for name in ("net.onnx", "net.onnx.data")}
    later = {"net.onnx": content("model.onnx"), "net.onnx.data": b"later"}
    scene = s3_scene(tmp_path, bucket, front, fence)
    pinned("net.onnx", first, later)(scene)
    scene.run().fails(CONFIG, "give each version its own path", "while they are the latest")
    scene.run(f"lock {scene.src} -o $tmp/lock").fails(CONFIG, "is a past version")

    bucket.put(first, "v1")
    scene.run("s3://$bucket/v1/net.onnx $tmp/by-path").ok()
    scene.put(first)
    scene.run("lock s3://$bucket/m/net.onnx -o $tmp/lock").ok()
    scene.put(later)
    scene.run("s3://$bucket/m/net.onnx $tmp/by-lock --lock $tmp/lock").ok()

    assert published(tmp_path / "by-path") == published(tmp_path / "by-lock") == first


@pytest.mark.servers
@pytest.mark.parametrize(
    ("has", "lacks"), [("s3:GetObject", "s3:ListBucket"), ("s3:ListBucket", "s3:GetObject")]
)
def test_advice_on_a_permission(has: str, lacks: str, tmp_path, bucket, front, fence) -> None:
    case = Row(DENIED, f"allow it {lacks}", as_user(has), as_user(has, lacks), None)

    s3_scene(tmp_path, bucket, front, fence).follow(case)


def test_advice_on_minios_own_console(tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    port = tools.free_port()
    options = {"options": ["--console-address", f"127.0.0.1:{port}"], "env": {"MINIO_BROWSER": "on"}}
    console = f"http://127.0.0.1:{port}"
    cases = [
        Row(CONFIG, "the API's port", {ENDPOINT: console}, None, None),
        Row(CONFIG, "the API's port", {ENDPOINT: console, "SRC": "s3://$bucket/m/"}, None, None),
        Row(CONFIG, "the API's port", {ENDPOINT: console, **KEYLESS}, None, None),
        Row(CONFIG, "write it as s3://$bucket/m/,", {"SRC": f"{console}/browser/$bucket/m%2F"}, None, None),
        Row(
            MISSING,
            "write it as s3://$bucket/m.zip,",
            {"SRC": f"{console}/browser/$bucket/m.zip"},
            None,
            None,
        ),
    ]
    with Minio(tmp_path / "minio", **options) as minio:
        tools.wait_until(lambda: tools.listening(port), "the console")
        for number, case in enumerate(cases):
            s3_scene(tmp_path / str(number), minio.bucket(), front, fence).follow(case)


def refuse_strangers(scene: Scene) -> None:
    scene.store.allows = lambda request: "authorization" in request.headers


GCS = [
    row(CONFIG, "write the URI as gs://BUCKET/PATH", {"SRC": "gs://-/m"}),
    row(MISSING, "check the bucket's name", {"SRC": "gs://no-$bucket/m"}),
    row(CONFIG, "gsutil ls -a", {"SRC": "gs://$bucket/m?generation=latest"}),
    row(DOWN, "check the endpoint", fault(Status(200, body=b"[]"))),
    row(CONFIG, "write it as gs://$bucket/m.", {"SRC": "gcs://$bucket/m"}),
    row(
        DENIED,
        "write it as gs://$bucket/m.",
        {"SRC": "https://console.cloud.google.com/storage/browser/$bucket/m;tab=x"},
    ),
    row(
        DENIED,
        "use an https:// endpoint",
        {"DO": refuse_strangers, "GOOGLE_APPLICATION_CREDENTIALS": "$tmp/key"},
        {"STORAGE_EMULATOR_HOST": "$tls_url"},
    ),
    row(
        DENIED,
        "name it in GOOGLE_APPLICATION_CREDENTIALS",
        {"DO": refuse_strangers, "STORAGE_EMULATOR_HOST": "$tls_url"},
        {"GOOGLE_APPLICATION_CREDENTIALS": "$tmp/key"},
    ),
    row(
        DENIED,
        "decode it once",
        {
            "DO": refuse_strangers,
            "STORAGE_EMULATOR_HOST": "$tls_url",
            "$tmp/twice": encoded('{"type": "service_account"}'),
            "GOOGLE_APPLICATION_CREDENTIALS": "$tmp/twice",
        },
        {"GOOGLE_APPLICATION_CREDENTIALS": "$tmp/key"},
    ),
    row(
        DENIED,
        "name the project to bill in GOOGLE_CLOUD_QUOTA_PROJECT",
        fault(
            Call(lambda _: gcs.error_reply(400, "Bucket is a requester pays bucket.")),
            lambda request: "userProject" not in request.query,
        ),
        {"GOOGLE_CLOUD_QUOTA_PROJECT": "billed"},
    ),
]


@pytest.mark.parametrize("case", GCS)
def test_advice_on_cloud_storage(
    case: Row, tmp_path, gcs_bucket, gcs_front, google, google_proxy, front, fence
):
    front.upstream = gcs_front
    (tmp_path / "key").write_text(json.dumps(google.service_account(google_proxy.url)))
    env = fence | gcs_bucket.env(front.url) | {"SSL_CERT_FILE": loopback().ca}
    names = {"bucket": gcs_bucket.name, "tls_url": front.tls_url}

    Scene(tmp_path, "gs://$bucket/m", env, lambda f: gcs_bucket.put(f, "m"), names, front, gcs_front).follow(
        case
    )


ACCESS_KEY, STRING = "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_CONNECTION_STRING"
BLOBS = f"https://{azurite.HOST}/$container/m"


def with_sas(**terms: object) -> dict:
    return {"DO": lambda s: s.apply({"SRC": f"{BLOBS}?{s.store.sas(**terms)}", ACCESS_KEY: None})}


def in_tier(tier: str) -> dict:
    return {"DO": lambda s: s.store.client.get_blob_client("m/notes.txt").set_standard_blob_tier(tier)}


AZURE = [
    row(CONFIG, "begin the path with the container", {"SRC": f"https://{azurite.HOST}/My_Models/m"}),
    row(MISSING, "check the container's name", {"SRC": f"https://{azurite.HOST}/no-$container/m"}),
    row(CONFIG, "snapshot or versionid for a blob", {"SRC": f"{BLOBS}?sharesnapshot=1"}),
    row(CONFIG, "correct the URI", {"SRC": f"{BLOBS}\udcff"}),
    row(DENIED, "add a SAS token to the URI", {ACCESS_KEY: None}, with_sas()),
    row(DENIED, "check that the key is this account's", {ACCESS_KEY: encoded("the key of another account")}),
    row(DENIED, "decode it once", {ACCESS_KEY: encoded(azurite.KEY)}),
    row(CONFIG, "copy key1, key2", {ACCESS_KEY: azurite.KEY[:-3]}),
    row(DENIED, "make a new SAS token", with_sas(hours=-1), with_sas()),
    row(DENIED, "read and list permission (sp=rl)", with_sas(permission="r"), with_sas(permission="rl")),
    row(DENIED, "make one for the container", with_sas(blob="m/notes.txt"), with_sas()),
    row(
        CONFIG,
        "write it as AccountName=NAME;AccountKey=KEY",
        {ACCESS_KEY: None, STRING: "just-a-key"},
        {STRING: f"AccountName={azurite.ACCOUNT};AccountKey={azurite.KEY}"},
    ),
    row(DENIED, f"write it as {BLOBS}.", {"SRC": BLOBS.replace(".blob.", ".dfs.")}),
    row(MISSING, f"write it as {BLOBS}.", {"SRC": BLOBS.removeprefix("https://")}),
    row(DENIED, "move it to an online tier", in_tier("Archive"), in_tier("Hot")),
]


@pytest.mark.parametrize("case", AZURE)
def test_advice_on_azure(case: Row, tmp_path: Path, container, front: FaultProxy, fence: dict) -> None:
    env, names = fence | container.env(), {"container": container.name}

    Scene(tmp_path, BLOBS, env, lambda files: container.put(files, "m"), names, store=container).follow(case)


def test_a_file_that_an_smb_client_holds_is_closed(tmp_path: Path, share, share_proxy, fence: dict) -> None:
    held = fault(
        Call(lambda _: azure_files.error_reply(409, "SharingViolation")), lambda r: "notes" in r.path
    )
    scene = Scene(tmp_path, share.uri(), fence | share.env(share_proxy.url), share.replace, front=share_proxy)

    scene.follow(Row(DOWN, "close it there", held, None, None))
