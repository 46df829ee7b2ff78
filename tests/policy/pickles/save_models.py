"""Saves ordinary models into the working directory, in each way that their libraries offer."""

import pickle
import sys
import warnings

import numpy

FEATURES = numpy.random.default_rng(0).random((40, 4))
LABELS = numpy.arange(40) % 2


def save(name, model):
    import joblib

    joblib.dump(model, f"{name}.joblib")
    for protocol in (2, 5):
        with open(f"{name}-{protocol}.pkl", "wb") as file:
            pickle.dump(model, file, protocol)


def scikit_learn():
    """Every classifier, regressor and transformer that fits with its default settings."""
    from sklearn.utils import all_estimators

    for name, estimator in all_estimators(["classifier", "regressor", "transformer", "cluster"]):
        try:
            model = estimator()
            model.set_params(**{key: 2 for key in model.get_params() if key == "n_estimators"})
            model.fit(FEATURES, LABELS)
        except Exception:
            continue
        save(name, model)


def boosters():
    import lightgbm
    import xgboost

    save("xgboost", xgboost.XGBClassifier(n_estimators=2).fit(FEATURES, LABELS))
    save("booster", xgboost.train({}, xgboost.DMatrix(FEATURES, LABELS), 2))
    save("lightgbm", lightgbm.LGBMClassifier(n_estimators=2, verbose=-1).fit(FEATURES, LABELS))


def torch():
    import torch

    layer = torch.nn.TransformerEncoderLayer(4, 2, 8)
    net = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 1), torch.nn.BatchNorm1d(4), torch.nn.ReLU(), layer)
    optimiser = torch.optim.Adam(net.parameters())
    net(torch.ones(2, 4, 4)).sum().backward()
    optimiser.step()
    odd = [torch.ones(2, dtype=dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.bool)]
    checkpoint = {"model": net.state_dict(), "optimiser": optimiser.state_dict(), "loss": numpy.float64(1)}
    torch.save([checkpoint, odd, torch.eye(2).to_sparse(), torch.__version__], "checkpoint.pt")
    torch.save(checkpoint, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(net, "module.pt")
    torch.jit.script(net[:3]).save("scripted.pt")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for group in sys.argv[1:]:
        globals()[group]()
