"""`GatedExperts` trains as the same experts do in one process, beside each of torch's tools for training."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import deep_ep
from deep_ep import DeepEPError
from deep_ep.nn import ExpertParallel, GatedExperts, parameter_groups
from tests.nn import models
from tests.nn.models import EXPERTS, HIDDEN, Network, full, needs_fsdp_on_the_cpu
from tests.pool import PLATFORMS, Pool, on_ranks

WIDTH = 16
CPU = PLATFORMS["collective_cpu"]
HAS_GROUPED_GEMM = hasattr(functional, "grouped_mm")

# Tests gather DTensors, which gloo cannot do on a GPU.
pytestmark = pytest.mark.platforms("collective_cpu", "native_nccl")


class Oracle(nn.Module):
    """Runs every expert on every token, and weights the results. Its parameters have the layer's names."""

    def __init__(self, state, activation=functional.silu):
        super().__init__()
        self.experts = nn.ParameterDict({name: full(value).detach().clone() for name, value in state.items()})
        self.activation = activation

    def each_expert(self, x):
        gate, up = torch.einsum("th,eoh->teo", x, self.experts["gate_up_proj"]).chunk(2, -1)
        return torch.einsum("tew,ehw->teh", self.activation(gate) * up, self.experts["down_proj"])

    def forward(self, x, indices, weights):
        chosen = self.each_expert(x)[torch.arange(len(x))[:, None], indices]
        return (chosen * weights[..., None]).sum(1)


def new_experts(mesh=None, **options):
    torch.manual_seed(0)
    return GatedExperts(EXPERTS, HIDDEN, WIDTH, mesh, **options)


def mesh_of(rank):
    return DeviceMesh.from_group(rank.group, rank.device.type)


def networks(rank, mesh=None):
    """The network on the mesh, and the same in one process."""
    layer = ExpertParallel(new_experts(mesh or mesh_of(rank)), EXPERTS, backend=rank.backend, average_gradients=True)
    whole = Oracle(new_experts(device=rank.device).state_dict())
    return Network(layer).to(rank.device), Network(whole).to(rank.device)


def assert_alike(network, whole, of=lambda parameter: parameter, tolerance=2e-5):
    actual, expected = (
        {name.replace("_checkpoint_wrapped_module.", ""): full(of(each)).float() for name, each in m.named_parameters()}
        for m in (network, whole)
    )
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def new_optimizer(network, **options):
    return torch.optim.AdamW(parameter_groups(network), lr=0.05, eps=1e-3, **options)


def step(rank, network, optimizer):
    """Takes a clipped step on four batches, which the ranks share out unless the network is whole. Returns the norm."""
    is_whole = any(isinstance(module, Oracle) for module in network.modules())
    optimizer.zero_grad()
    x = torch.cat([models.batch(rank, source) for source in range(4)])
    network(x if is_whole else x.chunk(rank.size)[rank.index]).square().mean().backward()
    clip, clipped = (nn.utils, network.parameters()) if is_whole else (deep_ep.nn, network)
    norm = clip.clip_grad_norm_(clipped, 0.1)
    optimizer.step()
    return norm


def assert_trains_alike(rank, network, wrapped, whole, **options):
    optimizer, whole_optimizer = new_optimizer(network, **options), new_optimizer(whole)
    for _ in range(3):
        torch.testing.assert_close(step(rank, wrapped, optimizer), norm := step(rank, whole, whole_optimizer))
        assert norm > 0.1
        assert_alike(network, whole, models.gradient)
    assert_alike(network, whole)


def in_ddp(rank, network):
    deep_ep.nn.exclude_experts_from_ddp(network)
    return DistributedDataParallel(network, process_group=rank.group)


