"""Under random schedules the links neither deadlock nor overwrite, and they do once one of their rules is broken."""

import os
import random

import pytest

from tests.nodes.link_model import Combine, DeadlockError, Dispatch, Settings

SCHEDULES = int(os.environ.get("DEEP_EP_TEST_SCHEDULES", 100))


def outcome(kind, settings, seed):
    """Runs one call on random tokens, and returns "right", "wrong" or "deadlock"."""
    choose = random.Random(seed)
    nodes = range(choose.randint(2, 4))
    destinations = []
    for _ in nodes:
        chances, tokens = (
            [choose.choice([0.1, 0.5, 1]) for _ in nodes],
            choose.choice([0, 1, choose.randint(2, 16), 16]),
        )
        destinations.append([{node for node in nodes if choose.random() < chances[node]} for _ in range(tokens)])
    call = kind(destinations, settings)
    try:
        results = call.finish(choose)
    except DeadlockError:
        return "deadlock"

    routes = [(source, token, to | {source}) for source in nodes for token, to in enumerate(destinations[source])]
    runs = {(source, token // settings.span, node) for source, token, to in routes for node in to - {source}}
    if kind is Dispatch:
        expected = [{(token, s): (token, s) for s, token, to in routes if rank in to} for rank in nodes]
    else:
        expected = [{t: [(t, node) for node in sorted(to)] for s, t, to in routes if s == rank} for rank in nodes]
    return "right" if results == expected and call.answers <= call.puts == len(runs) else "wrong"


def outcomes(kind, span, link_slots, **others):
    return {outcome(kind, Settings(span, link_slots, 1 + seed % 3, **others), seed) for seed in range(SCHEDULES)}


@pytest.mark.parametrize("link_slots", [1, 2])
@pytest.mark.parametrize("span", [1, 2, 4])
def test_a_dispatch_needs_only_one_slot(span, link_slots):
    assert outcomes(Dispatch, span, link_slots) == {"right"}


@pytest.mark.parametrize(("span", "link_slots"), [(1, 1), (1, 3), (2, 2), (4, 2), (3, 3)])
def test_the_bounds_on_a_combines_lag(span, link_slots):
    """A total must come after the end of its span, and before the first token of the next span that uses its slot."""
    least, most = span - 1, (link_slots - 1) * span
    for lag in range(max(least - 1, 0), most + 2):
        found = outcomes(Combine, span, link_slots, lag=lag)
        assert found == ({"right"} if least <= lag <= most else {"right", "deadlock"}), lag


@pytest.mark.parametrize("kind", [Dispatch, Combine])
def test_an_answer_before_a_runs_last_token_is_read_loses_rows(kind):
    assert "wrong" in outcomes(kind, 3, 2, lag=3, answers_early=True)
