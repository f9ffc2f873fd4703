"""What each call must return, worked out in one process from all ranks' inputs. It shares no code with the package."""

import itertools

import torch


def layout(indices, experts, ranks):
    """Returns the tokens per rank, the tokens per expert, and the [tokens, ranks] matrix of where each token goes."""
    local = experts // ranks
    membership = torch.stack([((indices >= r * local) & (indices < (r + 1) * local)).any(1) for r in range(ranks)], 1)
    per_expert = torch.histc(indices.double(), experts, -0.5, experts - 0.5)
    return membership.sum(0).int(), per_expert.int(), membership


def received(per_source, memberships, rank):
    """Returns one tensor as `rank` receives it. The first two arguments have an item for each source rank."""
    return torch.cat([as_integers(field)[m[:, rank]] for field, m in zip(per_source, memberships, strict=True)]).view(
        per_source[0].dtype
    )


def localized(indices, weights, rank, local_experts):
    """Returns the top-k indices and weights as `rank` sees them: local expert numbers, and -1 and 0 for other ranks."""
    ours = (indices >= rank * local_experts) & (indices < (rank + 1) * local_experts)
    return torch.where(ours, indices % local_experts, -1), torch.where(ours, weights, 0)


def node_membership(membership, node_of):
    return torch.stack([membership[:, [n == node for n in node_of]].any(1) for node in range(max(node_of) + 1)], 1)


def combined(per_rank, membership, biases=(), node_of=None):
    """Returns combine's sum. `per_rank[r]` has rank r's rows for the tokens that it got from this rank.

    With `node_of`, each node's rows are summed and rounded first.
    """
    if node_of is not None:
        on_node, per_node = node_membership(membership, node_of), []
        for node in range(on_node.size(1)):
            ranks = [rank for rank in range(len(node_of)) if node_of[rank] == node]
            per_node.append(combined([per_rank[rank] for rank in ranks], membership[:, ranks])[on_node[:, node]])
        return combined(per_node, on_node, biases)

    total = torch.zeros(len(membership), per_rank[0].size(1), device=membership.device)
    for bias in biases:
        total = total + bias.float()
    for rank, rows in enumerate(per_rank):
        total[membership[:, rank]] += rows.float()
    return total.to(per_rank[0].dtype)


def to_e4m3(values):
    """Rounds to the nearest FP8 E4M3 value, found in a table. Ties go to the even code."""
    table = [(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
    midpoints = torch.tensor([(a + b) / 2 for a, b in itertools.pairwise(table)], device=values.device)
    low, high = (torch.bucketize(values.abs(), midpoints, right=right) for right in (False, True))
    codes = torch.where(low % 2 == 0, low, high) + 128 * values.signbit()
    return torch.where(values.isnan(), 127, codes).to(torch.uint8).view(torch.float8_e4m3fn)


def quantized(x, round_scale=False, use_ue8m0=False):
    """Returns FP8 rows and their scales. Each step is exact in fp64, or close enough to round to the same fp32."""
    groups = x.double().view(len(x), x.size(1) // 128, 128)
    largest = torch.where(groups.isnan(), 0, groups.abs()).amax(2).clamp_min(1e-4).float().double()
    scales = (largest * torch.tensor(1 / 448, dtype=torch.float32).item()).float()
    factors = (torch.full_like(largest, 448) / largest).float()
    if round_scale:
        mantissas, exponents = torch.frexp(scales)
        powers = exponents.long() - (mantissas == 0.5).long()
        table = torch.tensor([2.0**power for power in range(-126, 127)], device=x.device)
        scales, factors = table[126 + powers], table[126 - powers]
        if use_ue8m0:
            scales = sum((powers[:, byte::4] + 127) << 8 * byte for byte in range(4)).int()
    return to_e4m3((groups * factors.double()[..., None]).float().view(x.shape)), scales


def weighted_sum(term_of, indices, weights):
    """Returns a low-latency combine's sum. `term_of(experts)` gives each token's row from the expert named for it."""
    total = 0
    for experts, weight in zip(indices.t(), weights.t(), strict=True):
        term = term_of(experts)
        total = total + torch.where(experts[:, None] >= 0, term.float() * weight[:, None], 0)
    return total.to(term.dtype)


def as_integers(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def assert_identical(actual, expected, what="result"):
    """Asserts that two tensors have the same dtype, shape and bits."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{what} is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
    )
    wrong = as_integers(actual) != as_integers(expected.to(actual.device))
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what} differs in {int(wrong.sum())} of {wrong.numel()} elements; at {first} it is "
            f"{actual[first].item()}, not {expected[first].item()}"
        )


def expanded_order(indices, expert):
    """The (token, column) pairs that make an expert's rows. `indices` has the received tokens, in their order."""
    return (indices == expert).nonzero(as_tuple=True)


def combined_columns(terms, owners, ranks, biases=(), node_of=None, rounds_ranks=True, dtype=None):
    """Returns an expanded combine's sum, added up by rank and then by column.

    `terms[t, k]` comes from rank `owners[t, k]`, and is left out if that is negative. With `rounds_ranks`, each rank's
    terms are summed and rounded first. Sums are rounded to `dtype`, which is that of the terms by default.
    """
    dtype = dtype or terms.dtype

    def add_columns(rank, start):
        for column in range(owners.size(1)):
            start = start + torch.where(owners[:, column, None] == rank, terms[:, column].float(), 0)
        return start

    def add_up(ranks, start):
        for rank in ranks:
            start = start + add_columns(rank, zero).to(dtype).float() if rounds_ranks else add_columns(rank, start)
        return start

    total = zero = torch.zeros(len(terms), terms.size(2), device=terms.device)
    for bias in biases:
        total = total + bias.float()
    if node_of is None:
        return add_up(range(ranks), total).to(dtype)
    for node in range(max(node_of) + 1):
        total = total + add_up([r for r in range(ranks) if node_of[r] == node], zero).to(dtype).float()
    return total.to(dtype)
