"""Advice in the webhook's refusal of a pod works when it is followed."""

from pathlib import Path

import pytest

from tests.admission.admitting import DIGEST, MODELS, Node, Refused, admit, claim, mount
from tests.admission.test_checks import CHECK, no_model, own_initializer, served, with_later
from tests.advice.scenes import MODEL
from tests.cluster import stock
from tests.cluster.stock import annotated
from tests.policy.signature.keys import make_identity
from tests.support.command import tree, write_tree
from tests.support.warm import forked

URI = {"uri": "s3://models/chat"}
OURS, ADAPTER, IMAGE = "storage-initializer", "/mnt/lora/a", "r.example/iris:1"
NO_PICKLES, ONLY_S3 = {"pickles": "none"}, {"allow_sources": "s3://"}


def pod(annotations: dict[str, str | None]) -> dict:
    given = {f"storage-initializer/{name}": value for name, value in (URI | annotations).items() if value}
    metadata = {"name": "chat", "namespace": "models", "labels": {}, "annotations": given}
    made = {"metadata": metadata, "spec": {"containers": [{"name": "server", "image": "acme/server"}]}}
    mount(made, "/config", "config", {"configMap": {"name": "config"}})
    return mount(made, "/scratch", "scratch", {"emptyDir": {}})


@pytest.mark.parametrize(
    ("advice", "broken", "followed"),
    [
        ("write it as in s3://models/chat", {"uri": "models chat"}, URI),
        ("write it as pvc://CLAIM/PATH", {"uri": "pvc:///chat"}, {"uri": "pvc://models/chat"}),
        ("give a name from the pod's `volumes`", {"volume": "disk"}, {"volume": "scratch"}),
        ("to an emptyDir", {"volume": "config"}, {"volume": "scratch"}),
        ("give the name alone", {"secret": "models/s3"}, {"secret": "s3"}),
        ("set it to one of server", {"container": "main"}, {"container": "server"}),
        (
            "name it storage-initializer/expect-digest",
            {"expected-digest": "0" * 64},
            {"expect-digest": "0" * 64},
        ),
    ],
)
def test_advice_on_an_annotation(advice: str, broken: dict, followed: dict) -> None:
    with pytest.raises(Refused) as refused:
        admit(pod(broken))

    assert advice in str(refused.value)
    assert admit(pod(followed)).names == ["storage-initializer"]


def test_advice_on_a_volume_that_is_in_the_way() -> None:
    with pytest.raises(Refused, match="set storage-initializer/volume to disk"):
        admit(mount(pod({}), MODELS, "disk", claim("disk")))

    assert admit(mount(pod({"volume": "disk"}), MODELS, "disk", claim("disk"))).names == [
        "storage-initializer"
    ]


def fix_in_refusal(refused: dict, **settings: str) -> str:
    with pytest.raises(Refused) as refusal:
        admit(refused, **settings)
    return str(refusal.value).partition(" Fix: ")[2]


def without(container: str, made: dict) -> dict:
    made["spec"]["initContainers"] = [c for c in made["spec"]["initContainers"] if c["name"] != container]
    return made


def sidecar() -> dict:
    return own_initializer(restartPolicy="Always")


def script() -> dict:
    return own_initializer(command=["sh", "-c", "fetch"])


def converted() -> dict:
    return with_later(stock.llm(stock.URI))


def with_memory(limit: str) -> dict:
    return stock.kserve(stock.sklearnserver() | {"resources": {"limits": {"memory": limit}}}, stock.URI)


# The advice, the webhook's settings, the pod before and after, and the init containers that it then has.
PODS = [
    ("remove the annotation", {}, annotated(served(stock.URI), **URI), served(stock.URI), [OURS]),
    ("or the other source", {}, annotated(served(stock.URI), **URI), annotated(no_model(), **URI), [OURS]),
    ("by a storageUri", NO_PICKLES, no_model(), served(stock.URI), [OURS]),
    ("or storage-initializer/uri", NO_PICKLES, no_model(), annotated(no_model(), **URI), [OURS]),
    ("remove that container, and", ONLY_S3, script(), annotated(without(OURS, script()), **URI), [OURS]),
    ("remove that container", ONLY_S3, converted(), without("convert", converted()), [OURS]),
    ("remove that mount", ONLY_S3, mount(no_model(), MODELS, "a", {"nfs": {}}), served(stock.URI), [OURS]),
    ("use oci+native://", NO_PICKLES, served(f"oci://{IMAGE}"), served(f"oci+native://{IMAGE}"), [CHECK]),
    ("or oci+fetch://", NO_PICKLES, served(f"oci://{IMAGE}"), served(f"oci+fetch://{IMAGE}"), [OURS]),
    ("make it an ordinary init container", NO_PICKLES, sidecar(), own_initializer(), [OURS, CHECK]),
    (
        "and set storage-initializer/watch to true",
        NO_PICKLES,
        sidecar(),
        annotated(without(OURS, sidecar()), **URI, watch="true"),
        [OURS, f"{OURS}-watch"],
    ),
    ("as in 500m or 2Gi", {"server_limits": "true"}, with_memory("2 GB"), with_memory("2Gi"), [OURS]),
]


@pytest.mark.parametrize(
    ("advice", "settings", "broken", "followed", "names"), PODS, ids=[p[0] for p in PODS]
)
def test_advice_on_a_pod(advice: str, settings: dict, broken: dict, followed: dict, names: list) -> None:
    assert advice in fix_in_refusal(broken, **settings)
    assert admit(followed, **settings).names == names


@pytest.fixture
def node(tmp_path: Path, bucket) -> Node:
    return Node(tmp_path, bucket.env())


def two_models(adapter: str) -> dict:
    """A pod whose model is on a claim, and whose adapter is downloaded."""
    return mount(stock.kserve({"image": "acme/server"}, {ADAPTER: adapter}), MODELS, "base", claim("base"))


def test_advice_to_sign_each_of_two_models(node, bucket, model_signer, tmp_path: Path) -> None:
    fix = fix_in_refusal(annotated(two_models(bucket.uri("adapter")), expect_digest=DIGEST))
    assert "replace it with a signature key, and sign each model" in fix

    author = make_identity(tmp_path)
    admitted = admit(annotated(two_models(bucket.uri("adapter")), signature_key=author.public.read_text()))
    model_signer.with_key(write_tree(node.folder(admitted), MODEL), author)
    model_signer.with_key(adapter := write_tree(tmp_path / "adapter", {"a.txt": b"a"}), author)
    bucket.put(tree(adapter), "adapter")

    assert admitted.names == [OURS, CHECK]
    for index in (0, 1):
        node.run(admitted, index).ok("signature verified")


def test_advice_to_download_both_of_two_models(node, bucket, tmp_path: Path) -> None:
    fix = fix_in_refusal(annotated(two_models(bucket.uri("adapter")), expect_digest=DIGEST))
    assert "by URIs that are downloaded, and pin them with one lock file" in fix

    bucket.put({"base/a.txt": b"base", "adapter/a.txt": b"adapter"})
    uris, lock = {MODELS: bucket.uri("base"), ADAPTER: bucket.uri("adapter")}, bucket.uri("lock.json")
    forked("lock", *uris.values(), "-o", lock, env=bucket.env()).ok()
    admitted = admit(annotated(stock.kserve({"image": "acme/server"}, uris), lock=lock))

    node.run(admitted).ok()
    assert tree(node.folder(admitted, "/mnt") / "lora/a") == {"a.txt": b"adapter"}
