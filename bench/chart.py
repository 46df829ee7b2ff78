"""Times until ready as an SVG: a panel of bars for each shape and link, each panel on its own scale."""

from collections.abc import Iterator
from xml.sax.saxutils import escape

from bench.report import Case, Results, median, rows

_PANEL_WIDTH, _LABEL_WIDTH, _LONGEST_BAR = 420, 120, 225
_LINE, _MARGIN = 20, 16
_OURS, _OTHERS = "#1f6feb", "#afb8c1"


def svg(results: Results) -> str:
    panels = {
        row: {name: case for name, case in cases.items() if not case["error"]}
        for row, cases in rows(results).items()
    }
    titles, links = (list(dict.fromkeys(column)) for column in zip(*panels, strict=True))
    panel_height = _LINE * (max(map(len, panels.values())) + 2)
    top = _MARGIN + 2 * _LINE
    width, height = 2 * _MARGIN + _PANEL_WIDTH * len(links), top + panel_height * len(titles)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{_MARGIN}" y="{_MARGIN + 12}" font-size="15">Until fetched and read once</text>',
    ]
    for (title, link), cases in panels.items():
        x, y = _MARGIN + _PANEL_WIDTH * links.index(link), top + panel_height * titles.index(title)
        parts += [f'<g transform="translate({x} {y})">', *_panel(f"{title}, {link}", cases), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(heading: str, cases: dict[str, Case]) -> Iterator[str]:
    yield f'<text y="10" font-weight="bold">{escape(heading)}</text>'
    walls = {name: median(case, "ready_s") for name, case in cases.items()}
    for line, (name, wall) in enumerate(walls.items(), 1):
        y, length = line * _LINE, max(1, round(_LONGEST_BAR * wall / max(walls.values())))
        colour = _OURS if name.startswith("ours") else _OTHERS
        yield f'<text x="{_LABEL_WIDTH - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{_LABEL_WIDTH}" y="{y}" width="{length}" height="15" fill="{colour}"/>'
        yield f'<text x="{_LABEL_WIDTH + length + 6}" y="{y + 12}">{wall:.2f} s</text>'
