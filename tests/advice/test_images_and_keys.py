"""Advice about OCI registries and encrypted models works when it is followed."""

import base64
import json
import re
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, local_scene, no_faults, row
from tests.pipeline.test_decryption import RAW, encrypt
from tests.support import registry as oci
from tests.support.certificates import loopback
from tests.support.command import Exit
from tests.support.proxy import Fault, FaultProxy, Reply, Request, Rewrite, Status
from tests.support.samples import noise

CONFIG, MISSING, DENIED, CORRUPT = Exit.BAD_CONFIG, Exit.NOT_FOUND, Exit.DENIED, Exit.CORRUPT
PULL_SECRET, INSECURE = "KSERVE_OCI_DOCKER_CONFIG", "KSERVE_OCI_INSECURE_REGISTRY"
WEIGHTS = "application/vnd.cncf.model.weight.v1.raw"


def logins(host: str = "$address", auth: str = oci.AUTH) -> dict:
    return {"$tmp/docker": json.dumps({"auths": {host: {"auth": auth}}})}


def pushed(layer) -> dict:
    return {"DO": lambda scene: scene.store.push(layer(scene.store))}


def for_platform(name: str) -> dict:
    return {"DO": lambda scene: scene.store.index({name: scene.store.model_pack(MODEL)})}


def nested(scene: Scene) -> None:
    child = scene.store.model_pack(MODEL)
    scene.names["digest"] = child["digest"]
    for _ in range(5):
        child = scene.store.index({f"linux/{oci.ARCHITECTURE}": child})


def through(what: Fault) -> dict:
    """Name a proxy that does this to manifests, in place of the registry."""
    return (
        fault(what, lambda request: "/manifests/" in request.path)
        | {"SRC": "oci://$front/$name:v1"}
        | logins("127.0.0.1")
    )


def in_schema_1(scene: Scene) -> None:
    """Registries no longer take that form, so the proxy shows the present manifest in it."""
    digest = scene.store.model_pack({"old.bin": b"1"})["digest"]

    def relabel(_: Request, reply: Reply) -> None:
        if reply.headers.get("docker-content-digest") == digest:
            reply.headers["content-type"] = "application/vnd.docker.distribution.manifest.v1+prettyjws"

    scene.apply(through(Rewrite(relabel)))


def indent(_: Request, reply: Reply) -> None:
    reply.body = reply.body.replace(b", ", b",\n  ")


def token_service_at(realm: str) -> dict:
    def configure(scene: Scene) -> None:
        def rename(_: Request, reply: Reply) -> None:
            if challenge := reply.headers.get("www-authenticate"):
                reply.headers["www-authenticate"] = re.sub(
                    '(?<=realm=")[^"]*', scene.filled(realm), challenge
                )

        no_faults(scene)
        scene.apply(fault(Rewrite(rename)))
        scene.apply(fault(Status(200, body=b"{}"), lambda request: request.path == "/health"))

    return {"DO": configure, "SRC": "oci://$tls_front/$name:v1", INSECURE: None} | logins("localhost")


DIRECT = {"SRC": "oci://$address/$name:v1"}
IMAGES = [
    row(CONFIG, "with the repository in lower case", {"SRC": "oci://$address/Team/Model:v1"}),
    row(CONFIG, "write it as oci://$address/$name:v1.", {"SRC": "docker://$address/$name:v1"}),
    row(MISSING, "check the repository and the tag", {"SRC": "oci://$address/$name:v2"}),
    row(CONFIG, f"set {INSECURE}=true", {INSECURE: None}),
    row(DENIED, f"give a pull secret in {PULL_SECRET}", {PULL_SECRET: None}),
    row(DENIED, "add $address to $tmp/docker", logins("other.example.com"), logins()),
    row(DENIED, "repair $tmp/docker", {"$tmp/docker": "{,}"}, logins()),
    row(DENIED, "is current and may pull it", logins(auth="dTpvbGQ="), logins()),
    row(CONFIG, "use a whole sha256:", {"SRC": "oci://$address/$name@sha256:ab12"}),
    row(
        CONFIG,
        "push it unencrypted",
        pushed(lambda repository: repository.blob(b"1", f"{oci.TAR_LAYER}+encrypted")),
    ),
    row(MISSING, "push one for", for_platform("windows/s390x"), for_platform(f"linux/{oci.ARCHITECTURE}")),
    row(MISSING, "with the annotation", pushed(lambda repository: repository.blob(b"1", WEIGHTS))),
    row(MISSING, "pack the model again", pushed(lambda repository: repository.layer({"app/w.bin": b"1"}))),
    row(
        MISSING,
        "push an image with the model under /models",
        {"DO": lambda s: s.store.push()},
        pushed(lambda repository: repository.layer({f"models/{path}": data for path, data in MODEL.items()})),
    ),
    row(
        CONFIG,
        "name the model's own manifest by digest",
        {"DO": nested},
        {"SRC": "oci://$address/$name@$digest"},
    ),
    row(Exit.UNAVAILABLE, "check that the host is a registry", through(Status(200, body=b"<html>")), DIRECT),
    row(CORRUPT, "any proxy before it", through(Rewrite(indent)), DIRECT),
    row(CONFIG, "push it again with a current tool", {"DO": in_schema_1}, {"FILES": MODEL}),
    row(DENIED, "give its token service TLS", token_service_at("$plain_tokens"), token_service_at("$tokens")),
    row(DENIED, f"set {INSECURE}=true", token_service_at("$plain_tokens"), {INSECURE: "true"}),
    row(
        CONFIG,
        "check the registry's authentication settings",
        token_service_at("https://$tls_front/health"),
        token_service_at("$tokens"),
    ),
]


