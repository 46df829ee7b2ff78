"""The options that the product's messages tell a user to set, read from its source."""

import ast
import re

from initializer.core.settings import OPTIONS
from tests.support.tools import ROOT

# These are about `watch`, which no controller starts.
SIDECAR_ONLY = {"interval", "notify", "listen"}


def advised_options() -> set[str]:
    strings = [
        node.value
        for file in (ROOT / "initializer").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value
    ]
    mentioned = re.findall(r"\bSTORAGE_([A-Z0-9_]+)|(?<![\w-])--(?:no-)?([a-z0-9-]+)", "\n".join(strings))
    names = {(variable or flag).lower().replace("-", "_") for variable, flag in mentioned}
    return (names & OPTIONS.keys()) - SIDECAR_ONLY
