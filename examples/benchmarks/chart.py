"""Draw the times that run.py saved: how many times faster kscript is than each peer.

python examples/benchmarks/run.py --json times.json && python examples/benchmarks/chart.py times.json docs/speed.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

MARKERS = "osD^vP"


def draw(results):
    figure = Figure(figsize=(8.5, 1.3 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    peers = dict.fromkeys(peer for times in results.values() for peer in times if peer != "kscript")
    for peer, marker in zip(peers, MARKERS, strict=False):
        rows = {row: times[peer] / times["kscript"] for row, times in enumerate(results.values()) if peer in times}
        axes.scatter(list(rows.values()), list(rows), label=peer, marker=marker, s=28, alpha=0.85, zorder=3)
    axes.set_yticks(range(len(results)), [label.replace(":", "  ").replace(",", " ") for label in results], fontsize=8)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.set_xlabel("peer's time over kscript's: right of the line, kscript is faster")
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(color="0.9")
    figure.legend(loc="outside upper right", ncols=len(peers), frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("times", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    with mpl.rc_context({"svg.fonttype": "none"}):
        draw(json.loads(options.times.read_text())).savefig(options.image)


if __name__ == "__main__":
    main()
