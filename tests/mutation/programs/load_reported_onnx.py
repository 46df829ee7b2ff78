"""ONNX Runtime, on the file that Triton's backend would give it."""

import numpy
import onnxruntime


def load(repository):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{repository}/m/1/model.onnx", options)
    return session.run(None, {"x": numpy.array([[0.1, 0.2, 0.3, 0.4]], "float32")})[0].round(4).tolist()
