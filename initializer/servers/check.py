"""Checks a model against the named server, or against every likely one, and describes it for the manifest."""

import re
from collections import Counter
from dataclasses import fields, replace
from typing import NamedTuple

from initializer.core.errors import BadConfig
from initializer.core.manifest import Finding, Layout
from initializer.core.paths import join
from initializer.core.settings import Settings
from initializer.formats import UNKNOWN
from initializer.layout import unreferenced_weights
from initializer.layout.arrange import MODEL_NAME, backslash_names
from initializer.layout.diagnosis import explain
from initializer.layout.editor import Arrangement, CannotArrange, LayoutEditor
from initializer.layout.names import WEIGHT_SUFFIXES, listed, name_of
from initializer.layout.recognition import Recognised, is_adapters, recognise
from initializer.layout.report import DAMAGE, MISSING, LoadReport, check_server
from initializer.layout.runtime import check_serialisers, parse_pins
from initializer.layout.view import Tree
from initializer.layout.weights import is_left_out, is_wholly_absent
from initializer.servers import registry
from initializer.servers.base import Server
from initializer.servers.fitting import fit

_MAX_FINDINGS_PER_CODE = 100
_MAX_PROBED_FILES = 64
_SEVERITY_ORDER = {"error": 0, "warning": 1, "info": 2}
# These codes say only that one server looks elsewhere or needs more. The model may suit a custom server.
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
_PATH = re.compile(r"[^\s,;:]+")
_NEURAL_NETWORK_FORMATS = ("huggingface", "savedmodel")


class _Examination(NamedTuple):
    editor: LayoutEditor
    found: Recognised
    report: LoadReport
    # The names of the servers that load the files as they are in `editor`.
    servers: tuple[str, ...]


def check_settings(settings: Settings) -> None:
    """Raise BadConfig for a layout option that cannot be used. This runs before anything is fetched."""
    if settings.server and not registry.find(settings.server):
        raise BadConfig(
            f"there is no server named {settings.server!r}",
            f"set --server (STORAGE_SERVER) to one of {', '.join(registry.NAMES)}.",
        )
    if settings.model_name is not None and not re.fullmatch(MODEL_NAME, settings.model_name):
        raise BadConfig(
            f"{settings.model_name!r} cannot be a model's name",
            "set --model-name (STORAGE_MODEL_NAME) to letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit.",
        )
    for spec in registry.SERVERS:
        if spec.has_options_in(settings):
            spec.load().check_options(settings)
    if settings.runtime is not None:
        parse_pins(settings.runtime)


def examine(tree: Tree, settings: Settings) -> Arrangement:
    """Recognise and check a model, and plan the changes that its server needs. No file is changed.

    A bad model raises nothing. It gets a finding of severity "error", which the caller acts on.
    """
    editor, spec = LayoutEditor(tree, settings), registry.find(settings.server)
    if spec and _is_auxiliary(editor, spec.load()):
        # The version policy and the server's libraries describe the model directory, not this one.
        plain = replace(settings, server=None, version_policy=None, runtime=None)
        editor, spec = LayoutEditor(replace(tree, auxiliary=True), plain), None
    if not spec:
        editor, found, report, servers = _for_any_server(editor)
    elif tree.discovered and (reason := tree.discovered.uncertain_because):
        editor, found, report, servers = _for_uncertain_server(editor, spec.name, reason)
    else:
        editor, found, report, servers = _for_server(editor, spec.name)
    if not report.errors and (errors := unreferenced_weights.find_incomplete_weights(editor, found, report)):
        messages = {error.message for error in errors}
        report.findings = [*(f for f in report.findings if f.message not in messages), *errors]
        servers = ()
    requirements = _requirements(editor, found)
    serialisers = check_serialisers(editor, found, requirements, report)
    explain(editor, report)
    path = report.file or found.path
    by_joblib = path.endswith(".joblib") or any(s.joblib and s.path == path for s in serialisers)
    layout = Layout(
        kind="file" if path in editor.files else "tree",
        path=path or ".",
        format="joblib" if found.format == "pickle" and by_joblib else found.format,
        server=spec.name if spec else None,
        servers=servers,
        models=tuple(report.models),
        serialisers=serialisers,
        requirements=requirements,
        findings=_sorted_and_capped(
            [
                _with_source_path(editor, _apply_switches(_storable(f), editor.settings))
                for f in report.findings
            ]
        ),
        changes=editor.changes(),
    )
    return editor.arrangement(layout)


