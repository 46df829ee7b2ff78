"""The order of an examination: arrange, recognise, check."""

from collections import Counter
from dataclasses import replace

from initializer.core.layout import Finding, Layout, Serialiser
from initializer.core.paths import join
from initializer.core.settings import Settings
from initializer.layouts import broken, servers
from initializer.layouts.api import Arrangement, Tree
from initializer.layouts.draft import CannotArrange, Draft
from initializer.layouts.formats.detection import model_files
from initializer.layouts.names import COMPRESSED_PICKLE_SUFFIXES, PICKLE_SUFFIXES, is_clutter
from initializer.layouts.recognition import Recognised, recognise, servers_to_ask
from initializer.layouts.report import written_by
from initializer.layouts.verdict import Verdict

_MOST_OF_A_KIND = 100
_ORDER = {"error": 0, "warning": 1, "info": 2}


def examine(tree: Tree, settings: Settings) -> Arrangement:
    """Never raises for content: what stops a run is a finding of severity "error"."""
    server = servers.canonical(settings.server) if settings.server else None
    draft, verdict = Draft(tree, settings), Verdict()
    try:
        _arrange(draft, server)
    except CannotArrange as refusal:
        draft = Draft(tree, settings)
        verdict.findings.append(refusal.finding)
    found = recognise(draft)
    if not server:
        fitting = _ask_servers(draft, found, verdict)
    elif verdict.errors:
        fitting = ()
    else:
        servers.load(server).check(draft, verdict)
        others = (name for name in servers_to_ask(draft, found.format) if name != server)
        fitting = (*(() if verdict.errors else (server,)), *(n for n in others if not _ask(draft, n).errors))
    damage = _damage(draft)
    if server and draft.has_unread_files:
        verdict.note("names-only", "weights were not read, so their formats are judged by their names")
    path = verdict.file or found.path
    serialisers = _serialisers(draft, found, path, verdict)
    requirements = _requirements(draft, found)
    if settings.runtime:
        from initializer.layouts import runtime

        runtime.check(
            settings.runtime, serialisers, requirements, verdict, path if path in draft.files else None
        )
    # That a pointer is not a model either goes without saying.
    explained = {finding.path for finding in damage if finding.severity == "error"}
    findings = damage + [f for f in verdict.findings if f.path is None or f.path not in explained]
    by_joblib = path.endswith(".joblib") or any(s.joblib and s.path == path for s in serialisers)
    layout = Layout(
        kind="file" if path in draft.files else "tree",
        path=path or ".",
        format="joblib" if found.format == "pickle" and by_joblib else found.format,
        server=server,
        servers=() if explained else fitting,
        models=tuple(verdict.models),
        serialisers=serialisers,
        requirements=requirements,
        findings=_in_order(findings),
        changes=draft.changes(),
    )
    return draft.arrangement(layout)


def _arrange(draft: Draft, server: str | None) -> None:
    if server:
        draft.drop(filter(is_clutter, draft.files), "left by macOS or Jupyter")
        servers.load(server).arrange(draft)
    elif draft.settings.version_policy or (draft.declared_folders and draft.named("config.pbtxt")):
        from initializer.layouts.servers import triton

        triton.complete_in_place(draft)


def _ask(draft: Draft, server: str) -> Verdict:
    verdict = Verdict()
    servers.load(server).check(draft, verdict)
    return verdict


def _ask_servers(draft: Draft, found: Recognised, verdict: Verdict) -> tuple[str, ...]:
    """The servers that fit. What the others would refuse is no error, since none was named."""
    answers = {name: _ask(draft, name) for name in servers_to_ask(draft, found.format)}
    fitting = tuple(name for name, answer in answers.items() if not answer.errors)
    # A file that most servers take as it is should not warn on every start because one does not.
    most_fit = 2 * len(fitting) > len(answers)
    for name, answer in answers.items():
        verdict.models = verdict.models or answer.models
        for finding in answer.findings:
            if finding.severity != "error":
                verdict.findings.append(finding)
                continue
            report = verdict.note if most_fit else verdict.warn
            report(finding.code, f"for {name}: {finding.message}", finding.fix, finding.path)
    return fitting


def _damage(draft: Draft) -> list[Finding]:
    verdict = Verdict()
    broken.check(draft, verdict)
    findings = []
    for finding in verdict.findings:
        if finding.severity != "error":
            findings.append(finding)
        elif draft.settings.allow_broken:
            findings.append(replace(finding, severity="warning"))
        else:
            switch = " To publish it as it is, set --allow-broken (STORAGE_ALLOW_BROKEN)."
            findings.append(replace(finding, fix=finding.fix + switch))
    return findings


def _serialisers(draft: Draft, found: Recognised, loaded: str, verdict: Verdict) -> tuple[Serialiser, ...]:
    paths = [p for p in draft.notable if p.endswith((*PICKLE_SUFFIXES, *COMPRESSED_PICKLE_SUFFIXES))]
    if found.format == "pickle":
        paths = model_files(draft, "pickle") + paths
    if not paths:
        return ()
    from initializer.layouts.formats import pickles

    serialisers = pickles.describe_all(draft, sorted(dict.fromkeys(paths), key=lambda path: path != loaded))
    for serialiser in serialisers:
        path = serialiser.path
        if facts := written_by(serialiser):
            verdict.note("written-by", f"{path} was written with {facts}", path=path)
        if not serialiser.compression and pickles.is_cut_short(draft, path):
            report = verdict.error if draft.settings.server and path == loaded else verdict.warn
            report("truncated", f"{path} does not end as a pickle does", "upload the file again.", path)
        if "__main__" in serialiser.modules:
            message = f"{path} refers to a class or function of the script that saved it (__main__)"
            fix = "move that code into a module that the server can import, and save the model again."
            verdict.warn("needs-training-script", message, fix, path)
    return serialisers


def _requirements(draft: Draft, found: Recognised) -> tuple[str, ...]:
    if found.format != "mlflow" or join(found.path, "MLmodel") not in draft.files:
        return ()
    from initializer.layouts.formats import mlmodel

    return mlmodel.requirements(draft, found.path)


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
