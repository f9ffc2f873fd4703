"""Runs the benchmark: checks and times each kind of call in each suite."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep._common.cast import GROUP
from deep_ep.tools.bench.baseline import Baseline
from deep_ep.tools.bench.batch import Batch, BatchShape
from deep_ep.tools.bench.callers import INTERFACES, BufferCaller, CallKind, Suite, open_caller
from deep_ep.tools.bench.machine import Machine
from deep_ep.tools.bench.ranks import from_every_rank, together
from deep_ep.tools.bench.results import Figure, Results, Table, recommend
from deep_ep.tools.bench.stopwatch import Stopwatch
from deep_ep.tools.bench.trial import Trial
from deep_ep.tools.launcher import limits
from deep_ep.version import __version__


def title_of(suite: Suite) -> str:
    has_two_layouts = suite.interface in ("elastic", "ep")
    return f"{suite.mode}, {INTERFACES[suite.interface]}" + f", {suite.layout}" * has_two_layouts


def operations_of(suite: Suite, shape: BatchShape) -> list[CallKind]:
    absent = {CallKind.FP8_DISPATCH: shape.hidden % GROUP, CallKind.CACHED_DISPATCH: suite.mode != "normal"}
    return [operation for operation in CallKind if not absent.get(operation)]


class Bench:
    def __init__(self, machine: Machine, seconds: float, sweep: Sequence[int], show: Callable[[str], None]) -> None:
        """`sweep` has the SM counts to try, and is empty for the defaults. `show` gets each progress message."""
        self._machine, self._sweep, self._show = machine, sweep, show
        self._stopwatch = Stopwatch(machine.device, seconds)
        show("measuring the copy limit")
        self._copy_bytes_per_us = machine.copy_bytes_per_us(self._stopwatch)
        use_nccl = machine.on_gpu and machine.ranks_per_device == 1  # NCCL refuses two ranks on one GPU.
        self._baseline_group: Any = (
            dist.new_group(backend="nccl", timeout=limits.limit(limits.BUSY)) if use_nccl else dist.group.WORLD
        )
        self._steps = self._done = 0

    def run(self, shapes: Mapping[Suite, BatchShape]) -> Results:
        machine = self._machine
        self._steps = sum(len(operations_of(*each)) for each in shapes.items())
        return Results(
            deep_ep=__version__,
            torch=str(torch.__version__),
            backend=machine.backend,
            device=machine.name,
            ranks=machine.ranks,
            ranks_per_device=machine.ranks_per_device,
            baseline_backend=str(dist.get_backend(self._baseline_group)),
            copy_gb_per_s=self._copy_bytes_per_us / 1e3,
            notes=list(self._notes(shapes)),
            tables=[self._table(*each) for each in shapes.items()],
        )

    def _table(self, suite: Suite, shape: BatchShape) -> Table:
        with together():
            batch = Batch(shape, self._machine.device)
        caller = open_caller(suite, batch)
        figures = [figure for each in operations_of(suite, shape) for figure in self._figures(caller, each)]
        caller.buffer.destroy()
        return Table(title_of(suite), *suite, shape, figures, recommend(figures))

    def _figures(self, caller: BufferCaller, operation: CallKind) -> Iterator[Figure]:
        suite, batch, title = caller.suite, caller.batch, title_of(caller.suite)
        self._done += 1
        self._show(f"[{self._done}/{self._steps}] {title}: {operation.value}")
        trial, sm_counts = Trial(caller, title), self._sm_counts(caller)
        for sms in sm_counts:
            caller.sms = sms
            call = trial.checked_call(operation)
        baseline = Trial(Baseline(suite, batch, self._baseline_group), f"the baseline of {title}")

        def call_on(sms: int | None) -> None:
            caller.sms = sms
            call()

        theirs, *ours = self._stopwatch.compare(
            [baseline.checked_call(operation), *(functools.partial(call_on, sms) for sms in sm_counts)]
        )
        caller.buffer.check()  # A failed call returns early, and must not be reported as a fast one.

        hidden, rows = batch.shape.hidden, from_every_rank(trial.received_rows)
        row_bytes = hidden + 4 * hidden // GROUP if operation is CallKind.FP8_DISPATCH else 2 * hidden
        own_bytes = batch.shape.tokens * (2 * hidden if suite.fused else row_bytes)
        floor_us = (
            self._machine.largest_device_total([own_bytes + n * row_bytes for n in rows]) / self._copy_bytes_per_us
        )
        for sms, timing in zip(sm_counts, ours, strict=True):
            bandwidth = max(rows) * row_bytes / timing.us / 1e3
            yield Figure(operation.value, sms, *timing, bandwidth, floor_us, floor_us / timing.us, theirs.us)

    def _sm_counts(self, caller: BufferCaller) -> Sequence[int | None]:
        if caller.default_sms is None or self._machine.sms is None:
            return [None]
        return self._sweep or [min(caller.default_sms, self._machine.sms)]

    def _notes(self, shapes: Mapping[Suite, BatchShape]) -> Iterator[str]:
        machine = self._machine
        if machine.on_gpu and machine.ranks_per_device > 1:
            yield (
                f"{machine.ranks_per_device} ranks share a GPU. Between them these figures measure its memory and "
                "SMs, and say nothing of NVLink or a network. The baseline goes through the host, since NCCL refuses "
                "such ranks."
            )
        if machine.uses_host_memory:
            yield "The kernels went through host memory, so PCIe limits these figures."
        if machine.time_sliced:
            yield (
                "Those ranks take turns on the GPU, so most of each time is spent switching between them. To overlap "
                "them, start MPS first: nvidia-cuda-mps-control -d"
            )
        if len(set(machine.device_ids)) > 1:
            yield "The copy limit is that of one device's memory. The links between devices have a lower one."
        if any(shape.hidden % GROUP for shape in shapes.values()):
            yield f"FP8 is left out, since it needs a hidden size that is a multiple of {GROUP}."
