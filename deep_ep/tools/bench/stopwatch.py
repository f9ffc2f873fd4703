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
# Ranks never start quite together, so a sample repeats a short call, up to these limits on count and time.
_MOST_REPEATS, _SAMPLE_US = 4, 10_000
_HEAD_START_CYCLES = 2_000_000  # The GPU spins for about a millisecond while the host queues a sample's launches.


class Timing(NamedTuple):
    """Medians, over the samples, of the slowest rank's time per call."""

    us: float
    host_us: float  # The time until the call returns on the host.
    samples: int


class _Sample(NamedTuple):
    us: float
    host_us: float
    seconds: float  # How long it took to take this sample.


@dataclass
class Stopwatch:
    device: torch.device
    seconds: float  # How long to sample each call for. At least _MIN_SAMPLES are taken, however long they need.

    def time(self, call: Callable[[], object]) -> Timing:
        return self.compare([call])[0]

    def compare(self, calls: Sequence[Callable[[], object]]) -> list[Timing]:
        """Times several calls. Their samples alternate, so that a drift in the machine's speed favours none of them."""
        repeats = [max(1, min(int(_SAMPLE_US / (self._sample(call, 1).us + 1)), _MOST_REPEATS)) for call in calls]
        samples: list[list[_Sample]] = [[] for _ in calls]
        while unfinished := [index for index, taken in enumerate(samples) if not self._is_enough(taken)]:
            for index in unfinished:
                samples[index].append(self._sample(calls[index], repeats[index]))
        return [Timing(median(s.us for s in taken), median(s.host_us for s in taken), len(taken)) for taken in samples]

    def _is_enough(self, samples: Sequence[_Sample]) -> bool:
        return len(samples) >= _MIN_SAMPLES and sum(sample.seconds for sample in samples) >= self.seconds

    def _sample(self, call: Callable[[], object], repeats: int) -> _Sample:
        """Takes one sample of the slowest rank's times. All ranks get the same result, and so stop together."""
        began = time.monotonic()
        dist.barrier()
        if on_gpu := self.device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch_private.keep_gpu_busy(_HEAD_START_CYCLES)
        if repeats > 1:
            call()  # An untimed call aligns the ranks more closely than the barrier does.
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
