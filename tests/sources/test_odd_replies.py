"""Whatever a service sends or a person types, the result is the right bytes or one of our errors."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings, strategies

from initializer.core.environment import Environment
from initializer.core.errors import InitializerError
from initializer.core.urls import Url
from initializer.sources import rest
from initializer.sources.git import lfs, pack
from initializer.sources.oci import image
from initializer.sources.oci.credentials import find_credential
from initializer.sources.oci.image import ImageReference, parse_reference
from tests.support import git_server, hubs, webhdfs
from tests.support.command import tree
from tests.support.kubeflow import KubeflowRegistry
from tests.support.mlflow_stand_in import MlflowStandIn
from tests.support.proxy import ALWAYS, FaultProxy, Rewrite
from tests.support.quick import quick
from tests.support.tunnel import Tunnel
from tests.support.wire import Reply, Request

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)

MODEL = {"notes.txt": b"text", "sub/weights.bin": b"weights"}
ODD_VALUES = strategies.sampled_from(
    [
        None,
        True,
        -1,
        2**70,
        1e400,
        "",
        ".",
        "..",
        "a/b",
        "\ud800",
        "\0",
        "http://[x",
        "x" * 5000,
        [],
        [[]],
        {},
    ]
)


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container in a JSON document, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def spoiled(document: Any, position: int, value: object) -> Any:
    holder = [document]
    every = list(places(holder))
    container, key = every[position % len(every)]
    container[key] = value
    return holder[0]


class Site(NamedTuple):
    front: FaultProxy
    uri: str
    env: dict[str, str]
    directory: Path

    def download(self, uri: str) -> dict[str, bytes] | None:
        """What a run with no retries publishes, or None after one of our errors."""
        with tempfile.TemporaryDirectory(dir=self.directory) as dest:
            result = quick(uri, Path(dest), self.env | {"STORAGE_RETRY_SECONDS": "0"})
            if not result.code:
                return tree(Path(dest))
            result.fails().left_unpublished(Path(dest))
        return None


def _hub(kind: type, scheme: str, variable: str) -> Callable[[FaultProxy, Path], tuple[str, dict[str, str]]]:
    def build(front: FaultProxy, _: Path) -> tuple[str, dict[str, str]]:
        front.upstream = hub = kind(token=None)
        hub.commit(MODEL)
        return f"{scheme}://{hubs.REPOSITORY}", {variable: front.url}

    return build


def _hdfs(front: FaultProxy, _: Path) -> tuple[str, dict[str, str]]:
    front.upstream = cluster = webhdfs.WebHdfs()
    cluster.write({f"/user/dr.who/m/1/{path}": content for path, content in MODEL.items()})
    config = {"type": "hdfs", "HDFS_NAMENODE": front.url, "HDFS_ROOTPATH": "m"}
    return "hdfs://#LATEST", {"STORAGE_CONFIG": json.dumps(config)}


def _git(front: FaultProxy, directory: Path) -> tuple[str, dict[str, str]]:
    front.upstream = server = git_server.GitServer(directory)
    server.commit(MODEL | {"sub/weights.bin": server.pointer(b"weights")})
    return f"{front.url}/model.git#", git_server.LOGIN


def _mlflow(front: FaultProxy, _: Path) -> tuple[str, dict[str, str]]:
    front.upstream = server = MlflowStandIn(signs_links=True)
    server.aliases["churn", "champion"] = server.register("churn", server.put("1/model", MODEL))
    return "models:/churn@champion", server.env(front.url)


def _kubeflow(front: FaultProxy, _: Path) -> tuple[str, dict[str, str]]:
    registry, store = KubeflowRegistry(), MlflowStandIn()
    front.upstream = lambda request: (registry if "/model_registry/" in request.path else store)(request)
    registry.register("iris", "v1", store.put("1/model", MODEL))
    return "model-registry://iris", store.env(front.url) | {"MODEL_REGISTRY_BASE_URL": front.address}


SITES = {
    "hf": _hub(hubs.HuggingFace, "hf", "HF_ENDPOINT"),
    "modelscope": _hub(hubs.ModelScope, "modelscope", "MODELSCOPE_ENDPOINT"),
    "hdfs": _hdfs,
    "git": _git,
    "mlflow": _mlflow,
    "kubeflow": _kubeflow,
}


@pytest.fixture(scope="module", params=SITES)
def site(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Site]:
    directory = tmp_path_factory.mktemp("site")
    # A spoiled address must not send the test to another host.
    with FaultProxy() as front, Tunnel() as fence:
        uri, env = SITES[request.param](front, directory)
        site = Site(front, uri, env | fence.env(), directory)
        assert site.download(uri) == MODEL
        yield site


@settings(seeded, max_examples=30)
@given(skip=strategies.integers(0, 5), position=strategies.integers(0, 60), value=ODD_VALUES)
def test_one_spoiled_value_in_any_reply(site: Site, skip: int, position: int, value: object) -> None:
    def spoil(_: Request, reply: Reply) -> None:
        if "json" in reply.headers.get("content-type", ""):
            reply.body = json.dumps(spoiled(json.loads(reply.body), position, value)).encode()
        elif "x-git" in reply.headers.get("content-type", ""):
            reply.body = reply.body[: position * 3] + ascii(value).encode() + reply.body[position * 3 + 4 :]

    rule = site.front.add(Rewrite(spoil), skip=skip, times=ALWAYS if position % 2 else 1)
    try:
        files = site.download(site.uri)
    finally:
        site.front.remove(rule)

    # Nothing shows that a listing has lost or misnamed a file. A misnamed one must be a missing one, whole.
    missing = [content for path, content in MODEL.items() if path not in (files or {})]
    for path, content in (files or {}).items():
        if path in MODEL:
            assert content == MODEL[path]
        else:
            assert content in missing
            missing.remove(content)


# Most tails name nothing, and the pauses between the listings that confirm that would take 2 s for each.
@pytest.mark.usefixtures("prompt_not_found")
@settings(seeded, max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(tail=strategies.text("a1/:@#?%. '\\\udcff\n", max_size=6))
def test_anything_typed_after_the_uri(site: Site, tail: str) -> None:
    assert site.download(site.uri + tail) in (MODEL, None)


@seeded
@given(position=strategies.integers(0, 40), value=ODD_VALUES)
def test_one_spoiled_value_in_an_image_manifest(position: int, value: object) -> None:
    notes = {"org.cncf.model.filepath": "a", "org.cncf.model.file.metadata+json": '{"mode": 493}'}
    part = {"mediaType": "raw", "digest": f"sha256:{'0' * 64}", "size": 1, "annotations": notes}
    index = [{"digest": part["digest"], "platform": {"os": "linux", "architecture": "amd64"}}]
    document = spoiled({"layers": [part], "config": {"size": 2}, "manifests": index}, position, value)

    with contextlib.suppress(InitializerError):
        manifest = rest.parsed(image.ImageManifest, document, "it", "")
        assert [entry.size for entry in image.entries(manifest, "it")] == [1]
        assert image.choose_platform(manifest.manifests or [], "it") == f"sha256:{'0' * 64}"


@seeded
@given(position=strategies.integers(0, 10), value=ODD_VALUES)
def test_a_spoiled_docker_config_is_never_fatal(
    position: int, value: object, tmp_path_factory: pytest.TempPathFactory
) -> None:
    path = tmp_path_factory.getbasetemp() / "docker.json"
    login = {"username": "u", "password": "p", "auth": "dTpw", "identitytoken": ""}
    path.write_text(json.dumps(spoiled({"auths": {"r.io": login}, "credsStore": "x"}, position, value)))

    found = find_credential(
        Environment({"KSERVE_OCI_DOCKER_CONFIG": str(path)}), ImageReference("r.io", "m", "1")
    )

    assert found.headers in ({}, {"Authorization": "Basic dTpw"})


@seeded
@given(strategies.text("ab1.:/@_-[]", max_size=24))
def test_a_reference_that_parses_reads_the_same_when_written_out(text: str) -> None:
    try:
        reference = parse_reference(Url(f"oci://{text}"))
    except InitializerError as error:
        assert error.exit_code == 2
    else:
        assert (
            parse_reference(Url(f"oci://{reference.host}/{reference.repository}:{reference.target}"))
            == reference
        )


@seeded
@given(
    size=strategies.integers(0, 10**17), at=strategies.integers(0, 140), junk=strategies.binary(max_size=3)
)
def test_a_damaged_lfs_pointer_never_yields_another_digest(size: int, at: int, junk: bytes) -> None:
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize {size}\n".encode()
    assert lfs.parse_pointer(pointer, "w") == ("ab" * 32, size)

    with contextlib.suppress(InitializerError):
        found = lfs.parse_pointer(pointer[:at] + junk + pointer[at:], "w")
        assert found is None or found.sha256 == "ab" * 32


@seeded
@given(
    strategies.lists(
        strategies.sampled_from(
            [
                b"[lfs]",
                b"[include]",
                b"path = /etc/passwd",
                b"url = http://h/x",
                b"url",
                b'"',
                b"\\",
                b"[",
                b"\xff",
                b"\n",
            ]
        )
    )
)
def test_any_lfsconfig_gives_an_http_address_or_none(pieces: list[bytes]) -> None:
    server = lfs.configured_server(b"\n".join(pieces))

    assert server is None or server.scheme == "http"


BASE = bytes(range(256))
# A delta's instruction: bytes to insert, or the start and the size of a piece of the base to copy.
INSTRUCTIONS = strategies.binary(min_size=1, max_size=9) | strategies.tuples(
    strategies.integers(0, 240), strategies.integers(1, 15)
)


def from_base(start: int, size: int) -> Iterator[bytes]:
    yield BASE[start : start + size]


@seeded
@given(strategies.lists(INSTRUCTIONS, max_size=8))
def test_a_delta_yields_the_bytes_that_it_describes(instructions: list[bytes | tuple[int, int]]) -> None:
    expected = delta = b""
    for one in instructions:
        expected += one if isinstance(one, bytes) else BASE[one[0] : sum(one)]
        delta += bytes([len(one), *one] if isinstance(one, bytes) else [0x91, *one])
    delta = b"\x80\x02" + bytes([len(expected)]) + delta

    # One byte at a time, so that every field is split between blocks.
    size, blocks = pack.apply_delta((bytes([byte]) for byte in delta), from_base)

    assert (size, b"".join(blocks)) == (len(expected), expected)


@seeded
@given(strategies.binary(max_size=12))
def test_a_delta_yields_exactly_the_size_that_it_states(delta: bytes) -> None:
    with contextlib.suppress(InitializerError):
        size, blocks = pack.apply_delta(iter([delta]), lambda _, size: iter([bytes(size)]))
        assert sum(map(len, blocks)) == size
