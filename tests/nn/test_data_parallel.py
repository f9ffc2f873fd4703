"""Beside DDP and FSDP, gradients and their norm are those of one process, or the wrapper is refused."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import deep_ep
from deep_ep import DeepEPError
from tests.nn import models
from tests.nn.models import assert_alike, assert_intact, gradient, make_network, mean_loss
from tests.pool import PLATFORMS, Pool, on_ranks

pytestmark = pytest.mark.platforms("collective_cpu", "native")
on_the_cpu = pytest.mark.platforms("collective_cpu")  # gloo cannot run FSDP's collectives on a GPU.
each_kind = pytest.mark.parametrize("kind", models.each_kind)
needs_ignored_params = pytest.mark.skipif(torch.__version__ < "2.7", reason="fully_shard has no ignored_params")


def mesh_of(rank):
    return DeviceMesh.from_group(rank.group, rank.device.type)


def check_gradients_and_clipping(rank, network, wrapped, group=None):
    group, whole = group or rank.group, models.whole_network(rank)
    mean_loss(wrapped, rank, [rank.index]).backward()
    mean_loss(whole, rank, range(rank.size)).backward()
    assert_alike(network, whole, group, gradient)
    for order in (2, 1, math.inf):
        limit = torch.cat([each.grad.flatten() for each in whole.parameters()]).norm(order).item() / 2
        expected = torch.nn.utils.clip_grad_norm_(whole.parameters(), limit, order)
        torch.testing.assert_close(deep_ep.nn.clip_grad_norm_(wrapped, limit, order), expected)
        assert_alike(network, whole, group, gradient)


@each_kind
@on_ranks(2)
def test_ddp_is_refused_before_it_overwrites_anything(rank, kind):
    network = make_network(rank, kind, average_gradients=True)
    for model in (network, network.moe, network.moe.experts, copy.deepcopy(network)):
        with pytest.raises(DeepEPError, match=f"DDP .* rank {1 - rank.index}.*exclude_experts_from_ddp"):
            DistributedDataParallel(model, process_group=rank.group)
    assert_intact(rank, network.moe)
    deep_ep.nn.exclude_experts_from_ddp(network)
    check_gradients_and_clipping(rank, network, DistributedDataParallel(network, process_group=rank.group))


@each_kind
@on_ranks(2)
def test_ddp_still_ignores_experts_by_their_local_names_and_spares_their_buffers(rank, kind):
    network, whole = make_network(rank, kind), models.whole_network(rank)
    owner = network.moe.experts[0] if kind == "list" else list(network.moe.modules())[-1]
    owner.register_buffer("seen", torch.tensor(rank.index, device=rank.device))
    names = ["0.weight", "1.weight"] if kind == "list" else ["weight"]
    network._ddp_params_and_buffers_to_ignore = [f"moe.experts.{name}" for name in names]
    wrapped = DistributedDataParallel(network, process_group=rank.group)
    mean_loss(wrapped, rank, [rank.index]).backward()
    mean_loss(whole, rank, range(2)).backward()
    whole.moe.weight.grad *= 2  # Without average_gradients, the experts get the sum.
    assert_alike(network, whole, rank.group, gradient)
    assert owner.seen == rank.index


@on_ranks(2)
def test_ddp_that_is_older_than_the_layer_is_refused(rank):
    options = {"num_experts": 2, "group": rank.group, "backend": rank.backend}
    expert = models.linear(rank.index).to(rank.device)
    with pytest.raises(DeepEPError, match="DDP"):
        deep_ep.nn.ExpertParallel([DistributedDataParallel(expert, process_group=rank.group)], **options)

    model = torch.nn.Sequential(expert)
    wrapped = DistributedDataParallel(model, process_group=rank.group)
    layer = deep_ep.nn.ExpertParallel([expert], **options)
    x, indices, weights = models.routed_batch(rank, 0)
    model.forward = lambda: layer(x, indices[:, :1] % 2, weights[:, :1])
    for call in (wrapped, layer.state_dict):
        with pytest.raises(DeepEPError, match="DDP"):
            call()


@each_kind
@on_ranks(2)
def test_replicate(rank, kind):
    network = replicate(make_network(rank, kind), process_group=rank.group)
    with pytest.raises(DeepEPError, match="ignored_modules"):
        mean_loss(network, rank, [rank.index])
    assert_intact(rank, network.moe)
    network = make_network(rank, kind, average_gradients=True)
    check_gradients_and_clipping(rank, network, replicate(network, [network.moe], process_group=rank.group))


def assert_unusable(rank, layer, wrapper):
    for call in (layer.state_dict, lambda: layer(*models.routed_batch(rank, 0))):
        with pytest.raises(DeepEPError, match=f"{wrapper} .* would mix them"):
            call()


@on_the_cpu
@each_kind
@on_ranks(2)
def test_fully_shard_is_refused(rank, kind):
    network = make_network(rank, kind)
    with pytest.raises(DeepEPError, match="ignored_params"):
        fully_shard(network, mesh=mesh_of(rank))
    assert_unusable(rank, network.moe, "FSDP2")

    models.assert_works(rank, layer := models.make_layer(rank, kind))
    fully_shard(list(layer.modules())[-1], mesh=mesh_of(rank))  # The layer is not told of this.
    with pytest.raises(DeepEPError, match="FSDP2"):
        layer(*models.routed_batch(rank, 0))
    assert_unusable(rank, layer, "FSDP2")


@on_the_cpu
@on_ranks(2)
def test_a_compiled_layer_refuses_too(rank):
    layer = models.make_layer(rank)
    fully_shard(layer.experts[0], mesh=mesh_of(rank))
    torch._dynamo.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), pytest.raises(DeepEPError, match="FSDP2"):
        torch.compile(layer.dispatcher.dispatch, fullgraph=True, backend="aot_eager")(*models.routed_batch(rank, 0))


@on_the_cpu
@needs_ignored_params
@each_kind
@on_ranks(2)
def test_fully_shard_of_the_other_parameters(rank, kind):
    network = make_network(rank, kind, average_gradients=True)
    fully_shard(network, mesh=mesh_of(rank), ignored_params=set(deep_ep.nn.expert_parameters(network)))
    check_gradients_and_clipping(rank, network, network)


@on_the_cpu
@each_kind
@on_ranks(2)
def test_fsdp1(rank, kind):
    options = {"process_group": rank.group, "device_id": rank.device}
    network = make_network(rank, kind)
    with pytest.raises(DeepEPError, match="ignored_states"):
        FullyShardedDataParallel(network, **options)
    assert_unusable(rank, network.moe, "FSDP1")

    network, whole = make_network(rank, kind, average_gradients=True), models.whole_network(rank)
    wrapped = FullyShardedDataParallel(network, ignored_states=[network.moe], **options)
    mean_loss(wrapped, rank, [rank.index]).backward()
    mean_loss(whole, rank, range(2)).backward()
    expected = whole.moe.weight.grad.chunk(2)[rank.index]
    torch.testing.assert_close(models.expert_weights(network.moe, gradient), expected)
    with pytest.raises(ValueError, match="FSDP1"):
        deep_ep.nn.clip_grad_norm_(wrapped, 1)


@each_kind
@on_ranks(4)
def test_averaged_gradients_and_clipping(rank, kind):
    network = make_network(rank, kind, average_gradients=True)

    def average(parameter):
        dist.all_reduce(parameter.grad.div_(rank.size), group=rank.gloo_group)

    for dense in (network.router, network.head):
        dense.weight.register_post_accumulate_grad_hook(average)
    check_gradients_and_clipping(rank, network, network)


@on_ranks(2)
def test_clipping_when_one_rank_has_no_gradients_or_a_nan(rank):
    layer = models.make_layer(rank)
    for parameter in layer.parameters() if rank.index == 0 else ():
        parameter.grad = torch.ones_like(parameter)
    assert deep_ep.nn.clip_grad_norm_(layer, 1000, 1) == 2 * models.HIDDEN**2
    for parameter in layer.parameters() if rank.index == 0 else ():
        parameter.grad[0, 0] = math.nan
    for order in (2, math.inf):
        with pytest.raises(RuntimeError, match="cannot be clipped"):
            deep_ep.nn.clip_grad_norm_(layer, 1, order, error_if_nonfinite=True)


@on_ranks(2)
def test_common_slips_are_named(rank):
    network = make_network(rank)
    with pytest.warns(UserWarning, match="experts of moe get their sum.*average_gradients=True"):
        deep_ep.nn.exclude_experts_from_ddp(network)
    with pytest.raises(TypeError, match="the model itself"):
        deep_ep.nn.clip_grad_norm_(network.parameters(), 1)
    x, indices, weights = models.routed_batch(rank, 0)
    with pytest.raises(ValueError, match=r"topk_idx \[6\]; topk_idx must end in a dimension for the top-k"):
        network.moe(x, indices[:, 0], weights[:, 0])


class SpreadByItsOwner(models.Grouped):
    def forward(self, rows, counts):
        parts = zip(rows.split(counts.tolist()), self.weight.to_local(), strict=True)
        return torch.cat([part @ each.T for part, each in parts])


@on_the_cpu
@on_ranks(2)
def test_experts_that_are_dtensors_on_the_group_keep_their_names_and_count_once(rank):
    experts, whole = SpreadByItsOwner(models.numbers_on(rank.group)), models.AllExperts()
    experts.weight = torch.nn.Parameter(DTensor.from_local(experts.weight.detach(), mesh_of(rank), [Shard(0)]))
    layer = deep_ep.nn.ExpertParallel(experts, models.EXPERTS, rank.group, backend=rank.backend)
    assert list(layer.state_dict()) == ["experts.weight"]
    layer(*models.routed_batch(rank, rank.index)).sum().backward()
    sum(whole(*models.routed_batch(rank, source)).sum() for source in range(2)).backward()
    torch.testing.assert_close(deep_ep.nn.clip_grad_norm_(layer, 1), whole.weight.grad.norm())


def train_with_two_copies_of_the_experts(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "experts"))
    group, copies = mesh.get_group("experts"), mesh.get_group("copies")
    for kind in models.each_kind:
        network = make_network(rank, kind, group, average_gradients=True)
        fully_shard(network.moe, mesh=mesh["copies"])
        fully_shard(network, mesh=mesh_of(rank))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*drift apart")
            check_gradients_and_clipping(rank, network, network, group)

        network = make_network(rank, kind, group, average_gradients=True)
        network.moe = DistributedDataParallel(network.moe, process_group=copies)
        deep_ep.nn.exclude_experts_from_ddp(network)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            wrapped = DistributedDataParallel(network)
        check_gradients_and_clipping(rank, network, wrapped, group)

        network = make_network(rank, kind, group, average_gradients=True)
        with pytest.raises(DeepEPError, match=r"copies of the experts.*process_group=copies"):
            DistributedDataParallel(network)
        deep_ep.nn.exclude_experts_from_ddp(network)
        with pytest.warns(UserWarning, match="copies will drift apart"):
            DistributedDataParallel(network)

        network = make_network(rank, kind, group, average_gradients=True)
        fully_shard(network, mesh=mesh_of(rank), ignored_params=set(deep_ep.nn.expert_parameters(network)))
        with pytest.warns(UserWarning, match="FSDP2 spans more ranks.*copies will drift apart"):
            network(models.batch(rank, rank.index))

        layer, whole = models.make_layer(rank, kind, group, average_gradients=True), models.AllExperts()
        fully_shard(layer, mesh=mesh["copies"])
        x, indices, weights = (each.unflatten(0, (2, 3)) for each in models.routed_batch(rank, rank.index))
        layer(x.requires_grad_(), indices, weights).add_(x).square().sum().backward()  # A residual, added in place.
        for source in range(4):
            inputs = models.routed_batch(rank, source)
            ((whole(*inputs) + inputs[0]).square().sum() / 4).backward()
        expected = whole.weight.grad[list(models.numbers_on(group))]
        torch.testing.assert_close(models.expert_weights(layer, gradient), expected, rtol=2e-5, atol=2e-5)


@models.needs_fsdp_on_the_cpu
def test_wrappers_over_copies_of_the_experts():
    with Pool(4) as pool:  # A mesh needs the whole job.
        pool.run(train_with_two_copies_of_the_experts, 4, PLATFORMS["collective_cpu"])
