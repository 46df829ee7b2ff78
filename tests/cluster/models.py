"""Small models in the shapes that the examples name."""

import functools
import subprocess

from tests.support import tools
from tests.support.samples import zip_of

_TRAIN = """
import io, sys, joblib
from sklearn.linear_model import LogisticRegression
buffer = io.BytesIO()
joblib.dump(LogisticRegression().fit([[0], [1]], [0, 1]), buffer)
sys.stdout.buffer.write(buffer.getvalue())
"""


@functools.cache
def joblib_file() -> bytes:
    """Written by the versions that k8s/incidents/2-newer-joblib names."""
    python = tools.python_env("scikit-learn==1.5.2", "joblib==1.5.3") / "bin/python"
    return subprocess.run([python, "-c", _TRAIN], capture_output=True, check=True).stdout


def triton(**versions: int) -> dict[str, bytes]:
    """A repository of Python-backend models, each with that many versions."""
    files = {}
    for name, count in versions.items():
        files[f"{name}/config.pbtxt"] = f'name: "{name}"\nbackend: "python"\n'.encode()
        for version in range(1, count + 1):
            files[f"{name}/{version}/model.py"] = (
                f"class TritonPythonModel:\n    v = '{name}{version}'\n".encode()
            )
    return files


def pytorch(*class_files: str) -> dict[str, bytes]:
    weights = zip_of({"archive/data.pkl": b"\x80\x02}q\x00.", "archive/version": b"3\n"})
    return {"model.pt": weights} | dict.fromkeys(class_files, b"class Net:\n    pass\n")
