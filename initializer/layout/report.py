"""Records what a server's loader would do with a model: which files it opens, and what goes wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from initializer.core.manifest import Finding, Model
from initializer.core.paths import join, parents
from initializer.formats.reading import MissingFiles
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import describe_directory, directory_of, listed
from initializer.layout.view import MAX_CONFIG_BYTES

# The codes which mean that a model is damaged, whichever server reads it.
BAD_BYTES = frozenset({"lfs-pointer", "error-page", "truncated", "too-long", "damaged", "split-file"})
MISSING = frozenset({"missing-shard", "missing-file", "missing-tensor"})
DAMAGE = BAD_BYTES | MISSING
_MAX_VALIDATED_FILES = 1000


@dataclass
class LoadReport:
    """The result of following one loader through a model's files."""

    findings: list[Finding] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    # The model's file, if the server loads one file and not the whole directory.
    file: str | None = None
    # Each file that the loader opens, with the formats that it accepts there. None marks a file that was
    # checked through another that names it, as a shard is through its index.
    opened: dict[str, tuple[str, ...] | None] = field(default_factory=dict)
    # The files and directories that the loader is known not to open, which --only-needed may skip.
    ignored: set[str] = field(default_factory=set)
    # The model carries its own Python environment, so the server's libraries do not load it.
    brings_libraries: bool = False

    def opens(self, path: str, *formats: str) -> None:
        """Record that the loader reads this file, which will be validated. With no format, any will do."""
        self.opened[path] = formats or self.opened.get(path) or ()

    def ignores(self, path: str) -> None:
        """Record that the loader leaves this file or directory alone, apart from the files opened in it."""
        self.ignored.add(path)

    def is_ignored(self, path: str) -> bool:
        return path not in self.opened and not self.ignored.isdisjoint((path, *parents(path)))

    def unchecked(self, path: str, why: str) -> None:
        """Record that a check was skipped, usually because of one of our limits."""
        self.note("partly-checked", f"{path} was not checked: {why}", path=path)

    def adopt(self, other: "LoadReport") -> None:
        """Add the report of another loader, to which this server hands the files."""
        self.findings += other.findings
        self.opened |= other.opened
        self.ignored |= other.ignored
        self.file = self.file or other.file

    def as_warnings(self) -> list[Finding]:
        """Return the findings with errors turned into warnings, for a loader that may never run."""
        return [replace(f, severity="warning") if f.severity == "error" else f for f in self.findings]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def error(self, code: str, message: str, fix: str, path: str | None = None) -> None:
        """Record that the load is sure to fail."""
        self.findings.append(Finding(severity="error", code=code, message=message, fix=fix, path=path))

    def warn(self, code: str, message: str, fix: str, path: str | None = None) -> None:
        """Record that the load may fail, or may serve something other than what was meant."""
        self.findings.append(Finding(severity="warning", code=code, message=message, fix=fix, path=path))

    def note(self, code: str, message: str, fix: str = "", path: str | None = None) -> None:
        """Record a finding that is only information."""
        self.findings.append(Finding(severity="info", code=code, message=message, fix=fix, path=path))


def check_server(editor: LayoutEditor, check: Callable[[LayoutEditor, LoadReport], object]) -> LoadReport:
    """Run a server's `check` on the editor's files, then validate each file that it opens."""
    report = LoadReport()
    check(editor, report)
    for path in sorted(editor.oversized):
        report.unchecked(path, f"settings are read only up to {MAX_CONFIG_BYTES // 1024} KiB")
    editor.oversized.clear()
    # The server also sees files that we did not deliver, but we do not read those.
    opened = [
        (path, formats)
        for path, formats in report.opened.items()
        if formats is not None and path in editor.files
    ]
    for path, formats in opened[:_MAX_VALIDATED_FILES]:
        checked = editor.validate(path, formats)
        # Damage in a file explains whatever else the server's rules said about it, so it replaces that.
        if broken := {finding.path for finding in checked.findings if finding.severity == "error"}:
            report.findings = [f for f in report.findings if f.path not in broken or f.code in MISSING]
        report.findings += checked.findings
        for other in checked.opened:
            report.opened.setdefault(other, None)
    if len(opened) > _MAX_VALIDATED_FILES:
        report.note(
            "partly-checked", f"{_MAX_VALIDATED_FILES} of the {len(opened)} files that load were checked"
        )
    report.findings = list(dict.fromkeys(report.findings))
    return report


def open_first(
    editor: LayoutEditor, report: LoadReport, directory: str, names: Sequence[str], format: str
) -> str | None:
    """Open the first of `names` that exists in a directory, as most loaders do, or report that none does."""
    for name in names:
        if (path := join(directory, name)) in editor.files:
            report.opens(path, format)
            return path
    candidates = [
        path for path in editor.model_files(format) if not directory or path.startswith(f"{directory}/")
    ]
    report_missing(editor, report, directory, " or ".join(names), candidates)
    return None


def report_missing(
    editor: LayoutEditor, report: LoadReport, directory: str, wanted: str, candidates: Sequence[str] = ()
) -> None:
    """Report that a directory lacks the `wanted` file. `candidates` may be that file under another path."""
    message = f"{describe_directory(directory)} has no {wanted}"
    if candidates:
        arrange = "" if editor.settings.server else ", or set --server (STORAGE_SERVER) to have that done"
        report.error(
            "misplaced",
            f"{message}; found {listed(candidates)}",
            f"rename or move it{arrange}.",
            candidates[0],
        )
    else:
        present = [*editor.files_in(directory), *(f"{name}/" for name in editor.directories_in(directory))]
        fix = "point the URI at the model's own directory, and check that this is the server for its format."
        report.error(
            "no-model", f"{message}; it holds {listed(present) or 'nothing'}", fix, directory or None
        )


def report_broken_reference(report: LoadReport, source: str, target: str) -> None:
    """Report that the file `source` refers to `target`, which is not in the tree."""
    fix = "upload the model's whole directory, and check the allow and ignore patterns."
    message = f"{source} names {target}, which is not there"
    name = target.removeprefix(f"{directory_of(source)}/")
    report.findings.append(
        MissingFiles(
            severity="error", code="missing-file", message=message, fix=fix, path=source, names=(name,)
        )
    )
