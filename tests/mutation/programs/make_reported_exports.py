"""Saves ONNX graphs in Triton repositories, and MLflow pipelines, as MODEL/KIND/."""

import importlib
import sys
from pathlib import Path

import mlflow
import numpy
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVR

random = numpy.random.default_rng(0)
# Each step is an operator and the shapes of its weights.
GRAPHS = {
    "perceptron": [("Gemm", (4, 8), (8,)), ("Relu",), ("Gemm", (8, 3), (3,)), ("Softmax",)],
    "normalised": [("LayerNormalization", (4,), (4,)), ("MatMul", (4, 3)), ("Tanh",)],
    "scaled": [("Sub", (4,)), ("Mul", (4,)), ("Sigmoid",)],
}


def network(steps):
    values, nodes, weights = ["x", *(f"h{n}" for n in range(1, len(steps))), "y"], [], []
    for n, (operator, *shapes) in enumerate(steps):
        own = [
            numpy_helper.from_array(random.random(shape, "float32"), f"w{n}_{k}")
            for k, shape in enumerate(shapes)
        ]
        nodes.append(helper.make_node(operator, [values[n], *(w.name for w in own)], [values[n + 1]]))
        weights += own
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in "xy")
    graph = helper.make_graph(nodes, "net", [x], [y], weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def newest_ir(model):
    """The onnx package stamps its own IR version, which is ahead of the runtime's."""
    model.ir_version = onnx.IR_VERSION


def half_converted(model):
    """A conversion to 16-bit floats changed the weights and not what they are combined with."""
    for weight in model.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype("float16"), weight.name))


def unsorted(model):
    """Harmless: a converter appended the first node last. The checker objects, and the runtime sorts."""
    model.graph.node.append(model.graph.node[0])
    del model.graph.node[0]


for name, steps in GRAPHS.items():
    original = network(steps).SerializeToString()
    for kind, change in {
        "original": lambda model: None,
        "ONNX of a newer IR version": newest_ir,
        "ONNX half converted to float16": half_converted,
        "ONNX with unsorted nodes": unsorted,
    }.items():
        change(model := onnx.load_from_string(original))
        Path(name, kind, "m/1").mkdir(parents=True)
        onnx.save(model, Path(name, kind, "m/1/model.onnx"))


def squared(rows):
    return rows**2


Path("team_features.py").write_text("def squared(rows):\n    return rows**2\n")
sys.path.append(".")
imported = importlib.import_module("team_features").squared
rows = random.random((40, 4))
for name, estimator in {"ridge": Ridge(), "neighbours": KNeighborsRegressor(), "svr": SVR()}.items():
    for kind, function, code in (
        ("original", imported, ["team_features.py"]),
        # The pickle imports a module that was not logged with it.
        ("pickle needs a module left behind", imported, None),
        # The function was defined in the training script or notebook.
        ("pickle needs the training script", squared, None),
    ):
        pipeline = make_pipeline(FunctionTransformer(function), estimator).fit(rows, rows.sum(axis=1))
        mlflow.sklearn.save_model(
            pipeline,
            f"{name}/{kind}",
            code_paths=code,
            serialization_format="pickle",
            pip_requirements=["scikit-learn"],
        )
