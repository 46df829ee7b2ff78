"""Parses a config.pbtxt, which is in protobuf's text format, as Triton's C++ parser does.

The protobuf package's parser differs from that one: it refuses `- 1` and a default value given twice, cannot
skip `unknown [ ... ]`, and does not say where a field is in the text. A test compares the schema here, which
is that of Triton's ModelConfig, with tritonclient's descriptor.
"""

import re
from typing import Any, NamedTuple

ROOT = "Config"

# Each value's number is its position.
ENUMS = {
    name: tuple(prefix + value for value in values.split())
    for name, (prefix, values) in {
        "DataType": (
            "TYPE_",
            "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16",
        ),
        "Format": ("FORMAT_", "NONE NHWC NCHW"),
        "GroupKind": ("KIND_", "AUTO GPU CPU MODEL"),
        "DeviceKind": ("KIND_", "NVDLA"),
        "BatchInputKind": (
            "BATCH_",
            "ELEMENT_COUNT ACCUMULATED_ELEMENT_COUNT ACCUMULATED_ELEMENT_COUNT_WITH_ZERO "
            "MAX_ELEMENT_COUNT_AS_SHAPE ITEM_SHAPE ITEM_SHAPE_FLATTEN",
        ),
        "BatchOutputKind": ("BATCH_", "SCATTER_WITH_INPUT_SHAPE"),
        "Priority": ("PRIORITY_", "DEFAULT MAX MIN"),
        "TimeoutAction": ("", "REJECT DELAY"),
        "ControlKind": ("CONTROL_SEQUENCE_", "START READY END CORRID"),
    }.items()
}

