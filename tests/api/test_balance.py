"""`plan_balance` serves every token once, and never makes the busiest rank busier."""

import collections
import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.balance import SPARE_SLOTS, TOKENS, TOPK, random_counts
from deep_ep import plan_balance
from deep_ep.balance import on_device


@st.composite
def batches(draw):
    """Each rank's top-k indices, the counts of those, and the other arguments of a plan."""
    ranks, local = draw(st.integers(1, 6)), draw(st.integers(1, 3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1 << 32)))
    popularity = torch.empty(ranks * local).log_normal_(0, draw(st.sampled_from([0.1, 1, 4])), generator=generator)
    topk, dtype = draw(st.integers(1, min(3, len(popularity)))), draw(st.sampled_from([torch.int32, torch.int64]))
    indices = []
    for tokens in draw(st.lists(st.integers(0, 40), min_size=ranks, max_size=ranks)):
        chosen = torch.multinomial(popularity.expand(40, -1), topk, generator=generator)[:tokens]
        indices.append(chosen.where(torch.rand(chosen.shape, generator=generator) > 0.1, -1).to(dtype))
    counts = torch.stack([each[each >= 0].bincount(minlength=len(popularity)) for each in indices]).to(dtype)
    nodes = draw(st.none() | st.lists(st.integers(0, 2), min_size=ranks, max_size=ranks))
    return (
        indices,
        counts,
        {"spare_slots": draw(st.integers(0, 3)), "min_rows": draw(st.integers(1, 9)), "nodes": nodes},
    )


def loads_before(counts):
    return counts.sum(0).view(len(counts), -1).sum(1)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(batches())
def test_copies_follow_the_rules(batch):
    _, counts, options = batch
    plan, local = plan_balance(counts, **options), counts.size(1) // len(counts)
    nodes, left = options["nodes"] or [0] * len(counts), counts.sum(0)
    assert plan.experts.shape == plan.rows.shape == (len(counts), options["spare_slots"])
    for rank, (experts, rows) in enumerate(zip(plan.experts.tolist(), plan.rows.tolist(), strict=True)):
        used = len(set(experts) - {-1})
        assert set(experts[used:]) <= {-1} and not any(rows[used:])
        for expert, moved in zip(experts[:used], rows[:used], strict=True):
            assert expert // local != rank and nodes[expert // local] == nodes[rank] and moved >= options["min_rows"]
            left[expert] -= moved
    assert left.min() >= 0
    assert torch.equal(plan.loads(), left.view(-1, local).sum(1) + plan.rows.sum(1))
    gain = loads_before(counts).max() - plan.loads().max()
    assert gain >= options["min_rows"] if plan.rows.any() else gain == 0


@settings(max_examples=300, deadline=None, derandomize=True)
@given(batches())
def test_every_token_goes_to_one_holder_of_its_expert(batch):
    indices, counts, options = batch
    plan, local = plan_balance(counts, **options), counts.size(1) // len(counts)
    # For each expert, one entry for each of its tokens, in their order: the place that serves it.
    queues, totals = collections.defaultdict(collections.deque), counts.sum(0).tolist()
    for rank in range(len(counts)):
        own = range(rank * local, (rank + 1) * local)
        held = [(expert, totals[expert] - int(plan.rows[plan.experts == expert].sum())) for expert in own]
        held += zip(plan.experts[rank].tolist(), plan.rows[rank].tolist(), strict=True)
        for place, (expert, rows) in enumerate(held, start=rank * len(held)):
            queues[expert] += [place] * rows

    for rank, chosen in enumerate(indices):
        expected = [[queues[expert].popleft() if expert >= 0 else -1 for expert in token] for token in chosen.tolist()]
        rerouted = plan.reroute(chosen, rank)
        assert (rerouted.tolist(), rerouted.dtype, rerouted.shape) == (expected, chosen.dtype, chosen.shape)
    assert not any(queues.values())


@pytest.mark.parametrize("ranks", [8, 64])
def test_log_normal_loads_end_within_three_percent_of_the_mean(ranks):
    counts = [random_counts(ranks, seed) for seed in range(20)]
    assert all(each.sum() == ranks * TOKENS * TOPK for each in counts)
    assert statistics.mean(int(loads_before(each).max()) for each in counts) > 1.25 * TOKENS * TOPK
    assert (
        statistics.mean(int(plan_balance(each, SPARE_SLOTS).loads().max()) for each in counts) <= 1.03 * TOKENS * TOPK
    )


def assert_both_searches_agree(counts, spare_slots, min_rows, nodes):
    plan = plan_balance(counts, spare_slots, min_rows=min_rows, nodes=nodes)
    experts, rows = on_device.choose_slots(plan.counts.sum(0), plan.nodes, spare_slots, min_rows)
    assert (experts.tolist(), rows.tolist()) == (plan.experts.tolist(), plan.rows.tolist())


