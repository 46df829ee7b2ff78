"""A suite's results as Markdown. The JSON beside it holds every sample."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bench.shapes import MIB

Results = dict[str, Any]
Case = dict[str, Any]

# The most that our wall time may be, as a share of the peer's.
_AGAINST_KSERVE = {"tiny": 0.5, "many": 0.12, "large": 0.65, "shards": 0.65}
_AGAINST_S5CMD_SHAPED = {"many": 0.8, "large": 0.8, "shards": 1.25}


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
    sections = (_costs(results), _ratios(results), _details(results), _method(results))
    return "\n\n".join(text for section in sections if (text := "\n".join(section))) + "\n"


def _table(header: Sequence[str], body: Iterable[Sequence[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *body):
        yield f"| {' | '.join(cells)} |"


def _costs(results: Results) -> Iterator[str]:
    def cell(case: Case | None) -> str:
        if not case or case["error"]:
            return "failed" if case else ""
        return f"{median(case, 'wall_s'):.2f} / {median(case, 'cpu_s'):.2f} / {median(case, 'peak_mib'):.0f}"

    names = tool_names(results)
    yield "Wall seconds / CPU seconds / peak MiB of the largest process.\n"
    body = ([*row, *(cell(cases.get(name)) for name in names)] for row, cases in rows(results).items())
    yield from _table(["shape", "link", *names], body)


def _ratios(results: Results) -> Iterator[str]:
    def cell(ours: Case | None, other: Case | None) -> str:
        if not ours or not other or ours["error"] or other["error"]:
            return ""
        ratio = median(ours, "wall_s") / median(other, "wall_s")
        targets = {("kserve", ours["link"]): _AGAINST_KSERVE, ("s5cmd", "shaped"): _AGAINST_S5CMD_SHAPED}
        if target := targets.get((other["tool"], ours["link"]), {}).get(ours["shape"]):
            return f"{ratio:.2f} ({'meets' if ratio <= target else '**misses**'} {target})"
        return f"{ratio:.2f}"

    peers = [name for name in tool_names(results) if name in results["peers"]]
    if peers and "ours" in tool_names(results):
        yield "Our wall time as a share of each peer's.\n"
        body = (
            [*row, *(cell(cases.get("ours"), cases.get(peer)) for peer in peers)]
            for row, cases in rows(results).items()
        )
        yield from _table(["shape", "link", *peers], body)


def _details(results: Results) -> Iterator[str]:
    def cells(case: Case) -> list[str]:
        walls = [sample["wall_s"] for sample in case["samples"]]
        sent = median(case, "link_bytes")
        return [
            *(case["title"], case["link"], case["tool"], f"{min(walls):.2f} to {max(walls):.2f}"),
            f"{median(case, 'server_cpu_s'):.2f} + {median(case, 'shaper_cpu_s'):.2f}",
            f"{sent / MIB:.2f} ({sent / case['bytes']:.1%})" if case["link"] == "shaped" else "",
        ]

    yield "The spread, and the far side. Where its CPU seconds near the wall time, it set the pace.\n"
    header = ["shape", "link", "tool", "wall seconds", "server + shaper CPU", "MiB fetched (of the model)"]
    yield from _table(header, (cells(case) for case in results["cases"] if not case["error"]))


def _method(results: Results) -> Iterator[str]:
    yield "Medians of {repeats} interleaved runs of `{command}` on {machine}.".format_map(results)
    yield f"storage-initializer {results['version']}; {', '.join(results['peers'].values())}."
    if results["shrink"] > 1:
        yield f"**Every shape was shrunk {results['shrink']} times, so these figures only test the harness.**"
    for case in results["cases"]:
        if case["error"]:
            yield "\n{tool} failed on {title}, {link}: ".format_map(case) + " ".join(case["error"].split())