# NAME:TYPE, where "*" marks a repeated field and "|" one of the message's alternatives. The type of a bare
# NAME is string. A map is a repeated message with a key and a value, as it is in the text format.
_MESSAGES = {
    ROOT: """name platform backend runtime version_policy:VersionPolicy max_batch_size:int32 input:*Input
        output:*Output batch_input:*BatchInput batch_output:*BatchOutput optimization:Optimization
        dynamic_batching:|DynamicBatching sequence_batching:|SequenceBatching ensemble_scheduling:|Ensembling
        instance_group:*InstanceGroup default_model_filename cc_model_filenames:*Pair metric_tags:*Pair
        parameters:*ParameterPair model_warmup:*Warmup model_operations:Operations
        model_transaction_policy:TransactionPolicy model_repository_agents:Agents response_cache:Switch
        model_metrics:Metrics""",
    "Pair": "key value",
    "Switch": "enable:bool",
    "Plugin": "name parameters:*Pair",
    "VersionPolicy": "latest:|Latest all:|All specific:|Specific",
    "Latest": "num_versions:uint32",
    "All": "",
    "Specific": "versions:*int64",
    "Input": """name data_type:DataType format:Format dims:*int64 reshape:Reshape is_shape_tensor:bool
        allow_ragged_batch:bool optional:bool is_non_linear_format_io:bool""",
    "Output": """name data_type:DataType dims:*int64 reshape:Reshape label_filename is_shape_tensor:bool
        is_non_linear_format_io:bool""",
    "Reshape": "shape:*int64",
    "BatchInput": "kind:BatchInputKind target_name:*string data_type:DataType source_input:*string",
    "BatchOutput": "target_name:*string kind:BatchOutputKind source_input:*string",
    "Optimization": """graph:Graph priority:Priority cuda:Cuda execution_accelerators:Accelerators
        input_pinned_memory:Switch output_pinned_memory:Switch gather_kernel_buffer_threshold:uint32
        eager_batching:bool""",
    "Graph": "level:int32",
    "Cuda": "graphs:bool busy_wait_events:bool graph_spec:*GraphSpec output_copy_stream:bool",
    "GraphSpec": "batch_size:int32 input:*ShapePair graph_lower_bound:LowerBound",
    "LowerBound": "batch_size:int32 input:*ShapePair",
    "ShapePair": "key value:Shape",
    "Shape": "dim:*int64",
    "Accelerators": "gpu_execution_accelerator:*Plugin cpu_execution_accelerator:*Plugin",
    "DynamicBatching": """preferred_batch_size:*int32 max_queue_delay_microseconds:uint64
        preserve_ordering:bool priority_levels:uint64 default_priority_level:uint64
        default_queue_policy:QueuePolicy priority_queue_policy:*QueuePolicyPair""",
    "QueuePolicyPair": "key:uint64 value:QueuePolicy",
    "QueuePolicy": """timeout_action:TimeoutAction default_timeout_microseconds:uint64
        allow_timeout_override:bool max_queue_size:uint32""",
    "SequenceBatching": """direct:|Direct oldest:|Oldest max_sequence_idle_microseconds:uint64
        control_input:*ControlInput state:*State iterative_sequence:bool""",
    "Direct": "max_queue_delay_microseconds:uint64 minimum_slot_utilization:float",
    "Oldest": """max_candidate_sequences:int32 preferred_batch_size:*int32 max_queue_delay_microseconds:uint64
        preserve_ordering:bool""",
    "ControlInput": "name control:*Control",
    "Control": """kind:ControlKind int32_false_true:*int32 fp32_false_true:*float bool_false_true:*bool
        data_type:DataType""",
    "State": """input_name output_name data_type:DataType dims:*int64 initial_state:*InitialState
        use_same_buffer_for_input_output:bool use_growable_memory:bool""",
    "InitialState": "data_type:DataType dims:*int64 zero_data:|bool data_file:|string name",
    "Ensembling": "step:*Step max_inflight_requests:uint32",
    "Step": "model_name model_version:int64 input_map:*Pair output_map:*Pair model_namespace",
    "InstanceGroup": """name kind:GroupKind count:int32 rate_limiter:RateLimiter gpus:*int32
        secondary_devices:*Device profile:*string passive:bool host_policy""",
    "RateLimiter": "resources:*Resource priority:uint32",
    "Resource": "name global:bool count:uint32",
    "Device": "kind:DeviceKind device_id:int64",
    "ParameterPair": "key value:Parameter",
    "Parameter": "string_value",
    "Warmup": "name batch_size:uint32 inputs:*WarmupPair count:uint32",
    "WarmupPair": "key value:WarmupInput",
    "WarmupInput": "data_type:DataType dims:*int64 zero_data:|bool random_data:|bool input_data_file:|string",
    "Operations": "op_library_filename:*string",
    "TransactionPolicy": "decoupled:bool",
    "Agents": "agents:*Plugin",
    "Metrics": "metric_control:*MetricControl",
    "MetricControl": "metric_identifier:MetricIdentifier histogram_options:|Histogram",
    "MetricIdentifier": "family",
    "Histogram": "buckets:*double",
}
_ESCAPE = r"""\\(?:[abfnrtv\\?'"0-7]|[xX][0-9a-fA-F]|u[0-9a-fA-F]{4}|U00[01][0-9a-fA-F]{5})"""
_STRING = "|".join(rf"{quote}(?:[^{quote}\\\n\0]++|{_ESCAPE})*+{quote}" for quote in "\"'")
_TOKEN = re.compile(
    r"(?:[ \t\r\n\v\f]+|#[^\n]*)*+(?:"
    r"(?P<word>[A-Za-z_]\w*)"
    r"|(?P<number>\.?\d(?:[eE][+-]\d|[\w.])*)"
    rf"|(?P<string>{_STRING})"
    r"|(?P<symbol>.)|(?P<end>))",
    re.ASCII | re.DOTALL,
)
_INTEGER = re.compile(r"0[xX][0-9a-fA-F]{1,99}|0[0-7]{0,99}|[1-9]\d{0,19}")
_RANGES = {
    "int32": range(-(2**31), 2**31),
    "int64": range(-(2**63), 2**63),
    "uint32": range(2**32),
    "uint64": range(2**64),
}
_BOOLEANS = dict.fromkeys(("true", "True", "t", "1"), True) | dict.fromkeys(
    ("false", "False", "f", "0"), False
)
_CLOSERS = {"{": "}", "<": ">"}
_MAX_DEPTH = 50
_MAX_NAME_LENGTH = 100
_MAX_UNKNOWN_NAMES = 20


