"""The whole report as one HTML page, which has no scripts and fetches nothing."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element, tostring

from deep_ep._common.signature import Operation
from deep_ep.tools.report import charts, text
from deep_ep.tools.report.charts import add
from deep_ep.tools.report.findings import Findings
from deep_ep.tools.report.runs import Run

OPENING = "<!DOCTYPE html>\n<!-- deep-ep report -->\n"

_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em }
h1, p, td { overflow-wrap: anywhere }
h1 { font-size: 1.3em } h2 { font-size: 1.05em; margin: 1.6em 0 .3em } p { margin: .4em 0 }
th { text-align: left; font-weight: normal; opacity: .65; padding-right: 1.5em; white-space: nowrap }
.conclusion, .warning { padding: .6em .9em; border-left: 4px solid #0072b2; background: #0072b214 }
.warning { border-color: #d55e00; background: #d55e0014 }
svg text { font-size: 11px; fill: currentColor } svg .value { pointer-events: none } svg line { stroke: #8884 }
svg path { stroke: #0072b2; stroke-width: 3; stroke-linecap: round }
.dispatch { fill: #0072b2; color: #0072b2 } .combine { fill: #009e73; color: #009e73 }
.waiting { fill: #e69f00; color: #b97f00 }
"""


def _add_run(body: Element, run: Run, findings: Findings) -> None:
    add(body, "h1", text.title(findings))
    add(body, "p", findings.conclusion, class_="conclusion")
    if run.calls.size:
        add(body, "h2", "Timeline")
        legend = add(body, "p")
        for kind in ("dispatch", "combine", "waiting"):
            add(legend, "b", f"■ {kind}", class_=kind).tail = " \u2003"
        add(legend, "span", "Gaps are the ranks' other work. Clocks are lined up by when ranks stop waiting.")
        charts.timeline(body, run, at_end=findings.hang is not None)
    if run.waits_ns:
        add(body, "h2", "Who waits for whom, in one call of each operation")
        charts.heat_map(body, run)

    operations = iter(run.waits_ns)  # Each operation has a section, in this order. Other sections may follow.
    for heading, lines in text.sections(findings):
        add(body, "h2", heading)
        table = add(body, "table")
        for label, line in lines:
            row = add(table, "tr")
            add(row, "th", label)
            add(row, "td", line)
        if (operation := next(operations, None)) is not None:
            add(body, "p", f"The latency of each {Operation(operation)!s} on its slowest rank:")
            charts.latency(body, run, operation)


def as_page(runs: Sequence[Run], findings: Sequence[Findings], warnings: Sequence[str]) -> str:
    page = Element("html", lang="en")
    head, body = add(page, "head"), add(page, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", "deep-ep report")
    add(head, "style", _STYLE)
    for warning in warnings:
        add(body, "p", warning, class_="warning")
    for run, found in zip(runs, findings, strict=True):
        _add_run(body, run, found)
    return OPENING + tostring(page, encoding="unicode", method="html")
