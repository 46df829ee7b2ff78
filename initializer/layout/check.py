"""The order of an examination: fit the model to its server or survey it, then describe it."""

from collections import Counter
from dataclasses import fields, replace

from initializer import servers
from initializer.core.layout import Finding, Layout
from initializer.core.settings import Settings
from initializer.layout import completeness, provenance
from initializer.layout.api import Arrangement, Tree
from initializer.layout.editor import CannotArrange, LayoutEditor
from initializer.layout.fitting import fit
from initializer.layout.names import WEIGHT_SUFFIXES
from initializer.layout.recognition import Recognised, recognise, servers_to_ask
from initializer.layout.report import DAMAGE, MISSING, LoadReport, check_server
from initializer.layout.without_server import check_without_server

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
    if not report.errors and (gaps := completeness.errors(editor, found, report)):
        messages = {gap.message for gap in gaps}
        report.findings = [*(f for f in report.findings if f.message not in messages), *gaps]
        fitting = ()
    serialisers, requirements = provenance.describe(editor, found, report)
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
        from initializer.servers.huggingface import adapters

        report.findings += check_server(editor, adapters.check_other_pairs).findings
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
