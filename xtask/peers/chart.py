"""usage: chart.py OUTPUT JSON

Draws the ratios. The JSON is a list of ["work, conditions", labels of sizes, ratios].
"""

import json
import sys

from matplotlib import rcParams
from matplotlib.figure import Figure


def main(output: str, text: str) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tensorverbs"})
    figure = Figure(figsize=(12, 4), layout="constrained")
    panels = figure.subplot_mosaic([["collectives", "allreduce", "transfer"]], sharey=True)
    for name, sizes, ratios in json.loads(text):
        operation, conditions = name.split(", ", 1)
        if operation in panels:
            panels[operation].plot(sizes, ratios, marker="o", label=conditions)
    for operation, panel in panels.items():
        panel.set(title=operation, yscale="log")
        panel.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
        panel.minorticks_off()
        panel.axhspan(0.5, 1, color="0.9")
        panel.grid(axis="y", color="0.85")
        if panel.lines:
            panel.legend(loc="upper left")
    panels["collectives"].set_ylabel("the best peer's time over ours (grey: we lose)")
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
