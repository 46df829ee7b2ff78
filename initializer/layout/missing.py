"""Reports for a file that the loader looks for and does not find."""

from collections.abc import Sequence

from initializer.core.paths import join
from initializer.formats.reading import Missing
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, listed, place
from initializer.layout.report import LoadReport


def open_first(
    editor: LayoutEditor, report: LoadReport, directory: str, names: Sequence[str], format: str
) -> str | None:
    """Open the first of `names` that `directory` holds, as most loaders choose, or report that it has none."""
    for name in names:
        if (path := join(directory, name)) in editor.files:
            report.opens(path, format)
            return path
    near = [path for path in editor.model_files(format) if not directory or path.startswith(f"{directory}/")]
    report_missing(editor, report, directory, " or ".join(names), near)
    return None


def report_missing(
    editor: LayoutEditor, report: LoadReport, directory: str, wanted: str, near: Sequence[str] = ()
) -> None:
    """`near` lists files that could be the wanted one under another path."""
    message = f"{place(directory)} has no {wanted}"
    if near:
        arrange = "" if editor.settings.server else ", or set --server (STORAGE_SERVER) to have that done"
        report.error("misplaced", f"{message}; found {listed(near)}", f"rename or move it{arrange}.", near[0])
    else:
        there = [*editor.files_in(directory), *(f"{name}/" for name in editor.directories_in(directory))]
        fix = "point the URI at the model's own directory, and check that this is the server for its format."
        report.error("no-model", f"{message}; it holds {listed(there) or 'nothing'}", fix, directory or None)


def report_dangling(report: LoadReport, source: str, target: str) -> None:
    """The file `source` refers to `target`, which is not in the tree."""
    fix = "upload the model's whole directory, and check the allow and ignore patterns."
    message, name = (
        f"{source} names {target}, which is not there",
        target.removeprefix(f"{directory_of(source)}/"),
    )
    report.findings.append(
        Missing(severity="error", code="missing-file", message=message, fix=fix, path=source, names=(name,))
    )
