"""config.pbtxt: its syntax, its schema and Triton's rules for it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.settings import Settings
from initializer.servers.triton import config, text_format
from initializer.servers.triton.config import VersionPolicy
from initializer.servers.triton.text_format import InvalidConfig, parse
from tests.layout.formats.models import examined
from tests.layout.triton.cases import ACCEPTED, BASE, REFUSED
from tests.servers import environments
from tests.support import tools

SEEDED = settings(derandomize=True, max_examples=200, deadline=None, database=None)
PROGRAM = b"class TritonPythonModel:\n    pass\n"
DESCRIBE = """
import json
from tritonclient.grpc.model_config_pb2 import ModelConfig

SCALARS = {1: "double", 2: "float", 3: "int64", 4: "uint64", 5: "int32", 8: "bool", 9: "string", 13: "uint32"}

def kind(field):
    if field.enum_type:
        return [field.enum_type.values_by_number[n].name for n in range(len(field.enum_type.values))]
    return describe(field.message_type) if field.message_type else SCALARS[field.type]

def describe(message):
    return {f.name: [kind(f), f.is_repeated, bool(f.containing_oneof)] for f in message.fields}

print(json.dumps(describe(ModelConfig.DESCRIPTOR)))
"""


def with_config(text):
    return examined({"m/config.pbtxt": text.encode(), "m/1/model.py": PROGRAM}, Settings(server="triton"))


def test_the_schema_is_that_of_tritons_own_client():
    def describe(type):
        if type not in text_format.MESSAGES:
            return list(text_format.ENUMS[type]) if type in text_format.ENUMS else type
        return {
            name: [describe(field.type), *field[1:]] for name, field in text_format.MESSAGES[type].items()
        }

    assert describe(text_format.ROOT) == json.loads(
        tools.call(environments.mlserver() / "bin/python", "-c", DESCRIBE)
    )


@pytest.mark.parametrize("text", ACCEPTED)
def test_what_triton_accepts(text):
    assert with_config(BASE + text).findings == ()


@pytest.mark.parametrize(("text", "phrase"), REFUSED)
def test_what_triton_refuses(text, phrase):
    assert phrase in with_config(BASE + text).errors


@pytest.mark.parametrize(
    "text",
    [
        'model_sharding [ { strategy: RING peers: [ "a", "b" ] weight: -1.5e-3 } ]',
        "instance_group { kind: KIND_CPU cpus: [ 0, 1 ] }",
        'input { name: "z" data_type: TYPE_FP8 dims: 1 }',
    ],
)
def test_what_a_newer_triton_may_know_is_a_warning(text):
    result = with_config(BASE + text)
    assert (result.errors, result.codes("warning")) == ("", ["unknown-field"])


def test_a_large_config_is_read_and_one_past_the_limit_says_so():
    padding = "# " + "x" * 300 * 1024 + "\n"
    assert "line 6 cannot be parsed" in with_config(BASE + padding + "max_batch_size: eight").errors
    assert with_config(BASE + padding * 4 + "max_batch_size: eight").codes("info") == ["partly-checked"]


def test_many_large_configs_are_read_up_to_a_total():
    text = (BASE + "# " + "x" * 250 * 1024).encode()
    files = {
        f"m{n}/{name}": data
        for n in range(34)
        for name, data in (("config.pbtxt", text), ("1/model.py", PROGRAM))
    }
    assert examined(files, Settings(server="triton")).codes("info") == ["partly-checked"] * 2


@SEEDED
@given(st.text(max_size=20), st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4))
def test_values_survive_protobufs_own_printer(name, dims):
    from google.protobuf import text_encoding

    text = f'name: "{text_encoding.CEscape(name.encode(), as_utf8=False)}" input {{ dims: {dims} }}'
    parsed = parse(text).config
    assert (parsed["name"], parsed["input"][0]["dims"]) == (name, dims)


pieces = st.sampled_from(
    [*ACCEPTED, *(text for text, _ in REFUSED), *"{}[]<>:,;-\"'\\#\n", "9" * 5000, "ensemble_scheduling"]
)


@SEEDED
@given(st.lists(pieces | st.text(max_size=4), max_size=6))
def test_any_text_is_parsed_or_refused_and_takes_a_policy(parts):
    content, policy = " ".join(parts).encode(), VersionPolicy("specific", (1, 3))
    try:
        before = config.parse(content)
    except InvalidConfig as error:
        assert str(error).startswith("line ")
    else:
        assert config.parse(config.with_policy(content, policy)) == before._replace(policy=policy)
