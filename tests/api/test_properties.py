"""Round trips on shapes and routings that Hypothesis generates."""

from dataclasses import replace

import hypothesis
import torch
from hypothesis import strategies as st

from deep_ep import Config
from tests.cases import ROUTINGS, Case, round_trip
from tests.low_latency_cases import FORMATS, Step, make_buffer

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


@st.composite
def cases(draw):
    dtype = draw(st.sampled_from([*FLOATS, torch.float8_e4m3fn]))
    return Case(
        tokens=tuple(draw(st.lists(st.integers(0, 70), min_size=1, max_size=4))),
        hidden=16 * draw(st.integers(1, 40) | st.integers(250, 1100)),
        topk=draw(st.integers(1, 32)),
        local_experts=draw(st.integers(1, 40)),
        routing=draw(st.sampled_from(ROUTINGS)),
        dtype=dtype,
        index_dtype=draw(st.sampled_from([torch.int64, torch.int32])),
        scale_columns=0 if dtype in FLOATS else draw(st.integers(0, 70)),
        seed=draw(st.integers(0, 1000)),
    )


def run_case(rank, case, kib_per_rank, sms, **options):
    round_trip(rank, rank.buffer(rank.size * kib_per_rank << 10), case, Config(sms), **options)


@hypothesis.seed(20)
@hypothesis.settings(max_examples=40, deadline=None, database=None, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    ranks=st.sampled_from([2, 3, 1, 4, 5, 8]),
    case=cases(),
    options=st.fixed_dictionaries(
        {
            "kib_per_rank": st.sampled_from([256, 64, 4096]),
            "sms": st.integers(1, 24),
            "dtype": st.sampled_from(FLOATS),
            "weights": st.booleans(),
            "biases": st.integers(0, 2),
        }
    ),
)
def test_random_round_trips(pool, platform, ranks, case, options):
    pool.run(run_case, ranks, platform, case=case, **options)


def run_step(rank, case, spare, form):
    step = Step(rank, case, max(1, *case.tokens) + spare, form)
    step.run(make_buffer(rank, step.capacity, case.hidden, case.local_experts))


@hypothesis.seed(21)
@hypothesis.settings(max_examples=30, deadline=None, database=None, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    ranks=st.sampled_from([2, 3, 1, 4, 5, 8]),
    case=cases(),
    spare=st.integers(0, 9),
    form=st.sampled_from(list(FORMATS)),
)
def test_random_low_latency_steps(pool, platform, ranks, case, spare, form):
    multiple = {"plain": 8, "ue8m0": 512}.get(form, 128)
    dtype = torch.float16 if case.dtype == torch.float16 else torch.bfloat16
    case = replace(
        case,
        hidden=(case.hidden // 2 // multiple + 1) * multiple,
        dtype=dtype,
        scale_columns=0,
        local_experts=case.local_experts % 8 + 1,
    )
    pool.run(run_step, ranks, platform, case=case, spare=spare, form=form)
