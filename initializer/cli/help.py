"""The commands and their help pages, made from the options and from the tables of sources and servers."""

# ruff: noqa: RUF009 - `option` returns a dataclass field.

import textwrap
from dataclasses import dataclass
from typing import NamedTuple, get_args

from initializer.core.log import human_size
from initializer.core.options import Group, Option, Switch, Text, option, options_of
from initializer.core.settings import DEFAULT_DESTINATION, OPTIONS

_WIDTH = 100
_SUMMARY_COLUMN = 32


@dataclass(frozen=True, kw_only=True)
class _PrintOptions:
    """The options that only the command has, as a program gets the result as a value."""

    json: Switch = option(
        False,
        group="Output",
        commands=("download", "plan", "inspect", "verify", "push", "releases", "status"),
        affects="nothing",
        help="print the result as JSON",
    )
    output: Text | None = option(
        None,
        group="Output",
        commands=("lock",),
        affects="nothing",
        metavar="FILE",
        help="write the lock file here, and not to standard output; also -o",
    )


ALL_OPTIONS = options_of(_PrintOptions) | OPTIONS


class Command(NamedTuple):
    """How a command is called."""

    operands: str
    min_operands: int
    max_operands: int | None
    summary: str
    examples: tuple[str, ...]


# The default command, which has no name on the command line.
_DOWNLOAD = Command(
    operands="SRC [DEST] [SRC DEST ...]",
    min_operands=1,
    max_operands=None,
    summary=f"Put one verified version of a model in DEST (default: {DEFAULT_DESTINATION}).",
    examples=(
        "s3://models/iris ./models --server mlserver",
        "hf://sentence-transformers/all-MiniLM-L6-v2 ./models --server transformers --only-needed",
        "s3://models/base /mnt/models s3://models/lora /mnt/lora --cache /var/cache/models",
    ),
)
COMMANDS = {
    "plan": Command(
        operands="SRC [DEST]",
        min_operands=1,
        max_operands=2,
        summary="Show what would land where, without fetching the model.",
        examples=("plan s3://models/trainer-output --server transformers --only-needed",),
    ),
    "inspect": Command(
        operands="DIR|URI",
        min_operands=1,
        max_operands=1,
        summary="Say what a model is, and whether --server could load it.",
        examples=("inspect ./models", "inspect s3://models/repository --server triton --json"),
    ),
    "verify": Command(
        operands="[DEST]",
        min_operands=0,
        max_operands=1,
        summary="Hash the files in DEST, and compare them with its manifest.",
        examples=("verify ./models",),
    ),
    "lock": Command(
        operands="SRC [SRC ...]",
        min_operands=1,
        max_operands=None,
        summary="Write the versions and SHA-256s that --lock holds a run to.",
        examples=("lock models:/churn@champion --output churn.lock",),
    ),
    "watch": Command(
        operands="SRC DEST",
        min_operands=2,
        max_operands=2,
        summary="Keep DEST current, as a sidecar, and tell the server of each change.",
        examples=("watch s3://models/iris /mnt/models --server mlserver --notify http://127.0.0.1:8080",),
    ),
    "push": Command(
        operands="SRC TARGET",
        min_operands=2,
        max_operands=2,
        summary="Check a model, and release it so that no reader sees half of it.",
        examples=("push ./export s3://models/churn --server mlserver",),
    ),
    "releases": Command(
        operands="URI",
        min_operands=1,
        max_operands=1,
        summary="List what push has released under a name.",
        examples=("releases s3://models/churn",),
    ),
    "status": Command(
        operands="",
        min_operands=0,
        max_operands=0,
        summary="List a cluster's model pods, with what each one runs.",
        examples=("status", "status --namespace prod --json"),
    ),
    "webhook": Command(
        operands="",
        min_operands=0,
        max_operands=0,
        summary="Serve the admission webhook that the Helm chart installs.",
        examples=("webhook --settings /etc/storage-initializer --listen :10250",),
    ),
    "prefetch": Command(
        operands="SRC [DEST] ...",
        min_operands=1,
        max_operands=None,
        summary="Start a download, with any of its options, as a sidecar.",
        examples=("prefetch s3://models/chat /mnt/models --prefetch-dir /prefetch",),
    ),
}


def page(name: str) -> str:
    """Return a command's help. The download's page is also the program's, so it names the other commands."""
    from initializer.servers.registry import NAMES
    from initializer.sources.registry import examples

    command = COMMANDS.get(name, _DOWNLOAD)
    words = "storage-initializer" + (f" {name}" if name in COMMANDS else "")
    sections = [f"usage: {words} [options] {command.operands}".rstrip(), command.summary]
    if command is _DOWNLOAD:
        sections.append(_section("Commands, each with its own --help", *_other_commands()))
    sections.append(_section("Examples", *(f"  storage-initializer {line}" for line in command.examples)))
    used = [one for one in ALL_OPTIONS.values() if name in one.commands]
    for group in get_args(Group):
        if rows := [_option_row(one) for one in used if one.group == group]:
            sections.append(_section(group, *rows))
    if ALL_OPTIONS["server"] in used:
        forms = examples()
        pairs = (forms[index : index + 2] for index in range(0, len(forms), 2))
        rows = [f"  {''.join(form.ljust(_WIDTH // 2) for form in pair)}".rstrip() for pair in pairs]
        names = textwrap.wrap(", ".join((*NAMES, "auto")), _WIDTH - 2, break_on_hyphens=False)
        sections += [_section("Sources", *rows), _section("Servers", *(f"  {line}" for line in names))]
    sections.append(
        "Each option is also a variable: --retry-seconds is STORAGE_RETRY_SECONDS. A flag wins.\n"
        "Every switch has a --no- form. --version prints the release."
    )
    return "\n\n".join(sections)


def _other_commands() -> list[str]:
    """Return a row for each named command, with the options that it has and the download lacks."""
    rows = []
    for name, command in COMMANDS.items():
        rows.append(_row(f"{name} {command.operands}", command.summary))
        own = [o.flag for o in ALL_OPTIONS.values() if name in o.commands and "download" not in o.commands]
        if own:
            rows.append(_row("", f"It also takes {', '.join(own)}."))
    return rows


def _option_row(one: Option) -> str:
    metavar, default = one.metavar or one.accepts.metavar, ""
    if metavar and one.default:
        shown = human_size(one.default) if metavar == "SIZE" else str(one.default)
        default = f" (default: {shown.replace('.0 ', '').removesuffix('.0')})"
    return _row(f"{one.flag} {metavar}", one.help + default)


def _row(left: str, right: str) -> str:
    return f"  {left:<{_SUMMARY_COLUMN - 3}} {right}"


def _section(title: str, *lines: str) -> str:
    return "\n".join((f"{title}:", *lines))
