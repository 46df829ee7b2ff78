"""What a server's loader does with a tree: the files that it opens, and what goes wrong."""

from dataclasses import dataclass, field

from initializer.core.layout import Finding, Model


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    # The model's one file, where the server does not take the whole folder.
    file: str | None = None
    # Each file that the loader opens, with the formats that it accepts there.
    opened: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Files and folders that the loader is known to leave alone.
    passed_over: set[str] = field(default_factory=set)

    def opens(self, path: str, *formats: str) -> None:
        """Record that the loader reads this file, which has it checked. With no format, any bytes will do."""
        self.opened[path] = formats or self.opened.get(path, ())

    def passes_over(self, path: str) -> None:
        """Record that --only-needed may skip this file or folder, except for what is opened in it."""
        self.passed_over.add(path)

    def unchecked(self, path: str, why: str) -> None:
        """Record that a limit of ours skipped a check."""
        self.note("partly-checked", f"{path} was not checked: {why}", path=path)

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
