"""`ExpertParallel`: a module that sends tokens to their experts, runs those, and combines the results."""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from deep_ep._common import torch_private
from deep_ep.nn import agreement, balancing, operators, sharding
from deep_ep.nn.connection import Group
from deep_ep.nn.copyable import Copyable, copyable
from deep_ep.nn.dispatcher import Dispatched, Dispatcher
from deep_ep.nn.experts import ExpertList, GroupedExpertsHolder, holds_experts
from deep_ep.nn.gated import GatedExperts
from deep_ep.nn.wrappers import WrapperGuard

# Runs all of a rank's experts, given the rows grouped by expert and each expert's number of rows.
GroupedExperts = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_OneByOne = ExpertList  # Its name in pickles of version 1.


class ExpertParallel(torch.nn.Module):
    """The experts of a Mixture-of-Experts layer, spread over the ranks of a group.

    Each expert's gradient comes from the tokens of all ranks, so it must not be all-reduced over that group. The layer
    raises if DDP or FSDP would do that. Its parameters are named by their experts' global numbers.
    """

    experts: GroupedExperts
    spare_slots: int = 0  # The defaults are for a pickle of release 1.3.
    min_rows: int | None = None

    def __init__(
        self,
        experts: Iterable[torch.nn.Module] | GroupedExperts,
        num_experts: int,
        group: Group | None = None,
        *,
        num_sms: int = 0,
        backend: str | None = None,
        average_gradients: bool = False,
        use_fp8_dispatch: bool = False,
        spare_slots: int = 0,
        min_rows: int | None = None,
        max_rows: int | None = None,
    ) -> None:
        """
        Args:
            experts: This rank's experts. Either a list of modules that each map `[rows, hidden]` to
                `[rows, any width]`, or one module or function for them all, such as `GatedExperts`. That gets the rows
                grouped by expert, and `counts` as in `Dispatched`.
            num_experts, group, num_sms, backend, use_fp8_dispatch, max_rows: As for `Dispatcher`. If the experts are
                `GatedExperts` with a mesh, that is the default group.
            average_gradients: Makes an expert's gradient the mean over the group's ranks, as DDP and FSDP do for the
                other parameters, and not the sum.
            spare_slots: Balances each batch: a rank may run copies of this many experts of busier ranks on its node.
            min_rows: The fewest rows for which a copy is made. By default it follows from the link between the GPUs.
        """
        super().__init__()
        agreement.checked_options(spare_slots, min_rows)
        self.spare_slots, self.min_rows = spare_slots, min_rows
        if group is None and (gated := _gated_experts_in(experts)):
            group = gated.mesh
        self.dispatcher = dispatcher = Dispatcher(
            num_experts,
            group,
            num_sms=num_sms,
            backend=backend,
            average_gradients=average_gradients,
            use_fp8_dispatch=use_fp8_dispatch,
            max_rows=max_rows,
        )
        self._guard = WrapperGuard(self, dispatcher._layer)
        if isinstance(experts, Iterable):
            experts = ExpertList(experts)
            if len(experts) != (expected := dispatcher.num_local_experts):
                raise ValueError(
                    f"experts has {len(experts)} modules; it must have this rank's {expected} of {num_experts}"
                )
        elif gated := _gated_experts_in(experts):
            _check_same_share(gated, dispatcher)
        elif isinstance(experts, torch.nn.Module) and _seems_to_hold_all(experts, dispatcher):
            warnings.warn(
                f"the experts' weights have {num_experts} in their first dimension, so they seem to hold all experts. "
                f"This rank runs only {dispatcher.num_local_experts}, from expert {dispatcher.first_expert} on",
                stacklevel=2,
            )
        self.experts = experts
        self._guard.check()
        if spare_slots:
            self._what_to_balance()

    def forward(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """Returns each token's weighted sum of its experts. `x` is `[..., hidden]`, and the others `[..., top-k]`."""
        _check_same_token_order(x=x, topk_idx=topk_idx, topk_weights=topk_weights)
        batch = [torch.atleast_2d(each).flatten(0, -2) for each in (x, topk_idx, topk_weights)]
        if self.spare_slots:
            combined = self._run_balanced(*batch)
        else:
            dispatched = self.dispatcher.dispatch(*batch)
            combined = self.dispatcher.combine(_run(self.experts, dispatched), dispatched.handle, dispatched.weights)
        # If the result counted as a view, adding to it in place would remove the hook that FSDP2 puts on it.
        reshape = torch.reshape if torch.compiler.is_compiling() else torch_private.view_as_new_tensor
        return reshape(combined, (*x.shape[:-1], combined.size(1)))

    @property
    def max_rows(self) -> int | None:
        """As in the constructor. It may be changed between calls."""
        return self.dispatcher.max_rows

    @max_rows.setter
    def max_rows(self, value: int | None) -> None:
        self.dispatcher.max_rows = value

    def check(self) -> None:
        """Waits for the calls of all layers of the group, and raises the error of any that failed after it returned."""
        self.dispatcher.check()

    def extra_repr(self) -> str:
        options = {"spare_slots": self.spare_slots, "min_rows": self.min_rows, "max_rows": self.max_rows}
        return ", ".join(f"{name}={value}" for name, value in options.items() if value)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Raises if a wrapper has mixed the experts, so that they are never saved in that state."""
        self._guard.check()
        return super().state_dict(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._with_global_names(value) if name == "experts" else value)
        if name == torch_private.FSDP_MARK:
            self._guard.check()

    def __getstate__(self) -> dict[str, Any]:
        return torch.nn.Module.__getstate__(self) | {"_guard": self._guard.damage}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)
        self._guard = WrapperGuard(self, self.dispatcher._layer, damage=state.get("_guard"))

    @torch_private.never_compiled
    def _run_balanced(self, *batch: torch.Tensor) -> torch.Tensor:
        return balancing.run_balanced(
            self.dispatcher, *self._what_to_balance(), self.experts, _run, *batch, weighs=True
        )

    def _what_to_balance(self) -> tuple[agreement.Options, Copyable]:
        """Checks the options and the experts. Both may change between calls."""
        local = self.dispatcher.num_local_experts
        return agreement.checked_options(self.spare_slots, self.min_rows, local), copyable(self.experts, local)

    def _with_global_names(self, experts: Any) -> Any:
        """Returns the experts in a form in which their tensors' names differ from those of other ranks' experts."""
        dispatcher, peers = self.dispatcher, self._guard.peers
        if isinstance(experts, ExpertList):
            experts.place(dispatcher.first_expert, dispatcher.num_experts)
        if isinstance(experts, GroupedExpertsHolder):  # It may come from a layer with another group.
            experts = experts.unwrapped
        is_only_rank = dispatcher.num_local_experts == dispatcher.num_experts
        if not isinstance(experts, torch.nn.Module) or is_only_rank or holds_experts(experts):
            return experts
        parameters = list(experts.parameters())
        if peers and parameters and all(sharding.ranks_of(each) >= peers for each in parameters):
            return experts  # DTensors that are spread over the group already say which part each rank has.
        return GroupedExpertsHolder(experts, dispatcher.first_expert, dispatcher.num_local_experts)


def _run(experts: GroupedExperts, dispatched: Dispatched) -> torch.Tensor:
    rows, _, counts, _ = dispatched
    y = experts(rows, counts)
    if y.dim() != 2:
        raise ValueError(f"the experts returned {y.dim()} dimensions; they must return [rows, any width]")
    if not torch.compiler.is_compiling():  # The compiler cannot compare numbers of rows.
        operators.check_row_count(y.size(0), rows.size(0))
    return y


def _gated_experts_in(experts: object) -> GatedExperts | None:
    """Also finds them inside a wrapper, such as that of `torch.compile`."""
    while isinstance(experts, torch.nn.Module) and not isinstance(experts, GatedExperts | Iterable | ExpertParallel):
        experts = children[0] if len(children := list(experts.children())) == 1 else None
    return experts if isinstance(experts, GatedExperts) else None


def _check_same_share(experts: GatedExperts, dispatcher: Dispatcher) -> None:
    """Raises unless this rank holds the very experts whose tokens it receives."""
    total, local = dispatcher.num_experts, dispatcher.num_local_experts
    if experts.mesh is None:
        if experts.num_experts != local:
            raise ValueError(
                f"experts has all its {experts.num_experts} on this rank, which is to run {local} of {total}. To share "
                f"them out, give them a mesh: GatedExperts({total}, {experts.hidden}, {experts.width}, mesh)"
            )
        return
    if experts.num_experts != total:
        raise ValueError(
            f"num_experts is {total}, but experts has {experts.num_experts}; both are the total of all ranks"
        )
    assert dispatcher._layer is not None
    if (mesh := experts.mesh.mesh.tolist()) != (group := dispatcher._layer.connection.job_ranks()):
        raise ValueError(f"the experts' mesh has ranks {mesh} and the group {group}; they must be the same, in order")


def _seems_to_hold_all(experts: torch.nn.Module, dispatcher: Dispatcher) -> bool:
    stacked = {len(each) for each in experts.parameters() if each.dim() == 3 and not sharding.ranks_of(each)}
    return dispatcher.num_local_experts < dispatcher.num_experts and stacked == {dispatcher.num_experts}


def _check_same_token_order(**tensors: torch.Tensor) -> None:
    """The leading dimensions must be equal, or differ only in that one tensor has flattened some of them."""
    for (name, tensor), (other_name, other) in itertools.combinations(tensors.items(), 2):
        if other.dim() == 1 and tensor.dim() > 1 and tensor.shape[:-1].numel() != 1:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} and {other_name} {list(other.shape)}; {other_name} must end in "
                "a dimension for the top-k, even if that is 1"
            )
        if tensor.dim() <= 2 or other.dim() <= 2 or tensor.shape[:-1] == other.shape[:-1] or not tensor.numel():
            continue
        a, b = (list(itertools.accumulate((1, *each.shape[:-1]), operator.mul)) for each in (tensor, other))
        if not (all(product in b for product in a) or all(product in a for product in b)):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} and {other_name} {list(other.shape)}; they must have the same "
                "tokens in the same order, so all dimensions but the last must be equal or flattened"
            )