@pytest.mark.parametrize("case", IMAGES)
def test_advice_on_an_image(
    case: Row, tmp_path: Path, registry: oci.Registry, front: FaultProxy, fence: dict
) -> None:
    repository, front.upstream = registry.repository(), registry.url
    env = fence | {PULL_SECRET: "$tmp/docker", INSECURE: "true", "SSL_CERT_FILE": loopback().ca}
    names = {"address": registry.address, "name": repository.name}
    names |= {"front": front.address, "tls_front": front.tls_url.removeprefix("https://")}
    names |= {"tokens": f"{registry.tokens.tls_url}/token", "plain_tokens": f"{registry.tokens.url}/token"}
    scene = Scene(tmp_path, repository.uri(), env, repository.model_pack, names, front, repository)
    scene.apply(logins())

    scene.follow(case)


RESOURCE = "CONFIDENTIAL_RESOURCE_ID"
PLAIN = {"w.bin": b"weights"}
SEALED = encrypt(b"weights")


def stored(content: bytes) -> dict:
    return {"FILES": {"w.bin.jwe": content}}


def key_service(request: Request) -> Reply:
    key = {"model": RAW, "other": noise(32, "other")}.get(request.path.rpartition("/")[2])
    return Reply(200, {}, key) if key else Reply(404)


UNKNOWN_CIPHER = base64.urlsafe_b64encode(b'{"alg":"A256KW","enc":"XC20P"}')
WHOLE = stored(SEALED)
KEYS = [
    row(
        CONFIG,
        f"set it and {RESOURCE}",
        WHOLE | {"CONFIDENTIAL_ENABLED": None},
        {"CONFIDENTIAL_ENABLED": "true"},
    ),
    row(CONFIG, "kbs:///REPOSITORY/TYPE/TAG", WHOLE | {RESOURCE: "model"}, {RESOURCE: "kbs:///a/key/model"}),
    row(
        CONFIG, f"check {RESOURCE}", WHOLE | {RESOURCE: "kbs:///a/key/none"}, {RESOURCE: "kbs:///a/key/model"}
    ),
    row(
        DENIED,
        "the key that it was encrypted with",
        WHOLE | {RESOURCE: "kbs:///a/key/other"},
        {RESOURCE: "kbs:///a/key/model"},
    ),
    row(
        Exit.UNAVAILABLE,
        "check CDH_ADDR",
        WHOLE | fault(Status(500), lambda r: not r.secure),
        {"CDH_ADDR": "$tls_url"},
    ),
    row(CORRUPT, "encrypt and upload it again", stored(SEALED[:-30]), WHOLE),
    row(CORRUPT, "encrypt and upload it again", stored(SEALED[:-22] + b"A" * 22), WHOLE),
    row(
        CONFIG,
        "alg=A256KW and enc=A256GCM",
        stored(UNKNOWN_CIPHER + SEALED[SEALED.index(b".") :]),
        WHOLE,
    ),
    row(
        Exit.UNSAFE_CONTENT,
        "raise STORAGE_MAX_UNPACKED_SIZE",
        stored(encrypt(b"weights", zip="DEF")) | {"STORAGE_MAX_UNPACKED_SIZE": 3},
        {"STORAGE_MAX_UNPACKED_SIZE": 7},
    ),
    row(CORRUPT, "encrypt the model only once", stored(encrypt(SEALED)), WHOLE),
]


@pytest.mark.parametrize("case", KEYS)
def test_advice_on_an_encrypted_model(case: Row, tmp_path: Path, front: FaultProxy, fence: dict) -> None:
    front.upstream, scene = key_service, local_scene(tmp_path)
    scene.front, scene.model, scene.names = front, PLAIN, {"tls_url": front.tls_url}
    scene.env = fence | {"CONFIDENTIAL_ENABLED": "true", RESOURCE: "kbs:///a/key/model", "CDH_ADDR": "$url"}
    scene.env["SSL_CERT_FILE"] = loopback().ca

    scene.follow(case)
