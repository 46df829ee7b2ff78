"""What oci:// makes of images and artifacts in a real registry."""

import json
import os
import tarfile
from pathlib import Path

import pytest

from tests.support import certificates
from tests.support.command import Exit, manifest, manifest_files, run, tree, write_tree
from tests.support.peak import peak_memory
from tests.support.proxy import ALWAYS, FaultProxy, Rewrite
from tests.support.registry import ARCHITECTURE, PASSWORD, TAR_LAYER, USER, Registry, Repository
from tests.support.samples import MIB, noise, tar_member, tar_of
from tests.support.tools import call, conda
from tests.support.wire import Reply, Request

ENV = {"KSERVE_OCI_INSECURE_REGISTRY": "true", "SSL_CERT_FILE": certificates.loopback().ca}
HERE = f"linux/{ARCHITECTURE}"


@pytest.fixture
def repository(registry: Registry) -> Repository:
    return registry.repository("public")


@pytest.mark.parametrize("compression", ["gzip", "", "zstd"], ids=["case-27", "uncompressed", "case-28-zstd"])
def test_a_modelcar_is_pulled_anonymously(compression: str, repository: Repository, dest: Path) -> None:
    image = repository.push(
        repository.layer({"models/model.joblib": b"model", "etc/passwd": b""}, compression)
    )

    run(repository.uri(), dest, env=ENV).ok()

    assert tree(dest) == {"model.joblib": b"model"}
    assert manifest(dest)["sources"][0]["revision"] == image["digest"]
    assert manifest_files(dest)["model.joblib"]["verified_by"] == "sha256"


def test_an_image_without_models_fails(repository: Repository, dest: Path) -> None:
    repository.push(repository.layer({"opt/model.joblib": b"model", "models-old/a": b""}))

    run(repository.uri(), dest, env=ENV).fails(Exit.NOT_FOUND, "models").left_unpublished(dest)


def test_an_index_without_this_platform_fails(repository: Repository, dest: Path) -> None:
    image = repository.push(repository.layer({"models/a": b""}))
    repository.index({"linux/s390x": image, f"windows/{ARCHITECTURE}": image})

    run(repository.uri(), dest, env=ENV).fails(Exit.NOT_FOUND, HERE, "linux/s390x", image["digest"])


@pytest.mark.parametrize("platform", [HERE, ""], ids=["this-platform", "any-platform"])
def test_an_index_gives_the_manifest_for_this_machine(
    platform: str, repository: Repository, dest: Path
) -> None:
    other, ours = (repository.push(repository.layer({"models/for": name})) for name in (b"other", b"ours"))
    repository.index({"unknown/unknown": other, "linux/s390x": other, platform: ours})

    run(repository.uri().replace("oci:", "oci+fetch:"), dest, env=ENV).ok()

    assert tree(dest) == {"for": b"ours"}
    assert manifest(dest)["sources"][0]["revision"] == ours["digest"]


def test_layers_apply_in_order_with_whiteouts(repository: Repository, dest: Path) -> None:
    base = {
        "bin/sh": tar_member(tarfile.SYMTYPE, "/bin/busybox"),
        "dev/null": tar_member(tarfile.CHRTYPE),
        "models/large": noise(3 * MIB),
        **dict.fromkeys(["models/replaced", "models/deleted", "models/folder/a", "models/cleared/old"], b"1"),
    }
    second = {
        "./models/replaced": b"2",
        "./models/.wh.deleted": b"",
        "./models/.wh.folder": b"",
        "./models/.wh.large": b"",
        "./models/cleared/-early": b"2",
        "./models/cleared/.wh..wh..opq": b"",
        "./models/cleared/late": b"2",
    }
    repeated = repository.layer({"models/twice": b"repeated"})
    layers = [repository.layer(base), repeated, repository.layer(second, "zstd")]
    repository.push(*layers, repository.layer({"models/twice": b"between"}), repeated)

    run(repository.uri(), dest, env=ENV).ok()

    assert tree(dest) == {
        "replaced": b"2",
        "cleared/-early": b"2",
        "cleared/late": b"2",
        "twice": b"repeated",
    }


def test_docker_media_types_and_titled_layers_are_an_image(repository: Repository, dest: Path) -> None:
    content = tar_of({"models/model.onnx": b"model"}, "gz")
    title = {"org.opencontainers.image.title": "model.onnx"}
    layer = repository.blob(content, "application/vnd.docker.image.rootfs.diff.tar.gzip", title)
    kind = "application/vnd.docker.distribution.manifest.v2+json"
    repository.push(layer, tag="latest", config="application/vnd.docker.container.image.v1+json", kind=kind)

    run(repository.uri(""), dest, env=ENV).ok()

    assert tree(dest) == {"model.onnx": b"model"}


