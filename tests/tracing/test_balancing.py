"""The report shows the load before and after balancing, or what balancing would gain."""

import time

import pytest
import torch

import deep_ep
from tests.pool import on_ranks
from tests.tracing.reports import findings, report

pytestmark = pytest.mark.platforms("collective_cpu", "native")
TOKENS, EXPERTS = 4000, 8


def new_buffer(rank):
    """The buffer that a group's layers share may have numbered the layers of other tests."""
    return deep_ep.ElasticBuffer(rank.group, num_max_tokens_per_rank=TOKENS, backend=rank.backend)


def batches(rank):
    """In the first, the experts have equal loads. In the second, three of four tokens choose expert 5."""
    even = torch.arange(TOKENS, device=rank.device)[:, None] % EXPERTS
    x, weights = torch.ones(TOKENS, 8, device=rank.device), torch.ones(TOKENS, 1, device=rank.device)
    return [(x, indices, weights) for indices in (even, even.where(even < 2, 5))]


@pytest.mark.parametrize("spare_slots", [0, 2])
@on_ranks(4, exactly=True)
def test_the_estimate_is_what_a_layer_with_slots_then_measures(rank, tmp_path, spare_slots):
    options = {"group": new_buffer(rank), "spare_slots": spare_slots, "min_rows": 1500}
    layers = [
        deep_ep.nn.ExpertParallel([torch.nn.Linear(8, 8) for _ in range(2)], EXPERTS, **options) for _ in range(2)
    ]
    with deep_ep.trace(tmp_path / "traces"):
        for layer, inputs in list(zip(layers, batches(rank), strict=True)) * 3:
            layer.to(rank.device)(*inputs).sum().backward()
    rank.barrier()
    if rank.index != 0:
        return

    run, is_estimate = findings(tmp_path / "traces"), not spare_slots
    assert run["balancing"] == [
        {"name": "layer 1", "is_estimate": is_estimate, "calls": 3, "before": 1, "after": 1, "copies": 0},
        {"name": "layer 2", "is_estimate": is_estimate, "calls": 3, "before": 3, "after": 1, "copies": 2},
    ]
    assert run["layers"][1]["load"]["busiest_over_mean"] == (3 if is_estimate else 1)
    assert run["layers"][1]["dispatches"]["calls"] == run["layers"][1]["combines"]["calls"] == 6
    line = (
        "the busiest rank has 3.00 times the mean; with 2 spare slots it would have about 1.00 over NVLink"
        if is_estimate
        else "the busiest rank goes from 3.00 times the mean to 1.00, with a mean of 2.0 copies in 3 calls"
    )
    status, text, warnings = report(tmp_path / "traces", "--html", tmp_path / "page", "--perfetto", tmp_path / "events")
    assert (status, text.count("the busiest rank")) == (0, 1 if is_estimate else 2), warnings
    assert is_estimate or "has 1.00 times the mean; nothing moved, since no copy would have gained min_rows" in text
    assert line in text and line in (tmp_path / "page").read_text()

    for path in [path for path in (tmp_path / "traces").iterdir() if "rank3" in path.name]:
        path.unlink()
    assert findings(tmp_path / "traces")["balancing"] == []


@on_ranks(4, exactly=True)
def test_slots_that_are_turned_on_late_and_a_rank_that_comes_late(rank, tmp_path):
    experts = [torch.nn.Identity() for _ in range(2)]
    layer = deep_ep.nn.ExpertParallel(experts, EXPERTS, new_buffer(rank), min_rows=1500)
    with deep_ep.trace(tmp_path):
        for slots in (0, 2, 2, 2):
            layer.spare_slots = slots
            time.sleep(0.2 * (rank.index == 1))
            layer(*batches(rank)[1])
    rank.barrier()
    run = findings(tmp_path)
    assert run["balancing"] == [
        {"name": "layer 1", "is_estimate": False, "calls": 3, "before": 3, "after": 1, "copies": 2}
    ]
    dispatches = run["layers"][0]["dispatches"]
    assert (dispatches["calls"], dispatches["waited_for"]) == (4, 1) and dispatches["waiting_us"] > 100_000


@on_ranks(4, exactly=True)
def test_a_layer_that_plans_on_the_device_gets_no_estimate(rank, tmp_path):
    experts = deep_ep.nn.GatedExperts(2, 8, 8, device=rank.device)
    layer = deep_ep.nn.ExpertParallel(experts, EXPERTS, new_buffer(rank), spare_slots=2, min_rows=1500, max_rows=TOKENS)
    with deep_ep.trace(tmp_path):
        for _ in range(2):
            layer(*batches(rank)[1]).sum().backward()
    rank.barrier()
    expected = {"name": "layer 1", "is_estimate": False, "calls": 2, "before": None, "after": 1, "copies": None}
    assert findings(tmp_path)["balancing"] == [expected]
    assert "the busiest rank has 1.00 times the mean after balancing" in report(tmp_path)[1]


@on_ranks(4, exactly=True)
def test_calls_outside_layers_get_an_estimate(rank, tmp_path):
    buffer = new_buffer(rank)
    with deep_ep.trace(tmp_path):
        buffer.dispatch(*batches(rank)[1], num_experts=EXPERTS)
    rank.barrier()
    expected = {"name": "compact dispatch", "is_estimate": True, "calls": 1, "before": 3, "after": 1, "copies": 2}
    assert findings(tmp_path)["balancing"] == [expected]
