"""What each command does and prints. Each imports only what it needs."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from initializer.cli import help, termination
from initializer.cli.arguments import Request, near_misses
from initializer.cli.console import show
from initializer.core import documents
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Mismatch
from initializer.core.layout import Layout
from initializer.core.log import log, printable
from initializer.core.settings import DEFAULT_DESTINATION, variable_for
from initializer.core.text import abbreviate_list, human_size
from initializer.core.version import GENERATOR, __version__
from initializer.fs.files import reporting_volume_errors

if TYPE_CHECKING:
    from initializer.pipeline.job import Job


# A misspelling of one of these would leave a model unchecked. STORAGE_LOCK is too like other programs' names.
_CHECKS = tuple(
    map(
        variable_for,
        ("expect_digest", "signature_key", "signature_ca", "require_checksum", "allow_sources", "pickles"),
    )
)


def carry_out(request: Request, env: Environment) -> None:
    commands = {
        "download": _download,
        "plan": _plan,
        "inspect": _inspect,
        "verify": _verify,
        "lock": _lock,
        "watch": _watch,
    }
    if request.help:
        show(help.page(request.command))
        return
    if request.command in ("download", "watch"):
        log.info("%s", GENERATOR, extra={"version": __version__})
    for name, ours in near_misses(env):
        if ours in _CHECKS and ours not in env:
            raise BadConfig(
                f"{name} is not one of our variables, so its check would not be made", f"name it {ours}."
            )
        log.warning("%s is not one of our variables, and is ignored; did you mean %s?", name, ours)
    commands[request.command](request, env)


def _job(request: Request, env: Environment) -> "Job":
    from initializer.pipeline.job import Job

    words = (*request.operands, DEFAULT_DESTINATION)
    return Job.of(zip(words[::2], words[1::2], strict=False), request.settings, env)


def _download(request: Request, env: Environment) -> None:
    from initializer.commands.download import deliver

    manifests = deliver(_job(request, env))
    termination.write_success(list(manifests.values()), request.settings)
    if request.json:
        for _, manifest in sorted(manifests.items()):
            show(documents.to_json(manifest))


def _plan(request: Request, env: Environment) -> None:
    from initializer.commands.plan import plan

    planned = plan(_job(request, env))
    dest = planned.destination
    if request.json:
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


def _inspect(request: Request, env: Environment) -> None:
    from initializer.commands.inspect import inspect

    layout = inspect(_job(request, env))
    show(documents.to_json(layout, indent=2) if request.json else _render(layout))
    _refuse_errors(layout)


def _refuse_errors(layout: Layout) -> None:
    from initializer.pipeline.assembly import refusal_of

    if refusal := refusal_of(layout):
        raise refusal


def _render(layout: Layout) -> str:
    from initializer.layout.render import render

    return "\n".join(map(printable, render(layout).rstrip("\n").split("\n")))


def _verify(request: Request, env: Environment) -> None:
    from initializer.commands.verify import compare
    from initializer.core.manifest import read_manifest
    from initializer.commands.verify import Audit

    dest, *_ = (*request.operands, DEFAULT_DESTINATION)
    audit, manifest = Audit(request.settings, env), read_manifest(dest)
    found = compare(dest, manifest)
    differences = [
        *(f"missing: {path}" for path in found.missing),
        *(f"changed: {path}" for path in found.changed),
        *(f"hides the model: {path}" for path in found.hiding),
    ]
    is_trusted = False
    try:
        if differences:
            raise Mismatch(
                f"{dest} differs from its manifest ({abbreviate_list(differences)})", "fetch the model again."
            )
        with reporting_volume_errors(dest):
            audit.check(dest, manifest)
        is_trusted = True
    finally:
        lines = differences or [f"all files ({found.files}) match {found.digest}"]
        lines += (f"not in the manifest: {path}" for path in found.extra)
        text = "\n".join(map(printable, lines))
        show(documents.to_json(replace(found, ok=is_trusted), indent=2) if request.json else text)


def _lock(request: Request, env: Environment) -> None:
    from initializer.commands.lock import make_lock

    text = "".join(documents.encode(make_lock(request.operands, request.settings, env)))
    if request.output in (None, "-"):
        show(text.rstrip("\n"))
        return
    assert request.output
    with reporting_volume_errors(request.output), open(request.output, "w") as file:
        file.write(text)


def _watch(request: Request, env: Environment) -> None:
    from initializer.commands.watch.loop import watch

    watch(_job(request, env), lambda manifest: termination.write_success([manifest], request.settings))
