"""Judges a model for which no server was named. Nothing is moved, and only damage stops the run."""

from dataclasses import replace

from initializer import servers
from initializer.core.layout import Finding
from initializer.formats import UNKNOWN
from initializer.layout import unreferenced_weights
from initializer.layout.editor import Draft
from initializer.layout.fitting import fit
from initializer.layout.names import listed, name_of
from initializer.layout.normalize import backslash_names
from initializer.layout.recognition import Recognised, is_adapters, servers_to_ask
from initializer.layout.report import DAMAGE, Verdict, judge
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


def survey(draft: Draft, found: Recognised) -> tuple[Verdict, tuple[str, ...]]:
    """What to report, and the servers that load the files as they lie."""
    answers = {name: _ask(draft, name) for name in servers_to_ask(draft, found)}
    fitting = tuple(name for name, answer in answers.items() if not answer.errors)
    refusals = {name: answer.errors for name, answer in answers.items() if answer.errors}
    verdict = Verdict(models=next((answer.models for answer in answers.values() if answer.models), []))
    for name in fitting or answers:
        verdict.findings += (f for f in answers[name].findings if f.severity != "error")
        verdict.opened |= answers[name].opened
        verdict.passed_over |= answers[name].passed_over
    if is_adapters(draft, found):
        verdict.findings += _check_adapters(draft)
    elif not fitting:
        verdict.findings += _damage(draft, found, answers)
    if refusals and not verdict.errors:
        _report_refusals(draft, verdict, refusals, some_fit=bool(fitting))
    if found.format == UNKNOWN and not answers and not verdict.errors:
        verdict.note("unknown-format", "the model is in no format that we know, so it is published as it is")
    if odd := backslash_names(draft):
        fix = "upload them with / between folders, or set --server (STORAGE_SERVER) to have that mended."
        verdict.warn("windows-path", f"these are files with backslashes in their names: {listed(odd)}", fix)
    return verdict, fitting


def _ask(draft: Draft, name: str) -> Verdict:
    return judge(draft, servers.load(name).check)


def _check_adapters(draft: Draft) -> list[Finding]:
    from initializer.servers.huggingface import adapters

    answer = judge(draft, adapters.check)
    # Of many adapters the server may load only some, unless it is known to be given this folder for them.
    is_sure = draft.tree.auxiliary or "adapter_config.json" in draft.files
    return answer.findings if is_sure and _damage_among(draft, answer.errors) else answer.as_warnings()


def _report_refusals(
    draft: Draft, verdict: Verdict, refusals: dict[str, list[Finding]], *, some_fit: bool
) -> None:
    """A sound model gets one note. What no server takes, for a reason other than its place, is a warning."""
    name, errors = next(iter(refusals.items()))
    if some_fit or all(error.code in _PLACEMENT for error in errors):
        # A further mount is not the server's model folder, so its place says nothing.
        if not draft.tree.auxiliary:
            first, others = errors[0], list(refusals)[1:]
            also = f" ({listed(others)} would refuse it too)" if others else ""
            verdict.note(first.code, f"for {name}: {first.message}{also}", first.fix, first.path)
    elif not draft.tree.auxiliary or name == "triton":
        for error in errors:
            verdict.warn(error.code, f"for {name}: {error.message}", error.fix, error.path)


def _damage(draft: Draft, found: Recognised, answers: dict[str, Verdict]) -> list[Finding]:
    """The faults in the files that would be opened. They are errors if no server could load the model."""
    faults: list[Finding] = []
    for name, answer in answers.items():
        errors, opened = answer.errors, answer.opened
        if any(error.code in _PLACEMENT for error in errors) and not _damage_among(draft, errors):
            arranged, trial = fit(draft, name)
            errors, opened = [_in_source_terms(arranged, error) for error in trial.errors], trial.opened
        damage = _damage_among(draft, errors)
        if opened and not damage and not any(error.code in _PLACEMENT for error in errors):
            return []
        faults = faults or damage
    if not faults:
        return unreferenced_weights.check(draft)
    others = (_ask(draft, name) for name in servers.NAMES if name not in answers)
    if any(
        _loads_instead(draft, other, found, faults) for other in others
    ) or unreferenced_weights.has_sound_export(draft):
        return []
    lacks_variables = found.format == "savedmodel" and all(fault.code == "missing-file" for fault in faults)
    return [] if lacks_variables and unreferenced_weights.has_other_weights(draft) else faults


def _loads_instead(draft: Draft, other: Verdict, found: Recognised, faults: list[Finding]) -> bool:
    """Whether another server's model may be the one that is meant, with the faulty files left over.

    A label_encoder.pkl beside half of a network is part of that model.
    """
    is_accessory = found.format in _NETWORKS and other.file and not name_of(other.file).startswith("model.")
    if is_accessory and not all(is_left_behind(draft, fault) for fault in faults):
        return False
    return bool(other.opened) and not other.errors


def _damage_among(draft: Draft, errors: list[Finding]) -> list[Finding]:
    """A missing file is no damage if the user's patterns left it out, unless it is one of several shards."""
    return [
        e for e in errors if e.code in DAMAGE and not (e.code == "missing-file" and is_left_out(draft, e))
    ]


def _in_source_terms(arranged: Draft, finding: Finding) -> Finding:
    """Name the file as it lies, since the arrangement that reached it was only a trial."""
    if finding.path is None:
        return finding
    origin = arranged.origin(finding.path)
    return replace(finding, path=origin, message=finding.message.replace(finding.path, origin, 1))
