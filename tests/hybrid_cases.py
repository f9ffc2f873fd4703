"""Batches for `HybridEPBuffer`, and what its calls must return, worked out pair by pair."""

import torch

from tests.oracle import assert_identical


class HybridBatch:
    """Every rank makes the inputs of all ranks. Values are small integers, so that each order gives the same sum."""

    def __init__(self, rank, tokens=(23, 0, 37), local=4, density=0.3, multiple=1, capacity=None, hidden=24, seed=0):
        self.rank, self.local, self.experts, self.multiple = rank, local, local * rank.size, multiple
        self._generator, self.is_blocking = torch.Generator().manual_seed(seed), capacity is None
        counts, me = [tokens[source % len(tokens)] for source in range(rank.size)], rank.index
        self.maps = [torch.rand(count, self.experts, generator=self._generator) < density for count in counts]
        self.xs = [self._integers(count, hidden).bfloat16() for count in counts]
        self.all_probs = [self._integers(count, self.experts) / 7 for count in counts]
        self.x, self.map, self.probs = self.xs[me], self.maps[me].to(rank.device), self.all_probs[me]

        capacities = capacity if isinstance(capacity, list) else [capacity] * rank.size
        whole = [self._rows_of(each) for each in range(rank.size)]
        self.capacity, self.overflows = capacities[me], not self.is_blocking and len(whole[me]) > capacities[me]
        self.rows = [rows[:most] for rows, most in zip(whole, capacities, strict=True)]
        self.length = len(whole[me]) if self.is_blocking else self.capacity

        self._results = [self._integers(len(rows), hidden).bfloat16() for rows in self.rows]
        self._result_probs = [self._integers(len(rows), 1)[:, 0] / 3 for rows in self.rows]
        self.results, self.result_probs = map(self._with_nan_where_unused, (self._results[me], self._result_probs[me]))

    @property
    def indices(self):
        """The map as int16 indices, in shuffled columns with -1 between them."""
        ids = torch.where(self.map, torch.arange(self.experts, device=self.map.device), -1)
        return ids[:, torch.randperm(self.experts, generator=self._generator)].short()

    def options(self):
        sizes = {"pad_multiple": self.multiple, "num_of_experts_per_rank": self.local}
        return sizes | {"non_blocking": not self.is_blocking, "num_permuted_tokens": self.capacity}

    def check_rows(self, rows, per_source):
        like = per_source[0]
        expected = torch.zeros(len(self.rows[self.rank.index]), like.size(1) * like.itemsize, dtype=torch.uint8)
        for row, (_, source, token) in enumerate(self.rows[self.rank.index]):
            if source is not None:
                expected[row] = per_source[source][token].view(torch.uint8)
        assert (len(rows), rows.dtype, rows.is_contiguous()) == (self.length, like.dtype, True)
        assert_identical(rows[: len(expected)].view(torch.uint8).cpu(), expected)

    def check_dispatch(self, rows, probs, scales, counts, handle):
        own = self.rows[self.rank.index]
        self.check_rows(rows, self.xs)
        expected = [0 if source is None else float(self.all_probs[source][token, e]) for e, source, token in own]
        assert (probs.shape, probs[: len(own)].tolist(), scales) == ((self.length,), expected, None)
        assert counts.tolist() == [sum(e % self.local == each for e, *_ in own) for each in range(self.local)]
        assert counts.dtype == torch.int64 and counts.device == (
            torch.device("cpu") if self.is_blocking else rows.device
        )
        assert isinstance(handle, tuple)
        assert_identical(handle[-1], torch.tensor([self.overflows], dtype=torch.int32, device=rows.device))

    def check_combine(self, y, probs):
        expected, expected_probs = torch.zeros_like(self.x), torch.zeros_like(self.probs)
        for rows, results, result_probs in zip(self.rows, self._results, self._result_probs, strict=True):
            for (expert, source, token), result, prob in zip(rows, results, result_probs, strict=True):
                if source == self.rank.index:
                    expected[token] += result
                    expected_probs[token, expert] = prob
        assert_identical(y, expected)
        assert_identical(probs, expected_probs)

    def _integers(self, *shape):
        return torch.randint(-2, 3, shape, generator=self._generator).float().to(self.rank.device)

    def _rows_of(self, rank):
        """Each row's expert, source and token. The last two are None in padding."""
        rows = []
        for expert in range(rank * self.local, (rank + 1) * self.local):
            for source, routed in enumerate(self.maps):
                rows += [(expert, source, token) for token, is_set in enumerate(routed[:, expert].tolist()) if is_set]
            rows += [(expert, None, None)] * (-len(rows) % self.multiple)
        return rows

    def _with_nan_where_unused(self, values):
        result = values.new_full((self.length, *values.shape[1:]), torch.nan)
        used = [row for row, (_, source, _) in enumerate(self.rows[self.rank.index]) if source is not None]
        result[used] = values[used]
        return result
