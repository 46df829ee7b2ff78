"""A suite's results as Markdown. The JSON beside it holds every sample."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bench.shapes import MIB

Results = dict[str, Any]
Case = dict[str, Any]

# The most that our time until ready may be, as a share of the peer's.
_AGAINST_KSERVE = {"tiny": 0.8, "many": 0.1, "large": 0.6, "shards": 0.5}
_AGAINST_COPIERS_SHAPED = {"many": 0.8, "large": 0.75, "shards": 1.2}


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
    sections = (write(results) for write in (_costs, _ratios, _lock_shares, _details, _method))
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
    grouped = rows(results)

    def cell(title: str, cases: dict[str, Case], peers: Sequence[str], targets: dict[str, float]) -> str:
        ran = {name: case for name, case in cases.items() if not case["error"]}
        best = min((median(ran[name], "ready_s") for name in peers if name in ran), default=None)
        if not best or "ours" not in ran:
            return ""
        ratio, target = median(ran["ours"], "ready_s") / best, targets.get(ran["ours"]["shape"])
        if not target or ratio <= target:
            return f"{ratio:.2f}" + (f" (meets {target})" if target else "")
        floors = _floors(grouped.get((title, "loopback"), {})).items()
        limits = "".join(f"; the {name}'s floor is {seconds / best:.2f}" for name, seconds in floors)
        return f"{ratio:.2f} (**misses** {target}{limits})"

    if "ours" in tool_names(results) and results["peers"].keys() & tool_names(results):
        yield "Our time until ready, as a share of the peer's.\n"
        body = (
            [
                *(title, link, cell(title, cases, ["kserve"], _AGAINST_KSERVE)),
                cell(title, cases, ["rclone", "s5cmd"], _AGAINST_COPIERS_SHAPED if link == "shaped" else {}),
            ]
            for (title, link), cases in grouped.items()
        )
        yield from _table(["shape", "link", "kserve", "the faster of rclone and s5cmd"], body)


def _floors(cases: dict[str, Case]) -> dict[str, float]:
    """Estimates of the least seconds until ready that the processor and the disk each allow."""
    floors = {}
    if samples := cases.get("floor-sdk", {}).get("samples"):
        floors["CPU"] = statistics.median(s["cpu_s"] + s["ready_s"] - s["wall_s"] for s in samples)
    if cases.get("floor-disk", {}).get("samples"):
        floors["disk"] = median(cases["floor-disk"], "ready_s")
    return floors


def _lock_shares(results: Results) -> Iterator[str]:
    def cells(case: Case) -> list[str]:
        shares = [sample["lock_share"] for sample in case["samples"]]
        figures = f"{statistics.median(shares):.1%}", f"{min(shares):.1%} to {max(shares):.1%}"
        return [case["title"], case["link"], case["tool"], *figures]

    if cases := [case for case in results["cases"] if any("lock_share" in s for s in case["samples"])]:
        yield "The share of the transfer's CPU time that is under the interpreter lock.\n"
        yield from _table(["shape", "link", "tool", "median", "spread"], map(cells, cases))


def _details(results: Results) -> Iterator[str]:
    def cells(case: Case) -> list[str]:
        walls = [sample["ready_s"] for sample in case["samples"]]
        sent = median(case, "link_bytes")
        return [
            *(case["title"], case["link"], case["tool"], f"{min(walls):.2f} to {max(walls):.2f}"),
            f"{median(case, 'wall_s'):.2f}",
            f"{median(case, 'server_cpu_s'):.2f} + {median(case, 'shaper_cpu_s'):.2f}",
            f"{sent / MIB:.2f} ({sent / case['bytes']:.1%})" if case["link"] == "shaped" else "",
        ]

    yield "The spread, and the far side. Where its CPU seconds near the wall time, it set the pace.\n"
    header = [
        "shape",
        "link",
        "tool",
        "until ready",
        "until exit",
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
