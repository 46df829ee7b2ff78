"""The help page of the program, and of each command."""

import textwrap
from typing import NamedTuple

from initializer.core.settings import DEFAULT_DESTINATION, OPTIONS

_WIDTH = 100
_SUMMARY_COLUMN = 32

# Each option is in one group.
_GROUPS = {
    "Which files": ("allow_patterns", "ignore_patterns", "only_needed", "unpack", "compat", "pvc_mount"),
    "The model server": (
        *("server", "model_name", "model_class", "version_policy", "runtime", "mlserver_runtime"),
        *("server_image", "image_table", "enforce", "allow_broken"),
    ),
    "Trust": (
        *("lock", "expect_digest", "signature_key", "signature_ca", "signature", "md5", "require_checksum"),
        *("allow_sources", "pickles", "pickle_imports"),
    ),
    "Transfer": (
        *("wait", "wait_marker", "settle", "cache", "cache_size", "connections", "retry_seconds"),
        *("max_attempts", "connect_timeout", "read_timeout"),
    ),
    "Limits": ("max_files", "max_depth", "max_unpacked_size"),
    "For watch": ("interval", "notify", "listen"),
    "Output": ("json", "output", "log_format", "log_level", "termination_log"),
}
# The two flags that are not settings.
_OWN_FLAGS = {
    "json": ("--json", "print the result as JSON"),
    "output": ("-o, --output FILE", "where `lock` writes (default: standard output)"),
}
_SOURCES = """\
  s3://bucket/path            gs://bucket/path            https://ACCOUNT.blob.core.windows.net/c/path
  hf://owner/name[:rev]       modelscope://owner/name     https://ACCOUNT.file.core.windows.net/s/path
  oci://registry/repo[:tag]   hdfs://path                 https://host/repo.git[#rev]
  models:/name@alias          runs:/ID/path               model-registry://name/version
  https://host/file           remote:bucket/path          pvc://claim/path, file:///path, /path"""


class Command(NamedTuple):
    operands: str
    # The least and most operands that it takes.
    least: int
    most: int | None
    summary: str
    examples: tuple[str, ...]
    # The groups and single options that it obeys.
    options: tuple[str, ...]


_OF_A_MODEL = ("Which files", "The model server", "Trust", "Transfer", "Limits", "log_format", "log_level")
_OF_A_LOOK = ("Which files", "The model server", "Trust", "json")

DOWNLOAD = Command(
    "SRC [DEST] [SRC DEST ...]",
    *(1, None),
    f"Put one verified version of a model in DEST (default: {DEFAULT_DESTINATION}).",
    (
        "s3://models/iris ./models --server mlserver",
        "hf://sentence-transformers/all-MiniLM-L6-v2 ./models --server transformers --only-needed",
        "s3://models/base /mnt/models s3://models/lora /mnt/lora --cache /var/cache/models",
    ),
    tuple(_GROUPS),
)
COMMANDS = {
    "plan": Command(
        "SRC [DEST]",
        *(1, 2),
        "Show what would land where, without fetching the model.",
        ("plan s3://models/trainer-output --server transformers --only-needed",),
        _OF_A_LOOK,
    ),
    "inspect": Command(
        "DIR|URI",
        *(1, 1),
        "Say what a model is, and whether --server could load it.",
        ("inspect ./models", "inspect s3://models/repository --server triton --json"),
        _OF_A_LOOK,
    ),
    "verify": Command(
        "[DEST]",
        *(0, 1),
        "Hash the files in DEST, and compare them with its manifest.",
        ("verify ./models",),
        ("Trust", "json"),
    ),
    "lock": Command(
        "SRC [SRC ...]",
        *(1, None),
        "Write the versions and SHA-256s that --lock holds a run to.",
        ("lock models:/churn@champion --output churn.lock",),
        (*_OF_A_MODEL, "output"),
    ),
    "watch": Command(
        "SRC DEST",
        *(2, 2),
        "Keep DEST current, as a sidecar, and tell the server of each change.",
        ("watch s3://models/iris /mnt/models --server mlserver --notify http://127.0.0.1:8080",),
        ("For watch", *_OF_A_MODEL),
    ),
}


def flag_for(option: str) -> str:
    return "--" + option.replace("_", "-")


def page(name: str) -> str:
    from initializer.servers import NAMES

    command = COMMANDS.get(name, DOWNLOAD)
    words = "storage-initializer" + (f" {name}" if name in COMMANDS else "")
    sections = [f"usage: {words} [options] {command.operands}", command.summary]
    if command is DOWNLOAD:
        rows = (_row(f"{other} {about.operands}", about.summary) for other, about in COMMANDS.items())
        sections.append(_section("Commands, each with its own --help", *rows))
    sections.append(_section("Examples", *(f"  storage-initializer {line}" for line in command.examples)))
    for title, options in _GROUPS.items():
        if shown := [option for option in options if {title, option} & set(command.options)]:
            sections.append(_section(title, *(_row(*_describe(option)) for option in shown)))
    if "Which files" in command.options:
        servers = textwrap.fill(
            ", ".join((*NAMES, "auto")),
            _WIDTH,
            initial_indent="  ",
            subsequent_indent="  ",
            break_on_hyphens=False,
        )
        sections += [_section("Sources", _SOURCES), _section("Servers", servers)]
    sections.append(
        "Each option is also a variable: --retry-seconds is STORAGE_RETRY_SECONDS. A flag wins.\n"
        "Every switch has a --no- form. --version prints the release."
    )
    return "\n\n".join(sections)


def _describe(name: str) -> tuple[str, str]:
    if name in _OWN_FLAGS:
        return _OWN_FLAGS[name]
    return f"{flag_for(name)} {OPTIONS[name].metavar}", OPTIONS[name].summary


def _row(left: str, right: str) -> str:
    return f"  {left:<{_SUMMARY_COLUMN - 3}} {right}"


def _section(title: str, *lines: str) -> str:
    return "\n".join((f"{title}:", *lines))
