"""KServe's sklearnserver, xgbserver and lgbserver.

Each opens the one file with a known suffix. If the top folder has none, it takes each folder for a model.
"""

import re
from dataclasses import dataclass

from initializer.core.layout import Model
from initializer.core.paths import LOST_AND_FOUND, join
from initializer.layout.arrange import lift_model_file, likelier_model, rename
from initializer.layout.editor import Draft
from initializer.layout.missing import report_missing
from initializer.layout.names import folder_of, is_number, listed, name_of, place, suffix_of
from initializer.layout.report import Verdict

_ASIDE = "other-files"


@dataclass(frozen=True)
class KServeServer:
    format: str
    suffixes: tuple[str, ...]

    def check(self, draft: Draft, verdict: Verdict) -> None:
        folders = draft.folders_in("")
        if self._candidates(draft, "") or not any(self._candidates(draft, folder) for folder in folders):
            verdict.file = self._open(draft, verdict, "")
            return
        if len(folders) == 1 and not draft.tree.one_of_several and not self._is_asked_for(draft, folders[0]):
            # The server would start, but with no model under the name that its callers use.
            wanted = f"file that ends in {' or '.join(self.suffixes)}"
            report_missing(draft, verdict, "", wanted, self._candidates(draft, folders[0]))
            return
        for folder in folders:
            if path := self._open(draft, verdict, folder):
                verdict.models.append(Model(name=folder, path=path))
        _check_repository(draft, verdict, folders)

    def arrange(self, draft: Draft) -> None:
        folders = {folder_of(path) for path in draft.notable if path.endswith(self.suffixes)}
        if len(folders) > 1 and folders <= set(draft.folders_in("")):
            self._set_strays_aside(draft, sorted(folders))
            return
        # Older releases open only the stem "model", and newer ones take any.
        names = [f"model{suffix}" for suffix in self.suffixes]
        if path := lift_model_file(draft, self.format, names=names):
            name = f"model{suffix_of(path)}"
            rename(draft, path, name if name in names else names[0])
            self._set_strays_aside(draft, [""])

    @staticmethod
    def _is_asked_for(draft: Draft, folder: str) -> bool:
        """Whether a lone folder, which the server offers under the folder's name, is what callers ask for."""
        asked = draft.settings.model_name
        return folder == asked if asked else not draft.settings.server

    def _candidates(self, draft: Draft, folder: str) -> list[str]:
        names = [name for name in draft.seen_in(folder) if name.endswith(self.suffixes)]
        if _opens_only_model(draft):
            names = [name for name in names if name == f"model{suffix_of(name)}"]
        return [join(folder, name) for name in names]

    def _open(self, draft: Draft, verdict: Verdict, folder: str) -> str | None:
        paths, endings = self._candidates(draft, folder), " or ".join(self.suffixes)
        if not paths:
            near = [] if folder else draft.model_files(self.format)
            wanted = (
                f"model{self.suffixes[0]}" if _opens_only_model(draft) else f"file that ends in {endings}"
            )
            report_missing(draft, verdict, folder, wanted, near)
        elif len(paths) > 1:
            message = f"the server takes every {endings} file for a model and allows one, but {place(folder)}"
            fix = "remove all but the model, or leave them out with STORAGE_IGNORE_PATTERNS."
            verdict.error("ambiguous", f"{message} has {listed(paths)}", fix)
        elif (path := paths[0]) in draft.files:
            verdict.opens(path, self.format)
            if not folder and (other := likelier_model(draft, path)):
                message = f"the server will load {path} as its model, as it cannot read {other}"
                verdict.warn("wrong-model", message, f"choose a server that reads {other}.", path)
            return path
        return None

    def _set_strays_aside(self, draft: Draft, folders: list[str]) -> None:
        """Move JSON that is no model, such as metrics.json, to where the server does not count it."""
        targets: dict[str, str] = {}
        for folder in folders:
            paths = [path for path in self._candidates(draft, folder) if path in draft.files]
            strays = [path for path in paths if _is_plain_json(draft, path)]
            if len(paths) - len(strays) == 1:
                targets |= {path: join(folder, f"{_ASIDE}/{name_of(path)}") for path in strays}
        draft.move(targets, "the server would take it for a second model")


def _opens_only_model(draft: Draft) -> bool:
    """KFServing and KServe 0.8 open only the stem "model". Their Python tells them from later releases."""
    return bool(re.search(r"python\s*==\s*3\.7\b", draft.settings.runtime or ""))


def _is_plain_json(draft: Draft, path: str) -> bool:
    return path.endswith(".json") and name_of(path) != "model.json" and draft.format_of(path) != "xgboost"


def _check_repository(draft: Draft, verdict: Verdict, folders: list[str]) -> None:
    if all(map(is_number, folders)):
        verdict.warn(
            "versions-as-models",
            f"KServe's servers have no versions, and will serve the folders {listed(folders)} "
            "as separate models with those names",
            f"to serve one version under the service's name, point the URI at {max(folders, key=int)}/.",
        )
    if f"{LOST_AND_FOUND}/" in draft.tree.foreign:
        fix = "mount the volume with a subPath."
        verdict.error("stray-folder", f"the server takes the volume's {LOST_AND_FOUND}/ for a model", fix)


SKLEARN = KServeServer("pickle", (".joblib", ".pkl", ".pickle"))
XGBOOST = KServeServer("xgboost", (".bst", ".json", ".ubj"))
LIGHTGBM = KServeServer("lightgbm", (".bst",))
