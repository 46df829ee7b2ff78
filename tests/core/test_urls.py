"""An address never prints its secrets, however it was written."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core import log
from initializer.core.urls import Url

SEEDED = settings(max_examples=400, derandomize=True, database=None, deadline=None)
MARK = "ZZSECRET"
punctuation = st.text("ab1'\" /?#@:&=%+,;\\é\n", max_size=6)
secrets = st.builds(lambda *pieces: MARK.join(("", *pieces, "")), punctuation, punctuation)
hosts = st.sampled_from(["host", "store.example:8443", "127.0.0.1:9000", "[::1]:80"])
paths = st.sampled_from(["", "/", "/a/model.bin", "/a@b/it's here", "/r.git"])
wrappers = st.sampled_from(["{}", " {}\n", '"{}"', "'{}'", '"{}', "uri={}"])


def shown(text):
    url = Url.typed(text)
    return f"{url} {url!r} {[url]}"


@SEEDED
@given(st.sampled_from(["http", "HTTPS", "s3", "oci", "s3://https"]), secrets, hosts, paths, wrappers)
def test_a_password_is_never_printed(scheme, secret, host, path, wrapper):
    assert MARK not in shown(wrapper.format(f"{scheme}://user:{secret}@{host}{path}"))


@SEEDED
@given(st.sampled_from(["", "user:pass@", "user:pa/ss@"]), hosts, paths, secrets, wrappers)
def test_a_query_is_never_printed(user, host, path, secret, wrapper):
    assert MARK not in shown(wrapper.format(f"https://{user}{host}{path}?sig={secret}"))


@SEEDED
@given(st.sampled_from([":s3", "store"]), secrets, st.sampled_from(["'", '"']))
def test_an_option_of_an_rclone_remote_is_never_printed(remote, secret, quote):
    value = quote + secret.replace(quote, 2 * quote) + quote

    assert MARK not in shown(f"{remote},endpoint='http://h:1',secret_access_key={value}:bucket/path")


@SEEDED
@given(st.text())
def test_any_text_can_be_shown_and_revealed(text):
    assert len(str(Url(text))) <= len(text) + len("***")
    assert Url(text).reveal() == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://token@host:8443/r.git#v1", "https://host:8443/r.git#v1"),
        ("https://user:pa/ss@host/a", "https://host/a"),
        ("'https://host/a b?sig=x y'", "https://host/a b"),
        (":s3,secret_access_key=x:bucket/m", ":s3:bucket/m"),
        ("s3://bucket/a@b?versionId=1", None),
        ("s3://bucket/a?token=x&VersionId=1", "s3://bucket/a?VersionId=1"),
        ("model-registry://iris/v1?namespace=team-a", None),
        ("s3://tenant:bucket/m", None),
        ("oci://registry:5000/m@sha256:ab", None),
        ("hf://owner/name:rev", None),
        ("models:/churn@champion", None),
        ("/data/what?/a@b", None),
    ],
)
def test_all_else_is_printed(text, expected):
    assert str(Url.typed(text)) == (expected or text)


def test_what_a_server_echoes_of_a_typed_address_is_scrubbed():
    log.parse_user_url("https://host/m?sig=it's a ZZECHOED one")

    assert log.redact("bad request /m?sig=it's a ZZECHOED one") == "bad request /m?***"


def test_passing_tokens_do_not_displace_a_given_secret():
    log.register_secret_variables({"MY_TOKEN": "ZZGIVEN", "TOKENIZER_NAME": "ZZbert"})
    for number in range(3000):
        log.register_secret(f"ZZtoken-{number}-")

    assert log.redact("ZZGIVEN ZZbert ZZtoken-0- ZZtoken-2999-") == "*** ZZbert ZZtoken-0- ***"
