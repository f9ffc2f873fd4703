"""What a layer with spare slots refuses, and what its errors say."""

import functools
import types

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from deep_ep import DeepEPError, MismatchError
from deep_ep.nn import ExpertParallel
from tests.nn import balanced
from tests.nn.balanced import EXPERTS, HIDDEN, batch, make_layer, whole_weights
from tests.pool import on_ranks

pytestmark = pytest.mark.platforms("collective_cpu", "native")


def with_attributes(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def assert_works(rank, layer, weights):
    inputs = batch(rank, rank.index)
    balanced.assert_close(layer(*inputs), balanced.in_one_process(weights, *inputs))


@on_ranks(2)
def test_experts_that_cannot_be_copied(rank):
    def linears(last=None):
        return [*(nn.Linear(HIDDEN, HIDDEN) for _ in range(3)), last or nn.Linear(HIDDEN, HIDDEN)]

    def each_with(scaling_of):
        return [with_attributes(each, scaling=scaling_of(number)) for number, each in enumerate(linears())]

    def stacked():
        return balanced.Stacked(*(each[:4] for each in whole_weights("cpu")))

    for message, experts in {
        "they are a function, whose weights the layer cannot find": lambda rows, counts: rows,
        r"weight has shape \[8, 8\] on this rank.*the 4 local experts as its first": nn.Linear(HIDDEN, HIDDEN),
        "out_features is 8 in the first local expert, and 4 in local expert 3": linears(nn.Linear(HIDDEN, 4)),
        r"bias is torch.float32 \[8\] in the first local expert, and absent": linears(nn.Linear(8, 8, bias=False)),
        "scale is a tensor that the module does not hold": with_attributes(stacked(), scale=torch.ones(4)),
        r"scales\[0\] is a tensor": with_attributes(stacked(), scales=[torch.ones(4)]),
        r"scaling\['default'\] is 0 in": each_with(lambda number: {"default": number}),
        r"scaling.factor is 0 in": each_with(lambda number: types.SimpleNamespace(factor=number)),
        r"scaling.keywords\['other'\] is 0 in": each_with(lambda number: functools.partial(torch.mul, other=number)),
        "training is True in the first local expert, and False": linears(nn.Linear(HIDDEN, HIDDEN).eval()),
        "weight has no shape yet": [nn.LazyLinear(HIDDEN) for _ in range(4)],
        "they are TorchScript": list(map(torch.jit.script, linears())),
        "gate_up is torch.float64": stacked().double(),
        "Make torch.compile the outermost": checkpoint_wrapper(torch.compile(stacked())),
    }.items():
        with pytest.raises(ValueError, match=f"spare_slots is set, but the experts cannot be copied.*{message}"):
            ExpertParallel(experts, EXPERTS, rank.group, backend=rank.backend, spare_slots=2)


@on_ranks(1)
def test_wrappers_in_the_wrong_place(rank):
    wrap = functools.partial(DistributedDataParallel, process_group=rank.group)
    with pytest.raises(ValueError, match=r"DDP or FSDP wraps them.*Wrap the whole layer instead"):
        make_layer(rank, "stacked", whole_weights(rank.device), wrap=wrap)
    layer = make_layer(rank, "list", whole_weights(rank.device))
    layer.experts = checkpoint_wrapper(layer.experts)
    with pytest.raises(ValueError, match="their list is inside a wrapper"):
        layer(*batch(rank, 0))


@on_ranks(2)
def test_bad_options_and_arguments_leave_the_layer_usable(rank):
    weights = whole_weights(rank.device)
    for message, options in {
        "spare_slots is -1": {"spare_slots": -1},
        "spare_slots is True; it must be an integer": {"spare_slots": True},
        "spare_slots is 1000000": {"spare_slots": 10**6},
        "min_rows is 0": {"min_rows": 0},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            make_layer(rank, "list", weights, **options)

    layer, (x, indices, scores) = make_layer(rank, "list", weights), batch(rank, rank.index)
    if rank.index == 0:
        for message, arguments in {
            "topk_idx has dtype": (x, scores, scores),
            "topk_weights has shape": (x, indices, scores[:, :1]),
            "rows must be a multiple of": (x[:, :3], indices, scores),
        }.items():
            with pytest.raises((TypeError, ValueError), match=message):
                layer(*arguments)
    assert_works(rank, layer, weights)


@pytest.mark.parametrize("ids", [(0, EXPERTS), (0, -2), (0, 0)])
@on_ranks(2)
def test_a_bad_expert_id_gives_the_error_that_it_gives_without_slots(rank, ids):
    (x, indices, scores), errors = batch(rank, rank.index), []
    if rank.index == 1:
        indices[-1] = indices.new_tensor(ids)
    for slots in (0, 2):
        buffer = balanced.new_buffer(rank)
        with pytest.raises((ValueError, DeepEPError), match="expert") as error:
            make_layer(rank, "list", whole_weights(rank.device), buffer, spare_slots=slots)(x, indices, scores)
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


@on_ranks(2)
def test_ranks_that_disagree(rank):
    layer = make_layer(rank, "stacked", weights := whole_weights(rank.device))
    for message, owner, name, values in [
        ("spare_slots is 2 on rank 0 and 3 on rank 1", layer, "spare_slots", (2, 3)),
        ("min_rows is 1 on rank 0 and None on rank 1", layer, "min_rows", (1, None)),
        ("the experts of ranks 0 and 1 are not alike", layer.experts, "limit", (7.0, 8.0)),
    ]:
        setattr(owner, name, values[rank.index])
        with pytest.raises(MismatchError, match=message):
            layer(*batch(rank, rank.index))
        setattr(owner, name, values[0])
    assert_works(rank, layer, weights)


@on_ranks(2)
def test_slots_on_only_one_rank(rank):
    layer = make_layer(rank, "list", whole_weights(rank.device), balanced.new_buffer(rank), spare_slots=rank.index)
    with pytest.raises(
        MismatchError, match=r"expert counts.*; max_rows, spare_slots .* must be set on all ranks or none"
    ):
        layer(*batch(rank, rank.index))


@on_ranks(2)
def test_a_reentrant_checkpoint_inside_the_layer(rank):
    wrap = functools.partial(checkpoint_wrapper, checkpoint_fn=checkpoint, use_reentrant=True)
    layer = make_layer(rank, "list", whole_weights(rank.device), buffer := balanced.new_buffer(rank, timeout=2), wrap)
    loss = layer(*batch(rank, rank.index)).sum()
    with pytest.raises(DeepEPError, match="use_reentrant=True" if rank.index == 1 else "rank 1"):
        loss.backward()
        buffer.check()  # On the kernels, rank 0's backward pass does not wait on the host.
    rank.barrier()


@on_ranks(2)
def test_cached_parametrizations(rank):
    wrap = functools.partial(nn.utils.parametrizations.weight_norm, name="down")
    layer = make_layer(rank, "list", weights := whole_weights(rank.device), wrap=wrap)
    with nn.utils.parametrize.cached(), pytest.raises(ValueError, match=r"under parametrize\.cached"):
        layer(*batch(rank, rank.index))
    assert_works(rank, layer, weights)


class WithFixedNumber(balanced.Stacked):
    def forward(self, rows, counts):
        return super().forward(rows, counts[[0, 1, 2, 3]])


@on_ranks(2)
def test_a_module_that_knows_its_number_of_experts(rank):
    buffer, weights = balanced.new_buffer(rank, timeout=2), whole_weights(rank.device)
    layer = make_layer(rank, "stacked", weights, buffer, lambda each: WithFixedNumber(each.gate_up, each.down))
    with pytest.raises(DeepEPError, match="must take their number from `counts`" if rank.index == 1 else "rank 1"):
        layer(*batch(rank, rank.index))
        buffer.check()  # The kernels' combine fails after the layer has returned.
    balanced.assert_close(list(layer.parameters()), [balanced.own_part(each, rank.group) for each in weights], 0)
    rank.barrier()


class InPlace(balanced.Expert):
    def forward(self, rows):
        return super().forward(rows).sigmoid().add_(1)


@on_ranks(2)
def test_a_copy_that_overwrites_what_autograd_has_saved(rank):
    buffer = balanced.new_buffer(rank, timeout=2)
    layer = make_layer(rank, "list", whole_weights(rank.device), buffer, lambda each: InPlace(each.gate_up, each.down))
    loss = layer(*batch(rank, rank.index)).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    rank.barrier()
