"""Says what wrote a model, and compares that with the libraries of its server."""

from initializer.core.layout import Serialiser
from initializer.core.paths import join
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import COMPRESSED_PICKLE_SUFFIXES, PICKLE_SUFFIXES
from initializer.layout.recognition import Recognised
from initializer.layout.render import written_by
from initializer.layout.report import LoadReport

# (files, bytes among them all). With --runtime the answer decides the run, so it may cost more.
_GLANCE = (8, 2**20)
_SEARCH = (64, 128 * 2**20)


def describe(
    editor: LayoutEditor, found: Recognised, report: LoadReport
) -> tuple[tuple[Serialiser, ...], tuple[str, ...]]:
    """What wrote each pickle, and what an MLflow model requires. Conflicts go to the report."""
    loaded = {path for path, formats in report.opened.items() if "pickle" in (formats or ())}
    serialisers = _serialisers(editor, found, loaded, report)
    if not loaded and not editor.settings.server:
        loaded = {found.path} if found.path in editor.files else {facts.path for facts in serialisers}
    requirements: tuple[str, ...] = ()
    if found.format == "mlflow" and join(found.path, "MLmodel") in editor.files:
        from initializer.servers.mlflow import mlmodel

        requirements = mlmodel.requirements(editor, found.path)
    if editor.settings.runtime and report.brings_libraries:
        report.note(
            "runtime-unchecked", "the model brings its own libraries, so the server's were not compared"
        )
    elif editor.settings.runtime:
        from initializer.layout import runtime

        runtime.check(editor.settings.runtime, serialisers, requirements, report, loaded)
    return serialisers, requirements


def _serialisers(
    editor: LayoutEditor, found: Recognised, loaded: set[str], report: LoadReport
) -> tuple[Serialiser, ...]:
    paths = sorted(loaded & editor.files.keys()) + (
        editor.model_files("pickle") if found.format == "pickle" else []
    )
    paths += (
        path for path in editor.notable if path.endswith((*PICKLE_SUFFIXES, *COMPRESSED_PICKLE_SUFFIXES))
    )
    most_files, budget = _SEARCH if editor.settings.runtime else _GLANCE
    paths = list(dict.fromkeys(paths))
    if editor.settings.runtime and len(paths) > most_files:
        report.note("partly-checked", f"{most_files} of {len(paths)} pickles were compared with the runtime")
    paths = [path for path in paths[:most_files] if editor.head(path) and editor.format_of(path) == "pickle"]
    if not paths:
        return ()
    from initializer.formats import pickles

    found_facts = tuple(
        pickles.describe(p, editor.files[p], editor.open, budget // len(paths)) for p in paths
    )
    for serialiser in found_facts:
        if facts := written_by(serialiser):
            report.note("written-by", f"{serialiser.path} was written with {facts}", path=serialiser.path)
    return found_facts
