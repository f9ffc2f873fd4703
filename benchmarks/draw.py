"""Draws docs/performance.png from the tables in docs/performance.md. It needs matplotlib."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
COLOURS = {"DeepEP": "#b8bec6", "deep-ep": "#1f6fb4"}


def first_table(heading: str) -> list[dict[str, str]]:
    paragraphs = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n\n")
    table = next(paragraph for paragraph in paragraphs if paragraph.startswith("|"))
    names, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows]


def bars(axes: Any, title: str, labels: list[str], times: dict[str, list[float]]) -> None:
    for shift, (name, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        drawn = axes.barh([place + shift for place in range(len(labels))], times[name], 0.38, color=colour, label=name)
        axes.bar_label(drawn, padding=3, fontsize=8)
    axes.set(yticks=range(len(labels)), yticklabels=labels, xmargin=0.15, xlabel="microseconds")
    axes.set_title(title, loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    picture = Figure(figsize=(11, 3), dpi=100, layout="constrained")
    *normal, low_latency = picture.subplots(1, 3, width_ratios=(3, 3, 2))
    for axes, sms in zip(normal, ("16", "4"), strict=True):
        rows = [row for row in first_table("Normal mode") if row["SMs per rank"] == sms]
        times = {name: [float(row[name]) for row in rows] for name in COLOURS}
        bars(axes, f"Normal mode, {sms} SMs per rank", [row["Microseconds"] for row in rows], times)
        axes.plot([float(row["Floor"]) for row in rows], range(len(rows)), "k|", markersize=24, label="floor")
    normal[1].set_yticklabels([])

    rows = first_table("Low-latency mode")
    times = {name: [float(row["Round trip"]) for row in rows if row["Microseconds"] == name] for name in COLOURS}
    bars(low_latency, "Low-latency round trip", list(dict.fromkeys(f"{row['Tokens']} tokens" for row in rows)), times)
    picture.legend(*normal[0].get_legend_handles_labels(), loc="outside right upper", frameon=False, markerscale=0.4)
    picture.savefig(PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
