"""Checks a Hugging Face model's config.json, tokenizer and processor, and the Python code that they name."""

import ast
import codecs
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

from initializer.core.paths import join
from initializer.formats.python_source import is_too_long, top_level
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import describe_directory
from initializer.layout.report import LoadReport, report_missing
from initializer.servers.huggingface.builtin_types import BUILTIN_TYPES

_MAX_MODULES = 64
_CODE_FIX = "upload the model's .py files again, and check the allow and ignore patterns."
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
# Besides model_type, transformers knows a timm model by the second, and vLLM a speculator by the third.
_TYPE_KEYS = ("model_type", "pretrained_cfg", "speculators_config")
_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_VOCABULARY = re.compile(r"vocab|tokenizer\.model|tekken|\.(?:model|spm|tiktoken|codes|tokenizer)$")
_SENTENCEPIECE = (
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
    "source.spm",
    "target.spm",
)
_VOCABULARY_START_BYTES = 64 * 1024
# Their tokens are bytes or characters, so they have no vocabulary file.
_WITHOUT_VOCABULARY = ("byt5", "canine", "perceiver", "dia", "myt5")
_MULTIMODAL_KEYS = ("vision_config", "audio_config", "image_size", "num_channels", "num_mel_bins")


def open_json(editor: LayoutEditor, report: LoadReport, path: str) -> dict[str, Any] | None:
    """Open and parse a JSON file if it exists. Return None if it is absent, invalid or unreadable."""
    if path not in editor.files:
        return None
    report.opens(path, "json")
    try:
        return editor.json_object(path)
    except ValueError as error:
        report.error(
            "invalid-config", f"{path} is not valid: {error}", "write it with save_pretrained.", path
        )
        return None


