"""What each call must return, worked out in one process from all ranks' inputs. It shares no code with the package."""

import torch


def layout(indices, experts, ranks):
    """Tokens per rank, per expert, and the membership matrix."""
    local = experts // ranks
    membership = torch.stack([((indices >= r * local) & (indices < (r + 1) * local)).any(1) for r in range(ranks)], 1)
    per_expert = torch.histc(indices.double(), experts, -0.5, experts - 0.5)
    return membership.sum(0).int(), per_expert.int(), membership


def received(per_source, memberships, rank):
    """One field as `rank` receives it. The arguments have an item for each source rank."""
    return torch.cat([as_integers(field)[m[:, rank]] for field, m in zip(per_source, memberships, strict=True)]).view(
        per_source[0].dtype
    )


def localized(indices, weights, rank, local_experts):
    ours = (indices >= rank * local_experts) & (indices < (rank + 1) * local_experts)
    return torch.where(ours, indices % local_experts, -1), torch.where(ours, weights, 0)


def combined(per_rank, membership, biases=()):
    """`per_rank[r]` has rank r's rows for the tokens that it got from us."""
    total = torch.zeros(len(membership), per_rank[0].size(1), device=membership.device)
    for bias in biases:
        total = total + bias.float()
    for rank, rows in enumerate(per_rank):
        total[membership[:, rank]] += rows.float()
    return total.to(per_rank[0].dtype)


def as_integers(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def assert_identical(actual, expected, what="result"):
    """Every bit of every element."""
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
