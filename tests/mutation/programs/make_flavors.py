"""Saves a small MLflow model in each flavor, and a bare CatBoost model. The argument holds PyTorch."""

import site
import sys
from pathlib import Path

site.addsitedir(sys.argv[1])

import catboost
import joblib
import lightgbm
import mlflow
import numpy
import statsmodels.api
import torch
import xgboost
from onnx import TensorProto, helper, numpy_helper
from sklearn.linear_model import LinearRegression

FROM_CODE = """\
import mlflow


class Sums(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return model_input.sum(axis=1)


mlflow.models.set_model(Sums())
"""


class Wrapper(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.inner = joblib.load(context.artifacts["inner"])

    def predict(self, context, model_input, params=None):
        return self.inner.predict(model_input)


rows = numpy.random.default_rng(0).random((200, 4)).astype("float32")
values = rows.sum(axis=1)
# Naming the requirements saves MLflow from loading each model in a child process to infer them.
options = {"pip_requirements": ["numpy"]}

linear = LinearRegression().fit(rows, values)
mlflow.sklearn.save_model(linear, "skops", serialization_format="skops", **options)
mlflow.sklearn.save_model(linear, "cloudpickle", serialization_format="cloudpickle", **options)
mlflow.xgboost.save_model(xgboost.train({}, xgboost.DMatrix(rows, values), 3), "xgboost", **options)
mlflow.lightgbm.save_model(
    lightgbm.train({"verbose": -1}, lightgbm.Dataset(rows, values), 3), "lightgbm", **options
)
mlflow.statsmodels.save_model(statsmodels.api.OLS(values, rows).fit(), "statsmodels", **options)

trees = catboost.CatBoostClassifier(3, verbose=False, allow_writing_files=False).fit(
    rows, (values > 2).astype(int)
)
mlflow.catboost.save_model(trees, "catboost", **options)
Path("bare-catboost").mkdir()
trees.save_model("bare-catboost/model.cbm")

x, y = (helper.make_tensor_value_info(name, TensorProto.DOUBLE, [None, None]) for name in "xy")
weights = numpy_helper.from_array(numpy.random.default_rng(0).random((4, 64)), "w")
graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "net", [x], [y], [weights])
network = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
mlflow.onnx.save_model(network, "onnx", **options)

torch.manual_seed(0)
mlflow.pytorch.save_model(torch.nn.Linear(4, 1).double(), "pytorch", serialization_format="pickle", **options)

joblib.dump(linear, "inner.joblib")
mlflow.pyfunc.save_model("artifacts", python_model=Wrapper(), artifacts={"inner": "inner.joblib"}, **options)
Path("sums.py").write_text(FROM_CODE)
mlflow.pyfunc.save_model("from-code", python_model="sums.py", **options)
