"""Has transformers send the tokens of its MoE models through a `Dispatcher`.

transformers shards the experts, runs them, scales their gradients and saves them. Only the exchange of tokens is ours.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from deep_ep._common import checks, settings
from deep_ep.nn import sharding
from deep_ep.nn.dispatcher import Dispatched, Dispatcher

# How transformers runs a rank's experts: from tokens, local expert ids and weights, to each token's weighted sum.
LocalExperts = Callable[[Tensor, Tensor, Tensor], Tensor]

_OLDEST_TRANSFORMERS = "5.23"
_FP16_WARNING = (
    "the experts' weights are fp16, and ep_size is the number of ranks. The FSDP2 of torch 2.13 then makes their "
    "gradients too small by a factor of fsdp_size, with any ep_implementation. Train in bf16 or fp32"
)


def register_transformers(*, num_sms: int = 0, backend: str | None = None, use_fp8_dispatch: bool = False) -> None:
    """Makes `DistributedConfig(ep_implementation="deep_ep")` available in transformers.

    Call it on all ranks before `from_pretrained`. The options are those of `Dispatcher`, and apply to the models that
    are loaded from then on.
    """
    checks.integer("num_sms", num_sms)
    settings.backend(backend)
    import transformers

    try:
        from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface
    except ImportError as error:
        raise ImportError(
            f"transformers {transformers.__version__} has no hook for expert parallelism; register_transformers needs "
            f'{_OLDEST_TRANSFORMERS} or later: pip install "transformers>={_OLDEST_TRANSFORMERS}" accelerate'
        ) from error

    class DeepEP(EPImplementation):  # type: ignore[misc]
        """transformers makes one for each MoE layer, on all ranks."""

        def __init__(self, experts: torch.nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
            super().__init__(experts, ep_mesh, tp_mesh)
            # FSDP2 then has the experts on a mesh of one rank, where it divides an fp16 gradient twice.
            self.misscales_fp16 = tp_mesh.size() < ep_mesh.size() == dist.get_world_size()
            self.experts = experts
            self.dispatcher = Dispatcher(
                self.num_local_experts * ep_mesh.size(),
                ep_mesh,
                num_sms=num_sms,
                backend=backend,
                use_fp8_dispatch=use_fp8_dispatch,
            )

        def __call__(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
            if self.misscales_fp16 and self.experts.training and any(map(_trains_in_fp16, self.experts.parameters())):
                warnings.warn(_FP16_WARNING, stacklevel=1)
            return _run_layer(self.dispatcher, self.experts_forward, self.tp_mesh, x, indices, weights)

    EPImplementationInterface.register("deep_ep", DeepEP)


def _trains_in_fp16(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype == torch.float16


def _run_layer(
    dispatcher: Dispatcher, experts: LocalExperts, tp_mesh: DeviceMesh, x: Tensor, indices: Tensor, weights: Tensor
) -> Tensor:
    # The ranks of `tp_mesh` have the same tokens. If each sent them all, the experts' gradients would be too large.
    dispatched = dispatcher.dispatch(*(sharding.own_share(each, tp_mesh) for each in (x, indices, weights)))
    y = _run_experts(experts, dispatched, weights.dtype).to(x.dtype)
    return sharding.gather_shares(dispatcher.combine(y, dispatched.handle), tp_mesh, x.size(0))


def _run_experts(experts: LocalExperts, dispatched: Dispatched, weight_dtype: torch.dtype) -> Tensor:
    """Presents each row as a token that has chosen one expert."""
    rows, weights, counts, _ = dispatched
    ids = torch.repeat_interleave(counts.to(rows.device, non_blocking=True), output_size=rows.size(0))
    arguments = rows, ids[:, None], weights[:, None].to(weight_dtype)
    # The experts fail without rows, but must run, so that FSDP finds their gradients on all ranks. They then get one
    # row of zeros. They always get it in a compiled graph, which cannot depend on the number of rows.
    if torch.compiler.is_compiling() or not len(rows):
        return experts(*(functional.pad(each, (0, 0, 1, 0)) for each in arguments))[1:]
    return experts(*arguments)
