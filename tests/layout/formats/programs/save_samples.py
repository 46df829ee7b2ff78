"""Saves one small model of each format into the working directory, with the format's own library.

    save_samples.py GROUP...

The files in ../samples came from this: the groups `torch` and `old_xgboost` in environments that have
PyTorch and XGBoost 2, and the others in the one of ../libraries.py.
"""

import os
import sys

import numpy

RANDOM = numpy.random.default_rng(0)
FEATURES = RANDOM.random((60, 3))
LABELS = (FEATURES[:, 0] > 0.5).astype(int)
WEIGHTS = RANDOM.random((4, 80), dtype="float32")


def safetensors():
    from safetensors.numpy import save_file

    tensors = {
        "a": WEIGHTS,
        "b": WEIGHTS[0].astype("float16"),
        "empty": WEIGHTS[:0],
        "flag": numpy.ones(3, bool),
    }
    save_file(tensors, "model.safetensors", {"format": "np"})


def gguf():
    import gguf

    for name, options in (("model.gguf", {}), ("split.gguf", {"split_max_tensors": 1})):
        writer = gguf.GGUFWriter(name, "llama", **options)
        writer.add_token_list([f"token{number}" for number in range(20)])
        writer.add_token_scores([0.5] * 20)
        writer.add_tensor("a", WEIGHTS)
        quantised = gguf.quantize(WEIGHTS[:, :64], gguf.GGMLQuantizationType.Q8_0)
        writer.add_tensor("b", quantised, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def onnx():
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    def value(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    # One weight is an initialiser, and the other a constant in a node.
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(WEIGHTS[0], "b")),
        helper.make_node("Add", ["product", "b"], ["y"]),
    ]
    weights = [numpy_helper.from_array(WEIGHTS, "w")]
    graph = helper.make_graph(nodes, "net", [value("x", [1, 4])], [value("y", [1, 80])], weights)
    model = helper.make_model(
        graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)], producer_name="sample"
    )
    onnx.save(model, "model.onnx")
    external = {"location": "net.onnx.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, "net.onnx", save_as_external_data=True, **external)


def openvino():
    import openvino

    openvino.save_model(openvino.Core().read_model("model.onnx"), "model.xml", compress_to_fp16=False)


def tensorflow():
    import keras
    import tensorflow as tf

    class Net(tf.Module):
        def __init__(self, weights):
            self.weights = weights

        @tf.function(input_signature=[tf.TensorSpec([1, 4])])
        def __call__(self, x):
            return x @ self.weights

    for name, weights in (("saved", tf.Variable(WEIGHTS)), ("frozen", tf.constant(WEIGHTS))):
        net = Net(weights)
        tf.saved_model.save(net, name, signatures=net.__call__)
        os.remove(f"{name}/fingerprint.pb")
    with open("model.tflite", "wb") as file:
        file.write(tf.lite.TFLiteConverter.from_saved_model("saved").convert())
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.save("model.keras")
    model.save("model.h5")


def boosters():
    import catboost
    import lightgbm
    import xgboost

    booster = xgboost.train({"max_depth": 2}, xgboost.DMatrix(FEATURES, LABELS), 3)
    booster.save_model("xgboost.json")
    booster.save_model("xgboost.ubj")
    options = {"min_data_in_leaf": 2, "num_leaves": 3, "verbose": -1}
    lightgbm.train(options, lightgbm.Dataset(FEATURES, LABELS), 3).save_model("lightgbm.txt")
    model = catboost.CatBoostClassifier(iterations=3, depth=2, verbose=False, allow_writing_files=False)
    model.fit(FEATURES, LABELS).save_model("model.cbm")


def old_xgboost():
    import xgboost

    xgboost.train({"max_depth": 2}, xgboost.DMatrix(FEATURES, LABELS), 3).save_model("old.deprecated")
    os.rename("old.deprecated", "old.bst")


def scikit_learn():
    import joblib
    import skops.io
    from sklearn.ensemble import GradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    skops.io.dump(LogisticRegression().fit(FEATURES, LABELS), "model.skops")
    model = GradientBoostingClassifier(n_estimators=2, max_depth=1).fit(FEATURES, LABELS)
    joblib.dump(model, "model.joblib")
    joblib.dump(model, "packed.joblib", compress=3)


def torch():
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8)).eval()
    torch.save(net.state_dict(), "state.pt")
    torch.save(net.state_dict(), "legacy.pt", _use_new_zipfile_serialization=False)
    torch.jit.trace(net[0], torch.ones(1, 4)).save("traced.pt")


if __name__ == "__main__":
    for group in sys.argv[1:]:
        globals()[group]()