@settings(max_examples=300, deadline=None, derandomize=True)
@given(batches(), st.sampled_from([1, 1000]))
def test_the_search_for_a_device_makes_the_hosts_plan(batch, scale):
    _, counts, options = batch
    assert_both_searches_agree(counts * scale, options["spare_slots"], options["min_rows"] * scale, options["nodes"])


@pytest.mark.parametrize(("ranks", "on_a_node"), [(8, 8), (32, 32), (64, 8), (16, 6)])
def test_the_searches_agree_on_log_normal_loads(ranks, on_a_node):
    for seed in range(4):
        nodes = [rank // on_a_node for rank in range(ranks)]
        assert_both_searches_agree(random_counts(ranks, seed), SPARE_SLOTS, 500 * seed + 1, nodes)


@pytest.mark.parametrize("spare_slots", [0, 2])
def test_the_host_reads_nothing_of_counts_on_a_device(spare_slots):
    """Meta tensors have no values, so reading one raises."""
    counts, indices = (torch.empty(shape, dtype=torch.int64, device="meta") for shape in ((5, 20), (7, 3)))
    plan = plan_balance(counts, spare_slots, nodes=[0, 1, 0, 1, 0])
    results = plan.experts, plan.loads(), plan.redundancy_mapping(1), plan.reroute(indices, 1)
    assert [each.shape for each in results] == [(5, spare_slots), (5,), (2, spare_slots), (7, 3)]


@pytest.mark.gpu
def test_a_graph_plans_for_other_counts_in_each_replay():
    static, nodes = torch.zeros(16, 256, dtype=torch.int64, device="cuda"), [0] * 8 + [1] * 8
    plan_balance(static, SPARE_SLOTS, nodes=nodes)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan = plan_balance(static, SPARE_SLOTS, nodes=nodes)
    for seed in range(3):
        static.copy_(counts := random_counts(16, seed))
        graph.replay()
        expected = plan_balance(counts, SPARE_SLOTS, nodes=nodes)
        assert (plan.experts.tolist(), plan.rows.tolist()) == (expected.experts.tolist(), expected.rows.tolist())


def test_two_hot_experts_are_copied_to_every_rank():
    counts = torch.zeros(8, 64, dtype=torch.int64)
    counts[:, :2] = 4096
    plan = plan_balance(counts, 2)
    assert plan.loads().max() <= 1.03 * 8192
    assert all(set(held) & {0, 1} for held in plan.experts[1:].tolist())


def test_a_batch_for_decoding_moves_nothing():
    counts = torch.zeros(8, 64, dtype=torch.int64)
    counts[:, 0] = 128
    assert not plan_balance(counts, 2).rows.any() and plan_balance(counts, 2, min_rows=1).rows.any()


def test_the_mapping_for_deepep_counts_within_the_node():
    counts = torch.zeros(4, 8, dtype=torch.int64)
    counts[0, 1] = counts[0, 6] = 10
    plan = plan_balance(counts, 2, min_rows=1, nodes=[5, 7, 5, 7])
    assert plan.experts.tolist() == [[-1, -1], [6, -1], [1, -1], [-1, -1]]
    mappings = [plan.redundancy_mapping(rank) for rank in range(4)]
    assert [each.tolist() for each in mappings] == [[[-1, -1], [1, -1]], [[2, -1], [-1, -1]]] * 2
    assert mappings[0].dtype == torch.int32


def test_invalid_ids_and_tokens_that_were_not_counted_get_invalid_indices():
    plan = plan_balance(counts := torch.tensor([[2, 0], [0, 0]]), 1, min_rows=1)
    counts.zero_()
    assert plan.reroute(torch.tensor([[0], [-2], [0], [2], [3], [0], [1]]), 0).flatten().tolist() == [
        0,
        -2,
        3,
        4,
        4,
        4,
        4,
    ]


COUNTS = torch.ones(2, 4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("counts is a list", lambda: plan_balance([[1]], 1)),
        (r"counts has shape \[4\]", lambda: plan_balance(COUNTS[0], 1)),
        ("counts .*float32", lambda: plan_balance(COUNTS.float(), 1)),
        ("is 3; it must be a multiple of the number of ranks", lambda: plan_balance(COUNTS[:, :3], 1)),
        (r"counts.size\(0\) is 0", lambda: plan_balance(COUNTS[:0], 1)),
        ("the lowest of counts is -1", lambda: plan_balance(-COUNTS, 1)),
        ("spare_slots is -1", lambda: plan_balance(COUNTS, -1)),
        ("spare_slots is 1000000000", lambda: plan_balance(COUNTS, 10**9)),
        ("min_rows is 0", lambda: plan_balance(COUNTS, 1, min_rows=0)),
        ("nodes is a int; it must be a list", lambda: plan_balance(COUNTS, 1, nodes=2)),
        ("nodes has 1 entries", lambda: plan_balance(COUNTS, 1, nodes=[0])),
        ("rank is 2", lambda: plan_balance(COUNTS, 1).reroute(COUNTS, 2)),
        ("rank is -1", lambda: plan_balance(COUNTS, 1).redundancy_mapping(-1)),
    ],
)
def test_mistakes(message, mistake):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
