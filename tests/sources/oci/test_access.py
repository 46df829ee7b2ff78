"""How oci:// finds its registry and logs in."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.urls import Url
from initializer.http.client import basic_auth
from initializer.sources.oci.credentials import find_credential
from initializer.sources.oci.image import ImageReference, parse_reference
from tests.support import certificates
from tests.support.command import Exit, run, tree, write_tree
from tests.support.proxy import ALWAYS, Call, FaultProxy, Reset, Rewrite, Status
from tests.support.registry import AUTH, PASSWORD, REFRESH_TOKEN, USER, Registry, Repository, docker_config
from tests.support.wire import Reply, Request

MODEL = {"a.bin": b"1", "b.bin": b"2"}
DIGEST = "sha256:" + "ab" * 32


class Pull:
    """A private model, reached over TLS through a proxy."""

    def __init__(self, repository: Repository, proxy: FaultProxy, folder: Path) -> None:
        self.repository, self.proxy = repository, proxy
        self.host = f"localhost:{proxy.port}"
        self.uri = repository.uri(address=self.host)
        self.config = docker_config(folder / "config.json", {self.host: {"auth": AUTH}})
        self.env = {"SSL_CERT_FILE": certificates.loopback().ca, "KSERVE_OCI_DOCKER_CONFIG": self.config}


@pytest.fixture
def pull(registry: Registry, tmp_path: Path) -> Iterator[Pull]:
    repository = registry.repository()
    repository.model_pack(MODEL)
    registry.tokens.forget()
    with FaultProxy(registry.url) as proxy:
        yield Pull(repository, proxy, tmp_path)


def is_blob(request: Request) -> bool:
    return "/blobs/" in request.path


@pytest.mark.parametrize(
    "login",
    [{"username": USER, "password": PASSWORD}, {"identitytoken": REFRESH_TOKEN}],
    ids=["password", "oauth"],
)
def test_one_token_serves_the_whole_pull(login: dict, pull: Pull, registry: Registry, dest: Path) -> None:
    docker_config(pull.config, {pull.host: login})

    run(
        pull.uri, dest, env=pull.env | {"KSERVE_OCI_DOCKER_CONFIG": None, "DOCKER_CONFIG": pull.config.parent}
    ).ok()

    assert tree(dest) == MODEL
    assert len(registry.tokens.seen()) == 1


def test_a_ready_made_token_needs_no_token_service(pull: Pull, registry: Registry, dest: Path) -> None:
    docker_config(pull.config, {pull.host: {"registrytoken": registry.token(pull.repository.name, ["pull"])}})

    run(pull.uri, dest, env=pull.env).ok()

    assert tree(dest) == MODEL
    assert registry.tokens.seen() == []


def test_an_expired_token_is_renewed(pull: Pull, registry: Registry, dest: Path) -> None:
    expired = registry.token(pull.repository.name, ["pull"], lifetime=-300)
    pull.proxy.add(Call(lambda request: request.headers.update(authorization=f"Bearer {expired}")), is_blob)

    run(pull.uri, dest, env=pull.env).ok()

    assert tree(dest) == MODEL
    assert sorted(request.status for request in pull.proxy.seen(is_blob)) == [200, 200, 401]
    assert len(registry.tokens.seen()) == 2


def test_a_basic_challenge_gets_the_password(pull: Pull, registry: Registry, dest: Path) -> None:
    def check(request: Request) -> Reply | None:
        if request.headers.get("authorization") != f"Basic {AUTH}":
            return Reply(401, {"www-authenticate": 'Basic realm="Registry Realm"'})
        request.headers["authorization"] = f"Bearer {registry.token(pull.repository.name, ['pull'])}"
        return None

    pull.proxy.add(Call(check), times=ALWAYS)

    run(pull.uri, dest, env=pull.env).ok()

    assert tree(dest) == MODEL


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ('{"auths": {"HOST": {"username": "puller", "password": "mistyped"}}}', "wrong password"),
        ('{"auths": {"HOST": {}}, "credsStore": "desktop"}', "Credential helpers are not run"),
        ('{"auths": ', "not a valid Docker config"),
    ],
)
def test_a_refusal_says_what_is_wrong_with_the_config(
    config: str, phrase: str, pull: Pull, dest: Path
) -> None:
    pull.config.write_text(config.replace("HOST", pull.host))

    run(pull.uri, dest, env=pull.env).fails(Exit.DENIED, phrase, str(pull.config)).left_unpublished(dest)


def test_the_password_goes_to_no_plain_realm_and_no_redirect_target(pull: Pull, dest: Path) -> None:
    with FaultProxy() as other:
        challenge = {"WWW-Authenticate": f'Bearer realm="{other.url}/token"'}
        pull.proxy.add(Status(401, challenge))
        run(pull.uri, dest, env=pull.env).fails(Exit.DENIED, "plain HTTP")

        other.add(Status(401, {"WWW-Authenticate": f'Bearer realm="{other.tls_url}/token"'}), times=ALWAYS)
        pull.proxy.add(Status(307, {"Location": f"{other.url}/blob"}), is_blob, times=ALWAYS)
        run(pull.uri, dest, env=pull.env).fails(Exit.DENIED, "refused the link")

    assert {(request.path, request.headers.get("authorization")) for request in other.seen()} == {
        ("/blob", None)
    }


def test_plain_http_must_be_asked_for(pull: Pull, dest: Path) -> None:
    run(pull.repository.uri(), dest, env=pull.env).fails(Exit.BAD_CONFIG, "KSERVE_OCI_INSECURE_REGISTRY")


@pytest.mark.parametrize("plain", [Status(400), Reset()], ids=["refused", "reset"])
def test_an_insecure_registry_may_have_an_untrusted_certificate(
    plain: Status | Reset, pull: Pull, dest: Path
) -> None:
    pull.proxy.add(plain, lambda request: not request.secure, times=ALWAYS)

    run(pull.uri, dest, env=pull.env | {"SSL_CERT_FILE": None, "KSERVE_OCI_INSECURE_REGISTRY": "yes"}).ok()

    assert tree(dest) == MODEL


def test_the_mounted_bundle_is_trusted_without_a_configmap_name(
    pull: Pull, dest: Path, tmp_path: Path
) -> None:
    mount = write_tree(tmp_path / "certs", {"cabundle.crt": certificates.loopback().ca.read_bytes()})

    run(pull.uri, dest, env=pull.env | {"SSL_CERT_FILE": None, "CA_BUNDLE_VOLUME_MOUNT_POINT": mount}).ok()

    assert tree(dest) == MODEL


def test_a_manifest_of_another_shape_is_one_clear_error(pull: Pull, dest: Path) -> None:
    def replace(_: Request, reply: Reply) -> None:
        if reply.headers.pop("docker-content-digest", None):
            reply.body = b'{"layers": [{"mediaType": 7}]}'

    pull.proxy.add(Rewrite(replace), times=ALWAYS)

    run(pull.uri, dest, env=pull.env).fails(Exit.BAD_CONFIG, "not in the expected form")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("quay.io/a/b/c:1.0", ("quay.io", "a/b/c", "1.0")),
        ("registry:5000/a", ("registry:5000", "a", "latest")),
        ("localhost/a__b", ("localhost", "a__b", "latest")),
        ("[::1]:5000/a:v1", ("[::1]:5000", "a", "v1")),
        (f"GHCR.io/a:v1@{DIGEST}", ("ghcr.io", "a", DIGEST)),
        ("docker.io/a", ("registry-1.docker.io", "library/a", "latest")),
        ("a/b:v1", ("registry-1.docker.io", "a/b", "v1")),
    ],
)
def test_references(text: str, expected: tuple[str, str, str]) -> None:
    assert parse_reference(Url(f"oci://{text}")) == expected


@pytest.mark.parametrize(
    "text", ["", "r.io/Upper", "r.io/a/../b", "r.io/a:", "r.io/a@sha256:12", f"r.io/a@md5:{'0' * 64}"]
)
def test_malformed_references(text: str) -> None:
    with pytest.raises(BadConfig):
        parse_reference(Url(f"oci://{text}"))


@pytest.mark.parametrize(
    ("host", "keys", "chosen"),
    [
        ("r.io", ["https://r.io/v2/", "other.io"], "https://r.io/v2/"),
        ("r.io:5000", ["r.io"], "r.io"),
        ("r.io:5000", ["r.io", "r.io:5000", "r.io:6000"], "r.io:5000"),
        ("r.io", ["r.io", "r.io/team", "r.io/te", "r.io/other"], "r.io/team"),
        ("eu.r.io", ["*.r.io", "*.io"], "*.r.io"),
        ("registry-1.docker.io", ["https://index.docker.io/v1/"], "https://index.docker.io/v1/"),
        ("r.io.example", ["r.io", "*.io"], ""),
    ],
)
def test_the_closest_login_is_chosen(host: str, keys: list[str], chosen: str, tmp_path: Path) -> None:
    logins = {key: {"auth": base64.b64encode(f"user:{key}\n".encode()).decode()} for key in keys}
    env = Environment({"KSERVE_OCI_DOCKER_CONFIG": str(tmp_path / "config")})
    for document in ({"auths": logins}, logins):
        (tmp_path / "config").write_text(json.dumps(document))

        found = find_credential(env, ImageReference(host, "team/model", "v1"))

        assert found.headers == ({"Authorization": basic_auth("user", chosen)} if chosen else {})
