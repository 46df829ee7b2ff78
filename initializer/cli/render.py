"""Formats a layout as text, for `inspect` and `plan`."""

from collections.abc import Iterator

from initializer.core.log import redact
from initializer.core.manifest import Change, Layout, Model

_MAX_SHOWN_CHANGES = 50


def render(layout: Layout) -> str:
    """Return lines of a label and a value, with no final newline."""
    # Names come from the store, and may hold terminal escapes.
    return "\n".join(f"{label:<9} {redact(text)}" for label, text in _rows(layout))


def _rows(layout: Layout) -> Iterator[tuple[str, str]]:
    yield "format", layout.format
    yield "load", f"{layout.path} ({'file' if layout.kind == 'file' else 'directory'})"
    if layout.server:
        yield "server", layout.server
    yield "fits", ", ".join(layout.servers) or "no server that we know, as it lies"
    for model in layout.models:
        yield "model", _model(model)
    if layout.requirements:
        yield "requires", ", ".join(layout.requirements)
    for change in layout.changes[:_MAX_SHOWN_CHANGES]:
        yield change.action, _change(change)
    if len(layout.changes) > _MAX_SHOWN_CHANGES:
        yield "", f"and {len(layout.changes) - _MAX_SHOWN_CHANGES} more changes, which --json lists"
    for finding in layout.findings:
        yield finding.severity, f"{finding.message} [{finding.code}]"
        if finding.fix:
            yield "", f"Fix: {finding.fix}"


def _model(model: Model) -> str:
    text = f"{model.name} ({model.backend})" if model.backend else model.name
    if not model.versions_present:
        return text
    present = ", ".join(map(str, model.versions_present))
    if model.versions_served is None:
        return f"{text}: versions {present}"
    return f"{text}: versions {present}; serves {', '.join(map(str, model.versions_served)) or 'none'}"


def _change(change: Change) -> str:
    paths = f"{change.moved_from} -> {change.path}" if change.moved_from else change.path
    return f"{paths} ({change.reason})"
