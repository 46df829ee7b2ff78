"""Seldon Core 1's XGBOOST_SERVER, with the Seldon protocol."""

from initializer.layouts.draft import Draft
from initializer.layouts.servers._steps import booster_name, expect_file, lift_model_file, rename
from initializer.layouts.verdict import Verdict

_NAMES = ("model.json", "model.bst")


def arrange(draft: Draft) -> None:
    path = lift_model_file(draft, "xgboost", names=_NAMES)
    if path and path != "model.bst":
        rename(draft, path, booster_name(draft, path))


def check(draft: Draft, verdict: Verdict) -> None:
    verdict.file = expect_file(draft, verdict, "", _NAMES, "xgboost")
