"""Runs the steps of `deep-ep check` on one rank. Rank 0 writes the record before and after each step."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from deep_ep import DeepEPError, NvshmemUnavailableError
from deep_ep._common import settings
from deep_ep.tools.bench import machine, request
from deep_ep.tools.bench.batch import Batch, BatchShape
from deep_ep.tools.bench.callers import SUITES
from deep_ep.tools.bench.ranks import BenchError, WrongResultError, from_every_rank, together
from deep_ep.tools.bench.run import Bench, title_of
from deep_ep.tools.check.layer import check_layer
from deep_ep.tools.check.record import Record, Step
from deep_ep.tools.check.soak import soak
from deep_ep.tools.console import describe
from deep_ep.tools.diagnosis import diagnose

_PREFIXES = ("DEEP_EP_", "NVSHMEM_", "NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES")  # The variables that are recorded.
_LOCAL_EXPERTS, _HIDDEN, _MOST_TOPK = 4, 512, 8
_SOAKED = (128, "skewed"), (37, "uniform")  # The tokens and routing of each batch.
_SECONDS_FOR_A_FIGURE = 0.2


class Check:
    def __init__(self, path: Path, show_step: Callable[[Step], None]) -> None:
        self._path, self._show_step = path, show_step
        self.record = Record(datetime.datetime.now(datetime.timezone.utc).isoformat(), dist.get_world_size(), _hosts())
        self._save()

    def run(self, options: argparse.Namespace) -> None:
        demanded = settings.backend(None)
        backends = ("cuda", "nvshmem", "collective") if demanded == "auto" else (demanded,)
        usable = {name: found for name in backends if (found := self._check_backend(name, options.seconds))}
        if usable:
            with self._step(fastest := next(iter(usable)), "timing") as step:
                self._time(step, usable[fastest], options)
        # Without kernels, a job on GPUs would pass every step and still be far slower than it should be.
        if not usable or (list(usable) == ["collective"] and usable["collective"].on_gpu and demanded == "auto"):
            with self._step(demanded, "backends") as step:
                step.outcome, step.detail = (
                    "failed",
                    "no backend that suits this job is available; see the reasons above",
                )
        self.record.finished = True
        self._save()

    def _check_backend(self, backend: str, seconds: float) -> machine.Machine | None:
        found = None
        with self._step(backend, "start") as step:
            try:
                found = machine.survey()
            except DeepEPError as error:
                if type(error) not in (DeepEPError, NvshmemUnavailableError):  # All ranks raise these two alike.
                    raise
                step.outcome, step.detail = "unavailable", describe(error)
        if found is None:
            return None

        experts = _LOCAL_EXPERTS * found.ranks
        shapes = [BatchShape(tokens, _HIDDEN, experts, min(_MOST_TOPK, experts // 2), kind) for tokens, kind in _SOAKED]
        batches = [Batch(shape, found.device) for shape in shapes]
        for suite in SUITES:
            with self._step(backend, title_of(suite)) as step:
                rounds = soak(suite, batches, seconds / len(SUITES))
                step.detail = f"{rounds} round{'s' * (rounds != 1)}"
        with self._step(backend, "ExpertParallel, with spare slots"):
            check_layer(batches[0])
        return found

    def _time(self, step: Step, found: machine.Machine, options: argparse.Namespace) -> None:
        try:
            with together():
                shapes = request.shapes(options, found, SUITES)
        except BenchError as error:
            step.outcome, step.detail = "unavailable", str(error)
        else:
            self.record.bench = Bench(found, min(_SECONDS_FOR_A_FIGURE, options.seconds), (), lambda _: None).run(
                shapes
            )

    @contextlib.contextmanager
    def _step(self, backend: str, name: str) -> Iterator[Step]:
        """All ranks learn of a wrong result, and go on. Any other error may be on only some ranks, and ends the job."""
        self.record.steps.append(step := Step(backend, name))
        self._save()
        os.environ["DEEP_EP_BACKEND"] = backend
        try:
            yield step
        except WrongResultError as error:
            step.outcome, step.detail = "failed", str(error)
        except Exception as error:
            step.outcome, step.detail = "failed", f"{type(error).__name__}: {describe(error)}"
            if dist.get_rank() == 0:
                self.record.write(self._path)
            raise
        if step.outcome == "running":
            step.outcome = "ok"
        self._show_step(step)

    def _save(self) -> None:
        with together():
            if dist.get_rank() == 0:
                self.record.write(self._path)


def _hosts() -> dict[str, Any]:
    """The first rank of each host describes it."""
    names, ours = from_every_rank(socket.gethostname()), None
    if names.index(own := names[dist.get_rank()]) == dist.get_rank():
        ours = {
            "ranks": [rank for rank, name in enumerate(names) if name == own],
            "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith(_PREFIXES)},
            "doctor": diagnose(),
        }
    return {name: host for name, host in zip(names, from_every_rank(ours), strict=True) if host is not None}
