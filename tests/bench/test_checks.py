"""A wrong result is named, and never timed."""

import functools

import pytest
import torch

from deep_ep import Buffer, ElasticBuffer
from deep_ep.tools.bench.baseline import Baseline
from tests.bench.runs import bench


def flip_the_last(tensor):
    tensor[(-1,) * tensor.dim()] += 1


def flip_a_bit(rows):
    rows.view(torch.uint8)[(0,) * rows.dim()] ^= 1


def swap_two_rows(rows):
    rows[:2] = rows[:2].flip(0)


def in_fp8(change):
    return lambda result, *_: isinstance(result[0], tuple) and change(*result[0])


# Each fault has a class and its method, a function that corrupts the method's result, and the expected error text.
FAULTS = {
    "element": (Buffer, "dispatch", lambda r, *_: flip_the_last(r[0]), "normal, Buffer: dispatch): x["),
    "order": (Buffer, "dispatch", lambda r, *_: swap_two_rows(r[0]), "normal, Buffer: dispatch): x[0, "),
    "index": (Buffer, "dispatch", lambda r, *_: flip_the_last(r[1]), "dispatch): indices["),
    "weight": (Buffer, "dispatch", lambda r, *_: r[2].neg_(), "dispatch): weights[0, "),
    "count": (Buffer, "dispatch", lambda r, *_: r[3].append(r[3].pop() + 1), "dispatch): counts[5] is"),
    "fp8": (Buffer, "dispatch", in_fp8(lambda values, _: flip_a_bit(values)), "dispatch, FP8): x[0, 0] is"),
    "scale": (Buffer, "dispatch", in_fp8(lambda _, scales: flip_the_last(scales)), "dispatch, FP8): scales["),
    "cached": (Buffer, "dispatch", lambda r, *given: len(given) == 2 and flip_a_bit(r[0]), "cached): x[0, 0] is"),
    "sum": (Buffer, "combine", lambda r, *_: r[0][-1].mul_(2), "normal, Buffer: combine): x[23, "),
    "nan": (ElasticBuffer, "combine", lambda r, *_: r[0][3, 4].fill_(torch.nan), "compact: combine): x[3, 4] is nan"),
    "expert's row": (
        Buffer,
        "low_latency_dispatch",
        lambda r, *_: swap_two_rows(r[0]),
        "latency, Buffer: dispatch): x",
    ),
    "weighted sum": (Buffer, "low_latency_combine", lambda r, *_: r[0][0].neg_(), "latency, Buffer: combine): x[0, "),
    "baseline": (
        Baseline,
        "combine",
        lambda out, *_: out[5].zero_(),
        "the baseline of normal, Buffer: combine): x[5, ",
    ),
}


def plant(fault, patch, rank):
    owner, name, poison, _ = FAULTS[fault]
    method = getattr(owner, name)

    def faulty(self, *arguments, **options):
        result = method(self, *arguments, **options)
        if rank.index == 1:
            poison(result, *arguments)
        return result

    patch.setattr(owner, name, faulty)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_stops_all(world, fault):
    owner, name, _, message = FAULTS[fault]
    mode = "low-latency" if "low_latency" in name else "normal"
    words = f"--mode {mode} --interface {'elastic' if owner is ElasticBuffer else 'buffer'}"
    outcome = bench(world, words, prepare=functools.partial(plant, fault))
    last = outcome.err.splitlines()[-1]
    assert (outcome.status, outcome.out) == (1, "") and "wrong result on rank 1" in last and message in last
