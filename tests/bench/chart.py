"""A run's record as one SVG: a panel of bars for each charted row."""

import statistics
from html import escape

from tests.bench.environment import BRIDGE
from tests.bench.report import format_number

LABELS = {BRIDGE: "This bridge", "python": "Python SDK", "js": "JS SDK", "go": "Go SDK"}
COLUMNS = 2
PANEL_WIDTH, PANEL_HEIGHT, MARGIN = 440, 150, 16
LABEL_WIDTH, MAX_BAR_WIDTH, BAR_HEIGHT, BAR_PITCH = 84, 270, 16, 22
STYLE = (
    "text{font:12px sans-serif;fill:#1f2328}.title{font-weight:bold}.note{fill:#59636e}"
    ".ours{fill:#0969da}.peer{fill:#afb8c1}line{stroke:#1f2328}"
)


def _draw_text(x, y, text, kind=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{kind}">{escape(text)}</text>'


def _draw_panel(row):
    measure, better = row["charted"]
    bars = {name: each[measure] for name, each in row["figures"].items() if measure in each}
    scale = MAX_BAR_WIDTH / max(map(max, bars.values()))
    yield _draw_text(0, 12, row["title"], "title")
    yield _draw_text(0, 28, f"{measure}; {better} is better", "note")
    for index, (name, values) in enumerate(bars.items()):
        top, median = 38 + index * BAR_PITCH, statistics.median(values)
        min_x, max_x, middle = (
            LABEL_WIDTH + min(values) * scale,
            LABEL_WIDTH + max(values) * scale,
            top + BAR_HEIGHT / 2,
        )
        kind = "ours" if name == BRIDGE else "peer"
        yield _draw_text(0, top + 12, LABELS[name])
        size = f'width="{median * scale:.1f}" height="{BAR_HEIGHT}"'
        yield f'<rect x="{LABEL_WIDTH}" y="{top}" {size} class="{kind}"/>'
        yield f'<line x1="{min_x:.1f}" x2="{max_x:.1f}" y1="{middle}" y2="{middle}"/>'
        yield _draw_text(max_x + 6, top + 12, format_number(median))


def draw_chart(record):
    rows = [
        row
        for row in record["rows"]
        if row["charted"] and any(row["charted"][0] in each for each in row["figures"].values())
    ]
    width = COLUMNS * PANEL_WIDTH + 2 * MARGIN
    height = -(-len(rows) // COLUMNS) * PANEL_HEIGHT + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">',
        "<title>The bridge beside servers on the official A2A SDKs</title>",
        f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
    ]
    for index, row in enumerate(rows):
        row_index, column_index = divmod(index, COLUMNS)
        corner = f"{MARGIN + column_index * PANEL_WIDTH} {MARGIN + row_index * PANEL_HEIGHT}"
        parts += [f'<g transform="translate({corner})">', *_draw_panel(row), "</g>"]
    note = f"Against a simulated Hub. Medians of {record['rounds']} rounds; lines span the least to the most."
    return "\n".join([*parts, _draw_text(MARGIN, height - MARGIN, note, "note"), "</svg>\n"])
