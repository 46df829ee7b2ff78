"""Our signer gives what botocore's gives."""

from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.sources.s3.signing import Keys, sign

WORD = st.text("abcXYZ019/+=", min_size=1, max_size=40)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    method=st.sampled_from(["GET", "HEAD"]),
    key=st.text(max_size=30),
    query=st.dictionaries(st.sampled_from(["prefix", "versionId", "list-type", "partNumber"]), st.text()),
    keys=st.builds(Keys, WORD, WORD, st.none() | WORD),
    region=st.sampled_from(["us-east-1", "cn-north-1", "auto"]),
)
def test_the_signature_is_the_sdks(method, key, query, keys, region):
    path = f"/bucket/{quote(key)}"
    encoded = "&".join(f"{name}={quote(query[name], safe='')}" for name in sorted(query))
    headers = {"if-match": '"abc-2"', "x-amz-checksum-mode": "ENABLED"}
    request = AWSRequest(method, f"https://store.test:9000{path}?{encoded}", headers=dict(headers))
    S3SigV4Auth(Credentials(*keys), "s3", region).add_auth(request)

    sent = headers | {"host": "store.test:9000"}
    ours = sign(method, path, encoded, sent, keys, region, request.headers["X-Amz-Date"])

    assert ours["authorization"] == request.headers["Authorization"]
