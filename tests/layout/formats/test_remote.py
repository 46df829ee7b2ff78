"""`inspect` checks files where they lie, with ranged requests."""

import json

from tests.layout.formats.models import content
from tests.layout.samples import under
from tests.support.command import Exit, run


def test_files_in_a_bucket_are_checked_in_place(bucket):
    files = under("a/1", {"model.onnx": content("net.onnx"), "net.onnx.data": content("net.onnx.data")[:-1]})
    files |= {"b/1/model.pt": content("traced.pt")[:-40], "c/1/model.onnx": content("model.onnx")}
    files |= {"d/1/model.pt": content("traced.pt")}
    bucket.put(files)
    result = run("inspect", bucket.uri(), "--server", "triton", "--json", env=bucket.env())
    findings = json.loads(result.fails(Exit.BAD_LAYOUT).stdout)["findings"]
    assert [(f["code"], f["path"]) for f in findings] == [
        ("truncated", "a/1/net.onnx.data"),
        ("truncated", "b/1/model.pt"),
    ]
