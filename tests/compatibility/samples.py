"""The objects that a release pickles, and their contents as JSON."""

import dataclasses

import torch

import deep_ep
from deep_ep.errors import SetupError
from deep_ep.nn import Dispatched, ExpertParallel

# Every product and sum of these numbers is exact in fp32, so results do not depend on the CPU or on torch's version.
X = torch.tensor([[1.0, 2.0, 0.0, -1.0], [3.0, -4.0, 1.0, 2.0], [0.5, 6.0, -2.0, 1.0]])
TOPK_IDX = torch.tensor([[1, 0], [1, -1], [0, 1]])
TOPK_WEIGHTS = torch.tensor([[0.75, 0.25], [1.0, 0.0], [0.5, 0.5]])


def make_layer(group):
    """For a group of one rank. Its parameters are random."""
    buffer = deep_ep.ElasticBuffer(group, backend="collective")
    return ExpertParallel([torch.nn.Linear(4, 4) for _ in range(2)], 2, buffer, num_sms=4)


@torch.no_grad()
def make_samples(group):
    """Returns the objects by name, and the output of the layer among them."""
    layer = make_layer(group)
    for index, parameter in enumerate(layer.parameters()):
        parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) + index)
    errors = (deep_ep.DeepEPError, deep_ep.ExpertIdError, deep_ep.MismatchError, deep_ep.NvshmemUnavailableError)
    samples = [
        deep_ep.Config(24, 8, 512, 16, 128),
        *(error("the message") for error in errors),
        deep_ep.PeerTimeoutError("the message", [1, 3]),
        SetupError("the reason", "the fix"),
        layer,
        layer.dispatcher.dispatch(X, TOPK_IDX, TOPK_WEIGHTS),
    ]
    return {type(sample).__name__: sample for sample in samples}, contents(layer(X, TOPK_IDX, TOPK_WEIGHTS))


def contents(value):
    """What a program can read from the value."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.tolist()}"
    if isinstance(value, deep_ep.Config):
        return dataclasses.asdict(value)
    if isinstance(value, Exception):
        return {"args": repr(value.args)} | {name: repr(each) for name, each in vars(value).items()}
    if isinstance(value, Dispatched):
        tensors = {name: contents(getattr(value, name)) for name in ("rows", "weights", "counts")}
        return tensors | {"handle": [contents(value.handle[0]), value.handle[1]]}
    return {
        "state_dict": {name: contents(tensor) for name, tensor in value.state_dict().items()},
        "dispatcher": {name: each for name, each in vars(value.dispatcher).items() if not name.startswith("_")},
        "output of the experts": contents(value.experts(X, torch.tensor([1, 2]))),
    }
