"""Draw docs/speed.png from the first table of docs/performance.md.

python -m tools.plot_speed
"""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_DOCS = Path(__file__).parents[1] / "docs"
_RATIO = re.compile(r"([\d.]+) \(([\d.]+) to ([\d.]+)\)")


def main() -> None:
    page = (_DOCS / "performance.md").read_text("utf-8")
    rows = page[page.index("|") :].partition("\n\n")[0].splitlines()[2:]
    names = [", ".join(cell.strip(" `") for cell in row.split("|")[1:3]) for row in rows]
    ratios = np.array([_RATIO.findall(row) for row in rows], float)
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title, (middle, low, high) in zip(
        panels, ("Decode", "Prefill"), ratios.transpose(1, 2, 0), strict=True
    ):
        axes.barh(names, middle, xerr=[middle - low, high - middle], color="#2b7bba", capsize=3)
        axes.axvline(1, color="#d9822b")
        axes.set(title=title, xlabel="times the speed of llama-server")
    panels[0].invert_yaxis()
    figure.savefig(_DOCS / "speed.png")


if __name__ == "__main__":
    main()
