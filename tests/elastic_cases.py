"""ElasticBuffer's calls on seeded inputs, checked against the oracle."""

import functools

import torch

import deep_ep
from tests import oracle
from tests.cases import Case, Combination, Inputs
from tests.oracle import assert_identical
from tests.pool import MIB, PEER_TIMEOUT


def make_buffer(rank, num_bytes=8 * MIB, **options):
    return deep_ep.ElasticBuffer(rank.group, num_bytes, **{"backend": rank.backend, "timeout": PEER_TIMEOUT, **options})


class Batch(Inputs):
    """Inputs and checks for an ElasticBuffer. `options` are the dispatch's arguments that shape its results."""

    def __init__(self, rank, case=None, spare=0, **options):
        super().__init__(rank, case := case or Case())
        self.most_tokens = options.pop("num_max_tokens_per_rank", max(map(self.tokens_of, self.sources)) + spare)
        self.options, self.me, self.local = options, rank.index, case.local_experts
        self.expand, self.alignment = options.get("do_expand", False), options.get("expert_alignment", 1)
        self.waits = options.get("do_cpu_sync", True)

    def _indices_of(self, source):
        """Replaces repeated experts by -1, so that no token names an expert twice."""
        indices = super()._indices_of(source)
        return indices.masked_fill((indices[:, :, None] == indices[:, None]).tril(-1).any(2), -1)

    def dispatch_arguments(self):
        sizes = {"num_experts": self.experts, "num_max_tokens_per_rank": self.most_tokens}
        return {
            "x": self.x,
            "topk_idx": self.indices[self.me],
            "topk_weights": self.weights[self.me],
            **sizes,
            **self.options,
        }

    @functools.cached_property
    def local_indices(self):
        return oracle.localized(self.received(self.indices), self.received(self.weights), self.me, self.local)[0]

    @functools.cached_property
    def expansion(self):
        """Returns the expanded layout as three tensors.

        The first has the output row of each received (token, column), or -1. The second has each expert's first row,
        followed by the total. The third has each expert's number of rows.
        """
        rows, starts, counts = torch.full_like(self.local_indices, -1, dtype=torch.int64), [0], []
        for expert in range(self.local):
            tokens, columns = oracle.expanded_order(self.local_indices, expert)
            rows[tokens, columns] = starts[-1] + torch.arange(len(tokens), device=rows.device)
            counts.append(len(tokens))
            starts.append(starts[-1] + -(-len(tokens) // self.alignment) * self.alignment)
        return rows, torch.tensor(starts, dtype=torch.int32), torch.tensor(counts, dtype=torch.int32)

    def size(self, expanded):
        """Returns how many rows the outputs should have: the worst case, if the host does not wait for counts."""
        if self.waits:
            return int(self.expansion[1][-1]) if expanded else len(self.local_indices)
        tokens = self.rank.size * self.most_tokens
        worst = tokens * min(self.case.topk, self.local) + (self.alignment - 1) * self.local
        return -(-worst // self.alignment) * self.alignment if expanded else tokens

    def check_payload(self, x, weights, options):
        expanded, (rows, starts, _) = options.get("do_expand", False), self.expansion
        tokens, columns = (rows >= 0).nonzero(as_tuple=True)
        assert isinstance(x, tuple) == bool(self.case.scale_columns)
        fields = list(zip(x, (self.rows, self.scales), strict=True)) if isinstance(x, tuple) else [(x, self.rows)]
        for actual, sent in fields + ([] if weights is None else [(weights, self.weights)]):
            by_column = actual is not weights and sent is not self.rows and options.get("use_tma_aligned_col_major_sf")
            assert len(actual) == self.size(expanded)
            assert not len(actual) or (
                actual.stride() == (1, -(-len(actual) // 4) * 4) if by_column else actual.is_contiguous()
            )
            expected, actual = oracle.as_integers(self.received(sent)), oracle.as_integers(actual)
            if not expanded:
                assert_identical(actual[: len(expected)], expected)
                continue
            assert_identical(
                actual[rows[tokens, columns]], expected[tokens, columns] if sent is self.weights else expected[tokens]
            )
            if options.get("do_zero_padding"):
                assert not actual[: starts[-1]].index_fill(0, rows[tokens, columns], 0).any()

    def check_indices(self, indices):
        if self.expand:
            assert indices is None
        else:
            received = len(self.local_indices)
            assert_identical(indices[:received], self.local_indices, "recv_topk_idx")
            assert len(indices) == self.size(False) and (indices[received:] == -1).all()

    def check_dispatched(self, result):
        x, indices, weights, handle, _ = result
        (rows, starts, counts), received = self.expansion, len(self.local_indices)
        self.check_payload(x, weights, self.options)
        self.check_indices(indices)

        per_source = torch.stack([membership[:, self.me].sum() for membership in self.memberships])
        assert_identical(handle.psum_num_recv_tokens_per_scaleup_rank, per_source.cumsum(0).int())
        assert_identical(handle.psum_num_recv_tokens_per_expert, starts[:-1] + counts if self.expand else starts[1:])
        assert_identical(handle.num_unaligned_recv_tokens_per_expert, counts)
        assert handle.num_recv_tokens_per_expert_list == (starts.diff().tolist() if self.waits else [])
        assert (handle.num_recv_tokens, handle.num_expanded_tokens) == (self.size(False), self.size(True))
        sizes = (handle.do_expand, handle.num_experts, handle.expert_alignment, handle.num_max_tokens_per_rank)
        assert sizes == (self.expand, self.experts, self.alignment, self.most_tokens)
        assert_identical(handle.topk_idx, self.indices[self.me])

        numbers = [torch.arange(len(each), device=each.device) for each in self.memberships]
        sources = self.received([torch.full_like(each, source) for source, each in enumerate(numbers)])
        first_column = ((self.local_indices >= 0).cumsum(1) == 0).sum(1)
        leading = sources * self.most_tokens + self.received(numbers), sources * self.case.topk + first_column
        expected = torch.column_stack((*leading, rows if self.expand else torch.full_like(rows, -1))).int()
        assert_identical(handle.recv_src_metadata[:received], expected, "recv_src_metadata")
        assert len(handle.recv_src_metadata) == self.size(False) and (handle.recv_src_metadata[received:] == -1).all()

    def terms(self, dtype):
        """Returns, for each source, what the experts give to an expanded combine, as `[tokens, top-k, hidden]`."""
        hidden, topk = self.case.hidden, self.case.topk
        return [self.random(self.tokens_of(s) * topk, hidden, dtype, 7, s).view(-1, topk, hidden) for s in self.sources]

    def combination(self, dtype=torch.bfloat16, biases=0, rounds_ranks=True):
        """Returns the arguments of a combine except for its handle, and the expected sum."""
        if not self.expand:
            compact = Combination(self, dtype, weights=False, biases=biases, capacity=self.size(False))
            return compact.arguments, compact.expected
        hidden, rows, terms = self.case.hidden, self.expansion[0], self.terms(dtype)
        x = terms[0].new_full((self.size(True), hidden), torch.nan)
        x[rows[rows >= 0]] = self.received(terms)[rows >= 0]
        bias = [self.random(self.tokens_of(self.me), hidden, dtype, 8, self.me, i) for i in range(biases)]
        owners = self.indices[self.me].div(self.local, rounding_mode="floor")
        expected = oracle.combined_columns(
            terms[self.me], owners, self.rank.size, bias, self.rank.node_of, rounds_ranks
        )
        return {"x": x, "bias": tuple(bias) if biases == 2 else next(iter(bias), None)}, expected

    def check_weights_returned(self, weights):
        assert torch.equal(weights, torch.where(self.indices[self.me] >= 0, self.weights[self.me], 0))

    def dispatch(self, buffer, **options):
        result = buffer.dispatch(**self.dispatch_arguments(), **options)
        buffer.check()
        self.check_dispatched(result)
        return result

    def run(self, buffer, num_sms=0, **combine_options):
        """Makes a dispatch, a cached dispatch and a combine, and checks each."""
        _, _, weights, handle, _ = self.dispatch(buffer, num_sms=num_sms)
        layout = {name: value for name, value in self.options.items() if name.startswith(("do_e", "do_z", "use"))}
        x, indices, again, same, _ = buffer.dispatch(self.x, None, self.weights[self.me], handle=handle, **layout)
        assert same is handle
        self.check_indices(indices)
        self.check_payload(x, again, layout)

        arguments, expected = self.combination(**combine_options, rounds_ranks=buffer.allow_multiple_reduction)
        x, weights, _ = buffer.combine(**arguments, handle=handle, topk_weights=weights, num_sms=num_sms)
        buffer.check()
        assert_identical(x, expected, "combined_x")
        self.check_weights_returned(weights)


def reduce_in_place(batch, handle):
    """Edits a handle as LightLLM does, so that each received token has one row, named in its first top-k column.

    Returns the `x` to combine, and the expected sum.
    """
    compact = Combination(batch, weights=False, capacity=batch.size(False))
    received = len(batch.local_indices)
    handle.recv_src_metadata[:, 2:] = -1
    handle.recv_src_metadata[:received, 2] = torch.arange(received, device=batch.rank.device)
    return compact.arguments["x"], compact.expected
