"""A low-latency dispatch and combine on seeded inputs, checked against the oracle."""

import torch

from deep_ep import Buffer
from tests import oracle
from tests.cases import Case, Inputs
from tests.oracle import assert_identical

FORMATS = {
    "plain": {"use_fp8": False},
    "fp8": {},
    "power_of_two": {"round_scale": True},
    "ue8m0": {"round_scale": True, "use_ue8m0": True},
}
CAPACITY, HIDDEN = 40, 512


def make_buffer(rank, capacity=CAPACITY, hidden=HIDDEN, local_experts=4, num_nvl_bytes=0, **options):
    size = Buffer.get_low_latency_rdma_size_hint(capacity, hidden, rank.size, rank.size * local_experts)
    rank.barrier()  # Some tests have a short time-out, which construction must meet too.
    return rank.buffer(num_nvl_bytes, size, low_latency_mode=True, **options)


def clean(buffer):
    buffer.clean_low_latency_buffer(1, 8, buffer.group_size)


def mask_of(rank, buffer):
    status = torch.full((rank.size,), -1, dtype=torch.int32, device=rank.device)
    buffer.low_latency_query_mask_buffer(status)
    assert set(status.tolist()) <= {0, 1}
    return set(status.nonzero().flatten().tolist())


class Step(Inputs):
    """Inputs and checks for one dispatch and combine. The methods' `without` lists the ranks that are masked."""

    def __init__(self, rank, case=None, capacity=CAPACITY, form="fp8", seed=0):
        super().__init__(rank, case or Case(tokens=(37, 40, 3), hidden=HIDDEN, seed=seed))
        self.capacity, self.form = capacity, form
        self.own_indices, self.own_weights = self.indices[rank.index], self.weights[rank.index]
        self.local = range(rank.index * self.case.local_experts, (rank.index + 1) * self.case.local_experts)

    def dispatch_arguments(self):
        sizes = {"num_max_dispatch_tokens_per_rank": self.capacity, "num_experts": self.experts}
        return {"x": self.x, "topk_idx": self.own_indices, **sizes, **FORMATS[self.form]}

    def chosen(self, expert, without):
        """Returns, for each source rank, which of its tokens the expert gets."""
        return [(indices == expert).any(1) & (source not in without) for source, indices in enumerate(self.indices)]

    def check_dispatched(self, result, without=()):
        x, counts, (tokens, ranges, *sizes), _, _ = result
        local, room, hidden = len(self.local), self.rank.size * self.capacity, self.case.hidden
        assert sizes == [self.capacity, hidden, self.experts]
        assert (tokens.shape, ranges.shape, counts.shape) == ((local, room), (local, self.rank.size), (local,))
        numbers = [torch.arange(len(rows), dtype=torch.int32, device=rows.device) for rows in self.rows]
        if self.form == "plain":
            fields = {"recv_x": (x, self.rows)}
        else:
            (x, scales), casts = x, [oracle.quantized(rows, **FORMATS[self.form]) for rows in self.rows]
            fields = {"recv_x": (x, [cast[0] for cast in casts]), "scales": (scales, [cast[1] for cast in casts])}
            assert scales.shape[:2] == (local, room) and scales.stride() == (room * scales.size(2), 1, room)
        assert x.shape == (local, room, hidden) and x.is_contiguous()

        for index, expert in enumerate(self.local):
            chosen = self.chosen(expert, without)
            per_source = torch.stack([each.sum() for each in chosen])
            assert_identical(counts[index], per_source.sum().int(), "count")
            assert_identical(ranges[index], (per_source.cumsum(0) - per_source) * 2**32 + per_source, "handle[1]")
            for name, (actual, sent) in (fields | {"handle[0]": (tokens, numbers)}).items():
                expected = oracle.received(sent, [each[:, None] for each in chosen], 0)
                assert_identical(actual[index, : len(expected)], expected, name)

    def expert_output(self, rows, experts):
        """Stands in for the experts. Each scales its rows differently, so that a row from the wrong one shows."""
        return (rows.float() * (1 + experts[:, None] % 251 / 128)).to(rows.dtype)

    def combine_arguments(self, without=()):
        x = self.x.new_full((len(self.local), self.rank.size * self.capacity, self.case.hidden), torch.nan)
        for index, expert in enumerate(self.local):
            rows = oracle.received(self.rows, [each[:, None] for each in self.chosen(expert, without)], 0)
            x[index, : len(rows)] = self.expert_output(rows, self.own_indices.new_full((len(rows),), expert))
        return {"x": x, "topk_idx": self.own_indices, "topk_weights": self.own_weights}

    def check_combined(self, x, without=()):
        indices = self.own_indices.clone()
        for rank in without:
            indices[indices // self.case.local_experts == rank] = -1
        expected = oracle.weighted_sum(lambda experts: self.expert_output(self.x, experts), indices, self.own_weights)
        assert_identical(x, expected, "combined_x")

    def dispatch(self, buffer, without=(), **options):
        """Dispatches, checks the results, and returns the handle."""
        result = buffer.low_latency_dispatch(**self.dispatch_arguments(), **options)
        assert result[3].event is None and result[4] is None
        buffer.check()
        self.check_dispatched(result, without)
        return result[2]

    def combine(self, buffer, handle, without=(), **options):
        x, event, hook = buffer.low_latency_combine(**self.combine_arguments(without), handle=handle, **options)
        assert event.event is None and hook is None
        buffer.check()
        self.check_combined(x, without)
        return x

    def run(self, buffer, without=()):
        self.combine(buffer, self.dispatch(buffer, without), without)

    def run_with_hooks(self, buffer):
        """With a hook, the send and the receive are kernels of their own."""
        dispatched = buffer.low_latency_dispatch(**self.dispatch_arguments(), return_recv_hook=True)
        dispatched[4]()
        x, _, hook = buffer.low_latency_combine(**self.combine_arguments(), handle=dispatched[2], return_recv_hook=True)
        hook()
        buffer.check()
        self.check_dispatched(dispatched)
        self.check_combined(x)
