"""Each Python snippet of the manual does what its page says."""

import ast
import contextlib
import functools
import os
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.functional import silu
from torch.nn.parallel import DistributedDataParallel

import deep_ep.nn
from tests.docs import snippets
from tests.docs.snippets import snippets_with
from tests.nn import models
from tests.nn.models import EXPERTS, full
from tests.pool import Pool, on_ranks
from tests.tracing.reports import findings

pytestmark = pytest.mark.platforms("collective_cpu")


@pytest.fixture(scope="module")
def pool():
    """The snippets use the default group, so a test's ranks must be a whole job."""
    with contextlib.ExitStack() as pools:
        job = functools.cache(lambda ranks: pools.enter_context(Pool(ranks, lambda _: {"CUDA_VISIBLE_DEVICES": ""})))
        yield SimpleNamespace(
            run=lambda body, ranks, platform, _, **given: job(ranks).run(body, ranks, platform, **given)
        )


def test_every_snippet_has_a_test():
    assert not set(snippets.ALL) - snippets.TESTED


def own_experts(group):
    return [models.linear(number) for number in models.numbers_on(group)]


def assert_same_gradients(rank, network, group):
    whole = models.whole_network(rank)
    models.mean_loss(network, rank, [rank.index]).backward()
    models.mean_loss(whole, rank, range(rank.size)).backward()
    models.assert_alike(getattr(network, "module", network), whole, group, models.gradient)


@snippets_with("make_expert()")
@on_ranks(2)
def test_a_layer(rank, snippet):
    x, indices, weights = models.routed_batch(rank, rank.index)
    make_expert = iter(own_experts(rank.group)).__next__
    found = snippet.run(rank, make_expert=make_expert, x=x, topk_idx=indices, topk_weights=weights)
    torch.testing.assert_close(found.y, models.AllExperts()(x, indices, weights))


class Scaling:
    """256 experts, of which number e multiplies a row by 2 ** (e % 3). All sums are exact in bf16."""

    def __init__(self, rank):
        self._factors = (2.0 ** (torch.arange(256) % 3)).view(rank.size, -1)[rank.index]
        self.x, self.indices = self.batch(rank.index)
        self.weights = torch.tensor([0.5, 2.0]).repeat(len(self.x), 1)
        self.expected = self.x * (self.weights * 2 ** (self.indices % 3)).sum(1, keepdim=True).bfloat16()

    @staticmethod
    def batch(source):
        random = torch.Generator().manual_seed(source)
        x = torch.randint(-8, 8, (20, 128), generator=random).bfloat16()
        return x, torch.rand(20, 256, generator=random).topk(2).indices

    def run_experts(self, rows, counts):
        return rows * self._factors.repeat_interleave(torch.as_tensor(counts))[:, None]


@snippets_with("do_expand=True")
@on_ranks(2)
def test_an_expanded_round_trip(rank, snippet):
    case = Scaling(rank)
    found = snippet.run(rank, x=case.x, topk_idx=case.indices, topk_weights=case.weights, run_experts=case.run_experts)
    assert torch.equal(found.y, case.expected)


