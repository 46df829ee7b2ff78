"""The command `status`: prints a row for each model, with its warnings and the cause of any failure below."""

from collections.abc import Iterator

from initializer.cli.arguments import Invocation
from initializer.cli.console import show
from initializer.commands.status.fleet import Fleet, read_fleet
from initializer.commands.status.pods import ModelStatus, PodStatus
from initializer.core import documents
from initializer.core.environment import Environment
from initializer.core.log import printable

_HEADINGS = ("NAMESPACE", "POD", "STATE", "SERVER", "DIGEST", "SOURCE DIGEST", "SOURCE")
_SHORT_DIGEST_CHARACTERS = len("sha256:") + 12


def run(invocation: Invocation, env: Environment) -> None:
    fleet = read_fleet(invocation.settings, env)
    show(documents.to_json(fleet, indent=2) if invocation.json else "\n".join(map(printable, _lines(fleet))))


def _lines(fleet: Fleet) -> Iterator[str]:
    if not fleet.pods:
        yield f"No model pods in {fleet.namespace or 'any namespace'}."
        return
    rows = [(_cells(pod, model), [*_notes(pod, model)]) for pod in fleet.pods for model in pod.models]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *(cells for cells, _ in rows), strict=True)]
    for cells, notes in ((_HEADINGS, []), *rows):
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()
        yield from (f"  {note}" for note in notes)
    counts = {
        "failed": sum(any(model.state == "failed" for model in pod.models) for pod in fleet.pods),
        "not handled": sum(not pod.handled for pod in fleet.pods),
        "with replicas that differ": sum(pod.replicas_differ for pod in fleet.pods),
    }
    total = f"{len(fleet.pods)} model pod{'s' * (len(fleet.pods) != 1)}"
    yield ""
    yield ", ".join([total, *(f"{count} {what}" for what, count in counts.items() if count)])


def _cells(pod: PodStatus, model: ModelStatus) -> tuple[str, ...]:
    name = f"{pod.name}/{model.container}" if len(pod.models) > 1 else pod.name
    digests = ((digest or "-")[:_SHORT_DIGEST_CHARACTERS] for digest in (model.digest, model.source_digest))
    state = model.state + " (ended)" * pod.ended
    return (pod.namespace, name, state, model.server or "-", *digests, model.source or "-")


def _notes(pod: PodStatus, model: ModelStatus) -> Iterator[str]:
    if pod.replicas_differ and model is pod.models[0]:
        yield f"replicas differ: the pods of {pod.workload or pod.service} do not all run one digest"
    if model.cause:
        label = {"unhandled": "not handled", "pending": "pending"}.get(model.state, "error")
        details = [f"exit code {model.exit_code}"] * bool(model.exit_code)
        details += [f"{model.restarts} restart{'s' * (model.restarts != 1)}"] * bool(model.restarts)
        yield f"{label}{' (' + ', '.join(details) + ')' if details else ''}: {model.cause}"
    yield from (f"warning: {warning}" for warning in model.warnings)
