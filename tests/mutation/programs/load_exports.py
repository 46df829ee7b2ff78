"""ONNX Runtime and the gguf library, on the files that their servers would give them."""

import hashlib
from pathlib import Path

import gguf
import numpy
import onnxruntime


def onnx(repository):
    """The build of Triton on PyPI has no ONNX backend, so this picks the file by that backend's rules."""
    (model,) = (path for path in Path(repository).iterdir() if path.is_dir())
    # With no config.pbtxt, the first directory decides the backend.
    assert (min(path for path in model.iterdir() if path.is_dir()) / "model.onnx").exists()
    path = max((path for path in model.iterdir() if path.name.isdigit()), key=lambda path: int(path.name))
    path /= "model.onnx"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path / "model.onnx" if path.is_dir() else path, options)
    return session.run(None, {"x": numpy.ones((1, 4), "float32")})[0].round(4).tolist()


def quantised(directory):
    """The server is given one file's path, and finds a split model's other parts by name."""
    path = min(
        (path for path in Path(directory).glob("[!.]*.gguf")), key=lambda path: ("-00002-" in path.name, path)
    )
    first = gguf.GGUFReader(path)
    field = first.fields.get("split.count")
    assert not field or "-00001-of-" in path.name
    others = [
        str(path).replace("-00001-", f"-{n:05}-") for n in range(2, field.contents() + 1 if field else 2)
    ]
    tensors = [tensor for reader in (first, *map(gguf.GGUFReader, others)) for tensor in reader.tensors]
    return hashlib.sha256(b"".join(tensor.data.tobytes() for tensor in tensors)).hexdigest()
