"""Judges a model for which no server was named. Nothing is moved, and only damage stops the run."""

from dataclasses import replace

from initializer import servers
from initializer.core.layout import Finding
from initializer.formats import UNKNOWN
from initializer.layout import unreferenced_weights
from initializer.layout.editor import LayoutEditor
from initializer.layout.fitting import fit
from initializer.layout.names import listed, name_of
from initializer.layout.normalize import backslash_names
from initializer.layout.recognition import Recognised, is_adapters, servers_to_ask
from initializer.layout.report import DAMAGE, LoadReport, check_server
from initializer.layout.shards import is_left_behind, is_left_out

# These say only that a server looks elsewhere or needs more. The model may suit a server of the user's own.
_PLACEMENT = frozenset(
    {
        "misplaced",
        "too-deep",
        "too-shallow",
        "ambiguous",
        "no-model",
        "no-config",
        "no-class-file",
        "no-class",
    }
)
_NETWORKS = ("huggingface", "savedmodel")


def check_without_server(editor: LayoutEditor, found: Recognised) -> tuple[LoadReport, tuple[str, ...]]:
    """What to report, and the servers that load the files as they lie."""
    answers = {name: _ask(editor, name) for name in servers_to_ask(editor, found)}
    fitting = tuple(name for name, answer in answers.items() if not answer.errors)
    refusals = {name: answer.errors for name, answer in answers.items() if answer.errors}
    report = LoadReport(models=next((answer.models for answer in answers.values() if answer.models), []))
    for name in fitting or answers:
        report.findings += (f for f in answers[name].findings if f.severity != "error")
        report.opened |= answers[name].opened
        report.passed_over |= answers[name].passed_over
    if is_adapters(editor, found):
        report.findings += _check_adapters(editor)
    elif not fitting:
        report.findings += _damage(editor, found, answers)
    if refusals and not report.errors:
        _report_refusals(editor, report, refusals, some_fit=bool(fitting))
    if found.format == UNKNOWN and not answers and not report.errors:
        report.note("unknown-format", "the model is in no format that we know, so it is published as it is")
    if odd := backslash_names(editor):
        fix = "upload them with / between directories, or set --server (STORAGE_SERVER) to have that mended."
        report.warn("windows-path", f"these are files with backslashes in their names: {listed(odd)}", fix)
    return report, fitting


def _ask(editor: LayoutEditor, name: str) -> LoadReport:
    return check_server(editor, servers.load(name).check)


def _check_adapters(editor: LayoutEditor) -> list[Finding]:
    from initializer.servers.huggingface import adapters

    answer = check_server(editor, adapters.check)
    # Of many adapters the server may load only some, unless it is known to be given this directory for them.
    is_sure = editor.tree.auxiliary or "adapter_config.json" in editor.files
    return answer.findings if is_sure and _damage_among(editor, answer.errors) else answer.as_warnings()


def _report_refusals(
    editor: LayoutEditor, report: LoadReport, refusals: dict[str, list[Finding]], *, some_fit: bool
) -> None:
    """A sound model gets one note. What no server takes, for a reason other than its place, is a warning."""
    name, errors = next(iter(refusals.items()))
    if some_fit or all(error.code in _PLACEMENT for error in errors):
        # A further mount is not the server's model directory, so its place says nothing.
        if not editor.tree.auxiliary:
            first, others = errors[0], list(refusals)[1:]
            also = f" ({listed(others)} would refuse it too)" if others else ""
            report.note(first.code, f"for {name}: {first.message}{also}", first.fix, first.path)
    elif not editor.tree.auxiliary or name == "triton":
        for error in errors:
            report.warn(error.code, f"for {name}: {error.message}", error.fix, error.path)


def _damage(editor: LayoutEditor, found: Recognised, answers: dict[str, LoadReport]) -> list[Finding]:
    """The faults in the files that would be opened. They are errors if no server could load the model."""
    faults: list[Finding] = []
    for name, answer in answers.items():
        errors, opened = answer.errors, answer.opened
        if any(error.code in _PLACEMENT for error in errors) and not _damage_among(editor, errors):
            arranged, trial = fit(editor, name)
            errors, opened = [_in_source_terms(arranged, error) for error in trial.errors], trial.opened
        damage = _damage_among(editor, errors)
        if opened and not damage and not any(error.code in _PLACEMENT for error in errors):
            return []
        faults = faults or damage
    if not faults:
        return unreferenced_weights.check(editor)
    others = (_ask(editor, name) for name in servers.NAMES if name not in answers)
    if any(
        _loads_instead(editor, other, found, faults) for other in others
    ) or unreferenced_weights.has_sound_export(editor):
        return []
    lacks_variables = found.format == "savedmodel" and all(fault.code == "missing-file" for fault in faults)
    return [] if lacks_variables and unreferenced_weights.has_other_weights(editor) else faults


def _loads_instead(editor: LayoutEditor, other: LoadReport, found: Recognised, faults: list[Finding]) -> bool:
    """Whether another server's model may be the one that is meant, with the faulty files left over.

    A label_encoder.pkl beside half of a network is part of that model.
    """
    is_accessory = found.format in _NETWORKS and other.file and not name_of(other.file).startswith("model.")
    if is_accessory and not all(is_left_behind(editor, fault) for fault in faults):
        return False
    return bool(other.opened) and not other.errors


def _damage_among(editor: LayoutEditor, errors: list[Finding]) -> list[Finding]:
    """A missing file is no damage if the user's patterns left it out, unless it is one of several shards."""
    return [
        e for e in errors if e.code in DAMAGE and not (e.code == "missing-file" and is_left_out(editor, e))
    ]


def _in_source_terms(arranged: LayoutEditor, finding: Finding) -> Finding:
    """Name the file as it lies, since the arrangement that reached it was only a trial."""
    if finding.path is None:
        return finding
    origin = arranged.origin(finding.path)
    return replace(finding, path=origin, message=finding.message.replace(finding.path, origin, 1))
