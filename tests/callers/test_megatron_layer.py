"""megatron-core's whole MoE layer, with its HybridEP dispatcher, matches one process."""

import functools
import importlib.metadata
import importlib.util
import sys
import typing
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.nn import balanced
from tests.nn.balanced import EXPERTS, HIDDEN, TOPK, WIDTH
from tests.pool import PLATFORMS, Pool

RANKS = 2
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("megatron") or torch.version.cuda is not None,
    reason="needs megatron-core, which `nox -s tests` installs, and a torch without CUDA",
)


class CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {name: "cpu" if name == "device" else value for name, value in (keywords or {}).items()}
        return function(*arguments, **keywords)


@functools.cache
def start_megatron():
    """Megatron expects a GPU, triton and Python 3.12. Its layer runs without them, once it has been imported."""
    import torch._inductor.compile_fx  # It must not see the mock of triton.

    sys.modules.update(dict.fromkeys(("triton", "triton.language"), mock.MagicMock(__version__="3.5.0")))
    mock.patch.object(typing, "override", lambda function: function, create=True).start()
    mock.patch.object(torch, "compile", lambda function=None, **_: function or (lambda each: each)).start()
    mock.patch.object(torch.cuda, "current_device", lambda: "cpu").start()
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)


def new_layer(**options):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=1,
        hidden_size=HIDDEN,
        moe_ffn_hidden_size=WIDTH,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOPK,
        expert_model_parallel_size=RANKS,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        use_cpu_initialization=True,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend="hybridep",
        **options,
    )
    return get_moe_module_spec(use_te=False, num_experts=EXPERTS, moe_grouped_gemm=False)(config=config, layer_number=1)


def train(rank, options):
    start_megatron()
    weights, router = balanced.whole_weights("cpu"), balanced.whole_weights("cpu", seed=1)[0][:, 0].detach()
    with CudaMeansCpu():
        layer = new_layer(**options)
    own = [balanced.own_part(each, rank.group) for each in weights]
    for expert, *values in zip(layer.experts.local_experts, *own, strict=True):
        for parameter, value in zip(expert.parameters(), values, strict=True):
            parameter.data = value.detach().clone()
    layer.router.weight.data = router.clone()

    xs = [balanced.batch(rank, source, tokens=20 + 7 * source)[0] for source in range(RANKS)]
    with CudaMeansCpu():
        y = layer(x := xs[rank.index].detach()[:, None].requires_grad_())[0]
        y.sin().sum().backward()

    routers, outputs = [router.clone().requires_grad_() for _ in xs], []
    for each, its_router in zip(xs, routers, strict=True):
        scores, indices = (each @ its_router.T).topk(TOPK)
        outputs.append(balanced.in_one_process(weights, each, indices, scores.softmax(1)))
    torch.cat(outputs).sin().sum().backward()
    actual = [y[:, 0], x.grad[:, 0], layer.router.weight.grad, *balanced.expert_gradients(layer.experts)]
    expected = [outputs[rank.index], xs[rank.index].grad, routers[rank.index].grad]
    balanced.assert_close(actual, [*expected, *(balanced.own_part(each.grad, rank.group) for each in weights)])


def test_forward_and_backward():
    with Pool(RANKS) as pool:  # Megatron makes its groups of the whole job, and these processes are changed for good.
        for options in [
            {"moe_hybridep_routing_map_mode": "bool"},
            {"moe_hybridep_routing_map_mode": "indices"},
            {"moe_hybridep_pad_uneven_dispatch_inputs": True},
        ]:
            pool.run(train, RANKS, PLATFORMS["collective_cpu"], options=options)
