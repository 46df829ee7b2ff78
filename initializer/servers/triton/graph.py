"""Holds a config.pbtxt to an ONNX graph, as Triton's ONNX Runtime backend does when it loads a model.

The backend sees an output's shape after ONNX Runtime has inferred it, which may settle a dimension that the
graph leaves open. So an output is compared only where the graph states a size.
"""

from collections.abc import Iterator, Mapping

from initializer.formats import onnx
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import listed
from initializer.layout.report import LoadReport
from initializer.servers.triton.config import Config, Tensor

# By ONNX's number for an element type.
_TYPES = {
    1: "FP32",
    2: "UINT8",
    3: "INT8",
    4: "UINT16",
    5: "INT16",
    6: "INT32",
    7: "INT64",
    8: "STRING",
    9: "BOOL",
    10: "FP16",
    11: "FP64",
    12: "UINT32",
    13: "UINT64",
    16: "BF16",
}
_MAX_ERRORS = 5

# What is wrong, and its fix.
_Problems = Iterator[tuple[str, str]]


def check_graph(
    editor: LayoutEditor, report: LoadReport, config_path: str, config: Config, path: str
) -> None:
    graph = editor.remembered(("onnx", path), lambda: onnx.signature(path, editor.files[path], editor.open))
    if graph is None:
        return
    problems = [
        *_interface_problems(config, graph),
        *_tensor_problems(config, "input", config.inputs, graph.inputs),
        *_tensor_problems(config, "output", config.outputs, graph.outputs),
    ]
    subject = (
        f"{config_path} does not fit {path}" if config_path in editor.files else f"Triton refuses {path}"
    )
    for problem, fix in problems[:_MAX_ERRORS]:
        report.error("graph-mismatch", f"{subject}: {problem}", fix, path)


def _interface_problems(config: Config, graph: onnx.Signature) -> _Problems:
    """Yield what is wrong with the graph's inputs and outputs as a whole."""
    for name, value in (graph.inputs | graph.outputs).items():
        if value.element_type is None:
            fix = "export the model with tensors only; for skl2onnx, pass options={'zipmap': False}."
            yield f"the graph's {name[:100]} is a sequence or a map, and the backend takes only tensors", fix
    if config.has_implicit_inputs:
        return
    required = graph.required or []
    # With no inputs in the config, the backend completes them from the graph.
    absent = [name[:100] for name in required if name not in config.inputs]
    if absent and config.inputs and config.inputs.keys() <= graph.inputs.keys():
        yield f"the graph also needs the input {listed(absent)}", "add it to the config's inputs."
    is_completed = not (config.inputs and config.outputs)
    inputs, outputs = (required, graph.outputs) if is_completed else (config.inputs, config.outputs)
    for names, declared, values in (
        (inputs, config.inputs, graph.inputs),
        (outputs, config.outputs, graph.outputs),
    ):
        for name in names if config.max_batch_size > 0 else ():
            shape = values[name].shape if name in values else ()
            if shape and shape[0] != -1 and not (name in declared and declared[name].is_irregular):
                fix = "set max_batch_size: 0 and give whole shapes in dims, or export a dynamic first axis."
                yield (
                    f"max_batch_size is set, and the graph's {name[:100]} has the fixed shape {list(shape)}",
                    fix,
                )
                return


def _tensor_problems(
    config: Config, role: str, declared: Mapping[str, Tensor], values: Mapping[str, onnx.Value]
) -> _Problems:
    if unknown := [name[:100] for name in sorted(declared.keys() - values.keys())]:
        actual = listed([name[:100] for name in values])
        yield (
            f"it has the {role} {listed(unknown)}, and the graph has only {actual}",
            "use the graph's own names.",
        )
    for name in (name for name in declared if name in values):
        tensor, value, subject = declared[name], values[name], f"the {role} {name[:100]}"
        kind = _TYPES.get(value.element_type or 0)
        if kind and tensor.data_type not in (f"TYPE_{kind}", "TYPE_INVALID"):
            yield f"{subject} is {tensor.data_type}, and the graph's is {kind}", f"write TYPE_{kind}."
        if tensor.dims and value.shape and not tensor.is_irregular and not _fits(config, role, tensor, value):
            is_batched = config.max_batch_size > 0
            after = " after the batch's" if is_batched else ""
            problem = (
                f"{subject} has the dims {list(tensor.shape)}{after}, and the graph's are {list(value.shape)}"
            )
            wanted = list(value.shape[is_batched:])
            yield problem, f"write dims: {wanted}." if wanted else "write dims: [1] reshape { shape: [] }."


def _fits(config: Config, role: str, tensor: Tensor, value: onnx.Value) -> bool:
    # A backend that completes the config turns batching on if the graph allows it.
    may_batch = config.max_batch_size > 0 or not (config.inputs and config.outputs)
    shapes = [value.shape[1:]] * may_batch + [value.shape] * (config.max_batch_size == 0)
    # A wrongly declared size of an output becomes -1 when ONNX Runtime infers another.
    open_sizes = (-1,) if role == "output" else ()
    return any(
        len(shape) == len(tensor.shape)
        and all(
            size == -1 or given in (size, *open_sizes)
            for size, given in zip(shape, tensor.shape, strict=True)
        )
        for shape in shapes
    )
