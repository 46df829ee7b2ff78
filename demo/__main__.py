"""`make demo`: push a model to MinIO, fetch it as a pod would, predict, push another, and roll back."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import joblib
from sklearn.datasets import load_iris
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression

from tests.support.command import clean_environment
from tests.support.minio import Minio

PROGRAM = Path(sys.executable).with_name("storage-initializer")
URI = "s3://models/iris"
IRIS = load_iris()
FLOWERS = IRIS.data[::50]


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def main(scratch: Path, env: dict[str, str]) -> None:
    def initializer(*arguments: str) -> str:
        print("$", shlex.join([PROGRAM.name, *arguments]), flush=True)
        command = [PROGRAM, *arguments]
        done = subprocess.run(command, env=env, cwd=scratch, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout, end="", flush=True)
        if done.returncode:
            sys.exit(done.returncode)
        return done.stdout.strip()

    def push(model: object) -> str:
        (scratch / "export").mkdir(exist_ok=True)
        joblib.dump(model, scratch / "export/model.joblib")
        return initializer("push", "./export", URI, "--server", "sklearnserver")

    def serve(expected: LogisticRegression | DummyClassifier) -> None:
        initializer(URI, "./models", "--server", "sklearnserver")
        predicted = joblib.load(scratch / "models/model.joblib").predict(FLOWERS)
        for flower, species in zip(FLOWERS, predicted, strict=True):
            print(flower, "->", IRIS.target_names[species], flush=True)
        if list(predicted) != list(expected.predict(FLOWERS)):
            sys.exit("The fetched model does not predict as the released one does.")

    heading("Train a scikit-learn model and push it")
    good = LogisticRegression(max_iter=500).fit(IRIS.data, IRIS.target)
    first_release = push(good)

    heading("Fetch it as a pod would, and predict")
    serve(good)

    heading("Push a worse model to the same name, and predict again")
    worse = DummyClassifier().fit(IRIS.data, IRIS.target)
    push(worse)
    serve(worse)

    heading("Roll back, by pushing the first release's URI")
    initializer("push", first_release, URI)
    initializer("releases", URI)
    serve(good)


if __name__ == "__main__":
    heading("Start MinIO (the first run downloads it from conda-forge)")
    with tempfile.TemporaryDirectory(prefix="demo-") as directory, Minio(Path(directory, "minio")) as minio:
        minio.bucket("models")
        main(Path(directory), clean_environment(minio.env()))
