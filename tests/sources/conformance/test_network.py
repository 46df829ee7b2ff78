"""A cluster's private CA and its proxy apply to every kind of source."""

from pathlib import Path

from tests.sources.conformance.store import Can, Store, needs
from tests.support import certificates
from tests.support.command import Exit, run, tree, write_tree
from tests.support.forward_proxy import ForwardProxy

MODEL = {"weights.bin": b"content"}


@needs(Can.NETWORK | Can.TLS)
def test_an_unknown_ca_is_refused_before_any_request(store: Store, dest: Path) -> None:
    store.put(MODEL)
    store.endpoint = store.proxy.tls_url

    run(store.uri(), dest, env=store.env()).fails(Exit.DENIED, "certificate").left_unpublished(dest)

    assert store.proxy.seen() == []


@needs(Can.NETWORK | Can.TLS)
def test_the_mounted_ca_bundle_and_https_proxy_are_used(store: Store, dest: Path, tmp_path: Path) -> None:
    store.put(MODEL)
    store.endpoint = store.proxy.tls_url
    mount = write_tree(tmp_path / "certs", {"cabundle.crt": certificates.loopback().ca.read_bytes()})
    bundle = {"CA_BUNDLE_CONFIGMAP_NAME": "cluster-ca", "CA_BUNDLE_VOLUME_MOUNT_POINT": mount}

    with ForwardProxy() as gateway:
        run(store.uri(), dest, env=store.env() | bundle | {"HTTPS_PROXY": gateway.url}).ok()

    assert tree(dest) == MODEL
    assert f"localhost:{store.proxy.port}" in {request.target for request in gateway.requests}


@needs(Can.NETWORK)
def test_every_request_goes_through_http_proxy(store: Store, dest: Path) -> None:
    store.put(MODEL)

    with ForwardProxy() as gateway:
        run(store.uri(), dest, env=store.env() | {"http_proxy": gateway.url}).ok()

    assert tree(dest) == MODEL
    assert len(gateway.requests) >= len(store.proxy.seen()) > 0
