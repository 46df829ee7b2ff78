"""The order of an examination: fit the model to its server or survey it, then describe it."""

import re
from collections import Counter
from dataclasses import fields, replace

from initializer import servers
from initializer.core.errors import BadConfig
from initializer.core.layout import Finding, Layout
from initializer.core.settings import Settings
from initializer.formats import UNKNOWN
from initializer.layout import runtime, unreferenced_weights
from initializer.layout.arrange import backslash_names
from initializer.layout.editor import Arrangement, CannotArrange, LayoutEditor
from initializer.layout.names import WEIGHT_SUFFIXES, listed, name_of
from initializer.layout.recognition import Recognised, is_adapters, recognise, servers_to_ask
from initializer.layout.report import DAMAGE, MISSING, LoadReport, check_server
from initializer.layout.view import Tree
from initializer.layout.weights import is_left_behind, is_left_out
from initializer.servers.fitting import fit

# MERGED: Judges a model for which no server was named. Nothing is moved, and only damage stops the run.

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


def check_settings(settings: Settings) -> None:
    """Raise BadConfig for a layout option that cannot be used, before anything is fetched."""
    if settings.server and servers.canonical(settings.server) not in servers.NAMES:
        raise BadConfig(
            f"there is no server named {settings.server!r}",
            f"set --server (STORAGE_SERVER) to one of {', '.join(servers.NAMES)}.",
        )
    if settings.model_name is not None and not re.fullmatch(servers.MODEL_NAME, settings.model_name):
        raise BadConfig(
            f"{settings.model_name!r} cannot be a model's name",
            "set --model-name (STORAGE_MODEL_NAME) to letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit.",
        )
    if settings.version_policy is not None:
        from initializer.servers.triton.config import VersionPolicy

        VersionPolicy.parse(settings.version_policy)
        if settings.server and servers.canonical(settings.server) != "triton":
            raise BadConfig(
                f"--version-policy (STORAGE_VERSION_POLICY) is for Triton, not for {settings.server}",
                "remove one of the two.",
            )
    if settings.runtime is not None:
        from initializer.layout.runtime import parse_pins

        parse_pins(settings.runtime)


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
    from initializer.servers.huggingface import weights

    answer = check_server(editor, weights.check_adapters)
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
        return unreferenced_weights.check_weights(editor)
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


_MAX_OF_A_KIND = 100
_ORDER = {"error": 0, "warning": 1, "info": 2}


def examine(tree: Tree, settings: Settings) -> Arrangement:
    """Never raises for content: what stops a run is a finding of severity "error"."""
    editor = LayoutEditor(tree, settings)
    server = servers.canonical(settings.server) if settings.server else None
    if server and _is_a_further_mount(editor, server):
        # Triton's options and the server's libraries describe the model directory, not this one.
        plain = replace(settings, server=None, version_policy=None, runtime=None)
        editor, server = LayoutEditor(replace(tree, auxiliary=True), plain), None
    if server and tree.discovered and tree.discovered.uncertain_because:
        editor, found, report, fitting = _for_likely_server(editor, server, tree.discovered.uncertain_because)
    else:
        editor, found, report, fitting = _for_server(editor, server) if server else _for_any_server(editor)
    if not report.errors and (gaps := unreferenced_weights.find_incomplete_weights(editor, found, report)):
        messages = {gap.message for gap in gaps}
        report.findings = [*(f for f in report.findings if f.message not in messages), *gaps]
        fitting = ()
    serialisers, requirements = runtime.describe_serialisers(editor, found, report)
    path = report.file or found.path
    by_joblib = path.endswith(".joblib") or any(s.joblib and s.path == path for s in serialisers)
    layout = Layout(
        kind="file" if path in editor.files else "tree",
        path=path or ".",
        format="joblib" if found.format == "pickle" and by_joblib else found.format,
        server=server,
        servers=fitting,
        models=tuple(report.models),
        serialisers=serialisers,
        requirements=requirements,
        findings=_in_order(
            [_as_configured(_stored(finding), editor.settings) for finding in report.findings]
        ),
        changes=editor.changes(),
    )
    return editor.arrangement(layout)


def _is_a_further_mount(editor: LayoutEditor, server: str) -> bool:
    """Whether this tree, as one of several, is something other than the server's model directory."""
    if server == "triton":
        # Each of its mounts may be a model or a repository.
        return editor.tree.auxiliary and recognise(editor).format != "triton"
    if editor.tree.auxiliary:
        return True
    if not editor.tree.one_of_several or editor.tree.mount_name == "models":
        return False
    # Away from /mnt/models, the first pair is only presumed to be the model.
    return any(error.code in ("no-model", "no-config") for error in fit(editor, server)[1].errors)


