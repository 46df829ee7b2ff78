"""The ConfigMap as people and charts write it. No mistake may read as "no gate"."""

import base64

import pytest

from initializer.admission import UnknownSetting, load_settings
from initializer.core.errors import BadConfig
from initializer.core.settings import parse_option
from tests.policy.signature.keys import make_identity


@pytest.fixture
def load(tmp_path):
    def write_and_load(**values):
        directory = tmp_path / "settings"
        directory.mkdir(exist_ok=True)
        for key, value in {"image": "registry.example/init:1\n", **values}.items():
            (directory / key.replace("_", "-")).write_bytes(
                value if isinstance(value, bytes) else value.encode()
            )
        return load_settings(directory)

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        "s3://a/, hf://b",
        "s3://a/\nhf://b\n",
        "- s3://a/\n- hf://b\n",
        "  - s3://a/  # ours\n  - 'hf://b'\n",
        "# approved\n- s3://a/\n- hf://b",
        "\ufeff- s3://a/\r\n- hf://b\r\n",
        "[s3://a/, hf://b]",
        '["s3://a/",\n "hf://b"]',
    ],
)
def test_every_way_to_write_a_list(load, text):
    assert load(allow_sources=text).gate == {"STORAGE_POLICY_ALLOW_SOURCES": "s3://a/,hf://b"}


def test_a_prefix_with_a_comma_reaches_the_initializer_whole(load):
    (value,) = load(allow_sources='["s3://a,b/"]').gate.values()
    assert parse_option("allow_sources", value, "") == ("s3://a,b/",)


@pytest.mark.parametrize("text", ["", "\n", "[]", "[ ]\r\n", "# none yet"])
def test_an_empty_list_is_no_gate(load, text):
    assert load(allow_sources=text, pickle_imports=text, pickles="Allow", options=text).gate == {}


@pytest.mark.parametrize(
    "text",
    [
        "enforce=false\nallow-patterns = *.bin",
        "\ufeffenforce=false\r\n# why\r\nALLOW_PATTERNS=*.bin\r\n",
        "enforce: false\nallow-patterns: '*.bin'",
        "- enforce=false\n- allow-patterns=*.bin",
        '{"enforce": false, "allow-patterns": "*.bin"}',
    ],
)
def test_every_way_to_write_options(load, text):
    assert load(options=text).options == {"enforce": "false", "allow_patterns": "*.bin"}


def test_a_list_among_the_options(load):
    value = load(options="ignore-patterns:\n  - '*.md'\n  - logs/").options["ignore_patterns"]
    assert parse_option("ignore_patterns", value, "") == ("*.md", "logs/")


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("allow-sources", "[s3://a/ hf://b]"),
        ("allow-sources", "s3://a/ hf://b"),
        ("allow-sources", '["s3://a/", '),
        ("allow-sources", "prod: s3://a/"),
        ("allow-sources", "- prod: s3://a/"),
        ("allow-sources", "- "),
        ("allow-sources", '[""]'),
        ("allow-sources", ","),
        ("allow-sources", "null"),
        ("allow-sources", "<nil>"),
        ("allow-sources", "{}"),
        ("allow-sources", "approved-models"),
        ("allow-sources", "s3://a/".encode("utf-16")),
        ("allow-sources", "[" * 5000),
        ("allow-sources", "s3://a/," * 20_000),
        ("pickles", "false"),
        ("pickle-imports", "[a.b c.d]"),
        ("options", "enforce"),
        ("options", "map[enforce:false]"),
        ("options", "enforce=perhaps"),
        ("options", "server=nonesuch"),
        ("options", "expect-digets=sha256:0"),
        ("options", "policy-pickles=allow"),
        ("replaces", "(not a pattern"),
        ("image", ""),
        ("image", "two words"),
        ("image-table", "[a"),
        ("image-table", "[a]\nsevrer = 'triton'"),
        ("image-table", "[a]\nserver = 'tritom'"),
        ("signature-key", "/etc/keys/signing.pub"),
        ("signature-ca", "-----BEGIN CERTIFICATE-----"),
        ("server-limits", "perhaps"),
        ("cache-namespaces", "Not A Name"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_an_error_that_names_its_key(load, key, text):
    with pytest.raises(BadConfig, match=f"the setting {key} "):
        load(**{key: text})


def test_an_unknown_key_is_reported_before_any_other_mistake(load):
    with pytest.raises(UnknownSetting, match=r"no setting allow-source\b.*allow-sources"):
        load(allow_source="s3://a/", pickles="perhaps")


def test_only_a_public_key_may_be_the_gates(load, tmp_path):
    signer = make_identity(tmp_path)
    pem = signer.public.read_text()
    assert load(signature_key=pem.replace("\n", "\r\n")).gate == {"STORAGE_POLICY_SIGNATURE_KEY": pem.strip()}
    with pytest.raises(BadConfig, match="base64"):
        load(signature_key=base64.b64encode(pem.encode()))
    with pytest.raises(BadConfig, match="holds a private key") as caught:
        load(signature_key=signer.private.read_text())
    assert signer.private.read_text().splitlines()[1] not in str(caught.value)


def test_the_kubelets_layout_is_read_from_one_version(tmp_path):
    (tmp_path / "..2026_01_01").mkdir()
    (tmp_path / "..data").symlink_to("..2026_01_01")
    (tmp_path / "..data/image").write_text("a/b:1")
    (tmp_path / "..data/pickles").write_text("none")
    (tmp_path / "image").symlink_to("..data/image")  # The kubelet has yet to link the new key.
    assert load_settings(tmp_path).pickles == "none"


@pytest.mark.parametrize("name", ["", "absent"])
def test_a_directory_with_no_settings_is_an_error(tmp_path, name):
    with pytest.raises(BadConfig, match=str(tmp_path)):
        load_settings(tmp_path / name)
