"""Encrypted models, made with jwcrypto as KServe's users make them, and a stand-in key service."""

import base64
import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from jwcrypto import jwe, jwk

from tests.support.command import IMPATIENT, Exit, Result, manifest_files, run, tree, write_tree
from tests.support.forward_proxy import ForwardProxy
from tests.support.peak import peak_memory
from tests.support.proxy import ALWAYS, FaultProxy, Status
from tests.support.samples import MIB, digests, noise, tar_of
from tests.support.wire import Reply, Request

RAW = noise(32, "key")
TEXT = jwk.base64url_encode(RAW)
KEY = jwk.JWK(kty="oct", k=TEXT)
PLAIN = b"the model's weights"


def encrypt(content: bytes, key: jwk.JWK = KEY, *, compact: bool = True, **header: str) -> bytes:
    token = jwe.JWE(content, protected={"alg": "A256KW", "enc": "A256GCM"} | header)
    token.add_recipient(key)
    return token.serialize(compact).encode()


class Enclave:
    def __init__(self, tmp_path: Path, dest: Path) -> None:
        self.secret = RAW
        self.source, self.dest = tmp_path / "source", dest
        self.service = FaultProxy(self._respond)
        self.env = {
            "CONFIDENTIAL_ENABLED": "true",
            "CONFIDENTIAL_RESOURCE_ID": "kbs:///default/key/model",
            "CDH_ADDR": f"{self.service.url}/",
        }

    def _respond(self, request: Request) -> Reply:
        return (
            Reply(200, {}, self.secret) if request.path == "/cdh/resource/default/key/model" else Reply(404)
        )

    def run(self, files: dict[str, bytes], **env: object) -> Result:
        return run(write_tree(self.source, files), self.dest, env=self.env | env)


@pytest.fixture
def enclave(tmp_path: Path, dest: Path) -> Iterator[Enclave]:
    enclave = Enclave(tmp_path, dest)
    with enclave.service:
        yield enclave


def test_encrypted_files_are_replaced_and_others_kept(enclave: Enclave, dest: Path) -> None:
    kept = {"notes.txt": b"plain", "token": b"eyJhbGciOiJub25lIn0.e30.", "header.json": b'{"header": 1}'}
    encrypted = {
        "weights.bin.jwe": encrypt(PLAIN),
        "sub/UPPER.JWE": b"\xef\xbb\xbf" + encrypt(PLAIN) + b"\r\n",
        "no-suffix": encrypt(PLAIN),
        "as-json": encrypt(PLAIN, compact=False),
    }

    result = enclave.run(kept | encrypted, STORAGE_LOG_LEVEL="debug").ok()

    expected = kept | dict.fromkeys(["weights.bin", "sub/UPPER", "no-suffix", "as-json"], PLAIN)
    assert tree(dest) == expected
    described = manifest_files(dest)
    assert {path: file["sha256"] for path, file in described.items()} == digests(expected)
    assert described["weights.bin"]["member"] == "weights.bin.jwe"
    assert described["weights.bin"]["key"].endswith("weights.bin.jwe")
    assert len(enclave.service.seen()) == 1
    assert TEXT not in result.output


def test_content_decides_where_the_first_letters_mislead(enclave: Enclave, dest: Path) -> None:
    spaced = jwe.JWE(PLAIN, protected='{ "alg": "A256KW", "enc": "A256GCM" }')
    spaced.add_recipient(KEY)
    files = {
        "spaced": spaced.serialize(compact=True).encode(),
        "a.jwe": encrypt(b"eyJ!"),
        "words": b"eye. ewe",
    }

    enclave.run(files).ok()

    assert tree(dest) == {"spaced": PLAIN, "a": b"eyJ!", "words": b"eye. ewe"}


def test_every_symmetric_algorithm_and_serialisation(enclave: Enclave, dest: Path) -> None:
    content = noise(MIB + 1)
    ciphers = ["A128GCM", "A192GCM", "A256GCM", "A128CBC-HS256", "A192CBC-HS384", "A256CBC-HS512"]
    files = {f"{enc}.jwe": encrypt(content, enc=enc) for enc in ciphers}
    files |= {f"{alg}.jwe": encrypt(content, alg=alg) for alg in ("dir", "A256GCMKW", "PBES2-HS256+A128KW")}
    several = jwe.JWE(content, protected={"enc": "A256GCM"}, aad=b"context")
    for key in (jwk.JWK.generate(kty="oct", size=256), KEY):
        several.add_recipient(key, {"alg": "A256KW"})
    files["several.jwe"] = json.dumps(json.loads(several.serialize()), indent=2).encode()
    others = {"empty": b"", "deflated": bytes(3 * MIB)}

    enclave.run(
        files | {"empty.jwe": encrypt(b""), "deflated.jwe": encrypt(others["deflated"], zip="DEF")}
    ).ok()

    assert digests(tree(dest)) == digests({path[:-4]: content for path in files} | others)


@pytest.mark.parametrize(
    "secret",
    [
        TEXT.encode(),
        base64.b64encode(RAW) + b"\n",
        json.dumps({"kty": "oct", "k": TEXT, "alg": "A256GCM", "key_ops": ["encrypt", "decrypt"]}).encode(),
    ],
    ids=["base64url", "base64", "jwk"],
)
def test_each_form_of_key(secret: bytes, enclave: Enclave, dest: Path) -> None:
    enclave.secret = secret

    enclave.run({"w.jwe": encrypt(PLAIN)}).ok()

    assert tree(dest) == {"w": PLAIN}


