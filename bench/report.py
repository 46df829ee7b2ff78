"""A suite's results as Markdown. The JSON beside it holds every sample."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bench.shapes import MIB

Results = dict[str, Any]
Case = dict[str, Any]

# The columns of the table of ratios, each with the tools whose fastest we are compared with.
_COMPARISONS = {
    "baseline": ["baseline"],
    "kserve": ["kserve"],
    "the faster of rclone and s5cmd": ["rclone", "s5cmd"],
    "aws s3 cp": ["aws-cp"],
}


def median(case: Case, figure: str) -> float:
    return statistics.median(sample[figure] for sample in case["samples"])


def rows(results: Results) -> dict[tuple[str, str], dict[str, Case]]:
    """The cases by shape and link, then by tool."""
    grouped: dict[tuple[str, str], dict[str, Case]] = {}
    for case in results["cases"]:
        grouped.setdefault((case["title"], case["link"]), {})[case["tool"]] = case
    return grouped


def tool_names(results: Results) -> list[str]:
    return list(dict.fromkeys(case["tool"] for case in results["cases"]))


def markdown(results: Results) -> str:
    sections = (write(results) for write in (_costs, _ratios, _details, _method))
    return "\n\n".join(text for section in sections if (text := "\n".join(section))) + "\n"


def _table(header: Sequence[str], body: Iterable[Sequence[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *body):
        yield f"| {' | '.join(cells)} |"


def _costs(results: Results) -> Iterator[str]:
    def cell(case: Case | None) -> str:
        if not case or case["error"]:
            return "failed" if case else ""
        return f"{median(case, 'ready_s'):.2f} / {median(case, 'cpu_s'):.2f} / {median(case, 'peak_mib'):.0f}"

    names = tool_names(results)
    yield "Seconds until fetched and read once / CPU seconds / peak MiB of the largest process.\n"
    body = ([*row, *(cell(cases.get(name)) for name in names)] for row, cases in rows(results).items())
    yield from _table(["shape", "link", *names], body)


def _ratios(results: Results) -> Iterator[str]:
    def cell(cases: dict[str, Case], others: Sequence[str]) -> str:
        times = {name: median(case, "ready_s") for name, case in cases.items() if not case["error"]}
        best = min((times[name] for name in others if name in times), default=None)
        return f"{times[ours] / best:.2f}" if best and ours in times else ""

    names = set(tool_names(results))
    ours = "ours-push" if "ours-push" in names else "ours"
    columns = {heading: others for heading, others in _COMPARISONS.items() if names.intersection(others)}
    if ours in names and columns:
        yield "Our time until ready, as a share of the other's.\n"
        body = (
            [*row, *(cell(cases, others) for others in columns.values())]
            for row, cases in rows(results).items()
        )
        yield from _table(["shape", "link", *columns], body)


def _details(results: Results) -> Iterator[str]:
    def cells(case: Case) -> list[str]:
        walls = [sample["ready_s"] for sample in case["samples"]]
        sent = median(case, "link_bytes")
        return [
            *(case["title"], case["link"], case["tool"], f"{min(walls):.2f} to {max(walls):.2f}"),
            f"{median(case, 'wall_s'):.2f}",
            f"{median(case, 'main_cpu_s'):.2f}",
            f"{median(case, 'server_cpu_s'):.2f} + {median(case, 'shaper_cpu_s'):.2f}",
            f"{sent / MIB:.2f} ({sent / case['bytes']:.1%})" if case["link"] == "shaped" else "",
        ]

    yield "The spread, and the server's cost. Where that nears the elapsed time, the server was the limit.\n"
    header = [
        "shape",
        "link",
        "tool",
        "until ready",
        "until exit",
        "CPU of the main process",
        "server + shaper CPU",
        "MiB fetched (of the model)",
    ]
    yield from _table(header, (cells(case) for case in results["cases"] if not case["error"]))


def _method(results: Results) -> Iterator[str]:
    yield "Medians of {repeats} interleaved runs of `{command}` on {machine}.".format_map(results)
    yield f"storage-initializer {results['version']}; {', '.join(results['peers'].values())}."
    if results["shrink"] > 1:
        yield f"**Every shape was shrunk {results['shrink']} times, so these figures only test the harness.**"
    for case in results["cases"]:
        if case["error"]:
            yield "\n{tool} failed on {title}, {link}: ".format_map(case) + " ".join(case["error"].split())
