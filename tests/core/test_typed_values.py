"""Options, commands and secrets, as people really type, paste and save them."""

import base64
from pathlib import Path

import pytest

from initializer import BadConfig, Settings
from initializer.cli import arguments
from initializer.core.environment import Environment
from initializer.core.mistakes import mistake_in
from initializer.sources.credentials import Credential, Netrc
from tests.support.command import Exit, run, tree, write_tree

HEX = "ab" * 32
TWO = ("*.json", "*.bin")
VALUES = {
    "wait": {"2m": 120, "1h30m": 5400, "1h 30m": 5400, "500ms": 0.5, "5 Minutes": 300, '"1.5"': 1.5, '""': 0},
    "cache_size": {"20 GiB": 20 * 2**30, "'1GB'": 10**9, "1e+09": 10**9},
    "max_files": {"2,000,000": 2 * 10**6, "2e+06": 2 * 10**6},
    "log_level": {"WARN": "warning", "FATAL": "error", "trace": "debug"},
    "md5": {'"false"': False, "OFF": False},
    "cache": {'"/cache"': "/cache", "\u201c/cache\u201d": "/cache"},
    "image_table": dict.fromkeys(['"a/b".server = "mlserver"']),
    "expect_digest": dict.fromkeys([f"SHA256:{HEX.upper()}", f"@sha256:{HEX}", f"{HEX}  -"], f"sha256:{HEX}"),
    "ignore_patterns": {
        **dict.fromkeys(
            ['"*.json,*.bin"', "'*.json', '*.bin'", "['*.json', '*.bin']", "[*.json, *.bin]"], TWO
        ),
        **dict.fromkeys(
            ['"["*.json", "*.bin"]"', '["*.json", "*.bin",]', "[*.json *.bin]", "*.{json,bin}"], TWO
        ),
        **dict.fromkeys(
            ["# why\r\n- *.json\r\n- '*.bin'", "*.json *.bin", "*.json; *.bin", '"*.json" "*.bin"'], TWO
        ),
        **{text: (text,) for text in ("my model *.bin", "[ab]*.[ch]", "[0-9]", "1.10", "it's")},
    },
    "allow_sources": {"s3://a s3://b": ("s3://a", "s3://b"), "s3://a/my model.bin": ("s3://a/my model.bin",)},
}


@pytest.mark.parametrize(("name", "text"), [(name, text) for name in VALUES for text in VALUES[name]])
def test_a_value_is_read_as_it_was_meant(name: str, text: str) -> None:
    expected = text if VALUES[name][text] is None else VALUES[name][text]

    assert getattr(Settings.from_environment({f"STORAGE_{name.upper()}": text}), name) == expected


@pytest.mark.parametrize("text", ["2 months", "1h30", "1,5", "-2m", "1:30"])
def test_an_unclear_duration_is_refused(text: str) -> None:
    with pytest.raises(BadConfig, match="such as 2m or 1h30m"):
        Settings.from_environment({"STORAGE_WAIT": text})


@pytest.mark.parametrize(
    ("words", "says", "corrected"),
    [
        (["Inspect", "m"], "did you mean inspect?", ["inspect", "m"]),
        (["puhs", "m", "s3://b"], "did you mean push?", ["push", "m", "s3://b"]),
        (["help"], "storage-initializer --help", ["--help"]),
        (["download", "s3://b", "d"], "leave it out", ["s3://b", "d"]),
        (["s3://b", "--sever", "triton"], "did you mean --server?", ["s3://b", "--server", "triton"]),
        (["s3://b", "--only_needed"], "did you mean --only-needed?", ["s3://b", "--only-needed"]),
        (["s3://b", "--server triton"], "write it as --server=VALUE", ["s3://b", "--server=triton"]),
        (["s3://b", "\u2014only-needed"], "write it as --only-needed", ["s3://b", "--only-needed"]),
        (["s3://b", '"/mnt/models"'], "has quotes around it", ["s3://b", "/mnt/models"]),
        (["s3://b", "/mnt/models\u200b"], "invisible character", ["s3://b", "/mnt/models"]),
        (["s3://b", "C:\\models"], "is a path on Windows", ["s3://b", "/mnt/models"]),
        (["watch", "s3://b", "$(DIR)"], "was not expanded", ["watch", "s3://b", "/mnt/models"]),
    ],
)
def test_a_slip_on_the_command_line_is_named(words: list[str], says: str, corrected: list[str]) -> None:
    with pytest.raises(BadConfig) as refused:
        arguments.parse(words, Environment({}))

    assert says in str(refused.value)
    arguments.parse(corrected, Environment({}))


def test_a_misspelled_command_leaves_nothing_behind_and_a_directory_of_that_name_is_read(
    tmp_path: Path,
) -> None:
    run("verfy", "./models", cwd=tmp_path).fails(Exit.BAD_CONFIG, "did you mean verify?")
    assert list(tmp_path.iterdir()) == []

    write_tree(tmp_path / "verfy", {"a": b"1"})
    run("verfy", "./models", cwd=tmp_path).ok()
    assert tree(tmp_path / "models") == {"a": b"1"}


@pytest.mark.parametrize(
    ("secret", "what"),
    [
        ('"s3cret"', "has quotes around it"),
        ("\u2018s3cret\u2019", "has quotes around it"),
        (base64.b64encode(b"s3cret\n").decode(), "looks base64-encoded"),
        (base64.encodebytes(b"-----BEGIN KEY-----\n" * 9), "looks base64-encoded"),
        ("$(S3_SECRET)", "is a reference to a variable that was not expanded"),
        ("s3cret\\n", "ends in an escaped line break"),
        ("s3cret\n", "ends in a line break"),
        ("s3c\nret-", "holds a line break"),
        ("\ufeffs3cret", "holds an invisible character"),
        (base64.b64encode(bytes(range(100, 130))).decode(), None),
        ("minioadmin", None),
        ('pa"ss word', None),
    ],
)
def test_what_has_happened_to_a_secret(secret: str, what: str | None) -> None:
    found = mistake_in(secret)

    assert (found and found.what) == what


@pytest.mark.parametrize("text", ['"hf_token1"', "Bearer hf_token1", "\ufeffhf_\r\ntoken1\n"])
def test_a_token_loses_what_none_can_hold(text: str) -> None:
    assert Credential.bearer(text, "", "").headers == {"Authorization": "Bearer hf_token1"}


@pytest.mark.parametrize("start", ["\ufeff", "# caf\xe9\r\n"])
def test_a_netrc_file_from_windows_is_read(start: str, tmp_path: Path) -> None:
    (tmp_path / "netrc").write_bytes(f"{start}machine host\r\nlogin u\r\npassword p\r\n".encode())

    found = Netrc(Environment({"NETRC": str(tmp_path / "netrc")})).credential_for("host", "")

    assert found and found.headers == {"Authorization": "Basic dTpw"}