def _for_server(
    editor: LayoutEditor, server: str
) -> tuple[LayoutEditor, Recognised, LoadReport, tuple[str, ...]]:
    editor, report = fit(editor, server)
    report.findings = [_with_source_path(editor, finding) for finding in report.findings]
    found = recognise(editor)
    others = (name for name in servers_to_ask(editor, found) if name != server)
    fitting = [name for name in others if not check_server(editor, servers.load(name).check).errors]
    fitting = fitting if report.errors else [server, *fitting]
    if any(editor.tree.pairs) and editor.named("adapter_config.json"):
        from initializer.servers.huggingface import weights

        report.findings += check_server(editor, weights.check_mapped_adapters).findings
    if any(path in editor.files and editor.head(path) is None for path in list(report.opened)[:64]):
        report.note("names-only", "weights were not read, so their formats are judged by their names")
    return editor, found, report, tuple(fitting)


def _with_source_path(editor: LayoutEditor, finding: Finding) -> Finding:
    """A refused model is not published, so the user can find a moved file only by its old path."""
    if finding.severity != "error" or not finding.path or editor.origin(finding.path) == finding.path:
        return finding
    return replace(finding, message=f"{finding.message} (it is {editor.origin(finding.path)} in the source)")


def _for_any_server(editor: LayoutEditor) -> tuple[LayoutEditor, Recognised, LoadReport, tuple[str, ...]]:
    refusals = []
    if editor.settings.version_policy or (editor.declared_directories and editor.named("config.pbtxt")):
        from initializer.servers import triton

        try:
            triton.complete_in_place(editor)
        except CannotArrange as refusal:
            editor, refusals = editor.fresh(), [refusal.finding]
    found = recognise(editor)
    report, fitting = check_without_server(editor, found)
    report.findings += refusals
    return editor, found, report, fitting


def _for_likely_server(
    editor: LayoutEditor, server: str, doubt: str
) -> tuple[LayoutEditor, Recognised, LoadReport, tuple[str, ...]]:
    """For a server that may open another path than DEST. Only what would stop any server stops the run."""
    settings = editor.settings
    editor, found, surveyed, fitting = _for_any_server(
        LayoutEditor(editor.tree, replace(settings, server=None))
    )
    if surveyed.errors:
        return editor, found, surveyed, fitting
    editor.settings = settings
    answer = check_server(editor, servers.load(server).check)
    if not answer.errors:
        return editor, found, answer, tuple(dict.fromkeys((server, *fitting)))
    fix = f"Nothing was arranged or refused, because {doubt}. To have it done, set --server {server}."
    answer.findings = [
        replace(f, severity="warning", fix=f"{f.fix} {fix}") if f.severity == "error" else f
        for f in answer.findings
    ]
    # What is not sure to be opened is no reason to refuse the server's libraries either.
    answer.opened.clear()
    return editor, found, answer, fitting


def _stored(finding: Finding) -> Finding:
    """The finding with only the fields that a manifest holds."""
    return Finding(**{field.name: getattr(finding, field.name) for field in fields(Finding)})


def _as_configured(finding: Finding, settings: Settings) -> Finding:
    """Apply --no-enforce and --allow-broken to an error."""
    if finding.severity != "error":
        return finding
    # A named server certainly fails without its weights, so --allow-broken does not cover their absence.
    is_weights = (finding.path or "").endswith(WEIGHT_SUFFIXES)
    absent = finding.code in MISSING or (is_weights and finding.code in ("lfs-pointer", "error-page"))
    may_allow = finding.code in DAMAGE and not (settings.server and absent)
    if not settings.enforce or (may_allow and settings.allow_broken):
        return replace(finding, severity="warning")
    switch = " To publish it as it is, set --allow-broken (STORAGE_ALLOW_BROKEN)."
    return replace(finding, fix=finding.fix + switch) if may_allow else finding


def _in_order(findings: list[Finding]) -> tuple[Finding, ...]:
    """Gravest first, and no more of one kind than anyone would read."""
    counts: Counter[str] = Counter()
    kept = []
    for finding in sorted(dict.fromkeys(findings), key=lambda finding: _ORDER[finding.severity]):
        counts[finding.code] += 1
        if counts[finding.code] <= _MAX_OF_A_KIND:
            kept.append(finding)
    for code, count in counts.items():
        if count > _MAX_OF_A_KIND:
            message = f"{count - _MAX_OF_A_KIND} more findings of the kind {code} are not shown"
            kept.append(Finding(severity="info", code="more-findings", message=message))
    return tuple(kept)
