"""Which addresses a prefix of --allow-sources covers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.urls import Url
from initializer.policy.allowlist import is_under

CASES = {
    "s3://models/prod": (
        ["s3://models/prod", "S3://models//prod/", "s3:///models/./prod/iris"],
        [
            *(
                "s3://models/prod-2",
                "s3://models/prod:x",
                "s3://models/prod/../dev",
                "s3://models/prod/%2e%2e/dev",
            ),
            *("s3://Models/prod", "gs://models/prod", "s3://evil:9000/models/prod", "s3:models/prod"),
        ],
    ),
    "s3://models": (["s3://models/a"], ["s3://models-2/a", "s3://models:9000/b/a", "s3://models@evil/a"]),
    "s3://": (["s3://any/thing"], ["gs://any/thing"]),
    "https://store.example/m/": (
        ["https://user:pw@STORE.example:443/m/a?sig=1", "https://store.example/%6d/a"],
        [
            *("http://store.example/m/a", "https://store.example:8443/m/a", "https://store.example.evil/m/a"),
            *(
                "https://store.example@evil/m/a",
                "https://evil?store.example/m/a",
                "https://evil#@store.example/m/a",
            ),
            *(
                "https://evil\\@store.example/m/a",
                "https://store.example/m/..;/a",
                "https://store.example/m/%252e%252e/a",
            ),
        ],
    ),
    "https://git.example/team/r.git": (
        ["https://git.example/team/r.git#v1"],
        ["https://git.example/team/r.git2"],
    ),
    "hf://acme": (["hf://acme/bert:main"], ["hf://acme-evil/bert"]),
    "hf://acme/bert": (["hf://acme/bert:v2"], ["hf://acme/bert-2"]),
    "oci://registry.example/m": (
        ["oci+fetch://Registry.example/m:1", "oci://registry.example/m@sha256:ab"],
        ["oci://registry.example/m2"],
    ),
    "oci://registry.example": (["oci://registry.example/m"], ["oci://registry.example:5000/m"]),
    "models:/churn": (["models:/churn@champion", "models:/churn/3"], ["models:/churn2/3"]),
    "store:models": (["store:models/iris"], ["other:models/iris", "store,endpoint=evil:models/iris"]),
    "/mnt/pvc": (
        ["/mnt/pvc/a", "file:///mnt//pvc/a"],
        ["/mnt/pvc2", "/mnt/pvc/../../etc", "file:///mnt/pvc/%2e%2e/x"],
    ),
}


@pytest.mark.parametrize("prefix", CASES)
def test_a_prefix_ends_at_a_boundary(prefix):
    inside, outside = CASES[prefix]

    assert [text for text in inside + outside if is_under(Url(text), Url(prefix))] == inside


def test_a_link_cannot_lead_out_of_a_local_prefix(tmp_path):
    (tmp_path / "allowed").mkdir()
    (tmp_path / "allowed/out").symlink_to(tmp_path)

    assert not is_under(Url(f"{tmp_path}/allowed/out/x"), Url(f"{tmp_path}/allowed"))


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.text("ab.-:@?#%2fF\\/ ", min_size=1, max_size=10).filter(lambda ending: ending[0] != "/"))
def test_a_longer_name_is_never_under_a_buckets_prefix(ending):
    assert not is_under(Url(f"s3://models/prod{ending}"), Url("s3://models/prod"))
