"""Draw the README's chart from the first table of speeds in docs/performance.md.

python -m benchmarks.chart
"""

import itertools
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
HEADER = "| recipe | data |"
TITLE = "Speed against TRL without vLLM: 2 CPU cores, fp32, SmolLM2-135M"


def speeds(page: str) -> dict[str, float]:
    lines = itertools.dropwhile(lambda line: not line.startswith(HEADER), page.splitlines())
    header, _, *rows = (line.strip("| ").split(" | ") for line in itertools.takewhile(bool, lines))
    return {f"{row[0]}, {row[1]}": float(row[header.index("speed")].removesuffix("x")) for row in rows}


def main() -> None:
    ratios = speeds((DOCS / "performance.md").read_text(encoding="utf-8"))
    figure = Figure((7.5, 0.8 + 0.25 * len(ratios)), layout="constrained")
    figure.suptitle(TITLE, fontsize=11)
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2a7ab0"), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set_xticks([1], ["TRL"])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
