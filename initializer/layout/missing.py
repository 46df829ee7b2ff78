"""Reports for a file that the loader looks for and does not find."""

from collections.abc import Sequence

from initializer.core.paths import join
from initializer.formats.reading import Missing
from initializer.layout.editor import Draft
from initializer.layout.names import folder_of, listed, place
from initializer.layout.report import Verdict


def open_first(draft: Draft, verdict: Verdict, folder: str, names: Sequence[str], format: str) -> str | None:
    """Open the first of `names` that `folder` holds, as most loaders choose, or report that it has none."""
    for name in names:
        if (path := join(folder, name)) in draft.files:
            verdict.opens(path, format)
            return path
    near = [path for path in draft.model_files(format) if not folder or path.startswith(f"{folder}/")]
    report_missing(draft, verdict, folder, " or ".join(names), near)
    return None


def report_missing(
    draft: Draft, verdict: Verdict, folder: str, wanted: str, near: Sequence[str] = ()
) -> None:
    """`near` lists files that could be the wanted one under another path."""
    message = f"{place(folder)} has no {wanted}"
    if near:
        arrange = "" if draft.settings.server else ", or set --server (STORAGE_SERVER) to have that done"
        verdict.error(
            "misplaced", f"{message}; found {listed(near)}", f"rename or move it{arrange}.", near[0]
        )
    else:
        there = [*draft.files_in(folder), *(f"{name}/" for name in draft.folders_in(folder))]
        fix = "point the URI at the model's own folder, and check that this is the server for its format."
        verdict.error("no-model", f"{message}; it holds {listed(there) or 'nothing'}", fix, folder or None)


def report_dangling(verdict: Verdict, source: str, target: str) -> None:
    """The file `source` refers to `target`, which is not in the tree."""
    fix = "upload the model's whole folder, and check the allow and ignore patterns."
    message, name = (
        f"{source} names {target}, which is not there",
        target.removeprefix(f"{folder_of(source)}/"),
    )
    verdict.findings.append(
        Missing(severity="error", code="missing-file", message=message, fix=fix, path=source, names=(name,))
    )
