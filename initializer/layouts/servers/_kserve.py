"""KServe's own servers take the one file with a known suffix, or failing that each folder as a model."""

from initializer.core.layout import Model
from initializer.core.paths import LOST_AND_FOUND, join
from initializer.layouts.draft import Draft
from initializer.layouts.formats.detection import model_files
from initializer.layouts.names import folder_of, is_number, listed, place, suffix_of
from initializer.layouts.servers._steps import expect_format, lift_model_file, rename, report_missing
from initializer.layouts.verdict import Verdict


def arrange(draft: Draft, format: str, suffixes: tuple[str, ...]) -> None:
    folders = {folder_of(path) for path in draft.notable if path.endswith(suffixes)}
    if len(folders) > 1 and folders <= set(draft.folders_in("")):
        return
    # Older releases open only the stem "model", and newer ones take any.
    names = [f"model{suffix}" for suffix in suffixes]
    taken = [name for name in draft.files_in("") if name.endswith(suffixes)]
    is_settled = len(taken) == 1 and taken[0] in model_files(draft, format)
    if path := taken[0] if is_settled else lift_model_file(draft, format, names=names):
        name = f"model{suffix_of(path)}"
        rename(draft, path, name if name in names else names[0])


def check(draft: Draft, verdict: Verdict, format: str, suffixes: tuple[str, ...]) -> None:
    def matches(folder: str) -> list[str]:
        return [join(folder, name) for name in draft.seen_in(folder) if name.endswith(suffixes)]

    folders = draft.folders_in("")
    if matches("") or not any(map(matches, folders)):
        folders = [""]
    for folder in folders:
        paths = matches(folder)
        if not paths:
            near = [] if folder else model_files(draft, format)
            report_missing(draft, verdict, folder, f"file that ends in {' or '.join(suffixes)}", near)
        elif len(paths) > 1:
            verdict.error(
                "ambiguous",
                f"the server takes every {' or '.join(suffixes)} file for a model and allows one, "
                f"but {place(folder)} has {listed(paths)}",
                "remove all but the model, or leave them out with STORAGE_IGNORE_PATTERNS.",
            )
        else:
            expect_format(draft, verdict, paths[0], format)
            if folder:
                verdict.models.append(Model(name=folder, path=paths[0]))
            elif paths[0] in draft.files:
                verdict.file = paths[0]
    if folders != [""]:
        _check_repository(draft, verdict, folders)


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
