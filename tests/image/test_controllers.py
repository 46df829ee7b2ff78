"""The built image against MinIO, started as each controller starts it."""

import json

import pytest

from initializer.core.version import __version__
from tests.support import certificates
from tests.support.command import Exit, run, tree, write_tree
from tests.support.minio import ADMIN
from tests.support.proxy import FaultProxy
from tests.support.samples import MIB, digests, noise, tar_of
from tests.support.wire import Reply

pytestmark = pytest.mark.image

MODELS = "/mnt/models"
FILES = {"config.txt": b"layers=2\n", "empty": b"", "données/weights.dat": noise(20 * MIB)}


def from_service_account(minio):
    """What KServe and KFServing make of a Secret's keys and annotations."""
    return ADMIN.env() | {"S3_ENDPOINT": minio.address, "S3_USE_HTTPS": "0", "AWS_ENDPOINT_URL": minio.url}


def kserve_storage_config(minio):
    secret = {"type": "s3", "endpoint_url": minio.url, "region": "us-east-1"}
    secret |= {"access_key_id": ADMIN.access_key, "secret_access_key": ADMIN.secret_key}
    return {"STORAGE_CONFIG": json.dumps(secret), "STORAGE_OVERRIDE_CONFIG": '{"type": "s3"}'}


def rclone_remote(minio):
    options = {"TYPE": "s3", "PROVIDER": "minio", "ENV_AUTH": "false", "ENDPOINT": minio.url}
    options |= {"ACCESS_KEY_ID": ADMIN.access_key, "SECRET_ACCESS_KEY": ADMIN.secret_key}
    return {f"RCLONE_CONFIG_S3_{name}": value for name, value in options.items()}


KSERVE_EXTRAS = {
    "AWS_DEFAULT_REGION": "us-east-1",
    "awsAnonymousCredential": "false",
    "HF_HUB_ENABLE_HF_TRANSFER": "1",
    "HF_XET_HIGH_PERFORMANCE": "1",
    # An annotation that the model does not have.
    "STORAGE_SERVER": "",
}
LAUNCHES = {
    "kserve": (None, lambda minio: from_service_account(minio) | KSERVE_EXTRAS),
    "kserve-storage-config": ("1000", kserve_storage_config),
    "kserve-with-istio-cni": ("1337", from_service_account),
    "kserve-on-openshift": ("1000660000", from_service_account),
    "kfserving": ("0", lambda minio: from_service_account(minio) | {"AWS_REGION": "us-east-1"}),
    "seldon": ("8888", lambda minio: minio.env() | {"USE_SSL": "false"}),
    "seldon-rclone-secret": ("8888", rclone_remote),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_model_lands(image, bucket, dest, volumes, launch):
    user, environment = LAUNCHES[launch]
    bucket.put(FILES, "m")
    result = image.run(
        bucket.uri("m"), MODELS, env=environment(bucket.minio), volumes=volumes, user=user
    ).ok()
    assert __version__ in result.stderr.splitlines()[0]
    assert ADMIN.secret_key not in result.output
    assert digests(tree(dest)) == digests(FILES)
    assert (dest / "config.txt").stat().st_uid == int(user or 1000)
    # The server has another UID, and mounts the volume read-only.
    image.run("verify", MODELS, read_only=volumes, user="4321:4321").ok()


def test_kserve_with_several_models_and_a_ca_bundle(image, tls_minio, dest, volumes, tmp_path):
    bucket = tls_minio.bucket()
    bucket.put({"base/a.txt": b"a", "adapter.tar.gz": tar_of({"b.txt": b"b"}, "gz")})
    bundle = write_tree(tmp_path / "certs", {"cabundle.crt": certificates.loopback().ca.read_bytes()})
    env = ADMIN.env() | {
        "AWS_ENDPOINT_URL": tls_minio.url,
        "CA_BUNDLE_CONFIGMAP_NAME": "global-ca-bundle",
        "CA_BUNDLE_VOLUME_MOUNT_POINT": "/etc/ssl/custom-certs",
    }
    pairs = (bucket.uri("base"), f"{MODELS}/base", bucket.uri("adapter.tar.gz"), f"{MODELS}/adapter")
    image.run(*pairs, env=env, volumes=volumes, read_only={"/etc/ssl/custom-certs": bundle}).ok()
    assert (tree(dest / "base"), tree(dest / "adapter")) == ({"a.txt": b"a"}, {"b.txt": b"b"})


def test_a_variable_with_dots_and_dashes_arrives(image, dest, volumes):
    with FaultProxy(lambda _: Reply(200, {}, b"weights")) as server:
        env = {"127.0.0.1-headers": '{"X-Team": "vision"}'}
        image.run(f"{server.url}/model.dat", MODELS, env=env, volumes=volumes).ok()
        assert {request.headers.get("x-team") for request in server.requests} == {"vision"}
    assert tree(dest) == {"model.dat": b"weights"}


def test_a_claim_is_linked_as_seldon_and_kfserving_expect(image, dest, volumes, tmp_path):
    claim = write_tree(tmp_path / "claim", {"m/a.txt": b"a"})
    image.run("/mnt/pvc/m", MODELS, volumes=volumes, read_only={"/mnt/pvc": claim}, user="8888").ok()
    assert str((dest / "a.txt").readlink()) == "/mnt/pvc/m/a.txt"


def test_seldon_finds_the_failure_in_the_termination_log(image, bucket, volumes, tmp_path):
    log = tmp_path / "termination-log"
    log.touch()
    log.chmod(0o666)
    volumes |= {"/dev/termination-log": log}
    image.run(bucket.uri("typo"), MODELS, env=bucket.env(), volumes=volumes, user="8888").fails(
        Exit.NOT_FOUND
    )
    assert "typo" in log.read_text()


def test_pods_of_different_uids_share_a_cache(image, bucket, proxy, tmp_path):
    bucket.put(FILES, "m")
    env = bucket.env(proxy.url) | {"STORAGE_CACHE": "/mnt/cache"}
    for user in ("1000:1000", "8888:8888"):
        volumes = {MODELS: tmp_path / user, "/mnt/cache": tmp_path / "cache"}
        for folder in volumes.values():
            write_tree(folder, {}).chmod(0o777)
        image.run(bucket.uri("m"), MODELS, env=env, volumes=volumes, user=user).ok()
        run("verify", tmp_path / user).ok()
    assert proxy.sent() < 21 * MIB
