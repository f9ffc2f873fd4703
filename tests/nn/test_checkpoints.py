"""Checkpoints keep every expert under its global number, and those of release 1.3.0 load or say why not."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import deep_ep
from deep_ep import DeepEPError
from tests.compatibility import RELEASES
from tests.nn import models
from tests.nn.models import EXPERTS, assert_alike, assert_intact, assert_works, make_layer, make_network
from tests.pool import on_ranks

OLD = RELEASES / "1.3.0" / "checkpoints"
FULL = StateDictOptions(full_state_dict=True)

pytestmark = pytest.mark.platforms("collective_cpu", "native_nccl")
each_kind = pytest.mark.parametrize("kind", models.each_kind)


def cleared(module):
    for parameter in module.parameters():
        parameter.detach().zero_()
    return module


def save(rank, kind, folder):
    dcp.save(models.trained_for_a_step(rank, kind)[2], checkpoint_id=folder, process_group=rank.gloo_group)


def resume(rank, kind, folder, with_torch_alone=False, **options):
    """Loads the state after one step, takes a second, and compares with both steps in one process."""
    network = cleared(make_network(rank, kind))
    state = models.state_of(network, optimizer := models.make_optimizer(network))
    optimizer.param_groups[0]["lr"] = state["optimizer"]["param_groups"][0]["lr"] = 0.0
    if with_torch_alone:
        dcp.load(state, checkpoint_id=folder, process_group=rank.gloo_group)
    else:
        deep_ep.nn.checkpoint.load(state, network, folder, process_group=rank.gloo_group, **options)
    set_state_dict(network, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    whole, whole_optimizer, _ = models.trained_for_a_step(rank, "whole")
    assert_alike(network, whole, rank.group)
    models.train(rank, network, optimizer)
    models.train(rank, whole, whole_optimizer)
    assert_alike(network, whole, rank.group)


@each_kind
@pytest.mark.parametrize("saved", [4, 2, 1])
def test_training_resumes_on_any_number_of_ranks(pool, platform, tmp_path, kind, saved):
    pool.run(save, saved, platform, kind=kind, folder=tmp_path)
    for ranks in (4, 2, 1):
        pool.run(resume, ranks, platform, kind=kind, folder=tmp_path, with_torch_alone=kind == "list" or ranks == saved)


@each_kind
@on_ranks(2)
def test_a_distributed_checkpoint_keeps_every_expert(rank, tmp_path, kind):
    dcp.save(make_layer(rank, kind).state_dict(), checkpoint_id=tmp_path, process_group=rank.gloo_group)
    layer = cleared(make_layer(rank, kind))
    dcp.load(layer.state_dict(), checkpoint_id=tmp_path, process_group=rank.gloo_group)
    assert_intact(rank, layer)


@each_kind
@on_ranks(2)
def test_an_optimizer_group_of_only_experts_in_a_wrapped_layer(rank, tmp_path, kind):
    def make(lr):
        layer = make_layer(rank, kind)
        layer.experts = checkpoint_wrapper(layer.experts)
        model = torch.nn.ModuleDict({"block": checkpoint_wrapper(torch.nn.ModuleDict({"moe": layer}))})
        return layer, model, torch.optim.AdamW(model.parameters(), lr)

    for options in (StateDictOptions(), StateDictOptions(flatten_optimizer_state_dict=True)):
        folder, where = tmp_path / str(options.flatten_optimizer_state_dict), {"process_group": rank.gloo_group}
        dcp.save(models.state_of(*make(0.5)[1:], options), checkpoint_id=folder, **where)
        layer, model, optimizer = make(0.1)
        state = models.state_of(cleared(model), optimizer, options)
        if options.flatten_optimizer_state_dict:
            dcp.load(state, checkpoint_id=folder, **where)
        else:
            deep_ep.nn.checkpoint.load(state, model, folder, **where)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
        )
        assert_works(rank, layer)
        assert optimizer.param_groups[0]["lr"] == 0.5


@each_kind
@on_ranks(2)
def test_the_state_dict_of_another_rank_is_refused(rank, tmp_path, kind):
    network = make_network(rank, kind)
    torch.save(network.state_dict(), tmp_path / f"{rank.index}.pt")
    rank.barrier()
    theirs = torch.load(tmp_path / f"{1 - rank.index}.pt", weights_only=True)
    for load in (network.load_state_dict, lambda state: set_model_state_dict(network, state, options=FULL)):
        with pytest.raises(RuntimeError, match=r"Unexpected key.*moe\.experts\."):
            load(copy.copy(theirs))
    with pytest.raises(RuntimeError, match="Unexpected key"):
        set_model_state_dict(network, dict(theirs), options=FULL)
    assert_intact(rank, network.moe)


@on_ranks(2)
def test_a_state_dict_with_all_experts_loads_on_every_rank(rank):
    one_process = models.Network(torch.nn.ModuleDict({"experts": torch.nn.ModuleList(map(models.linear, range(4)))}))
    for load in (torch.nn.Module.load_state_dict, lambda *both: set_model_state_dict(*both, options=FULL)):
        load(network := cleared(make_network(rank)), one_process.state_dict())
        assert_works(rank, network.moe)
    assert len(get_model_state_dict(network, options=FULL)) == 2 + 2  # It cannot gather the other ranks' experts.


@each_kind
@on_ranks(2)
def test_a_layer_made_on_the_meta_device_is_assigned_its_state(rank, kind):
    numbers = models.numbers_on(rank.group)
    with torch.device("meta"):
        experts = [models.linear(0) for _ in numbers] if kind == "list" else models.Grouped(numbers).to("meta")
        layer = deep_ep.nn.ExpertParallel(experts, EXPERTS, rank.group, backend=rank.backend, average_gradients=True)
        duplicate = copy.deepcopy(layer)
    summing = make_layer(rank, kind)
    duplicate.load_state_dict(copy.deepcopy(summing.state_dict()), assign=True)
    for each in (duplicate, summing):
        each(*models.routed_batch(rank, rank.index)).sum().backward()
    torch.testing.assert_close(
        *(models.expert_weights(*each) for each in [(duplicate, models.gradient), (summing, lambda p: p.grad / 2)])
    )
    assert all(parameter.is_meta and parameter.grad is None for parameter in layer.parameters())


@on_ranks(2)
def test_the_experts_are_a_list_with_local_indices_and_global_names(rank):
    given = [models.linear(number) for number in models.numbers_on(rank.group)]
    layer = deep_ep.nn.ExpertParallel(given, EXPERTS, rank.group, backend=rank.backend)
    experts, (a, b), c = layer.experts, given, models.linear(9)

    def check(*expected):
        assert list(experts) == [experts[index] for index in range(len(experts))] == list(expected)
        first = 2 * rank.index
        assert list(layer.state_dict()) == [f"experts.{first + index}.weight" for index in range(len(expected))]

    check(a, b)
    assert isinstance(experts, torch.nn.ModuleList) and experts[-1] is b and experts[torch.tensor(0)] is a
    assert list(experts[::-1]) == [b, a] and list(experts + experts[1:]) == [a, b, b]
    assert f"first_expert={2 * rank.index}" in repr(layer) and "2 x Linear" in repr(layer)
    for index in (2, -3):
        with pytest.raises(IndexError):
            experts[index]
    experts[-2] = c
    check(c, b)
    experts.insert(1, a)
    check(c, a, b)
    assert experts.pop(0) is c
    experts += [c]
    check(a, b, c)
    del experts[2:]
    assert_works(rank, layer.to(rank.device))


@on_ranks(2)
def test_grouped_experts_are_reached_through_their_holder(rank):
    layer, replacement = make_layer(rank, "grouped"), models.Grouped(models.numbers_on(rank.group))
    name = ["experts.0-1.weight", "experts.2-3.weight"][rank.index]
    layer.experts.weight = torch.nn.Parameter(layer.experts.weight.detach() * 2)
    assert layer.get_parameter(name) is layer.experts.weight is layer.experts.unwrapped.weight
    layer.experts.load_state_dict(replacement.state_dict())
    assert_works(rank, layer)
    layer.experts = replacement.to(rank.device)
    assert list(layer.state_dict()) == [name] and layer.experts.unwrapped is replacement
    assert_works(rank, pickle.loads(pickle.dumps(layer)))


@on_ranks(1)
def test_newer_formats_are_refused(rank):
    state = (layer := make_layer(rank)).state_dict()
    state._metadata["experts"]["version"] += 1
    with pytest.raises(DeepEPError, match="newer deep_ep"):
        layer.load_state_dict(state)
    with pytest.raises(DeepEPError, match="newer deep_ep"):
        layer.dispatcher.__setstate__({"_version": 3})


@each_kind
@on_ranks(2)
def test_old_state_dicts_and_pickles_load_as_they_are(rank, kind):
    whole, state = models.trained_for_a_step(rank, "whole")[0], torch.load(OLD / f"{kind}-rank{rank.index}.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (network := make_network(rank, kind)).load_state_dict(state)
        assert_alike(network, whole, rank.group)
        if rank.index == 1:
            cleared(network.moe).load_state_dict(pickle.loads((OLD / f"{kind}-layer.pickle").read_bytes()).state_dict())
            assert_alike(network, whole, rank.group)
    set_model_state_dict(cleared(network), copy.copy(state), options=FULL)
    assert_alike(network, whole, rank.group)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cleared(network).load_state_dict(dict(state))
    assert_alike(network, whole, rank.group)
    assert any("lost its version" in str(each.message) for each in caught) == (kind == "list" and rank.index == 1)


@each_kind
@pytest.mark.parametrize("ranks", [4, 2, 1])
@on_ranks()
def test_old_distributed_checkpoints_load_if_they_have_all_experts(rank, kind):
    resume_old = functools.partial(resume, rank, kind, allow_partial_load=True)  # AdamW has gained a setting since.
    resume_old(OLD / f"{kind}-one-rank")
    resume_old(OLD / f"{kind}-own-keys", saved_ranks=2, saved_key=lambda key, rank: f"rank{rank}.{key}")
    with pytest.raises(DeepEPError, match=r"only 2 of the 4 experts.* lost"):
        resume_old(OLD / f"{kind}-shared-keys")


def resume_from_memory(rank, network, state):
    """Sets the state after one step through DDP, takes a second, and compares with both steps in one process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The gradients are summed by hand here.
        deep_ep.nn.exclude_experts_from_ddp(network)
    wrapped, optimizer = DistributedDataParallel(network, process_group=rank.group), models.make_optimizer(network)
    set_state_dict(wrapped, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    whole, whole_optimizer, _ = models.trained_for_a_step(rank, "whole")
    models.train(rank, network, optimizer)
    models.train(rank, whole, whole_optimizer)
    assert_alike(network, whole, rank.group)


def resume_from_one_file(rank, kind, file):
    network = cleared(make_network(rank, kind))
    resume_from_memory(rank, network, deep_ep.nn.select_experts(torch.load(file, weights_only=False), network))


@each_kind
def test_a_checkpoint_converted_to_one_file_resumes_on_any_number_of_ranks(pool, platform, tmp_path, kind):
    pool.run(save, 2, platform, kind=kind, folder=tmp_path / "checkpoint")
    dcp_to_torch_save(tmp_path / "checkpoint", file := tmp_path / "all.pt")
    for ranks in (4, 2, 1):
        pool.run(resume_from_one_file, ranks, platform, kind=kind, file=file)


@each_kind
@on_ranks(2)
def test_the_old_model_and_optimizer_state_of_one_rank(rank, tmp_path, kind):
    dcp_to_torch_save(OLD / f"{kind}-own-keys", file := tmp_path / f"{rank.index}.pt")
    old, network = torch.load(file, weights_only=False)[f"rank{rank.index}"], cleared(make_network(rank, kind))
    state = deep_ep.nn.select_experts(old, network, local_names=True)
    resume_from_memory(rank, network, state)


@on_ranks(2)
def test_selecting_from_one_process_and_from_what_does_not_fit(rank):
    layer, whole = cleared(make_layer(rank, "grouped")), models.Grouped(range(EXPERTS)).weight
    layer.load_state_dict(deep_ep.nn.select_experts({"experts.weight": whole}, layer))
    assert_works(rank, layer)
    with pytest.raises(DeepEPError, match=r"first dimension must be the experts.*local_names=True"):
        deep_ep.nn.select_experts({"experts.weight": whole[:2]}, layer)
    with pytest.raises(DeepEPError, match=f"lacks expert {2 * rank.index}"):
        deep_ep.nn.select_experts({["experts.2-3.weight", "experts.0-1.weight"][rank.index]: whole[:2]}, layer)
    with pytest.raises(DeepEPError, match="global name"):
        deep_ep.nn.select_experts(layer.state_dict(), layer, local_names=True)
    for kind, surplus in (("list", "4"), ("grouped", "4-5")):
        with pytest.raises(DeepEPError, match=f"has experts.{surplus}, but the model's layer has only 4 experts"):
            deep_ep.nn.select_experts({f"experts.{surplus}.weight": whole[:2]}, make_layer(rank, kind))
    with pytest.warns(UserWarning, match="seem to hold all experts"):
        deep_ep.nn.ExpertParallel(models.Grouped(range(EXPERTS)), EXPERTS, rank.group, backend=rank.backend)
