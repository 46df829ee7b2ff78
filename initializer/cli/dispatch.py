"""Runs the chosen command and prints its result. Each imports only what it needs, for a fast start."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from initializer.cli import help, termination
from initializer.cli.arguments import Invocation, near_misses
from initializer.cli.console import show
from initializer.core import documents
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import human_size, log, printable
from initializer.core.manifest import Layout
from initializer.core.settings import DEFAULT_DESTINATION, variable_for
from initializer.core.version import GENERATOR, __version__

if TYPE_CHECKING:
    from initializer.pipeline.outcome import Outcome
    from initializer.pipeline.setup import Job


# Misspelling one of these would leave a model unchecked, so it is an error and not a warning.
# STORAGE_LOCK is left out, as it is too close to other programs' variables.
_CHECK_VARIABLES = tuple(
    map(
        variable_for,
        ("expect_digest", "signature_key", "signature_ca", "require_checksum", "allow_sources", "pickles"),
    )
)


def run(invocation: Invocation, env: Environment) -> None:
    """Print the help, or check for misspelled variables and run the command."""
    commands = {
        "download": _download,
        "prefetch": _prefetch,
        "plan": _plan,
        "inspect": _inspect,
        "lock": _lock,
        "watch": _watch,
    }
    if invocation.help:
        show(help.page(invocation.command))
        return
    if invocation.command in ("download", "prefetch", "watch"):
        log.info("%s", GENERATOR, extra={"version": __version__})
    for name, ours in near_misses(env):
        if ours in _CHECK_VARIABLES and ours not in env:
            raise BadConfig(
                f"{name} is not one of our variables, so its check would not be made", f"name it {ours}."
            )
        log.warning("%s is not one of our variables, and is ignored; did you mean %s?", name, ours)
    # A command with more to print has a module of its own, named after it.
    command = commands.get(invocation.command) or import_module(f"initializer.cli.{invocation.command}").run
    command(invocation, env)


def _job(invocation: Invocation, env: Environment) -> "Job":
    from initializer.pipeline.setup import Job

    words = (*invocation.operands, DEFAULT_DESTINATION)
    return Job.of(zip(words[::2], words[1::2], strict=False), invocation.settings, env)


def _download(invocation: Invocation, env: Environment) -> None:
    from initializer.commands.download import download_all

    if directory := invocation.settings.prefetch_dir:
        from initializer.commands.prefetch import download_after_prefetch

        outcome = download_after_prefetch(_job(invocation, env), directory)
    else:
        outcome = download_all(_job(invocation, env))
    termination.write_success(outcome, invocation.settings.termination_log)
    if invocation.json:
        for _, manifest in sorted(outcome.manifests.items()):
            show(documents.to_json(manifest))


def _prefetch(invocation: Invocation, env: Environment) -> None:
    from initializer.commands.prefetch import prefetch

    if not (directory := invocation.settings.prefetch_dir):
        raise BadConfig(
            "prefetch has no --prefetch-dir", "give it and the download one directory, such as an emptyDir."
        )
    prefetch(_job(invocation, env), directory, termination.warnings.texts)


def _plan(invocation: Invocation, env: Environment) -> None:
    from initializer.commands.preview import plan

    planned = plan(_job(invocation, env))
    dest = planned.destination
    if invocation.json:
        show(documents.to_json(planned, indent=2))
    else:
        lines = []
        for file in planned.files:
            size = "?" if file.size is None else human_size(file.size)
            target = f"unpacked into {dest}" if file.unpack else os.path.join(dest, file.path)
            lines.append(printable(f"{size:>10}  {file.key} -> {target}"))
        lines += (
            printable(f"{'skipped':>10}  {path}") for source in planned.sources for path in source.skipped
        )
        total = human_size(sum(file.size or 0 for file in planned.files))
        lines.append(f"{total:>10}  in all, from {planned.sources[0].uri}")
        show("\n".join([*lines, "", _render(planned.layout)] if planned.layout else lines))
    if planned.layout:
        _refuse_errors(planned.layout)


def _inspect(invocation: Invocation, env: Environment) -> None:
    from initializer.commands.preview import inspect

    layout = inspect(_job(invocation, env))
    show(documents.to_json(layout, indent=2) if invocation.json else _render(layout))
    _refuse_errors(layout)


def _refuse_errors(layout: Layout) -> None:
    from initializer.pipeline.steps import layout_error

    if error := layout_error(layout):
        raise error


def _render(layout: Layout) -> str:
    from initializer.cli.render import render

    return "\n".join(map(printable, render(layout).rstrip("\n").split("\n")))


def _lock(invocation: Invocation, env: Environment) -> None:
    from initializer.commands.lock import make_lock, write_lock

    text = "".join(documents.encode(make_lock(invocation.operands, invocation.settings, env)))
    if not invocation.output or invocation.output == "-":
        show(text.rstrip("\n"))
    else:
        write_lock(text, invocation.output, invocation.settings, env)


def _watch(invocation: Invocation, env: Environment) -> None:
    from initializer.commands.watch.loop import watch

    def report(outcome: "Outcome") -> None:
        # Kubernetes shows no termination message while a container runs, so `status` looks for this line.
        log.info("result: %s", termination.write_success(outcome, invocation.settings.termination_log))

    watch(_job(invocation, env), report)
