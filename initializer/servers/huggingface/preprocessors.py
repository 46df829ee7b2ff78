"""The tokenizer, and the processor of a model for images or sound."""

import re
from typing import Any

from initializer.core.paths import join
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import place
from initializer.layout.report import LoadReport
from initializer.servers.huggingface import own_code
from initializer.servers.huggingface.config import open_json

_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_VOCABULARY = re.compile(r"vocab|tokenizer\.model|tekken|\.(?:model|spm|tiktoken|codes|tokenizer)$")
# Their tokens are bytes or characters, so they have no vocabulary file.
_WITHOUT_VOCABULARY = ("byt5", "canine", "perceiver", "dia", "myt5")
_NOT_ONLY_TEXT = ("vision_config", "audio_config", "image_size", "num_channels", "num_mel_bins")


def check(
    editor: LayoutEditor,
    report: LoadReport,
    directory: str,
    config: dict[str, Any],
    *,
    text_only: bool = False,
) -> None:
    """`config` is the model's configuration, which shows what it needs. It is empty if that is unknown."""
    # A further pair may bring what is not here. With no server named, so may whoever wrote the patterns.
    may_be_elsewhere = editor.tree.one_of_several or (editor.is_filtered and not editor.settings.server)
    add_finding = report.warn if may_be_elsewhere else report.error
    present = [join(directory, name) for name in _PROCESSOR_CONFIGS if name in editor.seen_in(directory)]
    needs_tokenizer = _takes_text(config, has_processor=bool(present))
    if not _open_tokenizer(editor, report, directory, str(config.get("model_type"))) and needs_tokenizer:
        fix = "call the tokenizer's save_pretrained on the same directory, and let no pattern leave it out."
        if not (editor.tree.one_of_several and editor.settings.server):
            add_finding("no-tokenizer", f"{place(directory)} has no tokenizer.json or other vocabulary", fix)
    needs_processor = any(config.get(key) for key in _NOT_ONLY_TEXT)
    # A model with code of its own may prepare images in that code.
    if needs_processor and not present and "auto_map" not in config and not text_only:
        fix = "call the processor's save_pretrained on the same directory."
        add_finding(
            "no-processor", f"the model takes images or sound, and there is no {_PROCESSOR_CONFIGS[0]}", fix
        )
    for path in present if needs_processor or not needs_tokenizer else ():
        _follow_own_code(editor, report, directory, path, open_json(editor, report, path))


def _takes_text(config: dict[str, Any], *, has_processor: bool) -> bool:
    """Some models for images, sound or time series have a vocabulary too, but of codes and not of words."""
    if "text_config" in config or ("vision_config" in config and "vocab_size" in config):
        return True
    return "vocab_size" in config and not has_processor and "chronos_config" not in config


def _open_tokenizer(editor: LayoutEditor, report: LoadReport, directory: str, model_type: str) -> bool:
    """Returns whether there is enough to build a tokenizer from."""
    path = join(directory, "tokenizer_config.json")
    # Some list thousands of added tokens. Their syntax is checked even then.
    settings = open_json(editor, report, path)
    _follow_own_code(editor, report, directory, path, settings)
    if (settings is not None or path not in editor.files) and "added_tokens_decoder" not in (settings or {}):
        for name in ("special_tokens_map.json", "added_tokens.json"):
            open_json(editor, report, join(directory, name))
    names = editor.seen_in(directory)
    if "tokenizer.json" in names:
        report.opens(join(directory, "tokenizer.json"), "json")
        return True
    vocabularies = [name for name in names if _VOCABULARY.search(name)]
    for name in {"vocab.txt", "vocab.json", "tokenizer.model", "spiece.model"}.intersection(vocabularies):
        report.opens(join(directory, name), *(("json",) if name.endswith(".json") else ()))
    if settings is None and path in editor.files:
        return True
    kinds = (model_type, str((settings or {}).get("tokenizer_class")).lower().removesuffix("tokenizer"))
    return (
        bool(vocabularies) or "auto_map" in (settings or {}) or any(k in _WITHOUT_VOCABULARY for k in kinds)
    )


def _follow_own_code(
    editor: LayoutEditor, report: LoadReport, directory: str, path: str, settings: dict[str, Any] | None
) -> None:
    code = (settings or {}).get("auto_map")
    targets = list(code.values()) if isinstance(code, dict) else [code]
    flat = [target for group in targets for target in (group if isinstance(group, list) else [group])]
    own_code.follow(editor, report, directory, path, flat, is_needed=False)