@pytest.mark.parametrize("counts", [(3, 1, 6, 2), (0, 5, 0, 1), (0, 0, 0, 0)])
@pytest.mark.parametrize(
    ("dtype", "width", "is_one_gemm"),
    [(torch.float32, 16, False), (torch.float16, 16, False), (torch.bfloat16, 16, True), (torch.bfloat16, 5, False)],
)
@on_ranks(1)
def test_outputs_and_gradients(rank, counts, dtype, width, is_one_gemm):
    experts = GatedExperts(EXPERTS, HIDDEN, width, activation=functional.gelu, device=rank.device, dtype=dtype)
    oracle, counts = Oracle(experts.state_dict(), functional.gelu).double(), torch.tensor(counts)
    rows = torch.randn(HIDDEN, sum(counts), device=rank.device, dtype=dtype).T.requires_grad_()
    exact_rows = rows.detach().double().requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (y := experts(rows, counts)).sum().backward()
    ran_one_gemm = any(event.name == "aten::_grouped_mm" for event in profile.events())
    assert ran_one_gemm == (is_one_gemm and HAS_GROUPED_GEMM and len(rows) > 0)

    (exact := oracle.each_expert(exact_rows)[torch.arange(len(rows)), torch.repeat_interleave(counts)]).sum().backward()
    actual = [y, rows.grad, experts.gate_up_proj.grad, experts.down_proj.grad]
    expected = [exact, exact_rows.grad, oracle.experts["gate_up_proj"].grad, oracle.experts["down_proj"].grad]
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close([each.double() for each in actual], expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@on_ranks()
def test_the_first_weights_depend_only_on_the_seed(rank):
    spread, whole = new_experts(mesh_of(rank)), new_experts(device=rank.device)
    assert spread.down_proj.to_local().shape == (EXPERTS // rank.size, HIDDEN, WIDTH)
    assert_alike(spread, whole, tolerance=0)
    for weight in whole.parameters():
        assert len(weight.unique(dim=0)) == EXPERTS and 0.9 < weight.abs().max() * weight.size(2) ** 0.5 <= 1
    assert not torch.equal(GatedExperts(EXPERTS, HIDDEN, WIDTH, device=rank.device).down_proj, whole.down_proj)


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@on_ranks(2)
def test_ddp_with_fast_optimizers(rank, kind):
    network, whole = networks(rank)
    with pytest.raises(DeepEPError, match="exclude_experts_from_ddp"):
        DistributedDataParallel(network, process_group=rank.group)
    assert_trains_alike(rank, network, in_ddp(rank, network), whole, **{kind: True})


@on_ranks(2)
def test_recomputation_and_copies(rank):
    original, whole = networks(rank)
    network = copy.deepcopy(original)
    network.moe = checkpoint_wrapper(network.moe)
    assert_trains_alike(rank, network, in_ddp(rank, network), whole)
    assert all(parameter.grad is None for parameter in original.parameters())
    assert_alike(pickle.loads(pickle.dumps(original)), networks(rank)[1])


@on_ranks(2)
def test_autocast(rank):
    experts, (x, indices, weights) = new_experts(mesh_of(rank)), models.routed_batch(rank, rank.index)
    layer, whole = ExpertParallel(experts, EXPERTS, backend=rank.backend), Oracle(experts.state_dict())
    with torch.autocast(rank.device.type, torch.bfloat16):
        y = layer(x, indices, weights)
    y.sum().backward()
    sum(whole(*models.routed_batch(rank, source)).sum() for source in range(2)).backward()
    assert y.dtype == torch.bfloat16 and experts.down_proj.grad.dtype == torch.float32
    torch.testing.assert_close(y.float(), whole(x, indices, weights), rtol=0.02, atol=0.002)
    assert_alike(layer, whole, models.gradient, tolerance=0.02)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="fullgraph does not imply sizes that depend on the data")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(2)
def test_compiled_and_with_a_rank_that_gets_no_rows(rank, dtype):
    torch._dynamo.reset()
    layer = ExpertParallel(new_experts(mesh_of(rank), dtype=dtype), EXPERTS, backend=rank.backend)
    x, indices, weights = models.routed_batch(rank, rank.index)
    for chosen in (indices, torch.tensor([0, 1], device=rank.device).repeat(len(x), 1)):
        results = []
        for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
            y = function(x.to(dtype), chosen, weights)
            results.append([y, *map(full, torch.autograd.grad(y.sum(), list(layer.parameters())))])
        torch.testing.assert_close(*results)


def train_with_fsdp(rank, copies):
    mesh = init_device_mesh("cpu", (copies, rank.size // copies), mesh_dim_names=("copies", "experts"))
    for options in ({"foreach": True}, {"fused": True}):
        network, whole = networks(rank, mesh["experts"])
        fully_shard(network.moe.experts, mesh=mesh["copies"])
        fully_shard(network)
        assert_trains_alike(rank, network, network, whole, **options)

    network, whole = networks(rank, mesh["experts"])
    if copies < rank.size:
        with pytest.raises(DeepEPError, match=r"weights are DTensors.*fully_shard\(layer, mesh=copies\)"):
            DistributedDataParallel(network.moe, process_group=mesh.get_group("copies"))
    fully_shard(network.moe, mesh=mesh["copies"])
    assert_trains_alike(rank, network, in_ddp(rank, network), whole)

    with torch.device("meta"):
        layer = ExpertParallel(new_experts(mesh["experts"]), EXPERTS, backend=rank.backend, average_gradients=True)
    fully_shard(layer.experts, mesh=mesh["copies"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    layer.to_empty(device="cpu")
    torch.manual_seed(0)
    layer.experts.reset_parameters()
    assert_alike(layer, whole := Oracle(new_experts().state_dict()), tolerance=0)

    layer(*models.routed_batch(rank, rank.index)).sum().backward()
    (sum(whole(*models.routed_batch(rank, source)).sum() for source in range(rank.size)) / rank.size).backward()
    assert_alike(layer, whole, models.gradient, tolerance=0.02)

    doubled = {name: 2 * value for name, value in whole.state_dict().items()}
    layer.load_state_dict(doubled)
    torch.testing.assert_close({name: full(value) for name, value in layer.state_dict().items()}, doubled)


@pytest.fixture(scope="module")
def job_of_four():
    with Pool(4) as pool:  # A mesh of two dimensions needs the whole job.
        yield pool


@needs_fsdp_on_the_cpu
@pytest.mark.parametrize("copies", [1, 2, 4])
def test_fsdp2(job_of_four, copies):
    job_of_four.run(train_with_fsdp, 4, CPU, copies=copies)


def save(rank, folder):
    network, _ = networks(rank)
    step(rank, in_ddp(rank, network), optimizer := new_optimizer(network))
    dcp.save(models.state_of(network, optimizer), checkpoint_id=folder, process_group=rank.gloo_group)


def resume(rank, folder):
    network, whole = networks(rank)
    state = models.state_of(network, optimizer := new_optimizer(network))
    dcp.load(state, checkpoint_id=folder, process_group=rank.gloo_group)
    set_state_dict(network, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step(rank, in_ddp(rank, network), optimizer)
    whole_optimizer = new_optimizer(whole)
    for _ in range(2):
        step(rank, whole, whole_optimizer)
    assert_alike(network, whole)


def load_one_file(rank, file):
    (network, whole), (trained, _) = networks(rank), networks(rank)
    step(rank, whole, new_optimizer(whole))
    state = torch.load(file, weights_only=False)["model"]
    network.load_state_dict(state)
    on_device = {name: value.to(rank.device) for name, value in state.items()}  # `assign` keeps the tensors' device.
    trained.load_state_dict(deep_ep.nn.select_experts(on_device, trained), assign=True)
    for each in (network, trained):
        assert_alike(each, whole)
    with pytest.raises(RuntimeError, match=r"size mismatch for moe\.experts\.down_proj"):
        network.load_state_dict(state | {"moe.experts.down_proj": state["moe.experts.down_proj"][:2]})


def test_a_checkpoint_loads_on_any_number_of_ranks_and_in_one_process(pool, platform, tmp_path):
    pool.run(save, 4, platform, folder=tmp_path / "saved")
    for ranks in (4, 2, 1):
        pool.run(resume, ranks, platform, folder=tmp_path / "saved")
    dcp_to_torch_save(tmp_path / "saved", file := tmp_path / "whole.pt")
    pool.run(load_one_file, 2, platform, file=file)

    assert not dist.is_initialized()
    state, experts = torch.load(file, weights_only=False)["model"], new_experts()
    experts.load_state_dict({name: state[f"moe.experts.{name}"] for name in ("gate_up_proj", "down_proj")})
    assert torch.equal(experts.down_proj, state["moe.experts.down_proj"])


@on_ranks(2)
def test_without_a_mesh_they_are_one_ranks_share(rank):
    whole = Oracle(new_experts().state_dict()).to(rank.device)
    layer = ExpertParallel(GatedExperts(2, HIDDEN, WIDTH), EXPERTS, mesh_of(rank), backend=rank.backend).to(rank.device)
    layer.load_state_dict(deep_ep.nn.select_experts(whole.state_dict(), layer))
    inputs = models.routed_batch(rank, rank.index)
    torch.testing.assert_close(layer(*inputs), whole(*inputs))


def make_mistakes(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "experts"))
    ours, options = new_experts(mesh["experts"]), {"backend": rank.backend}
    for message, mistake in {
        r"mesh has 2 dimensions.*mesh\['experts'\]": lambda: new_experts(mesh),
        r"group has 2 dimensions.*mesh\['experts'\]": lambda: ExpertParallel(ours, EXPERTS, mesh),
        "must be a DeviceMesh.*from_group": lambda: new_experts(rank.group),
        "num_experts is 3; it must be a multiple of the number of ranks": lambda: GatedExperts(
            3, 8, 8, mesh["experts"]
        ),
        "width is 0": lambda: GatedExperts(4, 8, 0),
        r"give them a mesh: GatedExperts\(4, 8, 16, mesh\)": lambda: ExpertParallel(new_experts(), EXPERTS, **options),
        "num_experts is 2, but experts has 4": lambda: ExpertParallel(ours, 2, **options),
        r"mesh has ranks \[., .\] and the group \[., .\]": lambda: ExpertParallel(
            checkpoint_wrapper(ours), EXPERTS, mesh["copies"], **options
        ),
        r"tokens of shape \[3, 4\], but were made with hidden=8": lambda: ours(torch.ones(3, 4), torch.tensor([1, 2])),
        "activation is 'silu'": lambda: new_experts(activation="silu"),
        "activation is <class": lambda: new_experts(activation=nn.SiLU),
        "pass the model itself": lambda: parameter_groups(ours.parameters()),
        "weights are on meta; call to_empty": lambda: new_experts(device="meta")(
            torch.ones(0, 8), torch.zeros(4).long()
        ),
        "tokens of torch.float16, but their weights are torch.float32.*autocast": lambda: ours(
            torch.ones(3, 8).half(), torch.tensor([1, 2])
        ),
        r"counts has shape \[4\]; it must be \[2\]": lambda: ours(torch.ones(3, 8), torch.tensor([1, 2, 0, 0])),
        "counts add up to 4, but there are 3 rows": lambda: ours(torch.ones(3, 8), torch.tensor([2, 2])),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()


def test_mistakes(job_of_four):
    job_of_four.run(make_mistakes, 4, CPU)
