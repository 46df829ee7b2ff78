"""Pods start one after another while real copy tools overwrite a Llama at 3 MB/s, and transformers judges."""

import contextlib
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.servers import environments
from tests.support import tools
from tests.support.command import manifest, run, start
from tests.support.minio import allow

pytestmark = pytest.mark.servers

PROGRAM = Path(__file__).with_name("programs") / "llama.py"
# Much less than between real releases, and so harder to see.
SECONDS_BETWEEN_VERSIONS = 15
SECONDS_BETWEEN_PODS = 2.5


def llama(*arguments):
    return tools.call(environments.transformers() / "bin/python", "-P", PROGRAM, *arguments)


@pytest.fixture(scope="module")
def versions():
    return [
        tools.cached([f"llama-{n}", PROGRAM.read_text()], lambda top, n=n: llama("make", top / "m", n)) / "m"
        for n in (1, 2)
    ]


@pytest.fixture(scope="module")
def answers(versions):
    old, new = json.loads(llama("ask", *versions))
    assert old != new
    return old, new


def aws_sync(bucket, source, limited):
    config = source.with_name("aws-config")
    config.write_text("[default]\nregion = us-east-1\n" + "s3 =\n  max_bandwidth = 3MB/s\n" * limited)
    aws = tools.python_env("awscli==1.42.0") / "bin/aws"
    tools.call(
        aws, "s3", "sync", source, bucket.uri("m"), env=bucket.env() | {"AWS_CONFIG_FILE": str(config)}
    )


def mc_mirror(bucket, source, limited):
    bucket.minio.mc(
        "mirror", "--overwrite", *("--limit-upload", "3MB") * limited, source, f"local/{bucket.name}/m"
    )


def mc_cp(bucket, source, limited):
    bucket.minio.mc("cp", "-r", *("--limit-upload", "3MB") * limited, f"{source}/", f"local/{bucket.name}/m/")


@pytest.mark.parametrize("upload", [aws_sync, mc_mirror, mc_cp])
def test_no_pod_gets_a_mix_and_none_fails(bucket, tmp_path, versions, answers, upload):
    assert len(list(versions[0].glob("*-of-00008.safetensors"))) == 8
    reader = bucket.minio.add_user(
        [allow("s3:GetObject", f"{bucket.name}/*"), allow("s3:ListBucket", bucket.name)]
    )
    # The second cannot see multipart uploads.
    identities = [bucket.env(), bucket.env() | reader.env()]
    digests = [
        run(version, tmp_path / f"reference-{n}", "--json").ok().json()["digest"]
        for n, version in enumerate(versions)
    ]
    upload(bucket, shutil.copytree(versions[0], tmp_path / "old"), False)
    time.sleep(SECONDS_BETWEEN_VERSIONS)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        watched = tmp_path / "watched"
        watch = stack.enter_context(
            start("watch", bucket.uri("m"), watched, "--interval", 1, env=identities[1])
        )
        tools.wait_until(lambda: digests[0] in watch.output, "watch to publish the old version")
        new = shutil.copytree(versions[1], tmp_path / "new", copy_function=shutil.copy)
        uploading, pods = pool.submit(upload, bucket, new, True), {}
        while not uploading.done():
            dest = tmp_path / f"pod-{len(pods)}"
            pods[dest] = stack.enter_context(start(bucket.uri("m"), dest, env=identities[len(pods) % 2]))
            time.sleep(SECONDS_BETWEEN_PODS)
        uploading.result()
        results = [pod.wait().ok() for pod in pods.values()]
        tools.wait_until(lambda: digests[1] in watch.output, "watch to publish the new version")
        published = [line for line in watch.output.splitlines() if " is ready: " in line]

    got = [manifest(dest)["digest"] for dest in pods]
    waited = sum("in progress" in result.output for result in results)
    print(f"{len(pods)} pods: {got.count(digests[0])} old, {got.count(digests[1])} new, {waited} waited")
    assert len(pods) >= 8
    assert set(got) <= set(digests)
    assert len(published) == 2
    assert json.loads(llama("ask", *pods, watched)) == [
        answers[digests.index(one)] for one in (*got, digests[1])
    ]
