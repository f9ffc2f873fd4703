"""`Dispatcher`: differentiable dispatch and combine on an `ElasticBuffer`."""

from __future__ import annotations

import copy
import weakref
from typing import Any, NamedTuple

import torch

from deep_ep._common import cast, checks, limits, torch_private
from deep_ep._plan import arguments
from deep_ep._plan.balancing import BalancingCalls
from deep_ep.errors import DeepEPError
from deep_ep.nn import compiled, connection, operators, registry

_PICKLE_VERSION = 2  # Version 1 has no such field, and names its buffer in a way that means nothing here.


class Dispatched(NamedTuple):
    """What a dispatch returns: one row for each pair of a received token and one of its experts on this rank.

    The rows are ordered by expert, then by source rank, then by token. With `max_rows` there are that many, of which
    only the first `counts.sum()` are in use.
    """

    rows: torch.Tensor  # [rows, hidden]
    weights: torch.Tensor  # fp32 [rows]
    counts: torch.Tensor  # int64 [local experts]. It is on the CPU, or with `max_rows` on the rows' device.
    handle: tuple[torch.Tensor, int]  # To be passed to `Dispatcher.combine`.


class Dispatcher:
    """Differentiable dispatch and combine.

    All ranks construct it together, and then make the same calls in the same order, in the backward pass too.
    """

    _max_rows = 0  # The default is for a pickle of release 1.3.

    def __init__(
        self,
        num_experts: int,
        group: connection.Group | None = None,
        *,
        num_sms: int = 0,
        backend: str | None = None,
        average_gradients: bool = False,
        use_fp8_dispatch: bool = False,
        max_rows: int | None = None,
    ) -> None:
        """
        Args:
            num_experts: The total over all ranks. Each rank holds an equal, consecutive range of them.
            group: A process group or a one-dimensional `DeviceMesh`; by default the whole job. All dispatchers of a
                group share one buffer, which is freed with the last of them. To choose the buffer's time-out or its
                lifetime, pass an `ElasticBuffer` here.
            num_sms, backend: As for `ElasticBuffer`.
            average_gradients: Divides by the number of ranks the gradient of everything between `dispatch` and
                `combine`, as DDP and FSDP do for the other parameters. All ranks must pass the same.
            use_fp8_dispatch: Sends the tokens as FP8, cast by `quantize_fp8`, and casts the rows back on arrival. The
                combine and all gradients keep their types. All ranks must pass the same.
            max_rows: The most rows that this rank's experts get in one call. The host then does not wait for their
                number, so a CUDA graph can capture the calls. If a batch has more for any rank, its results are NaN on
                all ranks, and `check` or the next call raises `MaxRowsError`. Set it on all ranks or on none.
        """
        self.max_rows = max_rows
        shared, number = connection.connect_layer(group, backend)
        ranks = shared.buffer.group_size
        self.num_experts = checks.expert_count("num_experts", num_experts, ranks)
        self.num_local_experts = self.num_experts // ranks
        self.first_expert = shared.buffer.rank * self.num_local_experts
        self.num_sms = checks.integer("num_sms", num_sms)
        self._divisor = ranks if average_gradients else 1
        self._use_fp8_dispatch = bool(use_fp8_dispatch)
        self._register(registry.Layer(shared, number, self.num_experts, self._use_fp8_dispatch, weakref.ref(self)))

    @property
    def average_gradients(self) -> bool:
        return self._divisor > 1

    @property
    def use_fp8_dispatch(self) -> bool:
        return self._use_fp8_dispatch

    @property
    def max_rows(self) -> int | None:
        """It may be changed between calls."""
        return self._max_rows or None

    @max_rows.setter
    def max_rows(self, value: int | None) -> None:
        self._max_rows = 0 if value is None else checks.integer("max_rows", value, 1, limits.MAX_ROWS)

    @torch_private.never_compiled
    def check(self) -> None:
        """Waits for the calls of all layers of the group, and raises the error of any that failed after it returned."""
        shared = registry.layers[self._key].connection
        shared.buffer.check()
        if shared.faults is not None:
            shared.faults.raise_any()

    def dispatch(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> Dispatched:
        """Sends each token to its experts. Ranks may have different numbers of tokens, including zero.

        Args:
            x: bf16, fp16 or fp32 `[tokens, hidden]`.
            topk_idx: `[tokens, top-k]`; -1 is no expert. A token may not name the same expert twice.
            topk_weights: `[tokens, top-k]`, of any float type.
        """
        return self._dispatch(x, topk_idx, topk_weights, spare_slots=0)

    def combine(
        self, rows: torch.Tensor, handle: tuple[torch.Tensor, int], weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns the sum of each token's rows. Their width may differ from the dispatch's.

        Args:
            weights: One for each row, such as the dispatch's `weights`. Each row is multiplied by its weight while it
                is added, which takes less time and memory than doing so beforehand.
        """
        combine = compiled.combine if torch.compiler.is_compiling() else operators.combine
        key, tokens = handle
        return combine(rows, key, None if weights is None else weights.float(), tokens, self._divisor)

    def _dispatch(
        self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor, spare_slots: int
    ) -> Dispatched:
        """Each rank's spare slots count as further experts, after its own."""
        self._check_fp8_size(x)
        ranks, places = self.num_experts // self.num_local_experts, self.num_local_experts + spare_slots
        dispatch = compiled.dispatch if torch.compiler.is_compiling() else operators.dispatch
        rows, weights, counts, key = dispatch(
            x,
            topk_weights.float(),
            self._anchor,
            self._divisor,
            topk_idx,
            self._key,
            ranks * places,
            places,
            self.num_sms,
            self._max_rows,
        )
        return Dispatched(rows, weights, counts, (key, x.size(0)))

    def _balancing_calls(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> BalancingCalls:
        """Makes the checks of a dispatch before anything is sent, and returns the calls that balancing adds."""
        layer = registry.layers[self._key]
        if layer.before_dispatch is not None:
            layer.before_dispatch()
        if layer.connection.faults is not None:
            layer.connection.faults.raise_before_call(layer.number)
        self._check_fp8_size(x)
        layer.connection.buffer._endpoint.backend.accept("x", arguments.rows_payload(x).rows.device)
        checks.tensor("topk_weights", topk_weights, checks.topk_idx(topk_idx, len(x), x.device).shape, None, x.device)
        return layer.connection.buffer._layer_calls(layer.number, self.num_sms)

    def _check_fp8_size(self, x: torch.Tensor) -> None:
        if self._use_fp8_dispatch and x.dim() == 2 and x.size(1) % cast.GROUP:
            raise ValueError(f"x has hidden size {x.size(1)}; use_fp8_dispatch needs a multiple of {cast.GROUP}")

    def __getstate__(self) -> dict[str, Any]:
        layer = self._layer
        origin = None if layer is None else (layer.connection.id_for_pickle(), layer.number)
        return self._settings() | {"_version": _PICKLE_VERSION, "_origin": origin}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("_version", 1)) > _PICKLE_VERSION:
            raise DeepEPError(f"this Dispatcher was pickled in format {version}; loading it needs a newer deep_ep")
        vars(self).update({"_divisor": 1, "_use_fp8_dispatch": False} | state)
        pickle_id, original = vars(self).pop("_origin", None) or (None, 0)
        self._register_copy(connection.find(pickle_id), original)

    def __deepcopy__(self, memo: dict[int, Any]) -> Dispatcher:
        """Unlike a pickle, a copy does not keep the buffer alive once it is gone itself."""
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(self._settings(), memo))
        duplicate._register_copy(*((self._layer.connection, self._layer.number) if self._layer else (None, 0)))
        return duplicate

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_layer", "_key", "_anchor")}

    def _register_copy(self, shared: connection.Connection | None, original: int) -> None:
        settings = self.num_experts, self._use_fp8_dispatch, weakref.ref(self)
        self._register(None if shared is None else registry.Layer(shared, shared.number_for_copy(original), *settings))

    @torch_private.outside_torch_modes()
    @torch.inference_mode(False)
    def _register(self, layer: registry.Layer | None) -> None:
        """`layer` is None if the dispatcher comes from another process. It then gets a key that names nothing."""
        self._layer = layer
        self._key = torch.zeros((), dtype=torch.float64, device="cpu") if layer is None else registry.layers.add(layer)
        # An input that requires a gradient, so that a dispatch enters the autograd graph even if no other input does.
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
