"""Advice about an OCI registry or a bucket as the target of `push` works when it is followed."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, local_scene, row
from tests.support import registry as oci
from tests.support.certificates import loopback
from tests.support.command import Exit, Result, published, write_tree
from tests.support.hubs import json_reply
from tests.support.minio import Bucket
from tests.support.proxy import Call, FaultProxy, Flip, Reply, Request
from tests.support.samples import tar_of
from tests.support.wire import is_pointer

CONFIG, MISSING, CHANGED = Exit.BAD_CONFIG, Exit.NOT_FOUND, Exit.SOURCE_CHANGED
BASE = "STORAGE_BASE_IMAGE"


class Push(Scene):
    """SRC is the target. A run pushes the model to it, and then downloads what it holds."""

    def run(self, words: str | None = None) -> Result:
        pushed = super().run(words or self.words or f"push $tmp/model {self.src}")
        return pushed if pushed.code else super().run(f"{self.src} {self.dest}")


def base_image(build: Callable[[oci.Repository], object], host: str = "$address") -> dict:
    def publish(scene: Scene) -> None:
        build(repository := scene.store.registry.repository("public"))
        scene.env[BASE] = f"{host}/{repository.name}:v1"

    return {"DO": publish}


def image_for(system: str) -> Callable[[oci.Repository], dict]:
    def build(repository: oci.Repository) -> dict:
        layer = repository.blob(tar_of({"bin/sh": b"shell"}), oci.TAR_LAYER)
        settings = {"os": system, "architecture": oci.ARCHITECTURE, "rootfs": {"diff_ids": [layer["digest"]]}}
        config = repository.blob(json.dumps(settings).encode(), oci.IMAGE_CONFIG)
        return repository.manifest({"mediaType": oci.MANIFEST, "config": config, "layers": [layer]}, "v1")

    return build


def damaged_on_the_way(scene: Scene) -> None:
    scene.apply(base_image(image_for("linux"), "$front"))
    scene.apply(fault(Flip(3), lambda request: "/public/" in request.path and "/blobs/" in request.path))


def untag(scene: Scene) -> None:
    scene.store.call("DELETE", f"/v2/{scene.store.name}/manifests/{scene.names['foreign']}")


def foreign(scene: Scene) -> None:
    scene.names["foreign"] = scene.store.model_pack({"other.bin": b"1"})["digest"]


def without_repositories(scene: Scene) -> None:
    """As ECR, which makes no repository on a push."""
    scene.names["created"] = created = set()
    refusal = json_reply({"errors": [{"code": "NAME_UNKNOWN"}]}, 404)
    scene.apply(
        fault(Call(lambda _: refusal), lambda r: r.method == "POST" and scene.store.name not in created)
    )


def endless_tags(request: Request) -> Reply:
    return json_reply({"tags": ["nightly"]}, headers={"link": f'<{request.path}>; rel="next"'})


LINUX = base_image(image_for("linux"))
HIDDEN = {"FILES": MODEL | {".wh.old": b"1"}}
FRONT = {"SRC": "oci://$front/$name:v1"}
IMAGES = [
    row(
        CONFIG,
        "push to a tag, such as oci://$address/$name:latest",
        {"SRC": f"oci://$address/$name@sha256:{'0' * 64}"},
        {"SRC": "oci://$address/$name:latest"},
    ),
    row(Exit.BAD_DESTINATION, "push to another tag", {"DO": foreign}, {"SRC": "oci://$address/$name:v2"}),
    row(Exit.BAD_DESTINATION, "delete that one first", {"DO": foreign}, {"DO": untag}),
    row(
        MISSING,
        "push a model to it",
        {"WORDS": "releases oci://$address/$name:v1"},
        {"DO": lambda s: s.run(f"push $tmp/model {s.src}").ok()},
    ),
    row(
        MISSING,
        "create the repository first",
        FRONT | {"DO": without_repositories},
        {"DO": lambda s: s.names["created"].add(s.store.name)},
    ),
    row(
        CONFIG,
        "push to a repository of the model's own",
        fault(Call(endless_tags), lambda r: r.path == "/v2/all/tags/list") | {"SRC": "oci://$front/all:v1"},
        FRONT,
    ),
    row(Exit.UNSAFE_CONTENT, "rename it", HIDDEN, {"FILES": MODEL | {"old": b"1"}}, MODEL | {"old": b"1"}),
    row(
        Exit.UNSAFE_CONTENT,
        "leave it out with --ignore-patterns",
        HIDDEN,
        {"WORDS": "push $tmp/model oci://$address/$name:v1 --ignore-patterns .wh.old"},
    ),
    row(CONFIG, "set --base-image to a Linux image", base_image(image_for("windows")), LINUX),
    row(
        CONFIG,
        "set --base-image to a Linux image",
        base_image(lambda r: r.index({"linux/s390x": image_for("linux")(r)})),
        LINUX,
    ),
    row(
        CONFIG,
        "set --base-image to a Linux image",
        base_image(lambda r: r.push(config=oci.IMAGE_CONFIG)),
        LINUX,
    ),
    row(
        Exit.CORRUPT,
        "any proxy before it",
        {"DO": damaged_on_the_way},
        {"DO": lambda s: s.apply({BASE: s.env[BASE].replace("$front", "$address")})},
    ),
]


@pytest.mark.parametrize("case", IMAGES)
def test_advice_on_a_push_to_a_registry(
    case: Row, tmp_path: Path, registry: oci.Registry, front: FaultProxy, fence: dict
) -> None:
    repository, front.upstream = registry.repository(), registry.url
    secret = oci.docker_config(tmp_path / "docker", {"127.0.0.1": {"auth": oci.AUTH}})
    env = fence | {"KSERVE_OCI_DOCKER_CONFIG": secret, "KSERVE_OCI_INSECURE_REGISTRY": "true"}
    env["SSL_CERT_FILE"] = loopback().ca
    names = {"address": registry.address, "front": front.address, "name": repository.name}

    Push(tmp_path, repository.uri(), env, local_scene(tmp_path).put, names, front, repository).follow(case)


def still_being_written(scene: Scene) -> None:
    """The writer ends after the model has been checked, which is before its lock file is looked for."""
    scene.put(MODEL | {"notes.txt": b"half"})
    finish = Call(lambda _: write_tree(scene.tmp / "model", MODEL))
    scene.front.add(finish, lambda request: re.search("[0-9a-f]{64}", request.path))


def pointer_deleted_meanwhile(scene: Scene) -> None:
    scene.run().ok()
    scene.front.add(
        Call(lambda r: scene.store.delete(r.path.split("/", 2)[2])),
        lambda r: r.method == "GET" and is_pointer(r),
    )


BUCKETS = [
    row(CONFIG, "give a path with no version, `.` or `..`", {"SRC": "s3://$bucket/old/../m"}),
    row(CHANGED, "let whatever writes the model end, and push again", {"DO": still_being_written}, {}),
    row(CHANGED, "run again", {"DO": pointer_deleted_meanwhile}, {}),
]


@pytest.fixture
def to_bucket(tmp_path: Path, bucket: Bucket, front: FaultProxy, fence: dict) -> Push:
    front.upstream, env = bucket.minio.url, fence | bucket.env(front.url)
    return Push(
        tmp_path, "s3://$bucket/m", env, local_scene(tmp_path).put, {"bucket": bucket.name}, front, bucket
    )


@pytest.mark.parametrize("case", BUCKETS)
def test_advice_on_a_push_to_a_bucket(case: Row, to_bucket: Push) -> None:
    to_bucket.follow(case)


def test_the_release_that_lost_a_race_is_made_current(to_bucket: Push) -> None:
    scene, rival = to_bucket, []
    scene.apply({"FILES": MODEL, "$tmp/rival/notes.txt": "rival"})
    overtake = Call(lambda _: rival.append(scene.run("push $tmp/rival s3://$bucket/m")))
    scene.front.add(overtake, lambda request: request.method == "PUT")
    lost = scene.run().fails(Exit.BAD_DESTINATION, "to make it the current one all the same")
    rival[0].ok()

    scene.run("push {} {}".format(*re.search(r"same, push (\S+) to (\S+)\.$", lost.output).groups())).ok()

    assert published(scene.tmp / "dest") == MODEL
