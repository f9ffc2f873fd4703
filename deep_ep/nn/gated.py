"""`GatedExperts`: the usual feed-forward experts of a language model, with their weights stacked."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from deep_ep._common import checks
from deep_ep.nn import sharding
from deep_ep.nn.experts import run_in_turn

_GROUPED_GEMM_ALIGNMENT = 16  # In bytes. Both widths of a weight must be multiples of it.


class GatedExperts(torch.nn.Module):
    """Experts that each compute `down(activation(gate(x)) * up(x))`, without biases.

    The weights have the names and layout that transformers gives them:

        gate_up_proj   [num_experts, 2 * width, hidden], with the gate in the first half
        down_proj      [num_experts, hidden, width]
    """

    def __init__(
        self,
        num_experts: int,
        hidden: int,
        width: int,
        mesh: DeviceMesh | None = None,
        *,
        activation: Callable[[Tensor], Tensor] = functional.silu,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """
        Args:
            num_experts: The total over the mesh.
            hidden, width: The size of a token, and the size of an expert's inner layer.
            mesh: The one-dimensional mesh of the ranks that share out the experts. The weights are then DTensors with
                `Shard(0)` on it. Without a mesh they are plain tensors, and this rank holds all `num_experts`.
            device: With a mesh, the weights go to the mesh's device unless this is "meta".
        """
        super().__init__()
        ranks = 1 if mesh is None else sharding.one_dimensional("mesh", mesh).size()
        self.num_experts = checks.expert_count("num_experts", num_experts, ranks)
        self.num_local_experts = self.num_experts // ranks
        self.hidden, self.width = checks.integer("hidden", hidden, 1), checks.integer("width", width, 1)
        if isinstance(activation, type) or not callable(activation):
            raise TypeError(f"activation is {activation!r}; it must be a function or a module, such as torch.nn.GELU()")
        self.mesh, self.activation = mesh, activation
        if mesh is not None and not torch.empty(0, device=device).is_meta:
            device = mesh.device_type

        def new_weight(outputs: int, inputs: int) -> torch.nn.Parameter:
            local = torch.empty(self.num_local_experts, outputs, inputs, device=device, dtype=dtype)
            return torch.nn.Parameter(local if mesh is None else sharding.join_first_dimension(local, mesh))

        self.gate_up_proj = new_weight(2 * self.width, self.hidden)
        self.down_proj = new_weight(self.hidden, self.width)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weights from `torch.nn.Linear`'s distribution. It also works after `fully_shard` and `to_empty`.

        Each expert has its own seed. So ranks that have called `torch.manual_seed` alike get different experts, and
        the model does not depend on the number of ranks.
        """
        for weight in (self.gate_up_proj, self.down_proj):
            if weight.is_meta:
                continue
            local, (experts, *within_expert) = sharding.local_part(weight), sharding.local_slices(weight)
            first_seed, bound = int(torch.randint(2**31, (), device="cpu")), 1 / math.sqrt(weight.size(2))
            generator, whole = torch.Generator(local.device), local.new_empty(weight.shape[1:])
            for expert, part in enumerate(local, experts.start):
                whole.uniform_(-bound, bound, generator=generator.manual_seed(first_seed + expert))
                part.copy_(whole[tuple(within_expert)])

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` is `[rows, hidden]`, grouped by local expert. `counts` has each local expert's number of rows.

        Any rows past their sum are unused, and their results are undefined.
        """
        gate_up, down = sharding.local_part(self.gate_up_proj), sharding.local_part(self.down_proj)
        if torch.is_autocast_enabled(device := rows.device.type):  # Autocast does not know the grouped GEMM.
            rows, gate_up, down = (each.to(torch.get_autocast_dtype(device)) for each in (rows, gate_up, down))
        _check_rows(rows, gate_up)
        checks.tensor("counts", counts, (gate_up.size(0),), checks.INDEX_TYPES)
        # The compiler cannot compare numbers of rows.
        if counts.is_cpu and not torch.compiler.is_compiling() and (total := int(counts.sum())) > len(rows):
            raise ValueError(f"counts add up to {total}, but there are {len(rows)} rows")
        gate, up = _grouped_linear(rows, gate_up, counts).chunk(2, 1)
        return _grouped_linear(self.activation(gate) * up, down, counts)

    def extra_repr(self) -> str:
        return f"{self.num_local_experts} of {self.num_experts} experts, hidden={self.hidden}, width={self.width}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Also takes plain tensors that have all the experts, as a model in one process saves them."""
        for name, weight in self.named_parameters(recurse=False):
            given = state_dict.get(prefix + name)
            if not isinstance(given, Tensor) or given.shape != weight.shape:
                continue  # torch reports it.
            if sharding.ranks_of(weight) and not sharding.ranks_of(given):
                state_dict[prefix + name] = sharding.spread_like(weight, given)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _check_rows(rows: Tensor, weights: Tensor) -> None:
    """The messages speak of tokens, since the user of a layer never sees its rows."""
    if rows.dim() != 2 or rows.size(1) != weights.size(2):
        raise ValueError(
            f"the experts got tokens of shape {list(rows.shape)}, but were made with hidden={weights.size(2)}"
        )
    if rows.device != weights.device:
        fix = "call to_empty, and then reset_parameters or load a state dict" if weights.is_meta else "move one of them"
        raise ValueError(f"the experts got tokens on {rows.device}, but their weights are on {weights.device}; {fix}")
    if rows.dtype != weights.dtype:
        raise TypeError(
            f"the experts got tokens of {rows.dtype}, but their weights are {weights.dtype}; cast one of them, or use "
            "torch.autocast"
        )


def _grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Applies each expert's weight to its rows. An expert without rows gets a gradient of zero."""
    if not _has_grouped_gemm(rows, weights):
        return run_in_turn(
            [functools.partial(functional.linear, weight=each) for each in weights.unbind()], rows, counts
        )
    ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
    result = functional.grouped_mm(rows.contiguous(), weights.mT, offs=ends)
    if result.requires_grad and not torch.compiler.is_compiling():
        result.register_hook(Tensor.contiguous)  # Its backward pass refuses a gradient such as that of `sum()`.
    return result


def _has_grouped_gemm(rows: Tensor, weights: Tensor) -> bool:
    """torch has one from 2.10 on. For other types than bf16 that is itself a loop, which cannot be compiled."""
    if not torch.compiler.is_compiling() and not len(rows):  # It may refuse the strides of an empty tensor.
        return False
    is_aligned = all(size * weights.element_size() % _GROUPED_GEMM_ALIGNMENT == 0 for size in weights.shape[1:])
    return hasattr(functional, "grouped_mm") and rows.dtype == torch.bfloat16 and is_aligned
