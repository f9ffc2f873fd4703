"""The three charts of the HTML report, as SVG. Hovering over a shape shows its `title`."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement

import numpy as np

from deep_ep.tools.formatting import duration
from deep_ep.tools.report.operations import calls_of, latencies
from deep_ep.tools.report.runs import Run
from deep_ep.tools.report.timeline import Timeline

WIDTH, LEFT, RIGHT, BOTTOM = 960, 64, 930, 24
TIMELINE_CALLS = 18


def add(parent: Element, tag: str, text: object = None, **attributes: object) -> Element:
    """Appends a child element to `parent`. ElementTree escapes the text and the attributes.

    In an attribute's name, `class_` stands for `class`, and `text_anchor` for `text-anchor`.
    """
    values = {
        name.rstrip("_").replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    child = SubElement(parent, tag, values)
    child.text = None if text is None else str(text)
    return child


def _canvas(parent: Element, kind: str, height: float) -> Element:
    return add(parent, "svg", class_=kind, viewBox=f"0 0 {WIDTH} {height:.0f}", role="img", aria_label=kind)


def _label_ranks(svg: Element, ranks: list[int], top: float, step: float) -> None:
    for row in range(0, len(ranks), int(np.ceil(13 / step))):
        add(svg, "text", f"rank {ranks[row]}", x=LEFT - 6, y=top + (row + 0.5) * step + 4, text_anchor="end")


def timeline(parent: Element, run: Run, at_end: bool) -> None:
    """Draws a few calls on all ranks: those in the middle of the run, or with `at_end` the last ones."""
    line, ranks = Timeline(run), run.ranks
    first = max(len(line.order) - TIMELINE_CALLS, 0) // (1 if at_end else 2)
    intervals = list(line.intervals(line.order[first : first + TIMELINE_CALLS]))
    start = min((each.start_us for each in intervals), default=0)
    length = max(max((each.end_us for each in intervals), default=0) - start, 1e-3)
    step = float(np.clip(400 / len(ranks), 3, 22))
    svg = _canvas(parent, "timeline", step * len(ranks) + BOTTOM)
    _label_ranks(svg, ranks, 0, step)
    for fraction in np.linspace(0, 1, 6).tolist():
        x = LEFT + fraction * (RIGHT - LEFT)
        add(svg, "line", x1=x, x2=x, y1=0, y2=step * len(ranks))
        add(svg, "text", duration(fraction * length), x=x, y=step * len(ranks) + 16, text_anchor="middle")
    scale = (RIGHT - LEFT) / length
    # Transfers are drawn after waits, so that short ones stay visible.
    for each in sorted(intervals, key=lambda each: not each.waiting):
        kind = "waiting" if each.waiting else "combine" if "combine" in each.call else "dispatch"
        box = add(
            svg,
            "rect",
            class_=kind,
            x=LEFT + (each.start_us - start) * scale,
            y=(ranks.index(each.rank) + 0.1) * step,
            width=max((each.end_us - each.start_us) * scale, 1.0),
            height=0.8 * step,
        )
        doing = "waiting" if each.waiting else "transfer"
        if each.waited_for is not None:
            doing += f" for rank {each.waited_for}"
        add(box, "title", f"{each.call} #{each.sequence}: {doing}, {duration(each.end_us - each.start_us)}")


def heat_map(parent: Element, run: Run) -> None:
    """Draws how long each rank waits for each peer: the mean wait in a call, added up over all operations."""
    waits, size = np.sum(list(run.waits_ns.values()), 0) / 1e3, run.header.ranks
    across, down, top = min((RIGHT - LEFT) / size, 72), float(np.clip(400 / len(waits), 3, 22)), 20
    svg = _canvas(parent, "heat-map", top + down * len(waits) + 4)
    _label_ranks(svg, run.ranks, top, down)
    for peer in range(0, size, int(np.ceil(44 / across))):
        add(svg, "text", f"for {peer}", x=LEFT + (peer + 0.5) * across, y=14, text_anchor="middle")
    for (row, peer), wait in np.ndenumerate(waits):
        x, y, heat = LEFT + peer * across, top + row * down, 0.04 + 0.96 * wait / max(waits.max(), 1e-9)
        box = add(svg, "rect", class_="waiting", x=x, y=y, width=across - 0.6, height=down - 0.6, opacity=f"{heat:.2f}")
        add(box, "title", f"rank {run.ranks[row]} waits {duration(wait)} for rank {peer}")
        if across >= 52 and peer != run.ranks[row]:
            add(svg, "text", duration(wait), class_="value", x=x + across / 2, y=y + down / 2 + 4, text_anchor="middle")


def latency(parent: Element, run: Run, operation: int) -> None:
    """Draws a dot for each call's latency on its slowest rank, on a logarithmic scale."""
    logs, height, top = np.log10(np.fmax.reduce(latencies(calls_of(run, operation))).clip(1e-3)), 120, 8
    low, high = int(np.floor(logs.min())), int(np.floor(logs.max())) + 1
    svg = _canvas(parent, "latency", top + height + BOTTOM)
    for power in range(low, high + 1):
        y = top + height * (high - power) / (high - low)
        add(svg, "line", x1=LEFT, x2=RIGHT, y1=y, y2=y)
        add(svg, "text", duration(10.0**power), x=LEFT - 6, y=y + 4, text_anchor="end")
    xs = LEFT + (np.arange(len(logs)) + 0.5) * (RIGHT - LEFT) / len(logs)
    for call in np.unique(np.linspace(0, len(logs) - 1, 6).astype(int)).tolist():
        add(svg, "text", f"call {call + 1}", x=xs[call], y=top + height + 16, text_anchor="middle")
    dots = np.unique(np.stack([xs, top + height * (high - logs) / (high - low)], 1).round().astype(int), axis=0)
    add(svg, "path", d="".join(f"M{x} {y}h0" for x, y in dots.tolist()))