@snippets_with("HybridEPBuffer(")
@on_ranks(2)
def test_a_round_trip_with_a_routing_map(rank, snippet):
    case = Scaling(rank)
    probs = torch.zeros(len(case.x), 256).scatter(1, case.indices, case.weights)
    sizes = {"hidden": 128, "tokens": len(case.x), "num_local_experts": 256 // rank.size}
    found = snippet.run(rank, **sizes, x=case.x, routing_map=probs > 0, probs=probs, run_experts=case.run_experts)
    assert torch.equal(found.y, case.expected)


@snippets_with("low_latency_dispatch(")
@on_ranks(2)
def test_a_low_latency_round_trip(rank, snippet):
    case = Scaling(rank)

    def run_experts(rows, _):
        return case.run_experts(rows.flatten(0, 1), rows.size(1)).view_as(rows).bfloat16()

    inputs = {"x": case.x, "topk_idx": case.indices, "topk_weights": case.weights}
    found = snippet.run(rank, hidden=128, num_experts=256, **inputs, run_experts=run_experts)
    assert torch.equal(found.y, case.expected)


@snippets_with("defer_epilogue=True")
@on_ranks(2)
def test_a_deferred_dispatch(rank, snippet):
    case, buffer = Scaling(rank), deep_ep.EPBuffer(rank.group, num_max_tokens_per_rank=64)
    inputs = {"x": case.x, "topk_idx": case.indices, "topk_weights": case.weights}
    found = snippet.run(rank, buffer=buffer, **inputs, meanwhile=lambda names: None)
    batches = map(Scaling.batch, range(rank.size))
    assert torch.equal(found.rows, torch.cat([x[(indices // 128 == rank.index).any(1)] for x, indices in batches]))


@snippets_with("lb_prefetch_weights")
@on_ranks(2)
def test_a_redundant_expert(rank, snippet):
    plan = deep_ep.plan_balance(torch.tensor([[0, 4000, 0, 0]] * 2), spare_slots=1)  # Rank 1 gets a copy of expert 1.
    weights = torch.arange(EXPERTS * 64).bfloat16().view(2, 2, 64)
    tensors = {"expert_weights": weights[rank.index], "expert_grads": torch.ones(2, 64)}
    found = snippet.run(rank, slots=1, n=64, plan=plan, **tensors, meanwhile=lambda names: names.slot_grads.fill_(2))
    if rank.index == 1:
        assert torch.equal(found.slot_weights[0], weights[0, 1])
    assert found.expert_grads.tolist() == [[1] * 64, [3 if rank.index == 0 else 1] * 64]


@snippets_with("plan_balance(")
@on_ranks(2)
def test_the_planner_returns_what_the_comments_say(rank, snippet):
    found = snippet.run(rank, topk_idx=torch.zeros(4000, 1, dtype=torch.int64))
    comments = re.findall(r"(?m)^(plan\S+)  # (\[.*\])", snippet.code)
    assert len(comments) == 3
    for expression, value in comments:
        assert torch.as_tensor(eval(expression, vars(found))).tolist() == ast.literal_eval(value)
    dist.all_reduce(rows := found.indices.flatten().bincount(minlength=6))
    assert rows.tolist() == [4000, 0, 0, 0, 0, 4000]  # Each rank has two experts, and then its slot.


@snippets_with("deep_ep.trace(")
@on_ranks(2)
def test_tracing_a_block(rank, snippet, tmp_path):
    layer = models.make_layer(rank)
    models.assert_works(rank, layer)
    os.chdir(tmp_path)
    snippet.run(rank, meanwhile=lambda names: models.assert_works(rank, layer))
    rank.barrier()
    assert findings(tmp_path / "traces")["operations"]["expanded dispatch"]["calls"] == 1


@snippets_with("GatedExperts(")
@on_ranks(2)
def test_ready_experts(rank, snippet):
    found = snippet.run(rank, width=16, meanwhile=lambda names: vars(names).update(model=models.Network(names.moe)))
    x, indices, weights = models.routed_batch(rank, rank.index)
    gate, up = torch.einsum("th,ewh->tew", x, full(found.experts.gate_up_proj)).chunk(2, -1)
    results = torch.einsum("tew,ehw->teh", silu(gate) * up, full(found.experts.down_proj))
    expected = (results.take_along_dim(indices[..., None], 1) * weights[..., None]).sum(1)
    torch.testing.assert_close(found.moe(x, indices, weights), expected)
    assert sorted(len(group["params"]) for group in found.optimizer.param_groups) == [2, 2]


@snippets_with("clip_grad_norm_(")
@on_ranks(2)
def test_clipping(rank, snippet):
    network, whole = models.make_network(rank, average_gradients=True), models.whole_network(rank)
    for each in (network, whole):
        (100 * models.mean_loss(each, rank, [0])).backward()
    expected = torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
    assert expected > 1
    torch.testing.assert_close(snippet.run(rank, model=network).norm, expected)
    models.assert_alike(network, whole, rank.group, models.gradient)


@snippets_with("exclude_experts_from_ddp(")
@on_ranks(2)
def test_ddp(rank, snippet):
    found = snippet.run(
        rank,
        DistributedDataParallel=DistributedDataParallel,
        experts=own_experts(rank.group),
        meanwhile=lambda names: vars(names).update(model=models.Network(names.moe)),
    )
    assert_same_gradients(rank, found.model, rank.group)


@models.needs_fsdp_on_the_cpu
@snippets_with('mesh["copies"]')
@on_ranks(4)
def test_fsdp_over_copies_of_the_experts(rank, snippet):
    experts = [models.linear(rank.index % 2 * 2 + local) for local in range(2)]
    model = models.Network(None)
    found = snippet.run(rank, fully_shard=fully_shard, copies=2, ranks_per_copy=2, model=model, experts=experts)
    assert_same_gradients(rank, model, found.mesh.get_group("experts"))


@snippets_with("checkpoint_id=folder")
@on_ranks(2)
def test_saving_and_loading(rank, snippet, tmp_path):
    network, optimizer, _ = models.trained_for_a_step(rank, "list")
    functions = {"get_state_dict": get_state_dict, "set_state_dict": set_state_dict}
    snippet.run(rank, **functions, model=network, optimizer=optimizer, folder=tmp_path)
    whole, whole_optimizer, _ = models.trained_for_a_step(rank, "whole")
    models.train(rank, network, optimizer)
    models.train(rank, whole, whole_optimizer)
    models.assert_alike(network, whole, rank.group)
    saved = torch.distributed.checkpoint.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert {f"model.moe.experts.{number}.weight" for number in range(EXPERTS)} <= saved.keys()


@snippets_with("select_experts(")
@on_ranks(2)
def test_loading_one_file(rank, snippet, tmp_path):
    torch.distributed.checkpoint.save(models.trained_for_a_step(rank, "list")[2], checkpoint_id=tmp_path / "parts")
    dcp_to_torch_save(tmp_path / "parts", file := tmp_path / f"{rank.index}.pt")
    snippet.run(rank, file=file, model=(network := models.make_network(rank)))
    models.assert_alike(network, models.trained_for_a_step(rank, "whole")[0], rank.group)


@pytest.fixture
def mixtral(tmp_path):
    """The folder of a small saved model."""
    transformers = pytest.importorskip("transformers", minversion="5.23")
    pytest.importorskip("accelerate")
    if torch.version.cuda:
        pytest.skip("transformers would put these ranks on GPUs")
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 1}
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, initializer_range=0.1)).save_pretrained(
        tmp_path
    )
    return tmp_path


@snippets_with("from_pretrained(")
@on_ranks(4)
def test_a_model_of_transformers(rank, snippet, mixtral):
    found, tokens = snippet.run(rank, name_or_folder=mixtral), torch.arange(7)[None] + rank.index
    whole = found.AutoModelForCausalLM.from_pretrained(mixtral)
    with deep_ep.trace(mixtral / "traces"):
        torch.testing.assert_close(found.model(tokens).logits, whole(tokens).logits, rtol=2e-5, atol=2e-5)
    rank.barrier()
    assert findings(mixtral / "traces")["operations"]["expanded dispatch"]["calls"] == 1


@pytest.mark.usefixtures("mixtral")  # It skips the test if transformers is missing.
@snippets_with("spare_slots=2")
@on_ranks(4)
def test_a_layer_with_spare_slots(rank, snippet):
    models.assert_works(rank, snippet.run(rank, experts=own_experts(rank.group)).moe)


@snippets_with("max_rows=")
@on_ranks(2)
def test_a_step_is_repeated_with_more_room(rank, snippet):
    experts, whole = torch.nn.ModuleList(own_experts(rank.group)), models.AllExperts()
    batches = [models.routed_batch(rank, source) for source in range(rank.size)]
    names = dict(zip(("x", "topk_idx", "topk_weights"), batches[rank.index], strict=True))
    optimizer = torch.optim.SGD(experts.parameters(), lr=1)
    found = snippet.run(rank, experts=experts, optimizer=optimizer, tokens=1, topk=2, **names)
    sum(whole(*each).square().mean() for each in batches).backward()
    expected = (whole.weight - whole.weight.grad)[list(models.numbers_on(rank.group))]
    assert found.moe.max_rows > 4
    torch.testing.assert_close(models.expert_weights(found.moe), expected)
