"""The field names and types of Triton's ModelConfig. A test holds them to tritonclient's descriptor."""

from typing import NamedTuple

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


class Field(NamedTuple):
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
