"""Traces say which layer of `deep_ep.nn` made a call, and the report shows each layer's load and waiting."""

import copy
import json
import time

import pytest
import torch

import deep_ep
from deep_ep._common.signature import MAX_TRACED_LAYER, Operation, Signature
from deep_ep.tracing.format import read_contents
from tests.nn import models
from tests.pool import on_ranks
from tests.tracing.reports import findings, report

pytestmark = pytest.mark.platforms("collective_cpu", "native")
TOKENS, EXPERTS, DELAY = 96, 12, 0.08


def new_buffer(rank, **options):
    return deep_ep.ElasticBuffer(rank.group, num_max_tokens_per_rank=TOKENS, backend=rank.backend, **options)


def own_calls(folder):
    (calls,) = (calls for path in folder.iterdir() if len(calls := read_contents(path).calls))
    return [(str(Operation(operation)), layer) for operation, layer in calls[["operation", "layer"]].tolist()]


@on_ranks(2)
def test_all_four_calls_have_the_layer_in_the_order_of_first_calls(rank, tmp_path):
    buffer, (x, *routing) = new_buffer(rank), models.routed_batch(rank, rank.index)
    made_first = models.make_layer(rank, group=buffer)
    called_first = copy.deepcopy(made_first)
    if rank.index == 0:  # A call that is refused on one rank must not give the layer a number there.
        with pytest.raises(TypeError, match="topk_idx"):
            made_first(x, routing[1], routing[1])
    called_first(x, *routing)
    with deep_ep.trace(folder := tmp_path / str(rank.index)):
        called_first(made_first(x, *routing), *routing).sum().backward()
        buffer.dispatch(x, *routing, num_experts=models.EXPERTS, do_expand=True)

    forward = [(call, layer) for layer in (2, 1) for call in ("expanded dispatch", "expanded combine")]
    backward = [(call, layer) for layer in (1, 2) for call in ("cached expanded dispatch", "expanded combine")]
    assert own_calls(folder) == [*forward, *backward, ("expanded dispatch", 0)]


@on_ranks(3, exactly=True)
def test_the_report_finds_the_hot_layer_and_the_slow_one(rank, tmp_path):
    def slow_on_rank_2(rows, counts):
        time.sleep(DELAY * (rank.index == 2))
        return rows

    buffer, spread = new_buffer(rank), (torch.arange(TOKENS, device=rank.device) % EXPERTS)[:, None]
    layers = [
        (deep_ep.nn.ExpertParallel(experts, EXPERTS, buffer), indices)
        for experts, indices in [
            (lambda rows, _: rows, spread),
            (lambda rows, _: rows, spread.where(spread < 6, 5)),
            (slow_on_rank_2, spread),
        ]
    ]
    x, weights = torch.ones(TOKENS, 8, device=rank.device), torch.ones(TOKENS, 1, device=rank.device)
    with deep_ep.trace(tmp_path / "traces"), torch.no_grad():
        for layer, indices in layers * 8:
            layer(x, indices, weights)
    rank.barrier()
    if rank.index != 0:
        return

    run = findings(tmp_path / "traces")
    even, hot, slow = run["layers"]
    assert [(each["number"], each["dispatches"]["calls"], each["combines"]["calls"]) for each in run["layers"]] == [
        (number, 8, 8) for number in (1, 2, 3)
    ]
    assert even["load"] == slow["load"] and even["load"]["rows"] == {"0": 96, "1": 96, "2": 96}
    assert (even["load"]["busiest_over_mean"], even["load"]["experts"]["hot"]) == (1, None)
    assert (hot["load"]["rows"], hot["load"]["busiest_over_mean"]) == ({"0": 96, "1": 192, "2": 0}, 2)
    assert slow["combines"]["waited_for"] == 2
    assert slow["combines"]["waiting_us"] == pytest.approx(DELAY * 1e6 * 2 / 3, rel=0.3)
    assert max(even["combines"]["waiting_us"], hot["combines"]["waiting_us"]) < slow["combines"]["waiting_us"] / 3
    assert "xpert 5 on rank 1 is hot in layer 2, with 7.0 times the mean load" in run["conclusion"]

    text = report(tmp_path / "traces", "--html", tmp_path / "page", "--perfetto", tmp_path / "events")[1]
    line = "0 to 192 rows, most on rank 1 (2.0 times the mean), expert 5 is hot"
    assert f"layer 2     {line}" in text and line in (tmp_path / "page").read_text()
    events = json.loads((tmp_path / "events").read_text())["traceEvents"]
    assert {event["args"]["layer"] for event in events if event["ph"] == "X"} == {1, 2, 3}


@on_ranks(2)
def test_a_hang_names_its_layer_and_buffers_keep_their_layers_apart(rank, tmp_path):
    inputs, buffer = models.routed_batch(rank, rank.index), new_buffer(rank, timeout=2)
    layers = [models.make_layer(rank, group=each) for each in (new_buffer(rank), buffer, buffer)]
    with deep_ep.trace(tmp_path):
        for layer in layers[:2]:
            layer(*inputs)
        if rank.index == 0:
            with pytest.raises(deep_ep.PeerTimeoutError):
                layers[2](*inputs)
    rank.barrier()
    run = findings(tmp_path)
    assert run["hang"]["layer"] == 2 and "of layer 2 failed on rank 0" in run["conclusion"]
    assert [(each["number"], bool(each["load"])) for each in run["layers"]] == [(1, True), (2, False), (1, True)]
    assert f"layer 1 of buffer {run['layers'][1]['buffer']} " in report(tmp_path)[1]


def test_the_last_layer_fits_the_signed_word_that_kernels_copy():
    signature = Signature(Operation.EXPANDED_COMBINE).in_layer(MAX_TRACED_LAYER)
    word = torch.tensor([signature[0]], dtype=torch.int32)
    assert word.view(torch.int16).tolist() == [Operation.EXPANDED_COMBINE, MAX_TRACED_LAYER]
    assert (signature.name, signature.layer) == ("expanded combine", MAX_TRACED_LAYER)
