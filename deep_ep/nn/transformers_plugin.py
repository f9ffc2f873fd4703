"""Has transformers send the tokens of its MoE models through a `Dispatcher`.

transformers shards the experts, runs them, scales their gradients and saves them. Only the exchange of tokens is ours.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from deep_ep._common import checks, settings, torch_private
from deep_ep.nn import agreement, balancing, sharding
from deep_ep.nn.copyable import Apply, StackedExperts
from deep_ep.nn.dispatcher import Dispatched, Dispatcher

# How transformers runs a rank's experts: from tokens, local expert ids and weights, to each token's weighted sum.
LocalExperts = Callable[[Tensor, Tensor, Tensor], Tensor]

_OLDEST_TRANSFORMERS = "5.23"
_FP16_WARNING = (
    "the experts' weights are fp16, and ep_size is the number of ranks. The FSDP2 of torch 2.13 then makes their "
    "gradients too small by a factor of fsdp_size, with any ep_implementation. Train in bf16 or fp32"
)


def register_transformers(
    *,
    num_sms: int = 0,
    backend: str | None = None,
    use_fp8_dispatch: bool = False,
    spare_slots: int = 0,
    min_rows: int | None = None,
) -> None:
    """Makes `DistributedConfig(ep_implementation="deep_ep")` available in transformers.

    Call it on all ranks before `from_pretrained`. The options are those of `ExpertParallel`, and apply to the models
    that are loaded from then on.
    """
    checks.integer("num_sms", num_sms)
    settings.backend(backend)
    options = agreement.checked_options(spare_slots, min_rows)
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
            # The ranks of `tp_mesh` have the same tokens. If each sent them all, the gradients would be too large.
            batch = [sharding.own_share(each, self.tp_mesh) for each in (x, indices, weights)]
            if options.spare_slots:
                y = _run_balanced(self.dispatcher, options, self.experts, self.experts_forward, *batch)
            else:
                dispatched = self.dispatcher.dispatch(*batch)
                y = self.dispatcher.combine(
                    _run_experts(self.experts_forward, dispatched, weights.dtype), dispatched.handle
                )
            return sharding.gather_shares(y, self.tp_mesh, x.size(0))

    EPImplementationInterface.register("deep_ep", DeepEP)


def _trains_in_fp16(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype == torch.float16


class _Experts(StackedExperts):
    """The `forward` of transformers' module is the whole exchange by now, so copies run that of its class."""

    def run_copies(self, copies: Sequence[Tensor], count: int, apply: Apply) -> Tensor:
        def with_own_forward(module: Any) -> Tensor:
            module.num_experts = count  # The module is a snapshot, so this does not last.
            return apply(functools.partial(type(module).forward, module))

        return super().run_copies(copies, count, with_own_forward)


@torch_private.never_compiled
def _run_balanced(
    dispatcher: Dispatcher, options: agreement.Options, module: torch.nn.Module, own: LocalExperts, *batch: Tensor
) -> Tensor:
    run = functools.partial(_run_experts, weight_dtype=batch[-1].dtype)
    return balancing.run_balanced(dispatcher, options, _Experts(module, dispatcher.num_local_experts), own, run, *batch)


def _run_experts(experts: LocalExperts, dispatched: Dispatched, weight_dtype: torch.dtype) -> Tensor:
    """Presents each row as a token that has chosen one expert."""
    rows, weights, counts, _ = dispatched
    ids = torch.repeat_interleave(counts.to(rows.device, non_blocking=True), output_size=rows.size(0))
    arguments = rows, ids[:, None], weights[:, None].to(weight_dtype)
    # The experts fail without rows, but must run, so that FSDP finds their gradients on all ranks. They then get one
    # row of zeros. They always get it in a compiled graph, which cannot depend on the number of rows.
    if torch.compiler.is_compiling() or not len(rows):
        return experts(*(functional.pad(each, (0, 0, 1, 0)) for each in arguments))[1:].to(rows.dtype)
    return experts(*arguments).to(rows.dtype)
