"""Draws the README's chart from the table under it, so that the two cannot differ."""

import re
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| [^|]+ \| ([\d.]+) \|$", re.MULTILINE)
FASTER, SLOWER = "#1f77b4", "#d95f02"
TICKS = (0.5, 1, 2, 4, 8)


def main() -> None:
    cases, peers, figures = zip(*ROW.findall((ROOT / "README.md").read_text("utf-8")), strict=True)
    ratios = [float(figure) for figure in figures]
    # Text stays text, and ids are fixed, so the file is small and changes only with the figures.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fuseline", "font.size": 9})

    chart = Figure(figsize=(9, 0.3 * len(cases) + 0.7), layout="constrained")
    axes = chart.subplots()
    # Bars start at 1 on a log scale, so half the speed is as long as twice the speed.
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
    axes.barh(cases, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for row, (ratio, figure, peer) in enumerate(zip(ratios, figures, peers, strict=True)):
        axes.text(1.05 * max(ratio, 1), row, f"{figure} \N{MULTIPLICATION SIGN} {peer}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.85 * min(ratios), 8 * max(ratios)))
    axes.set_xlabel("Fuseline's speed over the peer's, on an H100 or H200. Left of 1, the peer is faster.")
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    chart.savefig(ROOT / "docs/speed-up-over-peers.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
