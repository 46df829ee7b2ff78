"""What wrote a pickle. tests/servers/test_releases.py holds the rules against real old releases."""

import pickle

import joblib
import numpy
import pytest
import sklearn
from sklearn.neighbors import KNeighborsClassifier

from tests.layout import samples as s
from tests.layout.samples import deliver, dumped, fitted_tree


def serialiser(delivery):
    (only,) = delivery.layout["serialisers"]
    return only


@pytest.mark.parametrize("compression", [None, "zlib", "gzip", "bz2", "xz", "lzma", "lz4"])
def test_joblib_is_read_through_each_compression(tmp_path, compression):
    content = dumped(fitted_tree(), compress=(compression, 3) if compression else 0, protocol=4)
    delivery = deliver(tmp_path, {"model": content})
    facts = serialiser(delivery)
    assert "sklearn.tree._tree" in facts.pop("modules")
    assert facts == {
        "path": "model",
        "compression": compression,
        "pickle_protocol": 4,
        "joblib": ">=1.2",
        "scikit_learn": sklearn.__version__,
        "numpy": "2",
    }
    assert delivery.layout["format"] == "joblib"
    delivery.result.says(f"scikit-learn {sklearn.__version__}, joblib >=1.2")


@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle_of_each_protocol(tmp_path, protocol):
    from sklearn.linear_model import LinearRegression

    content = pickle.dumps(LinearRegression().fit([[0], [1]], [0, 1]), protocol)
    facts = serialiser(deliver(tmp_path, {"model.pkl": content}))
    assert (facts["scikit_learn"], facts["numpy"], facts["joblib"]) == (sklearn.__version__, "2", None)
    assert facts["pickle_protocol"] == (protocol if protocol >= 2 else None)


def test_a_version_behind_large_arrays(tmp_path):
    features = numpy.random.default_rng(0).random((8000, 50))
    model = KNeighborsClassifier(algorithm="brute").fit(features, numpy.arange(8000) % 2)
    files = {"plain.joblib": dumped(model), "packed.joblib": dumped(model, compress=1)}

    def versions(*options):
        found = deliver(tmp_path, files, *options, dest=f"dest{len(options)}").layout["serialisers"]
        return {facts["path"]: facts["scikit_learn"] for facts in found}

    assert versions() == {"plain.joblib": sklearn.__version__, "packed.joblib": None}
    assert versions("--runtime", "python==3.11") == dict.fromkeys(files, sklearn.__version__)


@pytest.mark.parametrize(
    ("runtime", "phrases"),
    [
        (
            "scikit-learn==0.20.3,joblib==0.13",
            ["joblib 1.2 or later", "joblib 0.13", sklearn.__version__, "0.20.3"],
        ),
        ("sklearn == 1.2.2", ["decision tree", "scikit-learn 1.2.2", sklearn.__version__]),
        ("numpy==1.24", ["NumPy 2", "numpy 1.24"]),
        ("python==3.7", ["protocol 5", "python 3.7"]),
    ],
)
def test_a_known_mismatch_fails_and_names_both_sides(tmp_path, runtime, phrases):
    files = {"model.joblib": dumped(fitted_tree(), protocol=5)}
    deliver(tmp_path, files, "--runtime", runtime).refused(*phrases)


@pytest.mark.parametrize(
    ("runtime", "warnings"),
    [
        (f"scikit-learn=={sklearn.__version__},joblib=={joblib.__version__},numpy=={numpy.__version__}", []),
        ("joblib==1", []),
        ("scikit-learn==1.5.2", ["runtime-differs"]),
        ("numpy==1.26", ["runtime-differs"]),
    ],
)
def test_what_the_bytes_do_not_settle_is_at_most_a_warning(tmp_path, runtime, warnings):
    assert (
        deliver(tmp_path, {"model.joblib": dumped(fitted_tree())}, "--runtime", runtime).codes() == warnings
    )


def test_a_file_that_cannot_be_inflated_does_not_pass_in_silence(tmp_path):
    files = {"model.joblib": b"\x1f\x8b" + bytes(99)}
    deliver(tmp_path, files, "--runtime", "joblib==1.1").refused("its gzip stream cannot be inflated")
    allowed = deliver(tmp_path, files, "--runtime", "joblib==1.1", "--allow-broken")
    assert sorted(allowed.codes()) == ["damaged", "runtime-unchecked"]


def test_a_pickle_that_is_cut_short(tmp_path):
    files = {"model.joblib": dumped(fitted_tree())[:-2]}
    deliver(tmp_path, files, "--server", "mlserver").refused("does not end as a pickle does")
    deliver(tmp_path, files).refused("does not end as a pickle does")


def test_nothing_is_unpickled(tmp_path):
    content = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    delivery = deliver(tmp_path, {"model.pkl": content}, "--server", "mlserver", "--runtime", "joblib==1.1")
    assert serialiser(delivery)["scikit_learn"] is None
    assert not (tmp_path / "ran").exists()


def test_a_class_from_the_training_script_stops_only_a_named_server(tmp_path):
    files = {"model.joblib": b"\x80\x02c__main__\nScaler\nq\x00)\x81."}
    deliver(tmp_path, files, "--server", "mlserver").refused("__main__.Scaler")
    assert deliver(tmp_path, files).codes() == ["needs-training-script"]


@pytest.mark.parametrize(
    "declared",
    [
        {
            "requirements.txt": b"--extra-index-url https://u:CANARY@h/\r\nMLflow==2.9.2\r\nown @ https://h/CANARY\r\n"
        },
        {"conda.yaml": b"dependencies:\n- python=3.9.1\n- own\n- pip:\n  - mlflow==2.9.2 # pinned\n"},
    ],
)
def test_mlflow_requirements_are_recorded_and_compared(tmp_path, declared):
    description = s.MLMODEL + b"    python_version: 3.9.18\n  sklearn:\n    sklearn_version: 1.3.2\n"
    files = {"MLmodel": description, "model.pkl": s.PICKLE} | declared
    delivery = deliver(tmp_path, files, "--runtime", "scikit-learn==1.5.0,python==3.9")
    assert delivery.layout["requirements"] == [
        "mlflow==2.9.2",
        "own",
        "python==3.9.18",
        "scikit-learn==1.3.2",
    ]
    assert delivery.codes() == ["runtime-differs"]
    delivery.result.says("declares scikit-learn 1.3.2, and the runtime has 1.5.0")
