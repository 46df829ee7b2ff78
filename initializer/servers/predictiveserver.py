"""KServe's predictiveserver, which runs the loader of sklearnserver, xgbserver or lgbserver."""

import copy
from dataclasses import replace

from initializer.layout.editor import LayoutEditor
from initializer.layout.recognition import recognise
from initializer.layout.report import BAD_BYTES, LoadReport, check_server
from initializer.servers.base import Server
from initializer.servers.kserve import LightGBMServer, SklearnServer, XGBoostServer

_LOADERS = {loader.format: loader for loader in (SklearnServer(), XGBoostServer(), LightGBMServer())}


class PredictiveServer(Server):
    """The server's --framework chooses the loader, so only what stops all three is an error."""

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        served = _as_served(editor, report)
        reports = {format: check_server(served, loader.check) for format, loader in _LOADERS.items()}
        working = [trial for trial in reports.values() if not trial.errors]
        # Damage explains a failure better than the other loaders' missing files do.
        damaged = [trial for trial in reports.values() if any(e.code in BAD_BYTES for e in trial.errors)]
        if len(working) > 1:
            # No file counts as opened, since a pickle that is never loaded must not be held to --runtime.
            report.note("ambiguous", "more than one --framework of the server finds a model here")
        else:
            chosen = (working or damaged or [reports.get(recognise(editor).format, reports["pickle"])])[0]
            report.adopt(chosen)
            report.models += chosen.models
        if working:
            report.findings += (finding for trial in damaged for finding in trial.as_warnings())

    def arrange(self, editor: LayoutEditor) -> None:
        _LOADERS.get(recognise(editor).format, _LOADERS["pickle"]).arrange(editor)


def _as_served(editor: LayoutEditor, report: LoadReport) -> LayoutEditor:
    """Accept a model in one directory of a discovered pod, whose clients may call it by that name."""
    directories = editor.directories_in("")
    suffixes = tuple(suffix for loader in _LOADERS.values() for suffix in loader.suffixes)
    is_found = editor.tree.discovered and any(s.name == "server" for s in editor.tree.discovered.settings)
    if not is_found or len(directories) != 1 or any(name.endswith(suffixes) for name in editor.files_in("")):
        return editor
    (name,) = directories
    if name != editor.settings.model_name and any(n.endswith(suffixes) for n in editor.files_in(name)):
        fix = f"to serve it under the service's name, point the URI at {name}/."
        report.warn("misplaced", f"the server will offer the model under the name {name}", fix)
    served = copy.copy(editor)
    served.settings = replace(editor.settings, model_name=name)
    return served