@pytest.mark.parametrize(("kind", "alg"), [("RSA", "RSA-OAEP-256"), ("EC", "ECDH-ES+A256KW")])
def test_a_private_key(kind: str, alg: str, enclave: Enclave, dest: Path) -> None:
    key = jwk.JWK.generate(kty=kind)
    enclave.secret = key.export_private().encode()

    enclave.run({"w.jwe": encrypt(PLAIN, key, alg=alg)}).ok()

    assert tree(dest) == {"w": PLAIN}


def altered(token: bytes) -> bytes:
    at = token.rindex(b".") - 8
    return token[:at] + (b"A" if token[at : at + 1] != b"A" else b"B") + token[at + 1 :]


BAD_FILES = {
    "altered-gcm": ("w.jwe", altered(encrypt(PLAIN)), Exit.CORRUPT),
    "altered-cbc": ("w.jwe", altered(encrypt(PLAIN, enc="A256CBC-HS512")), Exit.CORRUPT),
    "short-tag": ("w.jwe", encrypt(PLAIN)[:-6], Exit.CORRUPT),
    "truncated": ("w", encrypt(PLAIN)[:-30], Exit.CORRUPT),
    "damaged-header": ("w", b"eyJ!" + encrypt(PLAIN)[4:], Exit.CORRUPT),
    "not-jwe": ("w.jwe", PLAIN, Exit.CORRUPT),
    "twice": ("w.jwe", encrypt(encrypt(PLAIN)), Exit.CORRUPT),
    "other-key": ("w.jwe", encrypt(PLAIN, jwk.JWK.generate(kty="oct", size=256)), Exit.DENIED),
    "unknown-alg": (
        "w.jwe",
        base64.b64encode(b'{"alg":"RSA1_5","enc":"A256GCM"}') + b".AA.AA.AA.AA",
        Exit.BAD_CONFIG,
    ),
    "bomb": ("w.jwe", encrypt(bytes(2 * MIB), zip="DEF"), Exit.UNSAFE_CONTENT),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_what_does_not_decrypt_publishes_nothing(case: str, enclave: Enclave, dest: Path) -> None:
    name, content, code = BAD_FILES[case]

    result = enclave.run({"a.jwe": encrypt(PLAIN), name: content}, STORAGE_MAX_UNPACKED_SIZE="1Mi")

    result.fails(code, f" {name}").left_unpublished(dest)


def test_the_key_service_is_retried_and_its_failures_are_named(enclave: Enclave, dest: Path) -> None:
    files = {"w.jwe": encrypt(PLAIN)}
    for resource, phrase in [
        (None, "kbs:///"),
        ("kbs:///a/../b", "kbs:///"),
        ("kbs:///a/b/c", "does not have"),
    ]:
        enclave.run(files, CONFIDENTIAL_RESOURCE_ID=resource).fails(Exit.BAD_CONFIG, phrase)
    down = enclave.service.add(Status(500), times=ALWAYS)
    enclave.run(files, **IMPATIENT).fails(Exit.UNAVAILABLE, "attestation").left_unpublished(dest)
    down.times = down.hits + 1

    with ForwardProxy() as gateway:
        enclave.run(files, HTTP_PROXY=gateway.url).ok()

    assert tree(dest) == {"w": PLAIN}
    assert gateway.requests == []


def test_ciphertext_is_refused_unless_another_container_is_to_decrypt_it(
    enclave: Enclave, dest: Path
) -> None:
    files = {"w.jwe": encrypt(PLAIN)}
    enclave.run(files, CONFIDENTIAL_ENABLED=None).fails(Exit.BAD_CONFIG, "w.jwe").left_unpublished(dest)

    run(enclave.source, dest, env={"STORAGE_ALLOW_BROKEN": "true"}).ok()
    assert tree(dest) == files

    run(enclave.source, dest, env=enclave.env | {"STORAGE_ALLOW_BROKEN": "true"}).ok()
    assert tree(dest) == {"w": PLAIN}


def test_a_rerun_and_an_update_leave_only_plaintext(enclave: Enclave, dest: Path) -> None:
    enclave.run({"a.jwe": encrypt(b"a"), "b": encrypt(b"b")}).ok()
    enclave.run({}).ok()
    assert tree(dest) == {"a": b"a", "b": b"b"}
    assert len(enclave.service.seen()) == 1

    enclave.run({"c.jwe": encrypt(b"c")}).ok()

    assert tree(dest) == {"a": b"a", "b": b"b", "c": b"c"}


def test_members_of_an_archive_are_decrypted(enclave: Enclave, dest: Path) -> None:
    enclave.run({"model.tar": tar_of({"sub/w.jwe": encrypt(PLAIN)})}).ok()

    assert tree(dest) == {"sub/w": PLAIN}


def test_a_file_on_a_shared_volume_becomes_a_copy_and_is_left_as_it_was(enclave: Enclave, dest: Path) -> None:
    files = {"w": encrypt(PLAIN)}

    enclave.run(files, STORAGE_PVC_MOUNT=enclave.source.parent).ok()

    assert tree(dest) == {"w": PLAIN}
    assert not os.path.islink(dest / "w")
    assert tree(enclave.source) == files


def test_a_file_larger_than_memory_is_streamed(enclave: Enclave, dest: Path) -> None:
    content = noise(MIB) * 96
    write_tree(enclave.source, {"w.jwe": encrypt(content)})

    assert peak_memory(enclave.source, dest, env=enclave.env) < len(content)
    assert digests(tree(dest)) == digests({"w": content})