def _is_auxiliary(editor: LayoutEditor, server: Server) -> bool:
    """Whether the run has several targets, and the server does not load its model from this one."""
    tree = editor.tree
    if server.target_format:
        return tree.auxiliary and recognise(editor).format != server.target_format
    if tree.auxiliary:
        return True
    if not tree.one_of_several or tree.mount_name == "models":
        return False
    # If the first target is not /mnt/models, it is the model directory only if it holds a model.
    return any(error.code in ("no-model", "no-config") for error in fit(editor, server)[1].errors)


def _for_server(editor: LayoutEditor, name: str) -> _Examination:
    """Arrange the model for the named server, and report whatever would stop it from loading."""
    editor, report = fit(editor, registry.load(name))
    found = recognise(editor)
    others = [n for n in _likely_servers(editor, found) if n != name and not _check_with(editor, n).errors]
    servers = tuple(others) if report.errors else (name, *others)
    report.findings += _check_further_adapters(editor, report)
    if any(p in editor.files and editor.head(p) is None for p in list(report.opened)[:_MAX_PROBED_FILES]):
        report.note("names-only", "weights were not read, so their formats are judged by their names")
    return _Examination(editor, found, report, servers)


def _for_uncertain_server(editor: LayoutEditor, name: str, reason: str) -> _Examination:
    """Check for a discovered server that may open another path than DEST, and move nothing.

    Only what would stop every server is an error. What would stop this one is a warning.
    """
    settings = editor.settings
    general = _for_any_server(LayoutEditor(editor.tree, replace(settings, server=None)))
    if general.report.errors:
        return general
    general.editor.settings = settings
    report = _check_with(general.editor, name)
    if not report.errors:
        return general._replace(report=report, servers=tuple(dict.fromkeys((name, *general.servers))))
    fix = f"Nothing was arranged or refused, because {reason}. To have it done, set --server {name}."
    report.findings = [
        replace(f, severity="warning", fix=f"{f.fix} {fix}") if f.severity == "error" else f
        for f in report.findings
    ]
    # The server may not open these files, so a mismatch with its libraries must not be an error either.
    report.opened.clear()
    return general._replace(report=report)


def _for_any_server(editor: LayoutEditor) -> _Examination:
    """Check a model for which no server is named, after applying the options that need none."""
    errors = []
    for spec in registry.SERVERS:
        if spec.has_options_in(editor.settings) or editor.named(spec.config_file):
            try:
                spec.load().apply_options_in_place(editor)
            except CannotArrange as error:
                editor = editor.without_changes()
                errors.append(error.finding)
    examination = _check_without_server(editor, recognise(editor))
    examination.report.findings += errors
    return examination


def _check_without_server(editor: LayoutEditor, found: Recognised) -> _Examination:
    """Try each likely server on the files as they are. Only damage that stops all of them is an error."""
    reports = {name: _check_with(editor, name) for name in _likely_servers(editor, found)}
    servers = tuple(name for name in reports if not reports[name].errors)
    failures = {name: reports[name].errors for name in reports if name not in servers}
    report = LoadReport(models=next((one.models for one in reports.values() if one.models), []))
    for name in servers or reports:
        report.findings += (f for f in reports[name].findings if f.severity != "error")
        report.opened |= reports[name].opened
        report.ignored |= reports[name].ignored
    if is_adapters(editor, found):
        report.findings += _check_adapters(editor)
    elif not servers:
        report.findings += _find_damage(editor, found, reports)
    if servers and found.format == "huggingface" and not is_adapters(editor, found):
        report.findings += _check_further_adapters(editor, report)
    if failures and not report.errors:
        _report_failures(editor, report, failures, some_server_loads=bool(servers))
    if found.format == UNKNOWN and not reports and not report.errors:
        report.note("unknown-format", "the model is in no format that we know, so it is published as it is")
    if odd := backslash_names(editor):
        fix = (
            "upload them with / between directories, or set --server (STORAGE_SERVER) to have that repaired."
        )
        report.warn("windows-path", f"these are files with backslashes in their names: {listed(odd)}", fix)
    return _Examination(editor, found, report, servers)


