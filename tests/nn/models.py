"""A small MoE network, spread over ranks or whole in one process, and the comparison of the two."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import deep_ep

HIDDEN, EXPERTS, TOPK = 8, 4, 2
each_kind = ("list", "grouped")
needs_fsdp_on_the_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this fully_shard does not run on the CPU"
)


def weight(seed, rows=HIDDEN):
    return torch.randn(rows, HIDDEN, generator=torch.Generator().manual_seed(seed), device="cpu") / 2


def linear(seed, outputs=HIDDEN):
    module = nn.Linear(HIDDEN, outputs, bias=False)
    module.weight.detach().copy_(weight(seed, outputs))
    return module


class Grouped(nn.Module):
    def __init__(self, numbers):
        super().__init__()
        self.weight = nn.Parameter(torch.stack([weight(number) for number in numbers]))

    def forward(self, rows, counts):
        return torch.cat([part @ each.T for part, each in zip(rows.split(counts.tolist()), self.weight, strict=True)])


def numbers_on(group):
    share = EXPERTS // group.size()
    return range(group.rank() * share, (group.rank() + 1) * share)


def make_layer(rank, kind="list", group=None, **options):
    group = group or rank.group
    numbers = numbers_on(group.group if isinstance(group, deep_ep.ElasticBuffer) else group)
    experts = Grouped(numbers) if kind == "grouped" else [linear(number) for number in numbers]
    return deep_ep.nn.ExpertParallel(experts, EXPERTS, group, backend=rank.backend, **options).to(rank.device)


class AllExperts(Grouped):
    """What the layer should compute, in one process."""

    def __init__(self):
        super().__init__(range(EXPERTS))

    def forward(self, x, indices, weights):
        return sum(((indices == e) * weights).sum(1, keepdim=True) * (x @ self.weight[e].T) for e in range(EXPERTS))


class Network(nn.Module):
    def __init__(self, moe):
        super().__init__()
        self.router, self.moe, self.head = linear(100, EXPERTS), moe, linear(101)

    def forward(self, x):
        scores, indices = self.router(x).topk(TOPK)
        return self.head(x + self.moe(x, indices, scores.softmax(-1)))


def make_network(rank, *arguments, **options):
    return Network(make_layer(rank, *arguments, **options)).to(rank.device)


def whole_network(rank):
    return Network(AllExperts()).to(rank.device)


def batch(rank, source, tokens=6):
    return weight(200 + source, tokens).to(rank.device)


def routed_batch(rank, source, tokens=6):
    scores, indices = weight(300 + source, tokens)[:, :EXPERTS].to(rank.device).topk(TOPK)
    return batch(rank, source, tokens), indices, scores.softmax(-1)


def mean_loss(network, rank, sources):
    return sum(network(batch(rank, source)).square().mean() for source in sources) / len(sources)


def make_optimizer(network):
    return torch.optim.AdamW(network.parameters(), lr=0.05, eps=1e-3)


def train(rank, network, optimizer):
    """Takes a step on four batches, which the ranks share out unless the network is whole."""
    spread = not isinstance(network.moe, AllExperts)
    sources = range(rank.index, 4, rank.size) if spread else range(4)
    (mean_loss(network, rank, sources) * len(sources) / 4).backward()
    for dense in (network.router, network.head) if spread else ():
        dist.all_reduce(dense.weight.grad, group=rank.gloo_group)
    optimizer.step()
    optimizer.zero_grad()


def state_of(network, optimizer, options=None):
    return dict(zip(("model", "optimizer"), get_state_dict(network, optimizer, options=options), strict=True))


def trained_for_a_step(rank, kind):
    network = whole_network(rank) if kind == "whole" else make_network(rank, kind)
    train(rank, network, optimizer := make_optimizer(network))
    return network, optimizer, state_of(network, optimizer)


def full(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def expert_weights(layer, of=lambda parameter: parameter):
    return torch.cat([full(of(each)).detach().view(-1, HIDDEN, HIDDEN) for each in layer.parameters()])


def assert_alike(network, whole, group, of=lambda parameter: parameter):
    """Compares the parameters, or something `of` each, with those of the network in one process."""
    actual = [expert_weights(network.moe, of), full(of(network.router.weight)), full(of(network.head.weight))]
    expected = [of(whole.moe.weight)[list(numbers_on(group))], of(whole.router.weight), of(whole.head.weight)]
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def gradient(parameter):
    return parameter.grad


def assert_works(rank, layer):
    inputs = routed_batch(rank, rank.index)
    torch.testing.assert_close(layer(*inputs), AllExperts().to(rank.device)(*inputs), rtol=2e-5, atol=2e-5)


def assert_intact(rank, layer):
    assert torch.equal(expert_weights(layer).cpu(), Grouped(numbers_on(rank.group)).weight)
