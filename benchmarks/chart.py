"""Draws docs/race.svg from the table in docs/performance.md: python -m benchmarks.chart"""

import re
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (bfloat16|int8|int4) \| (\w+) \|.* \| ([\d.]+) \|$", re.MULTILINE)

if __name__ == "__main__":
    ratios = defaultdict(dict)
    for weights, workload, ratio in ROW.findall((DOCS / "performance.md").read_text("utf-8")):
        ratios[weights][workload] = float(ratio)
    workloads = list(ratios["bfloat16"])
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    for index, (weights, bars) in enumerate(ratios.items()):
        places = [workloads.index(workload) + 0.27 * (index - 1) for workload in bars]
        axes.bar_label(axes.bar(places, bars.values(), 0.25, label=weights), fmt="%.1f")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set_ylabel("times the faster of\nllama.cpp and OpenVINO")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "race"}):
        figure.savefig(DOCS / "race.svg", metadata={"Date": None})
