"""Lines to add to a working config.pbtxt. tests/servers/test_triton.py has the real Triton judge each."""

BASE = """backend: "python"
instance_group [ { kind: KIND_CPU } ]
input [ { name: "x" data_type: TYPE_FP64 dims: [ 1, 1 ] } ]
output [ { name: "y" data_type: TYPE_FP64 dims: [ 1, 1 ] } ]
"""


def tensor(fields: str) -> str:
    return f'output {{ name: "z" {fields} }}'


ACCEPTED = (
    tensor("data_type: TYPE_FP32 dims: [ - 1 ]"),
    tensor("data_type: 11, dims: 0x10; dims: [] dims: 010"),
    tensor("data_type: TYPE_FP32 dims: [ 2, 3, -1 ] reshape: < shape: [ 6, -1 ] >"),
    "max_batch_size: 0 max_batch_size: 0",
    'name: "" name: ""',
    "max_batch_size: 4 dynamic_batching { preferred_batch_size: [ 2, 4 ] preserve_ordering: t }",
    r"""parameters: [ { key: 'a' "b" value: { string_value: "\x41\101\u00e9\\ # }" } } ]""",
    'metric_tags { key: "a" value: "caf\u00e9" }\r\n# caf\u00e9',
    "parameters [] version_policy {}",
    "max_batch_size: 1 sequence_batching { direct { minimum_slot_utilization: .5f } }",
)
# Each with a phrase from our message.
REFUSED = (
    (tensor("data_type: FP32 dims: 1"), "write TYPE_FP32"),
    (tensor("data_type: TYPE_FP32 dim: 1"), "write dims"),
    (tensor('data_type: "TYPE_FP32" dims: 1'), "data_type must be of the type DataType"),
    (tensor("data_type: TYPE_FP32 dims: [ 1, ]"), "dims must be of the type int64"),
    (tensor("data_type: TYPE_FP32 dims: [ 1 2 ]"), "a comma or ]"),
    (tensor("data_type: TYPE_FP32 dims [ 1 ]"), "a colon should follow dims"),
    (tensor("data_type: TYPE_FP32 dims: 1.0"), "dims must be"),
    (tensor("data_type: TYPE_FP32 dims: 0"), "neither positive nor -1"),
    (tensor("data_type: TYPE_FP32 dims: 4 reshape { shape: 5 }"), "different sizes"),
    (tensor('data_type: TYPE_FP32 dims: 1 label_filename: "labels.txt"'), "labels.txt, which is not there"),
    ("maxBatchSize: 8", "write max_batch_size"),
    ("version_polcy { all {} }", "write version_policy"),
    ('max_batch_size: "8"', "max_batch_size must be of the type int32"),
    ("max_batch_size: 2147483648", "max_batch_size must be"),
    ("max_batch_size: [ 8 ]", "max_batch_size must be"),
    ("max_batch_size = 8", "a colon should follow"),
    ("max_batch_size: -1", "negative"),
    ('backend: "python"', "backend is given twice"),
    ("version_policy {} version_policy {}", "version_policy is given twice"),
    ("version_policy { all {} latest { num_versions: 1 } }", "latest excludes all"),
    ("version_policy { all {} >", "a field's name should come here"),
    ("dynamic_batching {} sequence_batching {}", "sequence_batching excludes dynamic_batching"),
    ("max_batch_size: 2 dynamic_batching { preferred_batch_size: 4 }", "between 1 and max_batch_size"),
    ("max_batch_size: 2 dynamic_batching { priority_levels: 2 }", "default_priority_level"),
    ("response_cache { enable: yes }", "enable must be of the type bool"),
    ('parameters { key: "a" value: "b" }', "value must be a message in braces"),
    ('parameters { key: "a" value { string_value: "C:\\models" } }', "a backslash in it is not doubled"),
    ("// a comment", "a field's name should come here"),
    ("instance_group { kind: KIND_CPU gpus: 0 }", "lists gpus"),
    (
        'sequence_batching { control_input { name: "s" control { kind: CONTROL_SEQUENCE_START } } }',
        "two values",
    ),
    (
        'parameters { key: "EXECUTION_ENV_PATH" '
        'value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" } }',
        "env.tar.gz, which is not there",
    ),
    (
        'model_warmup { name: "w" batch_size: 1 inputs { key: "x" '
        'value { data_type: TYPE_FP64 dims: [ 1, 1 ] input_data_file: "raw" } } }',
        "warmup/raw, which is not there",
    ),
)
