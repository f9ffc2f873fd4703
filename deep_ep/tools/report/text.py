"""The findings in words, as sections of labelled lines."""

from __future__ import annotations

from collections.abc import Iterator

from deep_ep.errors import name_ranks
from deep_ep.tools.formatting import counted, duration
from deep_ep.tools.report.balancing import ESTIMATED_SLOTS, Balancing
from deep_ep.tools.report.findings import Findings, describe_period, explain_hang
from deep_ep.tools.report.hangs import LastCall
from deep_ep.tools.report.layers import Layer, Load, Waiting, name_layer
from deep_ep.tools.report.operations import Figures
from deep_ep.tools.report.runs import TracedRank

Lines = list[tuple[str, str]]


def title(findings: Findings) -> str:
    hosts = sorted({member.host for member in findings.members})
    where = ", ".join(hosts) if len(hosts) <= 4 else counted(len(hosts), "host")
    when = f"{findings.created[:19].replace('T', ' ')} UTC"
    about = f"{counted(findings.ranks, 'rank')} on {where}, {findings.backend} backend, {when}"
    return f"{findings.label}: {about}" if findings.label else about


def _lines(figures: Figures) -> Iterator[tuple[str, str]]:
    latency = figures.latency_us
    yield "latency", f"median {duration(latency.median)}, p99 {duration(latency.p99)}, most {duration(latency.most)}"
    yield "split", f"transfer {duration(figures.transfer_us)}, waiting {duration(figures.waiting_us)}"
    if late := figures.stragglers:
        by = duration(max(each.late_by_us for each in late))
        yield "waited for", f"{name_ranks(each.rank for each in late)}, late by {by} a call"
    elif figures.waited_for is not None:
        yield "waited for", f"no straggler; most for rank {figures.waited_for} ({figures.waited_for_share:.0%})"

    fewest, most = min(figures.tokens.values()), max(figures.tokens, key=figures.tokens.__getitem__)
    tokens = f"{fewest:.0f} on each rank"
    if round(fewest) != round(figures.tokens[most]):
        tokens = f"{fewest:.0f} to {figures.tokens[most]:.0f}, most on rank {most}"
    yield "tokens", f"{tokens}; a rank sends up to {max(map(sum, figures.sent_bytes.values())) / 1e6:.3g} MB"
    if figures.experts and (hot := figures.experts.hot):
        load = f"{hot.times_the_mean:.1f} times the mean load in {hot.share_of_calls:.0%} of calls"
        yield "experts", f"expert {hot.expert} on rank {hot.rank} is hot: {load}"
    elif figures.experts:
        yield "experts", f"none is hot; the busiest has {figures.experts.busiest_over_mean:.1f} times the mean load"
    if period := figures.period:
        yield "period", describe_period(period) + ("" if period.rank is None else f" on rank {period.rank}")
    else:
        yield "period", "none"


def _describe_load(load: Load) -> str:
    most = max(load.rows, key=load.rows.__getitem__)
    rows = f"{load.rows[most]:.0f} rows on each rank"
    if round(fewest := min(load.rows.values())) != round(load.rows[most]):
        rows = f"{fewest:.0f} to {load.rows[most]:.0f} rows, most on rank {most}"
    hot = f", expert {load.experts.hot.expert} is hot" if load.experts and load.experts.hot else ""
    return f"{rows} ({load.busiest_over_mean:.1f} times the mean){hot}"


def _describe_waiting(call: str, waiting: Waiting) -> str:
    peer = f" ({waiting.waited_for_share:.0%} for rank {waiting.waited_for})" * (waiting.waited_for is not None)
    return f"{duration(waiting.waiting_us)} a {call}{peer}"


def _layer_sections(layers: list[Layer]) -> Iterator[tuple[str, Lines]]:
    if loads := [(name_layer(each, layers), _describe_load(each.load)) for each in layers if each.load]:
        yield "load by layer", loads
    waits = []
    for layer in layers:
        calls = ("dispatch", layer.dispatches), ("combine", layer.combines)
        if parts := [_describe_waiting(call, waiting) for call, waiting in calls if waiting]:
            waits.append((name_layer(layer, layers), ", ".join(parts)))
    if waits:
        yield "waiting by layer", waits


def _describe_balancing(balancing: Balancing) -> str:
    if balancing.before is None:
        return f"the busiest rank has {balancing.after:.2f} times the mean after balancing on the device"
    before, after = f"{balancing.before:.2f} times the mean", f"{balancing.after:.2f}"
    if balancing.is_estimate:
        return (
            f"the busiest rank has {before}; with {ESTIMATED_SLOTS} spare slots it would have about {after} over NVLink"
        )
    if not balancing.copies:
        return f"the busiest rank has {before}; nothing moved, since no copy would have gained min_rows"
    copies = f"a mean of {balancing.copies:.1f} copies in {counted(balancing.calls, 'call')}"
    return f"the busiest rank goes from {before} to {after}, with {copies}"


def _last_call(member: TracedRank, call: LastCall) -> tuple[str, str]:
    where = member.host + f", the job's rank {member.job_rank}" * (member.job_rank != member.rank)
    what = f"{call.operation} #{call.sequence}, {call.state}" if call.operation else "none"
    if call.stalled_seconds:
        what += f" for {call.stalled_seconds} s"
    if call.waited_for is not None:
        link = ", longest" if call.state == "waiting" else " after waiting"
        what += f"{link} for rank {call.waited_for}"
    return f"rank {call.rank}", f"{what} ({where})"


def sections(findings: Findings) -> Iterator[tuple[str, Lines]]:
    for name, figures in findings.operations.items():
        yield f"{name}, {counted(figures.calls, 'call')}", list(_lines(figures))
    yield from _layer_sections(findings.layers)
    if shown := [each for each in findings.balancing if each.is_worth_showing]:
        yield "balancing", [(each.name, _describe_balancing(each)) for each in shown]
    if findings.hang:
        yield "each rank's last call", list(map(_last_call, findings.members, findings.hang.last_calls))
    if earlier := findings.earlier_hangs:
        yield "earlier trouble, the latest first", [("over" if h.recovered else "", explain_hang(h)) for h in earlier]


def as_text(findings: Findings) -> str:
    blocks = [
        "\n".join([heading, *(f"  {label:11} {line}" for label, line in lines)])
        for heading, lines in sections(findings)
    ]
    return "\n\n".join([title(findings), *blocks, findings.conclusion])
