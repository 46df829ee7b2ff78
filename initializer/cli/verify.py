"""Runs `verify`, and prints what it found."""

from dataclasses import replace

from initializer.cli import termination
from initializer.cli.arguments import Invocation
from initializer.cli.console import show
from initializer.commands.verify import PolicyAudit, compare
from initializer.core import documents
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Mismatch
from initializer.core.log import abbreviate_list, printable
from initializer.core.manifest import read_manifest
from initializer.core.settings import DEFAULT_DESTINATION
from initializer.fs.files import reporting_volume_errors


def run(invocation: Invocation, env: Environment) -> None:
    dest, *_ = (*invocation.operands, DEFAULT_DESTINATION)
    if invocation.settings.in_place:
        _verify_in_place(dest, invocation, env)
    elif invocation.settings.source:
        raise BadConfig("--source is set, but the manifest names the source", "add --in-place, or remove it.")
    else:
        _verify_against_manifest(dest, invocation, env)


def _verify_in_place(dest: str, invocation: Invocation, env: Environment) -> None:
    found = PolicyAudit(invocation.settings, env).check_in_place(dest)
    result = {"digest": found.digest, "source": found.source, "in_place": True}
    termination.write_result(result, invocation.settings.termination_log)
    text = printable(f"{dest} passes its checks") + (
        f", and its digest is {found.digest}" if found.digest else ""
    )
    show(documents.to_json(found, indent=2) if invocation.json else text)


def _verify_against_manifest(dest: str, invocation: Invocation, env: Environment) -> None:
    audit, manifest = PolicyAudit(invocation.settings, env), read_manifest(dest)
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
        show(documents.to_json(replace(found, ok=is_trusted), indent=2) if invocation.json else text)