@pytest.mark.parametrize("vendor", ["cncf", "cnai"])
def test_a_model_pack_of_raw_and_tar_layers(vendor: str, repository: Repository, dest: Path) -> None:
    kind, name = f"application/vnd.{vendor}.model", f"org.{vendor}.model.filepath"
    script = {name: "run.sh", f"org.{vendor}.model.file.metadata+json": json.dumps({"mode": 0o755})}
    repository.push(
        repository.blob(b"same", f"{kind}.weight.v1.raw", {name: "weights/a.bin"}),
        repository.blob(b"same", f"{kind}.code.v1.raw", script),
        repository.layer({"docs/README": b"doc"}, "zstd", f"{kind}.doc.v1.tar")
        | {"annotations": {name: "docs"}},
        repository.layer({"params.txt": b"params"}, "", f"{kind}.weight.config.v1.tar"),
        config=f"{kind}.config.v1+json",
    )

    run(repository.uri(), dest, env=ENV).ok()

    assert tree(dest) == {
        "weights/a.bin": b"same",
        "run.sh": b"same",
        "docs/README": b"doc",
        "params.txt": b"params",
    }
    assert [os.access(dest / path, os.X_OK) for path in ("run.sh", "weights/a.bin")] == [True, False]


def test_weights_without_a_name_are_not_skipped(repository: Repository, dest: Path) -> None:
    kind = "application/vnd.cncf.model"
    repository.push(
        repository.blob(b"doc", f"{kind}.doc.v1.raw", {"org.cncf.model.filepath": "README"}),
        repository.blob(b"weights", f"{kind}.weight.v1.raw", {}),
        config=f"{kind}.config.v1+json",
    )

    run(repository.uri(), dest, env=ENV).fails(Exit.NOT_FOUND, "layer 2", "no file name").left_unpublished(
        dest
    )


def test_files_and_folders_pushed_by_the_real_oras(
    repository: Repository, dest: Path, tmp_path: Path
) -> None:
    files = {"weights.bin": b"not a tar", "empty": b"", "sub/one.txt": b"1", "folder/deep/two.txt": b"2"}
    source = write_tree(tmp_path / "source", files)
    options = ["--plain-http", "--ca-file", certificates.loopback().ca, "-u", USER, "-p", PASSWORD]
    names = ["weights.bin", "empty", "sub/one.txt", "folder"]
    call(conda("oras=1.2.3") / "bin/oras", "push", *options, repository.uri()[6:], *names, cwd=source)

    run(repository.uri(), dest, env=ENV).ok()

    assert tree(dest) == files


@pytest.mark.parametrize(
    ("kind", "title", "code", "phrase"),
    [
        (TAR_LAYER, "../escape", Exit.UNSAFE_CONTENT, "../escape"),
        (f"{TAR_LAYER}+gzip+encrypted", "", Exit.BAD_CONFIG, "encrypted"),
        ("application/vnd.example.blob", "", Exit.NOT_FOUND, "application/vnd.example.blob"),
    ],
)
def test_a_layer_that_cannot_land_fails(
    kind: str, title: str, code: Exit, phrase: str, repository: Repository, dest: Path
) -> None:
    layer = repository.blob(b"content", kind, {"org.opencontainers.image.title": title})
    repository.push(layer, config="application/vnd.unknown.config.v1+json")

    run(repository.uri(), dest, env=ENV).fails(code, phrase).left_unpublished(dest)

    assert not (dest.parent / "escape").exists()


@pytest.mark.parametrize("named_by", ["tag", "digest", "index"])
def test_an_altered_manifest_is_refused(named_by: str, repository: Repository, dest: Path) -> None:
    good, other = (repository.layer({"models/a": content}) for content in (b"good", b"evil"))
    image = repository.push(good)
    if named_by == "index":
        repository.index({HERE: image})

    def swap_the_layer(_: Request, reply: Reply) -> None:
        reply.body = reply.body.replace(good["digest"].encode(), other["digest"].encode())
        if named_by != "tag":
            reply.headers.pop("docker-content-digest", None)

    with FaultProxy(repository.registry.url) as proxy:
        proxy.add(Rewrite(swap_the_layer), times=ALWAYS)
        uri = repository.uri(f"@{image['digest']}" if named_by == "digest" else ":v1", proxy.address)

        run(uri, dest, env=ENV).fails(Exit.CORRUPT, image["digest"]).left_unpublished(dest)


def test_a_digest_and_a_lock_outlast_the_tag(repository: Repository, dest: Path, tmp_path: Path) -> None:
    image = repository.push(repository.layer({"models/a": b"old"}))
    run("lock", repository.uri(), "--output", tmp_path / "lock", env=ENV).ok()
    repository.push(repository.layer({"models/a": b"new"}))

    run(repository.uri(f":v1@{image['digest']}"), tmp_path / "by-digest", env=ENV).ok()
    run(repository.uri(), dest, "--lock", tmp_path / "lock", env=ENV).ok()

    assert tree(dest) == tree(tmp_path / "by-digest") == {"a": b"old"}


def test_a_missing_blob_is_named(repository: Repository, dest: Path) -> None:
    layer = repository.layer({"models/a": b"1"})
    repository.push(layer)
    repository.call("DELETE", f"/v2/{repository.name}/blobs/{layer['digest']}")

    run(repository.uri(), dest, env=ENV).fails(Exit.NOT_FOUND, layer["digest"]).left_unpublished(dest)


def test_a_layer_larger_than_memory_is_streamed(repository: Repository, dest: Path) -> None:
    repository.push(repository.layer({"models/weights": bytes(150 * MIB)}, "zstd"))

    assert peak_memory(repository.uri(), dest, env=ENV) < 100 * MIB
    assert (dest / "weights").stat().st_size == 150 * MIB
