"""Everything that the report says about a run. `--json` prints this, and the text and the page are made from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from deep_ep.errors import name_ranks
from deep_ep.tools.formatting import duration, printable
from deep_ep.tools.report.balancing import Balancing, measure_balancing
from deep_ep.tools.report.hangs import Hang, find_hangs
from deep_ep.tools.report.layers import Layer, measure_layers, name_layer
from deep_ep.tools.report.operations import Figures, measure
from deep_ep.tools.report.patterns import MIN_CALLS, Period
from deep_ep.tools.report.runs import Run, TracedRank


@dataclass
class Findings:
    label: str
    created: str
    backend: str
    ranks: int
    members: list[TracedRank]
    operations: dict[str, Figures]
    hang: Hang | None  # The latest one.
    conclusion: str
    earlier_hangs: list[Hang]  # The latest first.
    layers: list[Layer]  # Those of `deep_ep.nn`.
    balancing: list[Balancing]


def describe_period(period: Period) -> str:
    medians = period.medians_us
    if len(medians) > 6:
        return f"{period.calls} calls ({duration(min(medians))} to {duration(max(medians))})"
    return f"{period.calls} calls ({', '.join(map(duration, medians))})"


def explain_hang(hang: Hang, members: Sequence[TracedRank] = ()) -> str:
    """Says what went wrong. Given the members, it also says which of the absent ones have not closed their files."""
    call = f"{hang.operation} #{hang.sequence}" + f" of layer {hang.layer}" * bool(hang.layer)
    what = f"{call} {'failed' if hang.failed else 'hangs'} on {name_ranks(hang.stuck)}"
    if hang.other_calls:
        rank, other = next(iter(hang.other_calls.items()))
        return f"Ranks made different calls: rank {rank} called {other} in place of {call}."
    if hang.absent:
        open_files = [m.rank for m in members if m.rank in hang.absent and not m.closed]
        fate = f"The file of {name_ranks(open_files)} was not closed: see whether it was killed, or is stuck elsewhere."
        return f"{what}, because {name_ranks(hang.absent)} never made that call." + f" {fate}" * bool(open_files)
    if hang.waited_for is not None:
        return f"{what}; the longest wait was for rank {hang.waited_for}. The error that was raised says more."
    return f"{what}, with no wait for a peer to show for it. The error that was raised says more."


def _explain_stragglers(name: str, figures: Figures, operations: dict[str, Figures]) -> str:
    late, first = [each.rank for each in figures.stragglers], max(figures.stragglers, key=lambda each: each.late_by_us)
    sentence = f"In {name} the others wait {duration(first.late_by_us)} a call for {name_ranks(late)}"
    has, spends = ("has", "spends") if len(late) == 1 else ("have", "spend")
    fewest = min(figures.tokens.values())
    hot = [each.experts.hot for each in operations.values() if each.experts and each.experts.hot]
    if (tokens := figures.tokens.get(first.rank, 0)) >= 2 * max(fewest, 1):
        return f"{sentence}, which {has} {tokens:.0f} tokens against {fewest:.0f}."
    if hot and hot[0].rank in late:
        return f"{sentence}, where expert {hot[0].expert} gets {hot[0].times_the_mean:.1f} times the mean load."
    if first.outside_us is not None and first.outside_us - first.others_outside_us > first.late_by_us / 2:
        times = f"{duration(first.outside_us)} between calls against {duration(first.others_outside_us)}"
        return f"{sentence}, which {spends} {times}."
    return f"{sentence}."


def _describe_hot_experts(operations: list[Figures], layers: list[Layer]) -> list[tuple[int, str]]:
    """Returns the numbers of the hot experts, each with a clause about it. The most important comes first."""
    found = [(figures.experts, "") for figures in operations]
    if len(layers) > 1:  # The figures of an operation then mix the experts of different layers.
        ranked = sorted(layers, key=lambda each: -each.combines.waiting_us if each.combines else 0)
        found = [(each.load.experts, f" in {name_layer(each, layers)}") for each in ranked if each.load]
    clause = "expert {0.expert} on rank {0.rank} is hot{1}, with {0.times_the_mean:.1f} times the mean load"
    return [(each.hot.expert, clause.format(each.hot, where)) for each, where in found if each and each.hot]


def _conclude(operations: dict[str, Figures], layers: list[Layer]) -> str:
    """Sums up a run that did not hang. The operations that spend the most time waiting are considered first."""
    if not operations:
        return "No call was completed."
    ranked = sorted(operations.items(), key=lambda each: -each[1].waiting_us * each[1].calls)
    causes = [_explain_stragglers(name, figures, operations) for name, figures in ranked if figures.stragglers][:1]
    notes = [
        f"the latency of {name} repeats every {describe_period(figures.period)}"
        for name, figures in ranked
        if figures.period
    ][:1] + [
        clause
        for expert, clause in _describe_hot_experts([figures for _, figures in ranked], layers)
        if len(layers) > 1 or f"expert {expert} " not in "".join(causes)
    ][:1]
    if notes:
        joined = ", and ".join(notes)
        causes.append(f"{joined[0].upper()}{joined[1:]}.")
    if causes:
        return " ".join(causes)

    waiting = sum(figures.waiting_us * figures.calls for figures in operations.values())
    total = waiting + sum(figures.transfer_us * figures.calls for figures in operations.values())
    split = f"{waiting / max(total, 1e-9):.0%} of the time in calls is spent waiting for peers"
    if max(figures.calls for figures in operations.values()) < MIN_CALLS:
        return f"{split}. It takes {MIN_CALLS} calls of one operation to look for a straggler or a period."
    return f"There is no straggler, period or hot expert. {split}."


def examine(run: Run) -> Findings:
    header, operations, layers, hangs = run.header, measure(run), measure_layers(run), find_hangs(run)
    hang = hangs[0] if hangs else None
    if hang is None:
        conclusion = _conclude(operations, layers)
    elif hang.recovered:
        conclusion = f"{_conclude(operations, layers)} The job went on after an earlier failure: {explain_hang(hang)}"
    else:
        conclusion = explain_hang(hang, run.members)
    balancing = measure_balancing(run, layers)
    label, created, backend = map(printable, (header.label, header.created, header.backend))
    return Findings(
        label, created, backend, header.ranks, run.members, operations, hang, conclusion, hangs[1:], layers, balancing
    )
