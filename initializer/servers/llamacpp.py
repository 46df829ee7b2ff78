"""llama.cpp's llama-server, which is given one GGUF file and finds a split model's other parts by name."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from functools import partial

from initializer.core.errors import BadConfig
from initializer.core.paths import join
from initializer.core.settings import Settings
from initializer.formats import gguf
from initializer.formats.reading import FormatError, Reader, Unchecked
from initializer.layout.arrange import at_most_one
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, listed, name_of
from initializer.layout.report import LoadReport, check_server, report_missing
from initializer.servers.base import Server

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# What follows a model's name in the name of its file: .Q4_K_M.gguf, -UD-IQ2_XXS-00001-of-00003.gguf.
_QUANTISATION = re.compile(
    r"(?:[-._](?:UD|i1))?[-._](?:[IT]?Q\d\w*|(?:BF|FP?)(?:16|32)|MXFP4\w*)(?:-\d{5}-of-\d{5})?\.gguf$",
    re.IGNORECASE,
)
_FOR_OTHER_LOADERS = (".safetensors", ".onnx", ".onnx_data", ".h5", ".msgpack", ".pth", "model.bin")
_MAX_CHECKED_MODELS = 64


class LlamaCpp(Server):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        if path := _given_file(editor):
            _check_given_file(editor, report, path)
        elif models := _models(editor):
            _check_any_of(editor, report, models)
        else:
            _report_no_model(editor, report, "GGUF file")
        report.ignored.update(path for path in editor.relevant if path.endswith(_FOR_OTHER_LOADERS))

    def arrange(self, editor: LayoutEditor) -> None:
        """Move a model to the path that the server is given. Only model.gguf can stand for any name."""
        if not (wanted := _given_file(editor)) or wanted in editor.files:
            return
        models, name = _models(editor), name_of(wanted)
        matches = [path for path in models if name_of(path) == name]
        if not matches and name == "model.gguf":
            matches = models
        if not (path := at_most_one(matches, "GGUF models")):
            return
        if name_of(path) == name:
            moves = {part: join(directory_of(wanted), name_of(part)) for part in _parts(editor, path)}
        else:
            moves = {} if _PART.search(path) else {path: wanted}
        editor.move(moves, f"the server opens {wanted}")

    def check_options(self, settings: Settings) -> None:
        if posixpath.normpath(settings.model_file or "").partition("/")[0] in ("", ".", ".."):
            raise BadConfig(
                f"{settings.model_file!r} is not the path of a file inside DEST",
                "set --model-file (STORAGE_MODEL_FILE) to a path relative to DEST, such as model.gguf.",
            )


def _given_file(editor: LayoutEditor) -> str | None:
    path = editor.settings.model_file
    return posixpath.normpath(path) if path and editor.settings.server else None


def _models(editor: LayoutEditor) -> list[str]:
    """Return the first file of each model. A projector for images or audio is not a model."""
    paths = [path for path in editor.relevant if path.endswith(".gguf")] or editor.model_files("gguf")
    firsts: dict[str, str] = {}
    for path in paths:
        if "mmproj" not in name_of(path):
            firsts.setdefault(_first_part(path), path)
    return list(firsts.values())


def _first_part(path: str) -> str:
    return _PART.sub(r"-00001-of-\2.gguf", path)


def _parts(editor: LayoutEditor, path: str) -> list[str]:
    return [other for other in editor.relevant if _first_part(other) == _first_part(path)] or [path]


def _check_given_file(editor: LayoutEditor, report: LoadReport, path: str) -> None:
    if path not in editor.files:
        if {path, f"{path.partition('/')[0]}/"}.isdisjoint(editor.tree.foreign):
            _report_no_model(editor, report, path)
        else:
            report.unchecked(path, "it is not one of the files that were fetched")
        return
    _open(editor, report, path)
    if (first := _first_part(path)) != path:
        message = f"the server is given {path}, and loads a split model only by its first part"
        report.error("misplaced", message, f"give the server {first}.", path)
    # Any other GGUF file may be an adapter, a projector or a draft model that the server is given too.
    name = _QUANTISATION.sub("", name_of(path))
    for other in editor.relevant:
        if _QUANTISATION.sub("", name_of(other)) == name != name_of(other) and _first_part(other) != first:
            report.ignores(other)


def _check_any_of(editor: LayoutEditor, report: LoadReport, models: list[str]) -> None:
    """Check a tree in which the server may be given any model. Only damage in all of them is an error."""
    if len(models) == 1:
        _open(editor, report, models[0])
        return
    trials = [check_server(editor, partial(_open, path=path)) for path in models[:_MAX_CHECKED_MODELS]]
    is_hopeless = len(trials) == len(models) and all(trial.errors for trial in trials)
    for trial in trials:
        report.findings += trial.findings if is_hopeless else trial.as_warnings()
        report.opened |= {} if trial.errors else trial.opened
    if editor.settings.server:
        fix = "set --model-file (STORAGE_MODEL_FILE) to the one that the server is given."
        report.note("ambiguous", f"the server may be given any of {listed(models)}", fix)


def _open(editor: LayoutEditor, report: LoadReport, path: str) -> None:
    report.opens(path, "gguf")
    report.file = path
    if problem := editor.remembered(("gguf", path), lambda: _first_mismatch(editor, path)):
        fix = "convert the model again, from the config, tokenizer and weights of one save."
        report.error("config-mismatch", f"{path} does not fit its own metadata: {problem}", fix, path)


def _first_mismatch(editor: LayoutEditor, path: str) -> str | None:
    """Damage to the file itself is reported by the check of its format."""
    with contextlib.suppress(OSError, FormatError, Unchecked), editor.open(path) as file:
        return next(_mismatches(gguf.summarise(Reader(path, editor.files[path], file))), None)
    return None


def _mismatches(model: gguf.Summary) -> Iterator[str]:
    """Yield what llama.cpp refuses in a model of any architecture."""
    metadata, architecture = model.metadata, model.metadata.get(b"general.architecture")
    if not isinstance(architecture, bytes) or 0 not in model.blocks:
        return
    own = {k.removeprefix(architecture + b"."): v for k, v in metadata.items() if k.startswith(architecture)}
    count, tokens = own.get(b"block_count"), metadata.get(b"tokenizer.ggml.tokens")
    # Blocks may be in another part, be only for predicting further tokens, or be empty by design.
    may_lack_blocks = (
        metadata.get(b"split.count", 0) not in (0, 1)
        or own.get(b"nextn_predict_layers")
        or isinstance(own.get(b"attention.head_count"), gguf.ArrayLength)
    )
    if isinstance(count, int) and count - 1 > max(model.blocks) and not may_lack_blocks:
        yield f"block_count is {count}, and the tensors end with blk.{max(model.blocks)}"
    if not isinstance(tokens, gguf.ArrayLength):
        return
    # Older releases take the size from vocab_size.
    if model.embeddings not in (0, tokens.length, own.get(b"vocab_size")):
        yield f"it has {tokens.length} tokens, and embeddings for {model.embeddings}"
    # Kimi's vocabulary is the one that ranks its tokens without merges.
    is_bpe = metadata.get(b"tokenizer.ggml.model") == b"gpt2"
    if (
        is_bpe
        and b"tokenizer.ggml.merges" not in metadata
        and metadata.get(b"tokenizer.ggml.pre") != b"kimi-k2"
    ):
        yield "its BPE vocabulary has no merges"


def _report_no_model(editor: LayoutEditor, report: LoadReport, wanted: str) -> None:
    if models := _models(editor):
        fix = "give the server one of these paths, or upload the model under that name."
        report.error("misplaced", f"there is no {wanted}; found {listed(models)}", fix, models[0])
    elif editor.named("config.json"):
        fix = "convert the model with llama.cpp's convert_hf_to_gguf.py, or choose a server for its format."
        report.error("no-model", f"this is a Hugging Face model, with no {wanted}", fix)
    else:
        report_missing(editor, report, "", wanted)
