"""The order of an examination: fit the model to its server or survey it, then describe it."""

from collections import Counter
from dataclasses import fields, replace

from initializer import servers
from initializer.core.layout import Finding, Layout
from initializer.core.settings import Settings
from initializer.layout import completeness, provenance
from initializer.layout.api import Arrangement, Tree
from initializer.layout.editor import CannotArrange, Draft
from initializer.layout.fitting import fit
from initializer.layout.names import WEIGHT_SUFFIXES
from initializer.layout.recognition import Recognised, recognise, servers_to_ask
from initializer.layout.report import DAMAGE, MISSING, Verdict, judge
from initializer.layout.without_server import survey

_MOST_OF_A_KIND = 100
_ORDER = {"error": 0, "warning": 1, "info": 2}


def examine(tree: Tree, settings: Settings) -> Arrangement:
    """Never raises for content: what stops a run is a finding of severity "error"."""
    draft = Draft(tree, settings)
    server = servers.canonical(settings.server) if settings.server else None
    if server and _is_a_further_mount(draft, server):
        # Triton's options and the server's libraries describe the model folder, not this one.
        plain = replace(settings, server=None, version_policy=None, runtime=None)
        draft, server = Draft(replace(tree, auxiliary=True), plain), None
    if server and tree.discovered and tree.discovered.uncertain_because:
        draft, found, verdict, fitting = _for_likely_server(draft, server, tree.discovered.uncertain_because)
    else:
        draft, found, verdict, fitting = _for_server(draft, server) if server else _for_any_server(draft)
    if not verdict.errors and (gaps := completeness.errors(draft, found, verdict)):
        messages = {gap.message for gap in gaps}
        verdict.findings = [*(f for f in verdict.findings if f.message not in messages), *gaps]
        fitting = ()
    serialisers, requirements = provenance.describe(draft, found, verdict)
    path = verdict.file or found.path
    by_joblib = path.endswith(".joblib") or any(s.joblib and s.path == path for s in serialisers)
    layout = Layout(
        kind="file" if path in draft.files else "tree",
        path=path or ".",
        format="joblib" if found.format == "pickle" and by_joblib else found.format,
        server=server,
        servers=fitting,
        models=tuple(verdict.models),
        serialisers=serialisers,
        requirements=requirements,
        findings=_in_order(
            [_as_configured(_stored(finding), draft.settings) for finding in verdict.findings]
        ),
        changes=draft.changes(),
    )
    return draft.arrangement(layout)


def _is_a_further_mount(draft: Draft, server: str) -> bool:
    """Whether this tree, as one of several, is something other than the server's model folder."""
    if server == "triton":
        # Each of its mounts may be a model or a repository.
        return draft.tree.auxiliary and recognise(draft).format != "triton"
    if draft.tree.auxiliary:
        return True
    if not draft.tree.one_of_several or draft.tree.mount_name == "models":
        return False
    # Away from /mnt/models, the first pair is only presumed to be the model.
    return any(error.code in ("no-model", "no-config") for error in fit(draft, server)[1].errors)


def _for_server(draft: Draft, server: str) -> tuple[Draft, Recognised, Verdict, tuple[str, ...]]:
    draft, verdict = fit(draft, server)
    verdict.findings = [_with_source_path(draft, finding) for finding in verdict.findings]
    found = recognise(draft)
    others = (name for name in servers_to_ask(draft, found) if name != server)
    fitting = [name for name in others if not judge(draft, servers.load(name).check).errors]
    fitting = fitting if verdict.errors else [server, *fitting]
    if any(draft.tree.pairs) and draft.named("adapter_config.json"):
        from initializer.servers.huggingface import adapters

        verdict.findings += judge(draft, adapters.check_other_pairs).findings
    if any(path in draft.files and draft.head(path) is None for path in list(verdict.opened)[:64]):
        verdict.note("names-only", "weights were not read, so their formats are judged by their names")
    return draft, found, verdict, tuple(fitting)


def _with_source_path(draft: Draft, finding: Finding) -> Finding:
    """A refused model is not published, so the user can find a moved file only by its old path."""
    if finding.severity != "error" or not finding.path or draft.origin(finding.path) == finding.path:
        return finding
    return replace(finding, message=f"{finding.message} (it is {draft.origin(finding.path)} in the source)")


def _for_any_server(draft: Draft) -> tuple[Draft, Recognised, Verdict, tuple[str, ...]]:
    refusals = []
    if draft.settings.version_policy or (draft.declared_folders and draft.named("config.pbtxt")):
        from initializer.servers import triton

        try:
            triton.complete_in_place(draft)
        except CannotArrange as refusal:
            draft, refusals = draft.fresh(), [refusal.finding]
    found = recognise(draft)
    verdict, fitting = survey(draft, found)
    verdict.findings += refusals
    return draft, found, verdict, fitting


def _for_likely_server(
    draft: Draft, server: str, doubt: str
) -> tuple[Draft, Recognised, Verdict, tuple[str, ...]]:
    """For a server that may open another path than DEST. Only what would stop any server stops the run."""
    settings = draft.settings
    draft, found, surveyed, fitting = _for_any_server(Draft(draft.tree, replace(settings, server=None)))
    if surveyed.errors:
        return draft, found, surveyed, fitting
    draft.settings = settings
    answer = judge(draft, servers.load(server).check)
    if not answer.errors:
        return draft, found, answer, tuple(dict.fromkeys((server, *fitting)))
    fix = f"Nothing was arranged or refused, because {doubt}. To have it done, set --server {server}."
    answer.findings = [
        replace(f, severity="warning", fix=f"{f.fix} {fix}") if f.severity == "error" else f
        for f in answer.findings
    ]
    # What is not sure to be opened is no reason to refuse the server's libraries either.
    answer.opened.clear()
    return draft, found, answer, fitting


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
        if counts[finding.code] <= _MOST_OF_A_KIND:
            kept.append(finding)
    for code, count in counts.items():
        if count > _MOST_OF_A_KIND:
            message = f"{count - _MOST_OF_A_KIND} more findings of the kind {code} are not shown"
            kept.append(Finding(severity="info", code="more-findings", message=message))
    return tuple(kept)
