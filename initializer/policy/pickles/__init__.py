"""The gate behind --pickles. It reads each pickle's opcodes, and never loads one."""

from collections.abc import Collection, Mapping

from initializer.core.errors import UnsafeContent
from initializer.core.text import abbreviate_list
from initializer.formats import Open
from initializer.policy.pickles.known import is_known
from initializer.policy.pickles.search import Found, pickles_in

_LEAVE_OUT = "leave the file out with STORAGE_IGNORE_PATTERNS if the server does not open it."
_SAFER = "save the model in a format that holds no code, such as safetensors, ONNX or XGBoost's JSON"


def refuse_pickles(
    sizes: Mapping[str, int], open: Open, mode: str, extra_imports: Collection[str] = ()
) -> None:
    """Raise UnsafeContent for the first pickle that `mode` does not admit: "allow", "known" or "none"."""
    if mode == "allow":
        return
    extra = frozenset(extra_imports)
    for path in sorted(sizes):
        with open(path) as file:
            for found in pickles_in(path, sizes[path], file):
                _judge(found, mode, extra)


def _judge(found: Found, mode: str, extra_imports: frozenset[str]) -> None:
    place = found.place[:400]
    if mode == "none" and not found.problem:
        raise UnsafeContent(f"{place} holds a pickle, and --pickles is none", f"{_SAFER}, or {_LEAVE_OUT}")
    refused = sorted(str(i) for i in found.imports if not is_known(i) and str(i) not in extra_imports)
    if mode == "known" and refused:
        raise UnsafeContent(
            f"{place} holds a pickle that imports {abbreviate_list(refused)}, which --pickles known does not admit",
            f"add the names that you trust to --pickle-imports (STORAGE_PICKLE_IMPORTS); or {_SAFER}.",
        )
    if found.problem:
        message = f"{place} {found.problem}, so --pickles {mode} cannot tell what loading it would run"
        raise UnsafeContent(message, f"save it again with its own library, or {_LEAVE_OUT}")
