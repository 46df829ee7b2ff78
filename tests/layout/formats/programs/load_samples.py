"""Loads models with their formats' own libraries, and prints as JSON whether each one loaded.

    load_samples.py KIND PATH...

Each load has a process of its own, since some of these libraries abort on a damaged file.
"""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy

ROW = numpy.ones((1, 4), "float32")


def safetensors(path):
    importlib.import_module("safetensors.numpy").load_file(path)


def gguf(path):
    """The Python reader takes one file, so this finds a split model's parts as llama.cpp does."""
    import gguf

    field = gguf.GGUFReader(path).fields.get("split.count")
    for number in range(2, (field.contents() if field else 1) + 1):
        gguf.GGUFReader(path.replace("-00001-", f"-{number:05}-"))


def onnx(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(path, options).run(None, {"x": ROW})


def openvino(path):
    importlib.import_module("openvino").Core().read_model(path)


def savedmodel(path):
    """As TensorFlow Serving does: in a session, with the graph's restore operation if there is an index."""
    tf = importlib.import_module("tensorflow").compat.v1
    loader = importlib.import_module("tensorflow.python.saved_model.loader_impl").SavedModelLoader(
        str(Path(path).parent)
    )
    with tf.Session(graph=tf.Graph()) as session:
        saver, _ = loader.load_graph(session.graph, ["serve"])
        if Path(path).with_name("variables").joinpath("variables.index").exists():
            loader.restore_variables(session, saver)
        signature = loader.get_meta_graph_def_from_tags(["serve"]).signature_def["serving_default"]
        session.run(signature.outputs["output_0"].name, {signature.inputs["x"].name: ROW})


def tflite(path):
    importlib.import_module("tensorflow").lite.Interpreter(path).allocate_tensors()


def keras(path):
    importlib.import_module("keras").saving.load_model(path)


def hdf5(path):
    importlib.import_module("h5py").File(path).visit(str.isspace)


def xgboost(path):
    importlib.import_module("xgboost").Booster(model_file=path)


def lightgbm(path):
    importlib.import_module("lightgbm").Booster(model_file=path).predict(ROW[:, :3])


def catboost(path):
    importlib.import_module("catboost").CatBoost().load_model(path)


def skops(path):
    importlib.import_module("skops.io").load(path)


def pickle(path):
    importlib.import_module("joblib").load(path)


def pytorch(path):
    importlib.import_module("torch").load(path)


def torchscript(path):
    importlib.import_module("torch").jit.load(path)


# Imported once, before the processes part.
LIBRARIES = {
    **dict.fromkeys(("savedmodel", "tflite", "keras"), "tensorflow"),
    **dict.fromkeys(("pytorch", "torchscript"), "torch"),
    "onnx": "onnxruntime",
    "hdf5": "h5py",
    "skops": "skops.io",
    "pickle": "sklearn.ensemble",
}


def loads(kind, path):
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(1, 2)
        # joblib and LightGBM spin for ever on some damaged files.
        signal.setitimer(signal.ITIMER_PROF, 2 if kind in ("pickle", "lightgbm") else 30)
        try:
            globals()[kind](path)
        except BaseException:
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    importlib.import_module(LIBRARIES.get(sys.argv[1], sys.argv[1]))
    print(json.dumps([loads(sys.argv[1], path) for path in sys.argv[2:]]))