def report_no_config(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    if (adapter := join(directory, ADAPTER_CONFIG)) in editor.files:
        base = (open_json(editor, LoadReport(), adapter) or {}).get("base_model_name_or_path")
        message = f"this is an adapter{f' for {base}' if base else ''}, and the server needs a whole model"
        fix = "serve the base model and mount this beside it as an adapter, or merge the two with PEFT."
        report.error("no-config", message, fix, adapter)
    elif (params := join(directory, "params.json")) in editor.files and (
        own := _own_format(editor, directory)
    ):
        report.error(
            "no-config",
            f"{params} and {own[0]} are {own[1]}, and the server needs Hugging Face's",
            own[2],
            params,
        )
    else:
        near = [] if directory or "model_index.json" in editor.files else editor.named(CONFIG)
        report_missing(editor, report, directory, CONFIG, near)


def _own_format(editor: LayoutEditor, directory: str) -> tuple[str, str, str] | None:
    """Return the weights that go with a params.json, the name of their format, and what to do about it."""
    other = "point the URI at the model's release in Hugging Face's format, which has a config.json"
    for name in editor.files_in(directory):
        if re.fullmatch(r"consolidated.*\.safetensors", name):
            return name, "in Mistral's format", f"set --server vllm, or {other}."
        if re.fullmatch(r"consolidated.*\.pth", name):
            return (
                name,
                "in Meta's original format",
                f"{other}, or convert it with transformers' convert_llama_weights_to_hf.py.",
            )
    return None


def check_config(
    editor: LayoutEditor, report: LoadReport, directory: str, *, imports_model: bool
) -> dict[str, Any] | None:
    """Check config.json and the code that it names, and return it if it could be read.

    Without `imports_model` only the configuration's class is needed, since vLLM has its own model classes.
    """
    path = join(directory, CONFIG)
    if (config := open_json(editor, report, path)) is None:
        return None
    code = config.get("auto_map")
    code = code if isinstance(code, dict) else {}
    if not any(config.get(key) for key in _TYPE_KEYS) and "AutoConfig" not in code:
        # Other libraries have a config.json too, so with no server named this is not damage.
        finding_code = "invalid-config" if editor.settings.server else "no-config"
        report.error(finding_code, f"{path} has no model_type", "write it with save_pretrained.", path)
    kind = str(config.get("model_type"))
    if not code and kind != kind.lower() and kind not in BUILTIN_TYPES and kind.lower() in BUILTIN_TYPES:
        report.error(
            "invalid-config", f"{path} has the model_type {kind}", f"write it as {kind.lower()}.", path
        )
    if code:
        # The server imports the class for its task alone, and we do not know the task.
        models = [target for name, target in code.items() if name.startswith("AutoModel")]
        modules = {str(target).rpartition(".")[0] for target in models}
        targets = [code.get("AutoConfig"), *(models[:1] if imports_model and len(modules) == 1 else ())]
        is_needed = kind not in BUILTIN_TYPES
        _follow_remote_code(editor, report, directory, path, targets, is_needed=is_needed)
    return config


def check_preprocessors(
    editor: LayoutEditor,
    report: LoadReport,
    directory: str,
    config: dict[str, Any],
    *,
    text_only: bool = False,
) -> None:
    """Check the tokenizer, and the processor of a model for images or audio.

    `config` is the model's configuration, which shows what it needs. It is empty if that is unknown.
    """
    # Another mapping may bring what is missing. With no server named, so may whoever wrote the patterns.
    may_be_elsewhere = editor.tree.one_of_several or (editor.is_filtered and not editor.settings.server)
    add_finding = report.warn if may_be_elsewhere else report.error
    present = [join(directory, name) for name in _PROCESSOR_CONFIGS if name in editor.visible_in(directory)]
    needs_tokenizer = _takes_text(config, has_processor=bool(present))
    if not _open_tokenizer(editor, report, directory, str(config.get("model_type"))) and needs_tokenizer:
        fix = "call the tokenizer's save_pretrained on the same directory, and let no pattern leave it out."
        if not (editor.tree.one_of_several and editor.settings.server):
            add_finding(
                "no-tokenizer",
                f"{describe_directory(directory)} has no tokenizer.json or other vocabulary",
                fix,
            )
    needs_processor = any(config.get(key) for key in _MULTIMODAL_KEYS)
    # A model with code of its own may prepare images in that code.
    if needs_processor and not present and "auto_map" not in config and not text_only:
        fix = "call the processor's save_pretrained on the same directory."
        add_finding(
            "no-processor", f"the model takes images or sound, and there is no {_PROCESSOR_CONFIGS[0]}", fix
        )
    for path in present if needs_processor or not needs_tokenizer else ():
        _follow_preprocessor_code(editor, report, directory, path, open_json(editor, report, path))


def _takes_text(config: dict[str, Any], *, has_processor: bool) -> bool:
    """Whether the model needs a tokenizer. For images, audio or time series, a vocabulary may hold codes."""
    if "text_config" in config or ("vision_config" in config and "vocab_size" in config):
        return True
    # A config may leave out a vocab_size that is its class's default.
    is_text = "vocab_size" in config or bool(
        re.search(r"For(?:Causal|Masked)LM", str(config.get("architectures")))
    )
    return is_text and not has_processor and "chronos_config" not in config


def _open_tokenizer(editor: LayoutEditor, report: LoadReport, directory: str, model_type: str) -> bool:
    """Open the tokenizer's files, and return whether there are enough to build one."""
    path = join(directory, "tokenizer_config.json")
    # Some of these files list thousands of added tokens, and are too large to parse. Their syntax is still
    # checked.
    settings = open_json(editor, report, path)
    _follow_preprocessor_code(editor, report, directory, path, settings)
    if (settings is not None or path not in editor.files) and "added_tokens_decoder" not in (settings or {}):
        for name in ("special_tokens_map.json", "added_tokens.json"):
            open_json(editor, report, join(directory, name))
    names = editor.visible_in(directory)
    if "tokenizer.json" in names:
        _open_tokenizer_json(editor, report, join(directory, "tokenizer.json"))
        return True
    vocabularies = [name for name in names if _VOCABULARY.search(name)]
    _open_vocabularies(
        editor,
        report,
        directory,
        vocabularies,
        has_own_code=(settings is None and path in editor.files) or "auto_map" in (settings or {}),
    )
    if settings is None and path in editor.files:
        return True
    kinds = (model_type, str((settings or {}).get("tokenizer_class")).lower().removesuffix("tokenizer"))
    return (
        bool(vocabularies) or "auto_map" in (settings or {}) or any(k in _WITHOUT_VOCABULARY for k in kinds)
    )


def _open_tokenizer_json(editor: LayoutEditor, report: LoadReport, path: str) -> None:
    report.opens(path, "json")
    # A real vocabulary is large, so only a small file can be another one under this name.
    content = editor.read_config(path) if editor.files.get(path, 0) < _VOCABULARY_START_BYTES else None
    if content and b'"tokenizer_class"' in content and b'"vocab"' not in content:
        message = f"{path} holds a tokenizer's settings, and no vocabulary"
        report.error("no-tokenizer", message, "upload all that the tokenizer's save_pretrained wrote.", path)


def _open_vocabularies(
    editor: LayoutEditor, report: LoadReport, directory: str, names: list[str], *, has_own_code: bool
) -> None:
    """Open the files that a tokenizer is built from when there is no tokenizer.json."""
    # Beside a vocabulary of words or of merges, a SentencePiece model may be unused.
    is_sentencepiece = not has_own_code and {"vocab.txt", "merges.txt"}.isdisjoint(
        editor.visible_in(directory)
    )
    for name in names:
        if name in _SENTENCEPIECE:
            report.opens(join(directory, name), *["sentencepiece"] * is_sentencepiece)
        elif name in ("vocab.txt", "vocab.json"):
            report.opens(join(directory, name), *["json"] * name.endswith(".json"))
    # Only a byte-level BPE vocabulary writes a space as this letter, and it needs merges to split words.
    if (
        names == ["vocab.json"]
        and is_sentencepiece
        and (path := join(directory, "vocab.json")) in editor.files
    ):
        start = editor.read(path, 0, _VOCABULARY_START_BYTES) or b""
        if re.search(rb'"(?:\xc4\xa0|\\u0120)\w', start):
            message = f"{path} is a vocabulary for byte-level BPE, and has no merges.txt beside it"
            add_finding = report.warn if editor.tree.one_of_several else report.error
            add_finding(
                "no-tokenizer", message, "upload all that the tokenizer's save_pretrained wrote.", path
            )


def _follow_preprocessor_code(
    editor: LayoutEditor, report: LoadReport, directory: str, path: str, settings: dict[str, Any] | None
) -> None:
    code = (settings or {}).get("auto_map")
    targets = list(code.values()) if isinstance(code, dict) else [code]
    flat = [target for group in targets for target in (group if isinstance(group, list) else [group])]
    _follow_remote_code(editor, report, directory, path, flat, is_needed=False)


def _follow_remote_code(
    editor: LayoutEditor,
    report: LoadReport,
    directory: str,
    source: str,
    targets: Iterable[object],
    *,
    is_needed: bool,
) -> None:
    """Follow the "module.Class" references in the file `source`, as trust_remote_code would import them.

    The modules' relative imports are followed too. Without `is_needed`, the library may have a class of its
    own, so a missing file is only a note.
    """
    add_finding = report.error if is_needed else report.note
    # A target of the form "repository--module.Class" is fetched from the Hub.
    local = [target.rpartition(".") for target in targets if isinstance(target, str) and "--" not in target]
    pending = deque((source, join(directory, f"{module}.py"), name) for module, _, name in local)
    parsed: set[str] = set()
    while pending:
        referrer, path, name = pending.popleft()
        if path not in editor.files:
            add_finding("missing-file", f"{referrer} names {path}, which is not there", _CODE_FIX, referrer)
        if not is_needed or (content := editor.read_config(path)) is None:
            continue
        if name != "*" and name.encode() not in content and b"import *" not in content:
            add_finding("no-class", f"{path} does not define {name}, which {referrer} needs", _CODE_FIX, path)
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
    """Return the module and the name of each unconditional import from a neighbouring file."""
    try:
        nodes = [] if is_too_long(content) else list(top_level(content))
    except SyntaxError:
        return []
    return [
        (node.module, alias.name)
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.level == 1 and not node.col_offset
        if node.module and "." not in node.module
        for alias in node.names
    ]
