"""The Python files that a model brings, and that trust_remote_code imports."""

import ast
import codecs
from collections import deque
from collections.abc import Iterable

from initializer.core.paths import join
from initializer.formats.python_source import is_too_long
from initializer.layout import python_source
from initializer.layout.editor import LayoutEditor
from initializer.layout.report import LoadReport

_MAX_MODULES = 64
_FIX = "upload the model's .py files again, and check the allow and ignore patterns."


def follow(
    editor: LayoutEditor,
    report: LoadReport,
    directory: str,
    source: str,
    targets: Iterable[object],
    *,
    is_needed: bool,
) -> None:
    """Follow the "module.Class" references in the file `source`, and those modules' relative imports.

    Without `is_needed` the library may have a class of its own, so a missing file is only noted.
    """
    add_finding = report.error if is_needed else report.note
    # A target of the form "repository--module.Class" is fetched from the Hub.
    local = [target.rpartition(".") for target in targets if isinstance(target, str) and "--" not in target]
    pending = deque((source, join(directory, f"{module}.py"), name) for module, _, name in local)
    parsed: set[str] = set()
    while pending:
        referrer, path, name = pending.popleft()
        if path not in editor.files:
            add_finding("missing-file", f"{referrer} names {path}, which is not there", _FIX, referrer)
        if not is_needed or (content := editor.config(path)) is None:
            continue
        if name != "*" and name.encode() not in content and b"import *" not in content:
            add_finding("no-class", f"{path} does not define {name}, which {referrer} needs", _FIX, path)
        if referrer == source and content.startswith(codecs.BOM_UTF8):
            message = f"{path} starts with a byte order mark, which transformers cannot parse"
            add_finding("byte-order-mark", message, "save it as UTF-8 without one.", path)
        if content and path not in parsed:
            if len(parsed) == _MAX_MODULES:
                report.unchecked(path, f"only {_MAX_MODULES} of a model's modules are read")
                return
            parsed.add(path)
            report.opens(path, "python")
            imports = _relative_imports(content)
            pending += ((path, join(directory, f"{module}.py"), name) for module, name in imports)


def _relative_imports(content: bytes) -> list[tuple[str, str]]:
    """The module and the name of each unconditional import from a neighbouring file."""
    try:
        nodes = [] if is_too_long(content) else list(python_source.top_level(content))
    except SyntaxError:
        return []
    return [
        (node.module, alias.name)
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.level == 1 and not node.col_offset
        if node.module and "." not in node.module
        for alias in node.names
    ]
