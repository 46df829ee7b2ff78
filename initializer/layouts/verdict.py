"""What a check found."""

from dataclasses import dataclass, field

from initializer.core.layout import Finding, Model


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    # The one file that the server opens, where it does not take the whole folder.
    file: str | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def error(self, code: str, message: str, fix: str, path: str | None = None) -> None:
        self.findings.append(Finding(severity="error", code=code, message=message, fix=fix, path=path))

    def warn(self, code: str, message: str, fix: str, path: str | None = None) -> None:
        self.findings.append(Finding(severity="warning", code=code, message=message, fix=fix, path=path))

    def note(self, code: str, message: str, fix: str = "", path: str | None = None) -> None:
        self.findings.append(Finding(severity="info", code=code, message=message, fix=fix, path=path))
