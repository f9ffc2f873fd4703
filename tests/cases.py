"""Seeded inputs, which any rank can make for any other, and calls that are checked against the oracle."""

import functools
from dataclasses import dataclass

import torch

from tests import oracle
from tests.oracle import assert_identical

ROUTINGS = ("uniform", "sparse", "repeats", "one_rank", "nowhere", "everywhere")


@dataclass(frozen=True)
class Case:
    """The sizes, types and routing of one test's inputs."""

    tokens: int | tuple[int, ...] = 37  # One count for all ranks, or a tuple that is repeated over the ranks.
    hidden: int = 136
    topk: int = 4
    local_experts: int = 4
    routing: str = "uniform"
    dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int64
    scale_columns: int = 0
    scale_dtype: torch.dtype = torch.float32
    seed: int = 0


class Inputs:
    """The inputs of a case on all ranks, and the checks of what one rank should receive."""

    def __init__(self, rank, case):
        self.rank, self.case = rank, case
        self.experts = rank.size * case.local_experts
        self.sources = range(rank.size)

    def generator(self, *key):
        return torch.Generator(self.rank.device).manual_seed(hash((self.case.seed, *key)) % 2**63)

    def random(self, rows, columns, dtype, *key):
        """Returns floats of very different sizes, so that the order of a sum shows. Other types get random bits."""
        options = {"generator": self.generator(*key), "device": self.rank.device}
        if dtype in (torch.bfloat16, torch.float16, torch.float32):
            return (
                torch.rand(rows, columns, **options).sub_(0.5) * 2 ** torch.randint(-8, 9, (rows, 1), **options).float()
            ).to(dtype)
        return (
            torch.randint(256, (rows * columns * dtype.itemsize,), dtype=torch.uint8, **options)
            .view(dtype)
            .view(rows, columns)
        )

    def tokens_of(self, source):
        tokens = self.case.tokens
        return tokens if isinstance(tokens, int) else tokens[source % len(tokens)]

    def _indices_of(self, source):
        case, shape = self.case, (self.tokens_of(source), self.case.topk)
        options = {"generator": self.generator(0, source), "device": self.rank.device}
        indices = torch.randint(self.experts, shape, **options)
        if case.routing == "uniform" and case.topk <= self.experts:
            indices = torch.rand(shape[0], self.experts, **options).topk(case.topk).indices
        elif case.routing == "sparse":
            indices[torch.rand(shape, **options) < 0.4] = -1
            indices[torch.rand(shape[0], **options) < 0.4] = -1
        elif case.routing == "repeats":
            indices[:, -1] = indices[:, 0]
        elif case.routing == "one_rank":
            indices = self.experts - 1 - indices % case.local_experts
        elif case.routing == "expert_zero":
            indices[:] = 0
        elif case.routing == "nowhere":
            indices[:] = -1
        elif case.routing == "everywhere":
            indices[:] = torch.arange(case.topk) % self.rank.size * case.local_experts
        return indices.to(case.index_dtype)

    @functools.cached_property
    def indices(self):
        return [self._indices_of(source) for source in self.sources]

    @functools.cached_property
    def layouts(self):
        return [oracle.layout(indices, self.experts, self.rank.size) for indices in self.indices]

    @functools.cached_property
    def memberships(self):
        return [membership for _, _, membership in self.layouts]

    def _per_source(self, columns, dtype, key):
        return [self.random(self.tokens_of(source), columns, dtype, key, source) for source in self.sources]

    @functools.cached_property
    def rows(self):
        return self._per_source(self.case.hidden, self.case.dtype, 1)

    @functools.cached_property
    def weights(self):
        return self._per_source(self.case.topk, torch.float32, 2)

    @functools.cached_property
    def scales(self):
        return self._per_source(self.case.scale_columns, self.case.scale_dtype, 3)

    @property
    def x(self):
        rows = self.rows[self.rank.index]
        return (rows, self.scales[self.rank.index]) if self.case.scale_columns else rows

    def dispatch_arguments(self):
        me = self.rank.index
        per_rank, per_expert, membership = self.layouts[me]
        return {
            "x": self.x,
            "num_tokens_per_rank": per_rank,
            "num_tokens_per_expert": per_expert,
            "is_token_in_rank": membership,
            "topk_idx": self.indices[me],
            "topk_weights": self.weights[me],
        }

    def received(self, per_source):
        return oracle.received(per_source, self.memberships, self.rank.index)

    def check_rows(self, x, capacity=None):
        """Checks the received rows and their scales. Returns how many rows were received, not counting padding."""
        assert isinstance(x, tuple) == bool(self.case.scale_columns)
        for actual, sent in zip(x, (self.rows, self.scales), strict=True) if isinstance(x, tuple) else [(x, self.rows)]:
            expected = self.received(sent)
            assert actual.is_contiguous() and actual.device == self.rank.device
            assert len(actual) == (capacity or len(expected))
            assert_identical(actual[: len(expected)], expected, "recv_x")
        return len(expected)

    def check_dispatched(self, result, alignment=1, capacity=None):
        x, indices, weights, counts, handle, _ = result
        me, local = self.rank.index, self.case.local_experts
        rows = self.check_rows(x, capacity)
        expected_indices, expected_weights = oracle.localized(
            self.received(self.indices), self.received(self.weights), me, local
        )
        assert len(indices) == len(weights) == (capacity or rows)
        assert_identical(indices[:rows], expected_indices, "recv_topk_idx")
        assert_identical(weights[:rows], expected_weights, "recv_topk_weights")
        assert (indices[rows:] == -1).all()

        exact = sum(per_expert for _, per_expert, _ in self.layouts)[me * local : (me + 1) * local].tolist()
        assert counts == ([] if capacity else [(count + alignment - 1) // alignment * alignment for count in exact])

        prefix = torch.stack([per_rank for per_rank, _, _ in self.layouts]).cumsum(0).int()
        token_numbers = [torch.arange(len(m), dtype=torch.int32, device=m.device) for m in self.memberships]
        assert isinstance(handle, tuple) and len(handle) == 6
        assert_identical(handle[0], prefix, "handle[0]")
        assert_identical(handle[-4], prefix[:, me], "handle[-4]")
        assert_identical(handle[3][:rows], self.received(token_numbers), "handle[3]")
        assert_identical(handle[4], self.memberships[me], "handle[4]")

    def expert_outputs(self, columns, dtype, key, capacity=None):
        """Returns what this rank gives to combine, and a list of what each rank gives for this rank's tokens."""
        me = self.rank.index

        def part(source, target):
            return self.random(int(self.layouts[source][0][target]), columns, dtype, key, source, target)

        ours = torch.cat([part(source, me) for source in self.sources])
        surplus = ours.new_full(((capacity or len(ours)) - len(ours), columns), torch.nan)
        return torch.cat([ours, surplus]), [part(me, target) for target in self.sources]


class Combination:
    """The inputs of one combine, and its expected result."""

    def __init__(self, inputs, dtype=torch.bfloat16, hidden=None, weights=True, biases=0, capacity=None):
        me, hidden = inputs.rank.index, hidden or inputs.case.hidden
        membership, node_of = inputs.memberships[me], inputs.rank.node_of
        terms = [inputs.random(len(membership), hidden, dtype, 6, me, i) for i in range(biases)]
        x, parts = inputs.expert_outputs(hidden, dtype, 4, capacity)
        self.arguments = {"x": x, "bias": tuple(terms) if biases == 2 else next(iter(terms), None)}
        self.expected, self.expected_weights = oracle.combined(parts, membership, terms, node_of), None
        if weights:
            self.arguments["topk_weights"], parts = inputs.expert_outputs(inputs.case.topk, torch.float32, 5, capacity)
            self.expected_weights = oracle.combined(parts, membership, (), node_of)

    def check(self, result):
        x, weights, _ = result
        assert x.is_contiguous()
        assert_identical(x, self.expected, "combined_x")
        if self.expected_weights is None:
            assert weights is None
        else:
            assert_identical(weights, self.expected_weights, "combined weights")


def dispatch(buffer, inputs, **options):
    """Dispatches, checks the results, and returns the handle."""
    result = buffer.dispatch(**inputs.dispatch_arguments(), **options)
    buffer.check()
    inputs.check_dispatched(result, options.get("expert_alignment", 1), options.get("num_worst_tokens"))
    return result[4]


def combine(buffer, inputs, handle, config=None, **options):
    combination = Combination(inputs, **options)
    result = buffer.combine(**combination.arguments, handle=handle, config=config)
    buffer.check()
    combination.check(result)


def round_trip(rank, buffer, case=Case(), config=None, **combine_options):
    """Layout, dispatch, cached dispatch and combine, each checked in full."""
    inputs = Inputs(rank, case)
    per_rank, per_node, per_expert, membership, _ = buffer.get_dispatch_layout(
        inputs.indices[rank.index], inputs.experts
    )
    if any(rank.node_of or ()):
        assert_identical(per_node, oracle.node_membership(inputs.memberships[rank.index], rank.node_of).sum(0).int())
    else:
        assert per_node is None
    for actual, expected in zip((per_rank, per_expert, membership), inputs.layouts[rank.index], strict=True):
        assert_identical(actual, expected, "layout")

    handle = dispatch(buffer, inputs, config=config)
    x, *nothing, _ = buffer.dispatch(inputs.x, handle, config=config)
    assert nothing == [None] * 4
    inputs.check_rows(x)
    combine(buffer, inputs, handle, config, **combine_options)
