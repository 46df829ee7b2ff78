"""KServe's scikit-learn server."""

from initializer.layouts.draft import Draft
from initializer.layouts.servers import _kserve
from initializer.layouts.verdict import Verdict

_SUFFIXES = (".joblib", ".pkl", ".pickle")


def arrange(draft: Draft) -> None:
    _kserve.arrange(draft, "pickle", _SUFFIXES)


def check(draft: Draft, verdict: Verdict) -> None:
    _kserve.check(draft, verdict, "pickle", _SUFFIXES)
