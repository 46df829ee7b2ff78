"""KServe's XGBoost server."""

from initializer.layouts.draft import Draft
from initializer.layouts.servers import _kserve
from initializer.layouts.verdict import Verdict

_SUFFIXES = (".bst", ".json", ".ubj")


def arrange(draft: Draft) -> None:
    _kserve.arrange(draft, "xgboost", _SUFFIXES)


def check(draft: Draft, verdict: Verdict) -> None:
    _kserve.check(draft, verdict, "xgboost", _SUFFIXES)
