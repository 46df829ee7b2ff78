"""Seldon Core 1's SKLEARN_SERVER, with the Seldon protocol."""

from initializer.layouts.draft import Draft
from initializer.layouts.servers._steps import expect_file, lift_model_file, rename
from initializer.layouts.verdict import Verdict

_NAME = "model.joblib"


def arrange(draft: Draft) -> None:
    if path := lift_model_file(draft, "pickle", names=[_NAME]):
        rename(draft, path, _NAME)


def check(draft: Draft, verdict: Verdict) -> None:
    verdict.file = expect_file(draft, verdict, "", [_NAME], "pickle")
