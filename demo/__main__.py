"""`make demo`: train a model, upload it to MinIO, fetch it as a pod would, load it and predict."""

import io
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import joblib
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

from initializer import read_manifest
from tests.support.command import MANIFEST, clean_environment
from tests.support.minio import Minio

PROGRAM = Path(sys.executable).with_name("storage-initializer")
URI = "s3://models/iris"


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def initializer(*arguments: str, env: dict[str, str]) -> None:
    print("$", shlex.join([PROGRAM.name, *arguments]), flush=True)
    if code := subprocess.call([PROGRAM, *arguments], env=clean_environment(env)):
        sys.exit(code)


def main(scratch: Path) -> None:
    iris, dest = load_iris(), scratch / "models"

    heading("Start MinIO (the first run downloads it from conda-forge)")
    with Minio(scratch / "minio") as minio:
        heading(f"Train a scikit-learn model and upload it to {URI} at {minio.url}")
        trained, saved = LogisticRegression(max_iter=500).fit(iris.data, iris.target), io.BytesIO()
        joblib.dump(trained, saved)
        minio.bucket("models").put({"iris/model.joblib": saved.getvalue()})

        heading("Fetch it")
        initializer(URI, str(dest), env=minio.env())

    heading(f"Read {MANIFEST}, and check the files against it")
    for file in read_manifest(dest).files:
        print(f"{file.path}: {file.size} bytes, verified by {file.verified_by}, SHA-256 {file.sha256}")
    initializer("verify", str(dest), env={})

    heading("Load it and predict")
    flowers = iris.data[::50]
    predicted = joblib.load(dest / "model.joblib").predict(flowers)
    for flower, species in zip(flowers, predicted, strict=True):
        print(flower, "->", iris.target_names[species])
    if list(predicted) != list(trained.predict(flowers)):
        sys.exit("The fetched model does not predict as the trained one does.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="demo-") as directory:
        main(Path(directory))
