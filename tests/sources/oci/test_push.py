"""What push makes of a model in a real registry. tests/commands/push has the kills of all targets."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import certificates, debian, tools
from tests.support.command import Exit, manifest, run, tree, write_tree
from tests.support.peak import peak_memory
from tests.support.proxy import Call, FaultProxy, Status
from tests.support.registry import AUTH, IMAGE_CONFIG, PASSWORD, docker_config
from tests.support.samples import MIB, noise

ANONYMOUS = {"KSERVE_OCI_INSECURE_REGISTRY": "true", "SSL_CERT_FILE": certificates.loopback().ca}
FIRST = {"config.txt": b"layers=2\n", "sub/é weights.dat": noise(300_000), "sub/empty": b""}
SECOND = FIRST | {"config.txt": b"layers=3\n"}


class Name:
    """A tag in a new private repository, behind a proxy."""

    def __init__(self, registry, proxy, directory):
        self.repository, self.proxy, self.directory = registry.repository(), proxy, directory
        self.uri = self.repository.uri(":prod", proxy.address)
        config = docker_config(directory / "docker.json", {proxy.address: {"auth": AUTH}})
        self.env = ANONYMOUS | {"KSERVE_OCI_DOCKER_CONFIG": config}

    def export(self, files):
        return write_tree(self.directory / f"export-{hash(tuple(files.items()))}", files)

    def push(self, source, *options):
        source = self.export(source) if isinstance(source, dict) else source
        return run("push", source, self.uri, "--json", *options, env=self.env)

    def fetch(self, uri=None):
        run(uri or self.uri, self.directory / "pod", env=self.env).ok()
        return tree(self.directory / "pod")


@pytest.fixture
def name(registry, tmp_path):
    with FaultProxy(registry.url) as proxy:
        yield Name(registry, proxy, tmp_path)


def uploaded(proxy):
    return sum(len(request.body) for request in proxy.requests if "/blobs/uploads/" in request.path)


def test_a_model_is_pushed_updated_listed_and_rolled_back(name):
    first = name.push(FIRST).ok().json()
    assert name.fetch() == FIRST
    assert manifest(name.directory / "pod")["sources"][0]["source_digest"] == first["source_digest"]

    name.proxy.requests.clear()
    second = name.push(SECOND).ok().json()
    assert uploaded(name.proxy) < 10_000
    assert (name.fetch(), name.fetch(first["uri"])) == (SECOND, FIRST)

    name.proxy.requests.clear()
    assert name.push(first["uri"]).ok().json()["uri"] == first["uri"]
    assert [request.path for request in name.proxy.requests if request.method == "POST"] == []
    assert name.fetch() == FIRST

    listed = run("releases", name.uri, "--json", env=name.env).ok().stdout
    assert PASSWORD not in listed
    releases = json.loads(listed)
    size = sum(map(len, FIRST.values()))
    assert {(one["uri"], one["size"], one["current"]) for one in releases} == {
        (first["uri"], size, True),
        (second["uri"], size, False),
    }


def test_the_image_follows_from_the_files_alone(name):
    """The digest is that of the first release of this format. Old images are found again only if it holds."""
    export = write_tree(name.directory / "export", {"a.txt": b"a", "bin/run": b"b"})
    (export / "bin/run").chmod(0o700)
    (export / "1").mkdir()

    pushed = name.push(export).ok().json()

    assert pushed["uri"].endswith("@sha256:956f39b520d7d554b36915c13829d9936009711ad7049cb93c2ee52feaac6687")
    assert any(b"models/1/\0" in request.body for request in name.proxy.requests)
    name.fetch()
    assert (name.directory / "pod/bin/run").stat().st_mode & 0o111


def test_many_files_share_layers(name):
    files = {f"vocabulary/{number}.txt": b"%d" % number for number in range(130)}

    name.push(files).ok()

    assert name.fetch() == files
    layers = [request for request in name.proxy.requests if b"ustar" in request.body]
    assert 50 < len(layers) <= 100


def test_a_base_image_lies_under_the_model_and_adds_nothing_to_it(name, registry):
    base = registry.repository("public")
    layer = base.layer({"bin/sh": b"shell", "models/old.bin": b"old"}, "")
    config = {"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": [layer["digest"]]}}
    described = base.blob(json.dumps(config | {"config": {"Env": ["PATH=/bin"]}}).encode(), IMAGE_CONFIG)
    kind = "application/vnd.oci.image.manifest.v1+json"
    base.index(
        {"linux/amd64": base.manifest({"mediaType": kind, "config": described, "layers": [layer]}, "a")}
    )

    name.push(FIRST, "--base-image", base.uri().removeprefix("oci://")).ok()

    sent = b"".join(request.body for request in name.proxy.requests)
    assert b"bin/sh" in sent
    assert b"PATH=/bin" in sent
    assert name.fetch() == FIRST


def test_what_cannot_be_pushed_leaves_the_tag_alone(name):
    name.repository.push(name.repository.layer({"models/theirs": b"theirs"}), tag="prod")
    export, other = name.export(FIRST), name.uri.replace(":prod", ":other")

    name.push(FIRST).fails(Exit.BAD_DESTINATION, "push did not make", "another tag")
    run("push", export, f"{name.uri}@sha256:{'0' * 64}", env=name.env).fails(Exit.BAD_CONFIG, "push to a tag")
    run("push", name.export({".wh.a": b"1"}), other, env=name.env).fails(Exit.UNSAFE_CONTENT, ".wh.")
    run("releases", other, env=name.env).fails(Exit.NOT_FOUND, "nothing has been pushed")

    assert name.fetch() == {"theirs": b"theirs"}
    run("push", export, other, env=name.env).ok()


def test_a_credential_that_may_only_pull_is_named(registry, tmp_path):
    export, uri = write_tree(tmp_path / "export", FIRST), registry.repository("public").uri()

    run("push", export, uri, env=ANONYMOUS).fails(Exit.DENIED, "anonymously", "KSERVE_OCI_DOCKER_CONFIG")

    config = docker_config(tmp_path / "docker.json", {registry.address: {"auth": AUTH}})
    run("push", export, uri, env=ANONYMOUS | {"KSERVE_OCI_DOCKER_CONFIG": config}).ok()


def test_a_layer_whose_upload_fails_is_sent_again(name):
    rule = name.proxy.add(Status(503), when=lambda request: len(request.body) > 300_000)

    name.push(FIRST).ok()

    assert (rule.hits, name.fetch()) == (1, FIRST)


def test_of_two_pushes_that_see_each_other_one_wins_and_the_other_says_so(name):
    both = threading.Barrier(2)
    for step in ("/manifests/release-", "/tags/list"):
        # Both have begun before either records its push, and both have recorded it before either looks.
        def is_step(request, step=step):
            has_recorded = any("/manifests/release-" in one.path for one in name.proxy.requests)
            return step in request.path and has_recorded

        name.proxy.add(Call(lambda _: both.wait(60) and None), when=is_step, times=2)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(name.push, (FIRST, SECOND)))

    (won, winner), (lost, _) = sorted(zip(results, (FIRST, SECOND), strict=True), key=lambda r: r[0].code)
    lost.fails(Exit.BAD_DESTINATION, "another push", won.ok().json()["source_digest"])
    assert name.fetch() == winner


def test_a_push_whose_last_write_was_overtaken_says_so(name):
    def moves_the_tag(request):
        return request.method == "PUT" and request.path.endswith("/manifests/prod")

    name.proxy.add(Call(lambda _: name.push(SECOND).ok()), when=moves_the_tag)

    name.push(FIRST).ok("WARNING another push")


@pytest.mark.servers
def test_memory_does_not_grow_with_a_files_size(registry, tmp_path):
    config = docker_config(tmp_path / "docker.json", {registry.address: {"auth": AUTH}})
    with open(write_tree(tmp_path / "export", {"weights.dat": b""}) / "weights.dat", "wb") as file:
        file.truncate(400 * MIB)
    env = ANONYMOUS | {"KSERVE_OCI_DOCKER_CONFIG": config}

    assert peak_memory("push", tmp_path / "export", registry.repository().uri(), env=env) < 100 * MIB


@pytest.mark.servers
@pytest.mark.parametrize("architecture", ["amd64", "arm64"])
def test_skopeo_and_umoci_unpack_the_same_files(name, registry, tmp_path, architecture):
    files = FIRST | {f"{'long' * 40}/name.txt": b"long"}
    digest = name.push(files).ok().json()["uri"].partition("@")[2]
    reference = f"docker://{registry.address}/{name.repository.name}@{digest}"
    skopeo = tools.conda("skopeo==1.22.0") / "bin/skopeo"
    token = registry.token(name.repository.name, ["pull"])
    options = (
        "--src-tls-verify=false",
        "--src-registry-token",
        token,
        "--dest-oci-accept-uncompressed-layers",
    )

    platform = ("--insecure-policy", "--override-arch", architecture)
    tools.call(skopeo, *platform, "copy", *options, reference, f"oci:{tmp_path}/layout:model")
    umoci = debian.unpacked("umoci") / "usr/bin/umoci"
    tools.call(umoci, "unpack", "--rootless", "--image", f"{tmp_path}/layout:model", tmp_path / "bundle")

    assert tree(tmp_path / "bundle/rootfs/models") == files
