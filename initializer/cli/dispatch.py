"""What each command does and prints. Each imports only what it needs."""

import os

from initializer.cli.arguments import Request
from initializer.cli.output import show
from initializer.core import documents
from initializer.core.environment import Environment
from initializer.core.errors import Mismatch
from initializer.core.layout import Layout
from initializer.core.log import log
from initializer.core.redaction import printable
from initializer.core.settings import DEFAULT_DESTINATION
from initializer.core.text import human_size, some_of
from initializer.core.version import GENERATOR, __version__
from initializer.volume.files import reporting_volume_errors


def carry_out(request: Request, env: Environment) -> None:
    commands = {"download": _download, "plan": _plan, "inspect": _inspect, "verify": _verify, "lock": _lock}
    commands[request.command](request, env)


def _download(request: Request, env: Environment) -> None:
    log.info("%s", GENERATOR, extra={"version": __version__})
    from initializer.commands.download import deliver

    pairs = list(zip(request.operands[::2], request.operands[1::2], strict=True))
    manifests = deliver(pairs, request.settings, env)
    if request.json:
        for manifest in manifests:
            show(documents.to_json(manifest))


def _plan(request: Request, env: Environment) -> None:
    from initializer.commands.plan import plan

    uri, dest, *_ = (*request.operands, DEFAULT_DESTINATION)
    planned = plan(uri, dest, request.settings, env)
    if request.json:
        show(documents.to_json(planned, indent=2))
    else:
        lines = []
        for file in planned.files:
            size = "?" if file.size is None else human_size(file.size)
            target = f"unpacked into {dest}" if file.unpack else os.path.join(dest, file.path)
            lines.append(printable(f"{size:>10}  {file.key} -> {target}"))
        total = human_size(sum(file.size or 0 for file in planned.files))
        lines.append(f"{total:>10}  in all, from {planned.sources[0].uri}")
        show("\n".join([*lines, "", _render(planned.layout)] if planned.layout else lines))
    if planned.layout:
        _refuse_errors(planned.layout)


def _inspect(request: Request, env: Environment) -> None:
    from initializer.commands.inspect import inspect

    layout = inspect(request.operands[0], request.settings, env)
    show(documents.to_json(layout, indent=2) if request.json else _render(layout))
    _refuse_errors(layout)


def _refuse_errors(layout: Layout) -> None:
    from initializer.run.assembly import refusal_of

    if refusal := refusal_of(layout):
        raise refusal


def _render(layout: Layout) -> str:
    from initializer.layouts.report import render

    return "\n".join(map(printable, render(layout).rstrip("\n").split("\n")))


def _verify(request: Request, env: Environment) -> None:
    from initializer.commands.verify import verify

    dest, *_ = (*request.operands, DEFAULT_DESTINATION)
    found = verify(dest)
    differences = [
        *(f"missing: {path}" for path in found.missing),
        *(f"changed: {path}" for path in found.changed),
    ]
    if request.json:
        show(documents.to_json(found, indent=2))
    else:
        show("\n".join(map(printable, differences)) or f"all files ({found.files}) match {found.digest}")
    if differences:
        raise Mismatch(f"{dest} differs from its manifest ({some_of(differences)})", "fetch the model again.")
    if request.settings.expect_digest not in (None, found.digest):
        raise Mismatch(
            f"the model's digest is {found.digest}, not {request.settings.expect_digest}",
            "fetch the expected model, or update the digest.",
        )


def _lock(request: Request, env: Environment) -> None:
    from initializer.commands.lock import make_lock

    text = "".join(documents.encode(make_lock(request.operands, request.settings, env)))
    if request.output in (None, "-"):
        show(text.rstrip("\n"))
        return
    assert request.output
    with reporting_volume_errors(request.output), open(request.output, "w") as file:
        file.write(text)
