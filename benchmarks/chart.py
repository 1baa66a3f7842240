"""The README's chart."""

from pathlib import Path

import matplotlib.pyplot as plt
from harness import Row


def draw(rows: list[Row], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mmproc", "font.size": 10})
    lines = -(-len(rows) // 2)
    figure = plt.figure(figsize=(10, 2.2 * lines), layout="constrained")
    for number, row in enumerate(rows, 1):
        axis = figure.add_subplot(lines, 2, number)
        names = sorted(row.bars, key=row.bars.get)
        colours = ["#1f6feb" if name.startswith("mmproc") else "#9aa4af" for name in names]
        axis.bar_label(axis.barh(names, [row.bars[name] for name in names], color=colours), fmt="{:,.0f}", padding=3)
        axis.set_title(f"{row.work}, images a second", loc="right", fontsize=10, fontweight="bold")
        axis.set_xticks([])
        axis.margins(x=0.16)
        axis.tick_params(length=0)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
