"""KServe's LightGBM server."""

from initializer.layouts.draft import Draft
from initializer.layouts.servers import _kserve
from initializer.layouts.verdict import Verdict

_SUFFIXES = (".bst",)


def arrange(draft: Draft) -> None:
    _kserve.arrange(draft, "lightgbm", _SUFFIXES)


def check(draft: Draft, verdict: Verdict) -> None:
    _kserve.check(draft, verdict, "lightgbm", _SUFFIXES)
