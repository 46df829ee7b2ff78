"""MLServer's model-settings.json."""

import json
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of

NAME = "model-settings.json"
# Where KServe and Seldon mount DEST.
_MOUNT = "/mnt/models"


@dataclass(frozen=True)
class ModelSettings:
    path: str
    document: dict[str, Any]

    @classmethod
    def read(cls, editor: LayoutEditor, path: str) -> "ModelSettings | None":
        """None if the file cannot be read. Raises ValueError if MLServer could not parse it."""
        if (document := editor.json_object(path)) is None:
            return None
        settings = cls(path, document)
        if not isinstance(document.get("parameters") or {}, dict):
            raise ValueError("parameters must be an object")
        texts = (
            document.get("name", ""),
            document.get("implementation", ""),
            settings.parameters.get("uri") or "",
        )
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("name, implementation and parameters.uri must be strings")
        return settings

    @property
    def parameters(self) -> dict[str, Any]:
        return self.document.get("parameters") or {}

    @property
    def has_unquoted_version(self) -> bool:
        return not isinstance(self.parameters.get("version"), str | None)

    def resolve(self, uri: object) -> str | None:
        """The path in the model that a parameter means, or None if it points elsewhere."""
        uri = str(uri or ".").removeprefix("file://")
        target = posixpath.normpath(posixpath.join(_MOUNT, directory_of(self.path), uri))
        inside = "://" not in uri and f"{target}/".startswith(f"{_MOUNT}/")
        return target[len(_MOUNT) + 1 :] if inside else None

    def with_parameters(self, **changes: str) -> bytes:
        return encoded(self.document | {"parameters": self.parameters | changes})


def encoded(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def find_all(editor: LayoutEditor) -> list[str]:
    """MLServer searches at any depth, but not in hidden directories."""
    return [path for path in editor.named(NAME) if "/." not in f"/{path}"]


def stated_target(editor: LayoutEditor, path: str) -> str | None:
    """The file or directory that an invalid settings file gives as its uri, if that is there."""
    content = editor.config(path) or b""
    text = content.decode(json.detect_encoding(content), "replace")
    uri = re.search(r"""["']uri["']\s*:\s*["']([^"'\n]+)["']""", text)
    target = ModelSettings(path, {}).resolve(uri[1].replace("\\", "/")) if uri else None
    return target if target is not None and editor.exists(target) else None


def read_valid(editor: LayoutEditor) -> list[ModelSettings]:
    found = []
    for path in find_all(editor):
        try:
            settings = ModelSettings.read(editor, path)
        except ValueError:
            continue
        found += [settings] if settings else []
    return found