class Field(NamedTuple):
    """A field in the schema. An alternative is a member of a protobuf `oneof`."""

    type: str
    is_repeated: bool
    is_alternative: bool


MESSAGES = {
    message: {
        name: Field(written.lstrip("*|") or "string", written.startswith("*"), written.startswith("|"))
        for name, _, written in (field.partition(":") for field in fields.split())
    }
    for message, fields in _MESSAGES.items()
}

_UNKNOWN_FIELD = Field("", is_repeated=True, is_alternative=False)


class InvalidConfig(Exception):
    """A config cannot be parsed. The message never quotes a value, since parameters may hold credentials."""


class Message(dict[str, Any]):
    """A parsed message. It holds the fields that were given, and any other reads as its type's default."""

    __slots__ = ("type",)

    def __init__(self, type: str) -> None:
        self.type = type

    def __missing__(self, name: str) -> Any:
        field = MESSAGES[self.type][name]
        if field.is_repeated:
            return ()
        if field.type in MESSAGES:
            return Message(field.type)
        return ENUMS[field.type][0] if field.type in ENUMS else "" if field.type == "string" else 0


class Unknown(NamedTuple):
    """A field or an enum value that the schema lacks, with the names that the schema allows in its place."""

    name: str
    known: tuple[str, ...]
    is_field: bool


class Parsed(NamedTuple):
    config: Message
    unknown: list[Unknown]
    # Where each top-level field starts and ends.
    spans: dict[str, tuple[int, int]]


def parse(text: str) -> Parsed:
    """Parse a config. `text` has one character for each byte of the file, as Latin-1 gives."""
    parser = _TextFormatParser(text)
    return Parsed(parser.message(ROOT, "", 0), parser.unknown, parser.spans)


