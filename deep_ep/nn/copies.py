"""The copies of experts in a rank's spare slots, from the forward pass to the backward pass.

Copies live only while their layer runs. The backward pass fetches them again, and then returns their gradients. Every
rank must make those two calls, in one order, whether it holds copies or not. So autograd gets this chain, in which each
step depends on the one before:

    the dispatch's key -> _Fetch -> the experts -> _Join -> the combine
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deep_ep._common import torch_private
from deep_ep.errors import DeepEPError
from deep_ep.nn.copyable import Apply, Copyable
from deep_ep.nn.slots import Arriving, Slots

_NOT_THROUGH_THE_OUTPUT = (
    "with spare_slots, a backward pass must reach the experts through the layer's output. That rules out a loss that "
    "an expert keeps for itself, and a checkpoint with use_reentrant=True inside the layer"
)


class _PartOfCopy(NamedTuple):
    """What autograd saves in place of a copy, or of a view of one."""

    position: int
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class Copies:
    """The copies for one call of a layer."""

    def __init__(self, slots: Slots, experts: Copyable, trained: Sequence[int], fetches_again: bool) -> None:
        """The last two are as in `Agreement`."""
        self._slots, self._experts, self.trained, self._fetches_again = slots, experts, trained, fetches_again
        self._arriving: Arriving | None = None

    @torch_private.outside_torch_modes()
    @torch.no_grad()
    def start_fetch(self) -> None:
        self._arriving = self._slots.fetch()

    def run(self, key: Tensor, run_own: Callable[[], Tensor] | None, apply: Apply) -> Tensor:
        """Returns the results of this rank's own experts, and then those that `apply` gets from the copies.

        The own experts run last, so that they come first in the backward pass, while the copies arrive again.
        """
        dependency, *copies = _Fetch.apply(self, key, *self._experts.tensors)  # type: ignore[no-untyped-call]
        results = []
        if count := self._slots.count:
            with self._without_saving(copies) if can_drop_copies() else contextlib.nullcontext():
                results.append(self._experts.run_copies(copies, count, apply))
        del copies
        if run_own is not None:
            results.insert(0, run_own())
        return _Join.apply(self, dependency, *results)  # type: ignore[no-untyped-call]

    def take(self) -> list[Tensor]:
        """Returns the copies that were fetched last, and lets go of them."""
        copies, self._arriving = self._await_copies(), None
        return copies

    def begin_backward(self) -> None:
        if self._fetches_again:
            self.start_fetch()

    @torch_private.outside_torch_modes()
    def end_backward(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """Takes the gradients of the trained copies, and returns what their owner's tensors get from all of them."""
        if self._fetches_again:
            self.take()  # A rank that has only sent weights has not waited for that yet.
        found: dict[int, Tensor] = {}
        for position, gradient in zip(self.trained, gradients, strict=True):
            found |= self._slots.return_gradient(position, gradient)
        return [found.get(index) if each.requires_grad else None for index, each in enumerate(self._experts.tensors)]

    @torch_private.outside_torch_modes()
    def _await_copies(self) -> list[Tensor]:
        if self._arriving is None:
            raise DeepEPError(_NOT_THROUGH_THE_OUTPUT)
        self._arriving.event.wait()
        return self._arriving.tensors

    def _without_saving(self, copies: Sequence[Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
        """Has autograd save a reference to a copy, and not its memory."""
        positions = {each.data_ptr(): position for position, each in enumerate(copies) if each.numel()}
        return torch.autograd.graph.saved_tensors_hooks(functools.partial(_pack, positions), self._unpack)

    def _unpack(self, saved: _PartOfCopy | tuple[Tensor, int]) -> Tensor:
        if not isinstance(saved, _PartOfCopy):
            tensor, version = saved
            if torch_private.version_of(tensor) != version:  # Autograd does not check this for tensors under hooks.
                raise RuntimeError(
                    "a tensor that an expert needs for its gradient was modified by an inplace operation"
                )
            return tensor
        memory = self._await_copies()[saved.position].view(-1).view(saved.dtype)
        return memory.as_strided(saved.shape, saved.strides, saved.offset)


@torch_private.never_compiled
def _pack(positions: dict[int, int], tensor: Tensor) -> _PartOfCopy | tuple[Tensor, int]:
    """`positions` has each copy's position in an expert's list of tensors, by the first address of its memory."""
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        offset = int(tensor.storage_offset())
        if (position := positions.get(tensor.data_ptr() - offset * tensor.itemsize)) is not None:
            return _PartOfCopy(position, tensor.dtype, offset, tensor.shape, tensor.stride())
    return tensor.detach(), torch_private.version_of(tensor)


def can_drop_copies() -> bool:
    """Whether this rank does without its copies until the backward pass.

    Recomputation and offloading have their own hooks on saved tensors, and keep no copy on the device either.
    """
    return torch.is_grad_enabled() and not torch_private.saved_tensors_have_hooks()


def _take_copies(ctx: Any) -> Copies:
    """A node lives as long as the loss. So it lets go of the copies, and their buffer, as it does of saved tensors."""
    if (copies := ctx.copies) is None:
        raise RuntimeError("trying to backward through the graph a second time; pass retain_graph=True the first time")
    if not torch_private.backward_keeps_graph():
        ctx.copies = None
    return copies


class _Fetch(torch.autograd.Function):
    """Returns an empty tensor for `_Join`, and the copies. Its backward pass sends their gradients to the owners."""

    @staticmethod
    def forward(ctx: Any, copies: Copies, key: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.copies, tensors = copies, copies.take()
        ctx.zeros = [
            functools.partial(torch.zeros, each.shape, dtype=each.dtype, device=each.device) for each in tensors
        ]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for position, each in enumerate(tensors) if position not in copies.trained))
        return torch.empty(0, device=weights[0].device if weights else "cpu"), *tensors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dependency: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if dependency is None:
            raise DeepEPError(_NOT_THROUGH_THE_OUTPUT)
        copies = _take_copies(ctx)
        own = copies.end_backward(
            [ctx.zeros[at]() if (each := gradients[at]) is None else each for at in copies.trained]
        )
        return None, torch.zeros((), dtype=torch.float64, device="cpu"), *own


class _Join(torch.autograd.Function):
    """Joins the results of the rank's own experts and its copies. Its backward pass starts to fetch those again."""

    @staticmethod
    def forward(ctx: Any, copies: Copies, dependency: Tensor, *results: Tensor) -> Tensor:
        ctx.copies, ctx.sizes, ctx.dependency_device = copies, [len(each) for each in results], dependency.device
        return torch.cat(results) if len(results) > 1 else results[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _take_copies(ctx).begin_backward()
        return None, torch.empty(0, device=ctx.dependency_device), *gradient.split(ctx.sizes)
