"""Runs the steps of `deep-ep check` on one rank. Rank 0 writes the record before and after each step."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from deep_ep import DeepEPError, NvshmemUnavailableError
from deep_ep._common import checks, settings
from deep_ep.tools.bench import machine, request
from deep_ep.tools.bench.batch import Batch, BatchShape
from deep_ep.tools.bench.callers import SUITES
from deep_ep.tools.bench.ranks import BenchError, WrongResultError, from_every_rank, require_agreement, together
from deep_ep.tools.bench.run import Bench, title_of
from deep_ep.tools.check.layer import check_layer
from deep_ep.tools.check.record import Record, Step
from deep_ep.tools.check.soak import soak
from deep_ep.tools.console import describe
from deep_ep.tools.diagnosis import diagnose
from deep_ep.tools.formatting import counted

_PREFIXES = ("DEEP_EP_", "NVSHMEM_", "NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES")  # The variables that are recorded.
_LOCAL_EXPERTS, _HIDDEN, _MOST_TOPK = 4, 512, 8
_SOAKED = (128, "skewed"), (37, "uniform")  # The tokens and routing of each batch.
_SECONDS_FOR_A_FIGURE = 0.2


class Check:
    def __init__(self, options: argparse.Namespace, show_step: Callable[[Step], None]) -> None:
        _refuse_bad_options(options)
        self._options, self._path, self._show_step = options, options.output, show_step
        now = datetime.datetime.now(datetime.timezone.utc).isoformat()
        recorded = {name: getattr(options, name) for name in ("seconds", "tokens", "hidden")}
        self.record = Record(now, dist.get_world_size(), recorded, _hosts())
        self.tested: dict[str, machine.Machine] = {}  # The backends that have started.
        self._save()

    def run(self) -> None:
        demanded, options = settings.backend(None), self._options
        backends = ("cuda", "nvshmem", "collective") if demanded == "auto" else (demanded,)
        self.tested = usable = {
            name: found for name in backends if (found := self._check_backend(name, options.seconds))
        }
        if usable:
            with self._step(fastest := next(iter(usable)), "timing") as step:
                self._time(step, usable[fastest], options)
        # Without kernels, a job on GPUs would pass every step and still be far slower than it should be.
        if not usable or (list(usable) == ["collective"] and usable["collective"].on_gpu and demanded == "auto"):
            with self._step(demanded, "backends") as step:
                step.outcome = "failed"
                step.detail = "no backend that suits this job is available; see the reasons above"
        self.record.finished, self.record.passed = True, not self.record.failures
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
                step.detail = counted(rounds, "round")
        with self._step(backend, "ExpertParallel, with spare slots"):
            check_layer(batches[0])
        return found

    def _time(self, step: Step, found: machine.Machine, options: argparse.Namespace) -> None:
        try:
            with together():
                shapes = request.shapes(options, found, SUITES)
        except BenchError as error:  # A small machine is not at fault if the default sizes do not fit.
            step.outcome, step.detail = "failed" if options.tokens or options.hidden else "unavailable", str(error)
        else:
            seconds = min(_SECONDS_FOR_A_FIGURE, options.seconds)
            self.record.bench = Bench(found, seconds, (), lambda _: None).run(shapes)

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


def _refuse_bad_options(options: argparse.Namespace) -> None:
    """The sizes matter only in the last step, and a mistake in them should not cost a whole run."""
    sizes = {"--tokens": options.tokens or "not set", "--hidden": options.hidden or "not set"}
    require_agreement({**sizes, "--seconds": options.seconds, "DEEP_EP_BACKEND": settings.backend(None)})
    try:
        checks.hidden_size("the batch", options.hidden or _HIDDEN, 2)
    except ValueError as error:
        raise BenchError(error) from None


def _hosts() -> dict[str, Any]:
    """The first rank of each host describes it. Ranks with other variables count as another host of the same name."""
    variables = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_PREFIXES)}
    identities = from_every_rank(own := (socket.gethostname(), variables))
    ours: dict[str, Any] | None = None
    if identities.index(own) == dist.get_rank():
        ranks = [rank for rank, each in enumerate(identities) if each == own]
        ours = {"ranks": ranks, "variables": variables, "doctor": diagnose()}
    hosts: dict[str, Any] = {}
    for (name, _), host in zip(identities, from_every_rank(ours), strict=True):
        if host is not None:
            hosts[f"{name} (rank {host['ranks'][0]})" if name in hosts else name] = host
    return hosts