def _likely_servers(editor: LayoutEditor, found: Recognised) -> list[str]:
    """Return the names of the servers that the model could be meant for."""
    for spec in registry.SERVERS:
        if editor.named(spec.config_file) and spec.load().claims(found):
            return [spec.name]
    if is_adapters(editor, found):
        return []
    return [spec.name for spec in registry.SERVERS if found.format in spec.formats]


def _check_with(editor: LayoutEditor, server: str) -> LoadReport:
    return check_server(editor, registry.load(server).check)


def _check_adapters(editor: LayoutEditor) -> list[Finding]:
    from initializer.servers.huggingface.weights import check_adapters

    report = check_server(editor, check_adapters)
    # A server may load only some of many adapters. It does load a sole one, or those in an auxiliary target.
    is_loaded = editor.tree.auxiliary or "adapter_config.json" in editor.files
    is_unusable = _damage_among(editor, report.errors) or any(
        e.code == "adapter-mismatch" for e in report.errors
    )
    return report.findings if is_loaded and is_unusable else report.as_warnings()


def _check_further_adapters(editor: LayoutEditor, report: LoadReport) -> list[Finding]:
    """Check the adapters in directories of a model, which its server's rules have not opened."""
    if all(path in report.opened or "/" not in path for path in editor.named("adapter_config.json")):
        return []
    from initializer.servers.huggingface.weights import check_further_adapters

    return check_further_adapters(editor, report)


def _report_failures(
    editor: LayoutEditor, report: LoadReport, failures: dict[str, list[Finding]], *, some_server_loads: bool
) -> None:
    """Say why the first of the failing servers would not load an undamaged model.

    That is one note if another server loads it, or if it is only misplaced. Otherwise it is warnings.
    """
    name, errors = next(iter(failures.items()))
    if some_server_loads or all(error.code in _PLACEMENT for error in errors):
        # The server does not load its model from an auxiliary target, so placement there does not matter.
        if not editor.tree.auxiliary:
            first, others = errors[0], list(failures)[1:]
            also = f" ({listed(others)} would refuse it too)" if others else ""
            report.note(first.code, f"for {name}: {first.message}{also}", first.fix, first.path)
    elif not editor.tree.auxiliary or registry.load(name).target_format:
        for error in errors:
            report.warn(error.code, f"for {name}: {error.message}", error.fix, error.path)


def _find_damage(editor: LayoutEditor, found: Recognised, reports: dict[str, LoadReport]) -> list[Finding]:
    """Return the damage in a model that no likely server loads, unless the tree also holds a usable model."""
    damage: list[Finding] = []
    for name, report in reports.items():
        errors, opened = report.errors, report.opened
        # A misplaced model is arranged on trial, to reach the files that this server would open.
        if any(error.code in _PLACEMENT for error in errors) and not _damage_among(editor, errors):
            arranged, trial = fit(editor, registry.load(name))
            errors, opened = [_at_source_path(arranged, error) for error in trial.errors], trial.opened
        damage_here = _damage_among(editor, errors)
        if opened and not damage_here and not any(error.code in _PLACEMENT for error in errors):
            return []
        damage = damage or damage_here
    if not damage:
        return unreferenced_weights.check_weights(editor)
    likely = (spec.name for spec in registry.SERVERS if spec.formats)
    others = (_check_with(editor, name) for name in likely if name not in reports)
    if any(_loads_another_model(editor, other, found, damage) for other in others):
        return []
    if unreferenced_weights.has_intact_export(editor):
        return []
    lacks_variables = found.format == "savedmodel" and all(error.code == "missing-file" for error in damage)
    return [] if lacks_variables and unreferenced_weights.has_other_weights(editor) else damage


