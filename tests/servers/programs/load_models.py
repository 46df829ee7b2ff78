"""Loads each file given and predicts with it. Prints the error by path, or null, as JSON."""

import json
import os
import sys
import warnings

import joblib
import sklearn.ensemble
import sklearn.pipeline
import sklearn.svm  # noqa: F401 - imported once here, and not in each child

warnings.simplefilter("ignore")


def attempt(path):
    # In a child, as a mismatched file can crash the interpreter.
    reader, writer = os.pipe()
    if not os.fork():
        try:
            joblib.load(path).predict([[5.1, 3.5, 1.4, 0.2]])
        except BaseException as error:
            os.write(writer, (type(error).__name__ + ": " + str(error)[:200]).encode(errors="replace"))
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, errors="replace") as pipe:
        failure = pipe.read()
    return "crashed" if os.wait()[1] else failure or None


json.dump({path: attempt(path) for path in sys.argv[1:]}, sys.stdout)
