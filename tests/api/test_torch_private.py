"""The package works on a torch that lacks the private names it uses, and only one file uses them."""

import ast
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
from deep_ep._common import torch_private
from tests.cases import Case, Combination, Inputs, round_trip
from tests.low_latency_cases import Step, make_buffer
from tests.nn import models
from tests.pool import PLATFORMS, Pool

WITHOUT_NAMES = """
import contextlib, operator, sys
import torch, torch.distributed as dist

for path in sys.argv[1:]:
    owner, _, name = path.rpartition(".")
    with contextlib.suppress(AttributeError):  # This torch may lack it already.
        delattr(operator.attrgetter(owner)(torch) if owner else torch, name)

import deep_ep
from deep_ep._common import torch_private

for name, (_, fallback) in torch_private._NAMES.items():
    assert getattr(torch_private, name) is fallback, name

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
del dist.ProcessGroup._device_types  # torch's own init_process_group may need it.
buffer = deep_ep.Buffer(dist.group.WORLD, 1 << 20, backend="collective")
x, indices = torch.randn(5, 64).bfloat16(), torch.tensor([[0], [1], [-1], [1], [0]])
per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(indices, 2)
rows, _, _, _, handle, _ = buffer.dispatch(x, None, per_rank, None, in_rank, per_expert)
assert torch.equal(rows, x[[0, 1, 3, 4]])
assert torch.equal(buffer.combine(rows, handle)[0], x * (indices >= 0))
"""


def test_the_import_and_a_round_trip_need_none_of_them(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # On a GPU, torch's own public calls need these names.
    paths = [path for path, _ in torch_private._NAMES.values()]
    command = [sys.executable, "-c", WITHOUT_NAMES, *paths]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", torch_private._NAMES)
def test_a_private_name_is_preferred_where_torch_has_it(name):
    path, _ = torch_private._NAMES[name]
    with mock.patch(f"torch.{path}", create=True) as private, mock.patch.dict(vars(torch_private)):
        vars(torch_private).pop(name, None)
        assert getattr(torch_private, name) is private


def both_modes_with_public_calls(rank):
    """Deleting the names would break torch's own public calls, so this points each at a path that torch lacks."""
    for name, (_, fallback) in torch_private._NAMES.items():
        torch_private._NAMES[name] = ("no_such_name", fallback)
        assert getattr(torch_private, name) is fallback

    def finished(method, **arguments):
        result = method(**arguments, async_finish=True)
        next(each for each in result if isinstance(each, deep_ep.EventOverlap)).current_stream_wait()
        return result

    buffer = make_buffer(rank, num_nvl_bytes=8 << 20)
    round_trip(rank, buffer)
    Step(rank).run(buffer)

    inputs, step = Inputs(rank, Case(seed=1)), Step(rank, seed=1)
    combination = Combination(inputs)
    inputs.check_dispatched(result := finished(buffer.dispatch, **inputs.dispatch_arguments()))
    combination.check(finished(buffer.combine, **combination.arguments, handle=result[4]))
    step.check_dispatched(result := finished(buffer.low_latency_dispatch, **step.dispatch_arguments()))
    step.check_combined(finished(buffer.low_latency_combine, **step.combine_arguments(), handle=result[2])[0])
    buffer.check()


@pytest.mark.parametrize("platform_name", ["collective_cpu", pytest.param("native", marks=pytest.mark.gpu)])
def test_both_modes_with_public_calls_only(platform_name):
    with Pool(2) as pool:  # New ranks, because a process keeps the function that it first looked up.
        pool.run(both_modes_with_public_calls, 2, PLATFORMS[platform_name])


def a_training_step_with_public_calls(rank):
    for name, (_, fallback) in torch_private._NAMES.items():
        torch_private._NAMES[name] = ("no_such_name", fallback)
    network, whole = models.make_network(rank), models.whole_network(rank)
    with (
        mock.patch("torch._C._autograd._top_saved_tensors_default_hooks", side_effect=AttributeError, create=True),
        torch.autograd.graph.save_on_cpu(pin_memory=True),
    ):
        loss = models.mean_loss(network, rank, [0])
    (loss + models.mean_loss(whole, rank, [0])).backward()
    expected = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
    torch.testing.assert_close(deep_ep.nn.clip_grad_norm_(network, 0.1), expected)
    models.assert_alike(network, whole, rank.group, models.gradient)


def test_a_layer_with_public_calls_only():
    with Pool(1) as pool:
        pool.run(a_training_step_with_public_calls, 1, PLATFORMS["collective_cpu"])


def asks_a_gloo_group(rank):
    with mock.patch.object(dist.ProcessGroup, "_device_types", property(mock.Mock(side_effect=AttributeError))):
        return torch_private.carries_cpu_tensors(rank.group)


def test_without_device_types_a_gloo_group_carries_cpu_tensors(pool):
    assert pool.run(asks_a_gloo_group, 1, PLATFORMS["collective_cpu"]) == [True]


@pytest.mark.parametrize(("backend", "expected"), [("nccl", False), ("cuda:nccl", False), ("cpu:gloo,cuda:nccl", True)])
def test_without_device_types_the_backend_configuration_decides(backend, expected):
    with mock.patch.object(dist, "get_backend_config", return_value=str(dist.BackendConfig(backend))):
        assert torch_private.carries_cpu_tensors(object()) is expected


def private_names_in(source):
    """The private names that the source reaches through what it imports from torch, or through a process group."""
    nodes = list(ast.walk(ast.parse(source)))
    paths, roots = [], {"group"}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if path.partition(".")[0] == "torch":
                    paths.append(path)
                    roots.add(alias.asname or alias.name.partition(".")[0])

    def comes_from_torch(node):
        if isinstance(node, ast.Call):
            return comes_from_torch(node.func)
        if isinstance(node, ast.Attribute):
            return node.attr == "group" or comes_from_torch(node.value)
        return isinstance(node, ast.Name) and node.id in roots

    for node in nodes:
        if isinstance(node, ast.Attribute) and comes_from_torch(node.value):
            paths.append(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr" and comes_from_torch(node.args[0]):
            paths.append(ast.unparse(node.args[1]).strip("'"))
    return {name for path in paths for name in path.split(".") if name.startswith("_") and not name.endswith("__")}


def test_no_other_file_uses_a_private_name():
    files = Path(deep_ep.__file__).parent.rglob("*.py")
    found = {path: names for path in files if (names := private_names_in(path.read_text()))}
    assert found == {Path(torch_private.__file__): {"_device_types"}}  # It finds its other names at run time.


@pytest.mark.parametrize(
    "source",
    [
        "import torch._private",
        "from torch._private import name",
        "from torch.distributed import _private",
        "import torch; torch._private.name()",
        "import torch; torch.cuda.Stream()._private",
        "import torch; getattr(torch.cuda, '_private')",
        "import torch.distributed as dist; dist.distributed_c10d._private",
        "from torch import Tensor; Tensor._private",
        "self.group._private",
    ],
)
def test_a_planted_private_name_is_found(source):
    assert private_names_in(source) == {"_private"}
