"""Times calls that all ranks of the default group make together."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist

from deep_ep._common import torch_private

_MIN_SAMPLES = 3
_MOST_REPEATS, _SAMPLE_US = 4, 10_000  # Short calls are timed several in a row: ranks never start quite together.
_HEAD_START_CYCLES = 2_000_000  # About a millisecond, in which the host queues a sample's launches.


class Timing(NamedTuple):
    """Medians, over the samples, of the slowest rank's time per call."""

    us: float
    host_us: float  # Until the call returns.
    samples: int


class _Sample(NamedTuple):
    us: float
    host_us: float
    seconds: float  # That it took to take.


@dataclass
class Stopwatch:
    device: torch.device
    seconds: float  # To spend on each call, unless the fewest samples take longer.

    def time(self, call: Callable[[], object]) -> Timing:
        return self.compare([call])[0]

    def compare(self, calls: Sequence[Callable[[], object]]) -> list[Timing]:
        """Takes their samples in turn, so that a machine that drifts favours none of them."""
        repeats = [max(1, min(int(_SAMPLE_US / (self._sample(call, 1).us + 1)), _MOST_REPEATS)) for call in calls]
        samples: list[list[_Sample]] = [[] for _ in calls]
        while unfinished := [place for place, taken in enumerate(samples) if not self._is_enough(taken)]:
            for place in unfinished:
                samples[place].append(self._sample(calls[place], repeats[place]))
        return [Timing(median(s.us for s in taken), median(s.host_us for s in taken), len(taken)) for taken in samples]

    def _is_enough(self, samples: Sequence[_Sample]) -> bool:
        return len(samples) >= _MIN_SAMPLES and sum(sample.seconds for sample in samples) >= self.seconds

    def _sample(self, call: Callable[[], object], repeats: int) -> _Sample:
        """The slowest rank's. All ranks get the same, and so stop together."""
        began = time.monotonic()
        dist.barrier()
        if on_gpu := self.device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch_private.keep_gpu_busy(_HEAD_START_CYCLES)
        if repeats > 1:
            call()  # Lines the ranks up more closely than the barrier does.
        if on_gpu:
            start.record()
        host_start = time.perf_counter()
        for _ in range(repeats):
            call()
        us = host_us = (time.perf_counter() - host_start) * 1e6
        if on_gpu:
            end.record()
            end.synchronize()
            us = start.elapsed_time(end) * 1e3
        slowest = torch.tensor([us / repeats, host_us / repeats, time.monotonic() - began], dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return _Sample(*slowest.tolist())
