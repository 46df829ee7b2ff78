"""Says what wrote a model, and compares that with the libraries of its server."""

from initializer.core.layout import Serialiser
from initializer.core.paths import join
from initializer.layout.editor import Draft
from initializer.layout.names import COMPRESSED_PICKLE_SUFFIXES, PICKLE_SUFFIXES
from initializer.layout.recognition import Recognised
from initializer.layout.render import written_by
from initializer.layout.report import Verdict

# (files, bytes among them all). With --runtime the answer decides the run, so it may cost more.
_GLANCE = (8, 2**20)
_SEARCH = (64, 128 * 2**20)


def describe(
    draft: Draft, found: Recognised, verdict: Verdict
) -> tuple[tuple[Serialiser, ...], tuple[str, ...]]:
    """What wrote each pickle, and what an MLflow model requires. Conflicts go to the verdict."""
    loaded = {path for path, formats in verdict.opened.items() if "pickle" in (formats or ())}
    serialisers = _serialisers(draft, found, loaded, verdict)
    if not loaded and not draft.settings.server:
        loaded = {found.path} if found.path in draft.files else {facts.path for facts in serialisers}
    requirements: tuple[str, ...] = ()
    if found.format == "mlflow" and join(found.path, "MLmodel") in draft.files:
        from initializer.servers.mlflow import mlmodel

        requirements = mlmodel.requirements(draft, found.path)
    if draft.settings.runtime and verdict.brings_libraries:
        verdict.note(
            "runtime-unchecked", "the model brings its own libraries, so the server's were not compared"
        )
    elif draft.settings.runtime:
        from initializer.layout import runtime

        runtime.check(draft.settings.runtime, serialisers, requirements, verdict, loaded)
    return serialisers, requirements


def _serialisers(
    draft: Draft, found: Recognised, loaded: set[str], verdict: Verdict
) -> tuple[Serialiser, ...]:
    paths = sorted(loaded & draft.files.keys()) + (
        draft.model_files("pickle") if found.format == "pickle" else []
    )
    paths += (
        path for path in draft.notable if path.endswith((*PICKLE_SUFFIXES, *COMPRESSED_PICKLE_SUFFIXES))
    )
    most_files, budget = _SEARCH if draft.settings.runtime else _GLANCE
    paths = list(dict.fromkeys(paths))
    if draft.settings.runtime and len(paths) > most_files:
        verdict.note("partly-checked", f"{most_files} of {len(paths)} pickles were compared with the runtime")
    paths = [path for path in paths[:most_files] if draft.head(path) and draft.format_of(path) == "pickle"]
    if not paths:
        return ()
    from initializer.formats import pickles

    found_facts = tuple(pickles.describe(p, draft.files[p], draft.open, budget // len(paths)) for p in paths)
    for serialiser in found_facts:
        if facts := written_by(serialiser):
            verdict.note("written-by", f"{serialiser.path} was written with {facts}", path=serialiser.path)
    return found_facts
