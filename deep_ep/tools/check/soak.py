"""Repeats one suite's calls on one buffer, with changing batches and ranks that drift apart, and checks the results."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence

import torch.distributed as dist

from deep_ep.tools.bench.batch import Batch
from deep_ep.tools.bench.callers import Suite, open_caller
from deep_ep.tools.bench.ranks import from_every_rank
from deep_ep.tools.bench.run import operations_of, title_of
from deep_ep.tools.bench.trial import Trial

# A check brings the ranks together. So some calls come between two checks, after each of which a rank may pause.
_CALLS_BETWEEN_CHECKS, _LONGEST_PAUSE_SECONDS = 4, 0.002


def soak(suite: Suite, batches: Sequence[Batch], seconds: float) -> int:
    """Returns the number of rounds, in each of which every kind of call was checked on every batch.

    The first batch must be the largest. Batches take turns, so that a row left over from an earlier call is wrong.
    """
    caller, pauses = open_caller(suite, batches[0]), random.Random(dist.get_rank())
    rounds, deadline = 0, time.monotonic() + seconds
    while not rounds or all(from_every_rank(time.monotonic() < deadline)):
        for operation in operations_of(suite, batches[0].shape):
            for batch in batches:
                caller.batch = batch
                repeat = Trial(caller, title_of(suite)).checked_call(operation)
                for _ in range(_CALLS_BETWEEN_CHECKS):
                    time.sleep(pauses.choice((0, pauses.uniform(0, _LONGEST_PAUSE_SECONDS))))
                    repeat()
        rounds += 1
    caller.buffer.destroy()
    return rounds