def _loads_another_model(
    editor: LayoutEditor, other: LoadReport, found: Recognised, damage: list[Finding]
) -> bool:
    """Whether the server that gave `other` loads a model of its own, so that the damaged files may be unused.

    A file such as label_encoder.pkl beside half of a neural network is part of it, and does not count.
    """
    is_network = found.format in _NEURAL_NETWORK_FORMATS
    is_accessory = is_network and other.file and not name_of(other.file).startswith("model.")
    if is_accessory and not all(is_wholly_absent(editor, error) for error in damage):
        return False
    return bool(other.opened) and not other.errors


def _damage_among(editor: LayoutEditor, errors: list[Finding]) -> list[Finding]:
    """Return the errors that mean damage. The user's patterns excuse a missing file, but not a shard."""
    return [
        e for e in errors if e.code in DAMAGE and not (e.code == "missing-file" and is_left_out(editor, e))
    ]


def _requirements(editor: LayoutEditor, found: Recognised) -> tuple[str, ...]:
    """Return the libraries that the model declares, which only an MLflow model does."""
    if found.format != "mlflow" or join(found.path, "MLmodel") not in editor.files:
        return ()
    from initializer.servers.mlflow import read_requirements

    return read_requirements(editor, found.path)


def _with_source_path(editor: LayoutEditor, finding: Finding) -> Finding:
    """Name a moved file as the source does in an error. Nothing is published, so no other path exists."""
    return _at_source_path(editor, finding) if finding.severity == "error" else finding


def _at_source_path(arranged: LayoutEditor, finding: Finding) -> Finding:
    """Replace the paths in a finding with those of the source, for an arrangement that is not published."""
    if not arranged.is_changed:
        return finding
    message = _PATH.sub(lambda word: arranged.origin(word[0]), finding.message)
    origin = arranged.origin(finding.path) if finding.path else None
    # A path with a space or a comma in it is not one word.
    if finding.path and origin and origin not in message:
        message = message.replace(finding.path, origin, 1)
    return replace(finding, path=origin, message=message)


def _storable(finding: Finding) -> Finding:
    """Drop the fields that a subclass of Finding adds, which the manifest does not hold."""
    return Finding(**{field.name: getattr(finding, field.name) for field in fields(Finding)})


def _apply_switches(finding: Finding, settings: Settings) -> Finding:
    """Apply --no-enforce and --allow-broken to an error."""
    if finding.severity != "error":
        return finding
    # A named server certainly fails without its weights, so --allow-broken does not cover their absence.
    is_weights = (finding.path or "").endswith(WEIGHT_SUFFIXES)
    is_absent = finding.code in MISSING or (is_weights and finding.code in ("lfs-pointer", "error-page"))
    may_allow = finding.code in DAMAGE and not (settings.server and is_absent)
    if not settings.enforce or (may_allow and settings.allow_broken):
        return replace(finding, severity="warning")
    switch = " To publish it as it is, set --allow-broken (STORAGE_ALLOW_BROKEN)."
    # Any other damage may be an upload that has not ended, which nobody should publish.
    is_final = finding.code in ("lfs-pointer", "error-page")
    return replace(finding, fix=finding.fix + switch) if may_allow and is_final else finding


def _sorted_and_capped(findings: list[Finding]) -> tuple[Finding, ...]:
    """Put the most severe findings first, drop duplicates, and limit the number that have one code."""
    counts: Counter[str] = Counter()
    kept = []
    for finding in sorted(dict.fromkeys(findings), key=lambda finding: _SEVERITY_ORDER[finding.severity]):
        counts[finding.code] += 1
        if counts[finding.code] <= _MAX_FINDINGS_PER_CODE:
            kept.append(finding)
    for code, count in counts.items():
        if count > _MAX_FINDINGS_PER_CODE:
            message = f"{count - _MAX_FINDINGS_PER_CODE} more findings of the kind {code} are not shown"
            kept.append(Finding(severity="info", code="more-findings", message=message))
    return tuple(kept)
