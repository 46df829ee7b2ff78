"""The files in samples/, which programs/save_samples.py made, and ways to damage and check them."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from initializer import formats
from initializer.core.manifest import Finding
from initializer.core.settings import Settings
from initializer.layout.view import Tree
from initializer.servers.check import examine
from initializer.servers.fitting import unneeded
from tests.support import tools
from tests.support.command import write_tree

SAMPLES = Path(__file__).parent / "samples"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 90868376\n"
_VARIABLES = ("variables/variables.index", "variables/variables.data-00000-of-00001")


class Sample(NamedTuple):
    kind: str
    # The file that the loader is given, and the others that it then opens.
    path: str
    others: tuple[str, ...] = ()

    @property
    def files(self) -> dict[str, bytes]:
        return {path: content(path) for path in (self.path, *self.others)}


MODELS = (
    Sample("safetensors", "model.safetensors"),
    Sample("gguf", "model.gguf"),
    Sample("gguf", "split-00001-of-00002.gguf", ("split-00002-of-00002.gguf",)),
    Sample("onnx", "model.onnx"),
    Sample("onnx", "net.onnx", ("net.onnx.data",)),
    Sample("openvino", "model.xml", ("model.bin",)),
    Sample("savedmodel", "saved/saved_model.pb", tuple(f"saved/{name}" for name in _VARIABLES)),
    Sample("savedmodel", "frozen/saved_model.pb"),
    Sample("tflite", "model.tflite"),
    Sample("keras", "model.keras"),
    Sample("hdf5", "model.h5"),
    Sample("xgboost", "xgboost.json"),
    Sample("xgboost", "xgboost.ubj"),
    Sample("xgboost", "old.bst"),
    Sample("lightgbm", "lightgbm.txt"),
    Sample("catboost", "model.cbm"),
    Sample("skops", "model.skops"),
    Sample("pickle", "model.joblib"),
    Sample("pickle", "packed.joblib"),
    Sample("pytorch", "state.pt"),
    Sample("pytorch", "legacy.pt"),
    Sample("torchscript", "traced.pt"),
)


def content(path: str) -> bytes:
    return (SAMPLES / path).read_bytes()


def opener(files: Mapping[str, bytes]) -> formats.Open:
    return lambda path: io.BytesIO(files[path])


def sizes(files: Mapping[str, bytes]) -> dict[str, int]:
    return {path: len(data) for path, data in files.items()}


def findings(files: Mapping[str, bytes], *kinds: str) -> tuple[Finding, ...]:
    """Of the first file."""
    return formats.check(next(iter(files)), sizes(files), opener(files), *kinds).findings


def outcome(files: Mapping[str, bytes], *kinds: str) -> list[tuple[str, str]]:
    return [(finding.severity, finding.code) for finding in findings(files, *kinds)]


def is_refused(files: Mapping[str, bytes], kind: str) -> bool:
    return any(finding.severity == "error" for finding in findings(files, kind))


def mutants(sample: Sample) -> Iterator[tuple[str, dict[str, bytes]]]:
    """The sample with one of its files damaged, and a name for the damage."""
    files = sample.files
    for path, whole in files.items():
        size = len(whole)
        changes = {
            f"cut to {n}": whole[:n]
            for n in (0, 3, *(size * n // 8 for n in range(1, 8)), size - 9, size - 1)
        }
        changes |= {
            "zeros added": whole + bytes(64),
            "text added": whole + b"more text",
            "doubled": whole * 2,
        }
        changes |= {"pointer": LFS_POINTER, "page": b"<!DOCTYPE html><title>Sign in</title>"}
        changes |= (
            {"CRLF": whole.replace(b"\n", b"\r\n"), "BOM": b"\xef\xbb\xbf" + whole} if whole.isascii() else {}
        )
        other = "model.safetensors" if sample.kind == "pickle" else "model.joblib"
        for name, changed in (changes | {"another kind": content(other)}).items():
            yield f"{path}: {name}", files | {path: changed}
    for path in sample.others:
        yield f"{path}: deleted", {other: data for other, data in files.items() if other != path}


class Examined(NamedTuple):
    # What would be published.
    files: dict[str, bytes]
    findings: tuple[Finding, ...]
    unneeded: set[str]

    def codes(self, severity: str) -> list[str]:
        return [finding.code for finding in self.findings if finding.severity == severity]

    @property
    def errors(self) -> str:
        return "\n".join(f"{f.code}: {f.message}; {f.fix}" for f in self.findings if f.severity == "error")


def examined(files: Mapping[str, bytes], settings: Settings, **tree_fields: object) -> Examined:
    """A whole tree through the layout checks, in this process."""
    tree = Tree(sizes(files), opener(files), **{"name_hint": "source", **tree_fields})
    plan = examine(tree, settings)
    published = {plan.moves.get(path, path): data for path, data in files.items() if path not in plan.drops}
    return Examined({**published, **plan.writes}, plan.layout.findings, set(unneeded(tree, settings)))


def written(name: str, files: Mapping[str, bytes]) -> Path:
    """A lasting directory that holds these files."""
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
    return tools.cached([name, digest], lambda directory: write_tree(directory, files))
