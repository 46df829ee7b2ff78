"""KServe's sklearnserver, xgbserver and lgbserver.

Each opens the one file with a suffix that it knows. If the top directory has no such file, it takes each
directory for a model.
"""

import re
from collections.abc import Collection, Iterable

from initializer.core.manifest import Layout, Model
from initializer.core.paths import LOST_AND_FOUND, join
from initializer.layout.arrange import lift_model_file, likelier_model, rename
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import describe_directory, directory_of, is_number, listed, name_of, suffix_of
from initializer.layout.report import LoadReport, report_missing
from initializer.servers.base import Server

_OTHER_FILES = "other-files"


class _KServeServer(Server):
    format: str
    suffixes: tuple[str, ...]

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        directories = editor.directories_in("")
        if self._candidates(editor, "") or not any(self._candidates(editor, name) for name in directories):
            report.file = self._open(editor, report, "")
            return
        if (
            len(directories) == 1
            and not editor.tree.one_of_several
            and not self._is_asked_for(editor, directories[0])
        ):
            # The server would start, but with no model under the name that its callers use.
            wanted = f"file that ends in {' or '.join(self.suffixes)}"
            report_missing(editor, report, "", wanted, self._candidates(editor, directories[0]))
            return
        for directory in directories:
            if path := self._open(editor, report, directory):
                report.models.append(Model(name=directory, path=path))
        _check_repository(editor, report, directories)

    def arrange(self, editor: LayoutEditor) -> None:
        directories = {directory_of(path) for path in editor.relevant if path.endswith(self.suffixes)}
        if len(directories) > 1 and directories <= set(editor.directories_in("")):
            self._move_other_json_aside(editor, sorted(directories))
            return
        # Older releases open only the stem "model", and newer ones take any.
        names = [f"model{suffix}" for suffix in self.suffixes]
        if path := lift_model_file(editor, self.format, names=names):
            name = f"model{suffix_of(path)}"
            rename(editor, path, name if name in names else names[0])
            self._move_other_json_aside(editor, [""])

    def competing_files(self, others: Iterable[str], ours: Collection[str], layout: Layout) -> Iterable[str]:
        if layout.kind != "file":
            return ()
        # Any JSON file would count too, but its name does not show that it is an earlier model.
        suffixes = tuple(suffix for suffix in self.suffixes if suffix != ".json")
        return [p for p in others if directory_of(p) == directory_of(layout.path) and p.endswith(suffixes)]

    @staticmethod
    def _is_asked_for(editor: LayoutEditor, directory: str) -> bool:
        """Whether clients ask for the model by this directory's name, under which the server offers it."""
        asked = editor.settings.model_name
        return directory == asked if asked else not editor.settings.server

    def _candidates(self, editor: LayoutEditor, directory: str) -> list[str]:
        """Return the files in a directory that the server takes for a model."""
        names = [name for name in editor.visible_in(directory) if name.endswith(self.suffixes)]
        if _opens_only_model(editor):
            names = [name for name in names if name == f"model{suffix_of(name)}"]
        return [join(directory, name) for name in names]

    def _open(self, editor: LayoutEditor, report: LoadReport, directory: str) -> str | None:
        paths, endings = self._candidates(editor, directory), " or ".join(self.suffixes)
        if not paths:
            near = [] if directory else editor.model_files(self.format)
            wanted = (
                f"model{self.suffixes[0]}" if _opens_only_model(editor) else f"file that ends in {endings}"
            )
            report_missing(editor, report, directory, wanted, near)
        elif len(paths) > 1:
            message = f"the server takes every {endings} file for a model and allows one"
            fix = "remove all but the model, or leave them out with STORAGE_IGNORE_PATTERNS."
            report.error(
                "ambiguous", f"{message}, but {describe_directory(directory)} has {listed(paths)}", fix
            )
        elif (path := paths[0]) in editor.files:
            report.opens(path, self.format)
            if not directory and (other := likelier_model(editor, path)):
                message = f"the server will load {path} as its model, as it cannot read {other}"
                report.warn("wrong-model", message, f"choose a server that reads {other}.", path)
            return path
        return None

    def _move_other_json_aside(self, editor: LayoutEditor, directories: list[str]) -> None:
        """Move JSON that is no model, such as metrics.json, to where the server does not count it."""
        moves: dict[str, str] = {}
        for directory in directories:
            paths = [path for path in self._candidates(editor, directory) if path in editor.files]
            others = [path for path in paths if _is_plain_json(editor, path)]
            if len(paths) - len(others) == 1:
                moves |= {path: join(directory, f"{_OTHER_FILES}/{name_of(path)}") for path in others}
        editor.move(moves, "the server would take it for a second model")


class SklearnServer(_KServeServer):
    format = "pickle"
    suffixes = (".joblib", ".pkl", ".pickle")


class XGBoostServer(_KServeServer):
    format = "xgboost"
    suffixes = (".bst", ".json", ".ubj")


class LightGBMServer(_KServeServer):
    format = "lightgbm"
    suffixes = (".bst",)


def _opens_only_model(editor: LayoutEditor) -> bool:
    """Whether this is KFServing or KServe 0.8, which open only model.*. Python 3.7 identifies them."""
    return bool(re.search(r"python\s*==\s*3\.7\b", editor.settings.runtime or ""))


def _is_plain_json(editor: LayoutEditor, path: str) -> bool:
    return path.endswith(".json") and name_of(path) != "model.json" and editor.format_of(path) != "xgboost"


def _check_repository(editor: LayoutEditor, report: LoadReport, directories: list[str]) -> None:
    """Check a tree in which the server takes each directory for a model."""
    if all(map(is_number, directories)):
        report.warn(
            "versions-as-models",
            f"KServe's servers have no versions, and will serve the directories {listed(directories)} "
            "as separate models with those names",
            f"to serve one version under the service's name, point the URI at {max(directories, key=int)}/.",
        )
    if f"{LOST_AND_FOUND}/" in editor.tree.foreign:
        fix = "mount the volume with a subPath."
        report.error("stray-folder", f"the server takes the volume's {LOST_AND_FOUND}/ for a model", fix)
