"""Reads an MLflow model's own description of itself."""

import contextlib
import functools
import re
from typing import Any

import yaml

from initializer.core.paths import join
from initializer.layout.editor import LayoutEditor

# A name and its versions, and nothing else: an option or a URL in a requirements file may hold a token.
_REQUIREMENT = re.compile(
    r"\s*([A-Za-z0-9][\w.-]*)(?:\[[\w,. -]*\])?\s*([=<>!~][=<>!~\w.*+, -]*?)?\s*(?:$|[;#@\\]|--)"
)
_MAX_REQUIREMENTS = 500
_MAX_BRACKETS = 32
_MAX_TOKENS = 10_000


def flavors(editor: LayoutEditor, directory: str) -> dict[str, dict[str, Any]] | None:
    """None if MLmodel cannot be read. Raises ValueError if MLflow could not parse it."""
    if (document := _mapping(editor, join(directory, "MLmodel"))) is None:
        return None
    found = document.get("flavors")
    return {k: v for k, v in found.items() if isinstance(v, dict)} if isinstance(found, dict) else {}


def requirements(editor: LayoutEditor, directory: str) -> tuple[str, ...]:
    lines = (
        (editor.config(join(directory, "requirements.txt")) or b"")
        .decode("utf-8-sig", "replace")
        .splitlines()
    )
    with contextlib.suppress(ValueError):
        lines = lines or _conda_requirements(editor, directory)
    with contextlib.suppress(ValueError):
        declared = flavors(editor, directory) or {}
        for name, flavor, key in (
            ("python", "python_function", "python_version"),
            ("scikit-learn", "sklearn", "sklearn_version"),
        ):
            if isinstance(version := declared.get(flavor, {}).get(key), str):
                lines.insert(0, f"{name}=={version}")
    by_name: dict[str, str] = {}
    for line in lines[:_MAX_REQUIREMENTS]:
        if match := _REQUIREMENT.match(line[:200]):
            name = re.sub(r"[-_.]+", "-", match[1]).lower()
            versions = re.sub(r"^=(?!=)", "==", (match[2] or "").replace(" ", ""))
            by_name.setdefault(name, name + versions)
    return tuple(sorted(by_name.values()))


def _conda_requirements(editor: LayoutEditor, directory: str) -> list[str]:
    dependencies = (_mapping(editor, join(directory, "conda.yaml")) or {}).get("dependencies")
    lines = []
    for item in dependencies[:_MAX_REQUIREMENTS] if isinstance(dependencies, list) else ():
        group = item.get("pip") if isinstance(item, dict) else [item]
        if isinstance(group, list):
            lines += [line for line in group[:_MAX_REQUIREMENTS] if isinstance(line, str)]
    return lines


class _TooLong(Exception):
    """The document has more tokens than we parse."""


class _Loader(yaml.SafeLoader):
    def fetch_more_tokens(self) -> None:
        """Each token costs the scanner a pass over the brackets that are open, so both are limited."""
        if self.flow_level > _MAX_BRACKETS:
            raise yaml.YAMLError("it is nested too deeply")
        if self.tokens_taken > _MAX_TOKENS:
            raise _TooLong
        super().fetch_more_tokens()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Merge keys are left out: MLflow writes none, and a few nested ones expand without bound."""
        node.value = [pair for pair in node.value if pair[0].tag != "tag:yaml.org,2002:merge"]


# No rule reads a whole number, and one in base 60 takes quadratic time.
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _loader, _node: 0)


def is_too_long(editor: LayoutEditor, path: str) -> bool:
    content = editor.config(path)
    return content is not None and _parse(content) is None


def _mapping(editor: LayoutEditor, path: str) -> dict[str, Any] | None:
    document = None if (content := editor.config(path)) is None else _parse(content)
    if isinstance(document, str):
        raise ValueError(document)
    return document


@functools.lru_cache(maxsize=4)
def _parse(content: bytes) -> dict[str, Any] | str | None:
    """The mapping, or why it is none, or None if it is too long. Several rules ask about the same file."""
    try:
        document = yaml.load(content, _Loader)
    except _TooLong:
        return None
    except Exception:  # Besides YAMLError, its constructors let through whatever a bad scalar raises.
        return "it is not valid YAML, or is nested too deeply"
    return document if isinstance(document, dict) else "it is not a YAML mapping"
