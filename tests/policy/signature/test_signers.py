"""Whose signatures are accepted."""

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from tests.policy.signature.keys import AUTHORITY, key_usage, make_authority, make_identity
from tests.support.command import Exit, published, run, tree
from tests.support.tools import free_port


@pytest.mark.parametrize("curve", [ec.SECP384R1(), ec.SECP521R1()], ids=lambda curve: curve.name)
def test_larger_curves(model_signer, model, dest, tmp_path, curve):
    author = make_identity(tmp_path, key=ec.generate_private_key(curve))
    model_signer.with_key(model, author)
    run(model, dest, "--signature-key", author.public).ok("signed by the key sha256:")


def test_the_variable_may_hold_several_keys_as_text(model_signer, model, author, dest, tmp_path):
    model_signer.with_key(model, author)
    keys = make_identity(tmp_path).public.read_text() + author.public.read_text()
    run(model, dest, env={"STORAGE_SIGNATURE_KEY": keys}).ok("signature verified")


@pytest.mark.parametrize(
    "usage",
    [key_usage(digital_signature=True), x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CODE_SIGNING])],
    ids=["digital-signature", "code-signing"],
)
def test_a_chain_through_an_intermediate(model_signer, model, dest, tmp_path, usage):
    root = make_authority(tmp_path, key=rsa.generate_private_key(65537, 2048))
    team = make_authority(tmp_path, "team", issuer=root)
    model_signer.with_certificate(model, make_identity(tmp_path, issuer=team, extensions=[usage]), team)
    run(model, dest, "--signature-ca", root.certificate).ok("signed by CN=signer")
    assert tree(dest) == tree(model)


def test_a_self_signed_certificate_may_be_the_root(model_signer, model, author, dest):
    model_signer.with_certificate(model, author, author)
    run(model, dest, "--signature-ca", author.certificate).ok("signed by CN=signer")


def test_a_root_that_the_signature_brings_is_not_trusted(model_signer, model, dest, tmp_path):
    trusted, namesake = make_authority(tmp_path), make_authority(tmp_path)
    model_signer.with_certificate(model, make_identity(tmp_path, issuer=namesake), namesake)
    run(model, dest, "--signature-ca", trusted.certificate).fails(Exit.MISMATCH, "no valid chain")
    assert published(dest) == {}


@pytest.mark.parametrize(
    "extensions",
    [[], [x509.BasicConstraints(ca=False, path_length=None)], [AUTHORITY[0], key_usage()]],
    ids=["no-constraints", "not-a-ca", "no-certificate-signing"],
)
def test_only_an_authority_may_certify(model_signer, model, dest, tmp_path, extensions):
    root = make_authority(tmp_path)
    member = make_authority(tmp_path, "member", issuer=root, extensions=extensions)
    model_signer.with_certificate(model, make_identity(tmp_path, issuer=member), member)
    run(model, dest, "--signature-ca", root.certificate).fails(Exit.MISMATCH, "no valid chain")


def test_a_certificate_must_be_for_signing(model_signer, model, dest, tmp_path):
    root = make_authority(tmp_path)
    model_signer.with_certificate(model, make_identity(tmp_path, issuer=root, extensions=[key_usage()]), root)
    run(model, dest, "--signature-ca", root.certificate).fails(Exit.MISMATCH, "not for signing")


def test_expiry_warns(model_signer, model, dest, tmp_path):
    root = make_authority(tmp_path)
    model_signer.with_certificate(model, make_identity(tmp_path, issuer=root, valid_days=(-20, -10)), root)
    run(model, dest, "--signature-ca", root.certificate).ok("expired on")


def test_roots_refuse_a_bare_key(model_signer, model, author, dest):
    model_signer.with_key(model, author)
    run(model, dest, "--signature-ca", author.certificate).fails(Exit.MISMATCH, "has no certificate")


def test_with_a_key_and_roots_both_must_agree(model_signer, model, author, dest, tmp_path):
    root = make_authority(tmp_path)
    certified = make_identity(tmp_path, issuer=root)
    model_signer.with_certificate(model, certified, root)
    roots = ("--signature-ca", root.certificate)
    run(model, dest, *roots, "--signature-key", author.public).fails(Exit.MISMATCH, "not made by the key")
    run(model, dest, *roots, "--signature-key", certified.public).ok("signed by CN=signer")


@pytest.mark.parametrize(
    ("option", "file", "phrase"),
    [
        ("--signature-key", "private", "holds a private key"),
        ("--signature-key", "certificate", "no readable public key"),
        ("--signature-key", "rsa", "elliptic-curve"),
        ("--signature-key", "absent", "cannot be read"),
        ("--signature-ca", "public", "no readable certificate"),
        ("--signature", "public", "nothing to check it against"),
    ],
)
def test_unusable_settings_fail_before_any_request(author, dest, tmp_path, option, file, phrase):
    files = vars(author) | {"absent": tmp_path / "absent"}
    if file == "rsa":
        files["rsa"] = make_identity(tmp_path, key=rsa.generate_private_key(65537, 2048)).public
    # Nothing listens there, so a run that got as far as the source would fail in another way.
    result = run(f"http://127.0.0.1:{free_port()}/model.bin", dest, option, files[file])
    result.fails(Exit.BAD_CONFIG, phrase)
    assert author.private.read_text().splitlines()[1] not in result.output
