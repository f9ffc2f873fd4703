"""The stopwatch, against sleeps of known length, and the choice of SMs."""

import dataclasses
import time

import pytest
import torch

from deep_ep import Buffer
from deep_ep.tools.bench import machine
from deep_ep.tools.bench.results import Figure, recommend
from deep_ep.tools.bench.stopwatch import Stopwatch
from tests.bench.runs import bench


def time_sleeps(rank):
    naps = iter([0.03, 0.03, 0.5, *[0.03] * 100])  # One outlier, after the call that sets the repeats.
    calls = [lambda: time.sleep(0.002), lambda: time.sleep(0.06 * rank.index), lambda: time.sleep(next(naps))]
    return Stopwatch(torch.device("cpu"), seconds=0.3).compare(calls)


def test_a_figure_is_the_slowest_ranks_median_per_call(world):
    timings, theirs = world(time_sleeps, 2)
    assert timings == theirs
    for timing, us in zip(timings, (2000, 60_000, 30_000), strict=True):
        assert us <= timing.us < 1.5 * us + 3000
    assert timings[0].samples > timings[1].samples >= timings[2].samples == 3


def figures(**times_by_operation):
    return [
        Figure(operation, sms, us, us, 3, 1, 1, 1, 1)
        for operation, times in times_by_operation.items()
        for sms, us in times.items()
    ]


def test_the_fewest_sms_within_5_percent_of_the_best_are_recommended():
    assert recommend(figures(a={2: 300, 4: 105.1, 8: 105, 16: 100, 32: 120})) == 8
    assert recommend(figures(a={4: 100, 8: 100, 16: 100}, b={4: 120, 8: 108, 16: 100})) == 8
    assert recommend(figures(a={16: 100})) is None and recommend(figures(a={None: 100})) is None


def simulate_sms(patch, rank):
    """A rank has 10 SMs, and calls are quickest on 6."""
    survey = machine.survey
    patch.setattr(machine, "survey", lambda: dataclasses.replace(survey(), sms=10))

    def slowed(method):
        def call(*arguments, config, **options):
            time.sleep(0.01 + 0.02 * abs(6 - config.num_sms))
            return method(*arguments, config=config, **options)

        return call

    for name in ("dispatch", "combine"):
        patch.setattr(Buffer, name, slowed(getattr(Buffer, name)))


def test_a_sweep_finds_the_knee(world, tmp_path):
    pytest.importorskip("matplotlib")
    words = "--mode normal --interface buffer --hidden 64 --sms"
    (table,) = bench(world, words, "--json", prepare=simulate_sms).json["tables"]
    assert [figure["sms"] for figure in table["figures"]] == [2, 4, 6, 8, 10] * 3 and table["recommended_sms"] == 6

    out = bench(world, words, "8,5", "6", "--plot", tmp_path / "sweep.svg", prepare=simulate_sms).out
    assert "Recommended: 6 SMs" in out and out.count("*") == out.count("*6 ") == 3
    assert "recommended: 6" in (tmp_path / "sweep.svg").read_text()


@pytest.mark.gpu
def test_a_sweep_on_the_kernels(world):
    results = bench(world, "--json --sms 2 4").json
    assert results["backend"] == "cuda" and results["device"] == torch.cuda.get_device_name()
    assert [table["recommended_sms"] in (2, 4) for table in results["tables"]] == [True, True, True, False, True]
    assert all(0 < figure["floor_us"] < figure["us"] for table in results["tables"] for figure in table["figures"])
