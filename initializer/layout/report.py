"""What a server's loader does with a tree: the files that it opens, and what goes wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from initializer.core.layout import Finding, Model
from initializer.core.paths import join, parents
from initializer.formats.reading import Missing
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, listed, place
from initializer.layout.view import CONFIG_LIMIT


@dataclass
class LoadReport:
    findings: list[Finding] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    # The model's one file, where the server does not take the whole directory.
    file: str | None = None
    # Each file that the loader opens, with the formats that it accepts there. None marks a file that was
    # checked through another that names it, as a shard is through its index.
    opened: dict[str, tuple[str, ...] | None] = field(default_factory=dict)
    # Files and directories that the loader is known to leave alone.
    ignored: set[str] = field(default_factory=set)
    # The model carries its own Python environment, so the server's libraries do not load it.
    brings_libraries: bool = False

    def opens(self, path: str, *formats: str) -> None:
        """Record that the loader reads this file, which has it checked. With no format, any bytes will do."""
        self.opened[path] = formats or self.opened.get(path) or ()

    def ignores(self, path: str) -> None:
        """Record that --only-needed may skip this file or directory, except for what is opened in it."""
        self.ignored.add(path)

    def is_ignored(self, path: str) -> bool:
        return path not in self.opened and not self.ignored.isdisjoint((path, *parents(path)))

    def unchecked(self, path: str, why: str) -> None:
        """Record that a limit of ours skipped a check."""
        self.note("partly-checked", f"{path} was not checked: {why}", path=path)

    def adopt(self, other: "LoadReport") -> None:
        """Add what another loader found, when this server hands the files to it."""
        self.findings += other.findings
        self.opened |= other.opened
        self.ignored |= other.ignored
        self.file = self.file or other.file

    def as_warnings(self) -> list[Finding]:
        """The findings, for a caller that is not sure that this loader will run."""
        return [replace(f, severity="warning") if f.severity == "error" else f for f in self.findings]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def error(self, code: str, message: str, fix: str, path: str | None = None) -> None:
        """The load is sure to fail."""
        self.findings.append(Finding(severity="error", code=code, message=message, fix=fix, path=path))

    def warn(self, code: str, message: str, fix: str, path: str | None = None) -> None:
        """The load may fail, or may serve something other than what was meant."""
        self.findings.append(Finding(severity="warning", code=code, message=message, fix=fix, path=path))

    def note(self, code: str, message: str, fix: str = "", path: str | None = None) -> None:
        self.findings.append(Finding(severity="info", code=code, message=message, fix=fix, path=path))


# MERGED: Follows one server's loader over a editor, and checks each file that it opens.

# Findings that say that a file is broken, whichever server reads it.
BAD_BYTES = frozenset({"lfs-pointer", "error-page", "truncated", "too-long", "damaged"})
MISSING = frozenset({"missing-shard", "missing-file"})
DAMAGE = BAD_BYTES | MISSING
_MAX_CHECKED = 1000


def check_server(editor: LayoutEditor, check: Callable[[LayoutEditor, LoadReport], object]) -> LoadReport:
    """What the loader that `check` describes would make of the files as they lie in the editor."""
    report = LoadReport()
    check(editor, report)
    for path in sorted(editor.oversized):
        report.unchecked(path, f"settings are read only up to {CONFIG_LIMIT // 1024} KiB")
    editor.oversized.clear()
    # Files that were in DEST before us are listed by the server, but are not ours to read.
    opened = [
        (path, formats)
        for path, formats in report.opened.items()
        if formats is not None and path in editor.files
    ]
    for path, formats in opened[:_MAX_CHECKED]:
        checked = editor.check(path, formats)
        # A fault in the bytes explains whatever else the server's rules said about the same file.
        if broken := {finding.path for finding in checked.findings if finding.severity == "error"}:
            report.findings = [f for f in report.findings if f.path not in broken or f.code in MISSING]
        report.findings += checked.findings
        for other in checked.opened:
            report.opened.setdefault(other, None)
    if len(opened) > _MAX_CHECKED:
        report.note("partly-checked", f"{_MAX_CHECKED} of the {len(opened)} files that load were checked")
    report.findings = list(dict.fromkeys(report.findings))
    return report


# MERGED: Reports for a file that the loader looks for and does not find.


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