class _TextFormatParser:
    """A recursive-descent parser with one token of lookahead."""

    def __init__(self, text: str) -> None:
        self._text, self._tokens = text, _TOKEN.finditer(text)
        self._kind, self._token, self._start, self._taken_end = "", "", 0, 0
        self.unknown: list[Unknown] = []
        self.spans: dict[str, tuple[int, int]] = {}
        self._take()

    def _take(self) -> str:
        taken, self._taken_end = self._token, self._start + len(self._token)
        if match := next(self._tokens, None):
            self._kind = match.lastgroup or ""
            self._token, self._start = match[self._kind], match.start(self._kind)
        return taken

    def _accept(self, token: str) -> bool:
        return self._token == token and bool(self._take())

    def _invalid(self, reason: str) -> InvalidConfig:
        if self._kind == "end":
            reason = "the text ends too soon"
        elif self._token in ('"', "'"):
            reason = "a string has no end, or a backslash in it is not doubled"
        line = self._text.count("\n", 0, min(self._start, len(self._text.rstrip()))) + 1
        return InvalidConfig(f"line {line} cannot be parsed: {reason}")

    def _record_unknown(self, name: str, known: tuple[str, ...], *, is_field: bool) -> None:
        unknown = Unknown(name[:_MAX_NAME_LENGTH], known, is_field)
        if len(self.unknown) < _MAX_UNKNOWN_NAMES and unknown not in self.unknown:
            self.unknown.append(unknown)

    def message(self, type: str, closer: str, depth: int) -> Message:
        """Parse fields up to `closer`. An unknown field has the type "", and only its syntax is checked."""
        if depth > _MAX_DEPTH:
            raise self._invalid("it is nested too deeply")
        message, fields = Message(type), MESSAGES.get(type, {})
        while self._token != closer:
            if self._kind != "word":
                raise self._invalid("a field's name should come here")
            name, start = self._token, self._start
            if field := fields.get(name):
                self._refuse_repeat(message, name, field)
            elif type:
                self._record_unknown(name, tuple(fields), is_field=True)
            self._take()
            values = self._values(name[:_MAX_NAME_LENGTH], field or _UNKNOWN_FIELD, depth)
            if field and field.is_repeated:
                message.setdefault(name, []).extend(values)
            elif field:
                (message[name],) = values
            if field and not depth:
                self.spans[name] = (start, self._taken_end)
            if self._token in (",", ";"):
                self._take()
        self._take()
        return message

    def _refuse_repeat(self, message: Message, name: str, field: Field) -> None:
        fields = MESSAGES[message.type]
        if field.is_alternative:
            if other := next((other for other in message if fields[other].is_alternative), None):
                raise self._invalid(f"{name} is given twice" if other == name else f"{name} excludes {other}")
        # A scalar that was given its default value counts as not given.
        elif name in message and not field.is_repeated:
            is_default = field.type not in MESSAGES and message[name] == Message(message.type)[name]
            if not is_default:
                raise self._invalid(f"{name} is given twice")

    def _values(self, name: str, field: Field, depth: int) -> list[Any]:
        if not self._accept(":") and field.type and field.type not in MESSAGES:
            raise self._invalid(f"a colon should follow {name}")
        if not (field.is_repeated and self._accept("[")):
            return [self._value(name, field.type, depth)]
        values: list[Any] = []
        while not self._accept("]"):
            if values and not self._accept(","):
                raise self._invalid(f"a comma or ] should follow an item of {name}")
            values.append(self._value(name, field.type, depth))
        return values

    def _value(self, name: str, type: str, depth: int) -> Any:
        if self._token in _CLOSERS and (not type or type in MESSAGES):
            return self.message(type, _CLOSERS[self._take()], depth + 1)
        if self._kind == "string" and type in ("", "string"):
            pieces = []
            while self._kind == "string":
                pieces.append(self._take()[1:-1])
            return _unescape("".join(pieces))
        negative = self._accept("-")
        if (value := self._scalar(type, negative)) is None:
            expected = (
                "a message in braces" if type in MESSAGES else f"of the type {type or 'that it declares'}"
            )
            raise self._invalid(f"the value of {name} must be {expected}")
        self._take()
        return value

    def _scalar(self, type: str, negative: bool) -> object:
        """Return the value of the current token, or None if it is not of this type."""
        token, sign = self._token, -1 if negative else 1
        if self._kind not in ("word", "number"):
            return None
        if type == "bool":
            return None if negative else _BOOLEANS.get(token)
        if type in ("float", "double"):
            try:
                return sign * float(token if self._kind == "word" else token.rstrip("fF"))
            except ValueError:
                return None
        if type in ENUMS and self._kind == "word" and not negative:
            if token not in ENUMS[type]:
                self._record_unknown(token, ENUMS[type], is_field=False)
            return token[:_MAX_NAME_LENGTH]
        if (type in ENUMS or type in _RANGES) and _INTEGER.fullmatch(token):
            number = sign * int(token, 16 if token[1:2] in ("x", "X") else 8 if token[0] == "0" else 10)
            if type in ENUMS:
                return ENUMS[type][number] if 0 <= number < len(ENUMS[type]) else str(number)
            return number if number in _RANGES[type] else None
        return None if type else token


def _unescape(text: str) -> str:
    def byte_of(match: re.Match[str]) -> str:
        escape = match[1]
        if escape[0] in "uU":
            return chr(min(int(escape[1:], 16), 0x10FFFF)).encode(errors="replace").decode("latin-1")
        if escape[0] in "xX01234567":
            return chr((int(escape, 8) if escape.isdigit() else int(escape[1:], 16)) % 256)
        return dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True)).get(escape, escape)

    text = re.sub(r"\\([0-7]{1,3}|[xX][0-9a-fA-F]{1,2}|u.{4}|U.{8}|.)", byte_of, text)
    return text.encode("latin-1").decode(errors="replace")
