"""The transfers of redundant experts on the native kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deep_ep._backends.native.window import Window
from deep_ep._backends.normal import Call
from deep_ep._backends.redundancy import Redundancy, SlotTensors


class NativeRedundancy(Redundancy):
    def __init__(self, window: Window) -> None:
        self._window = window

    def copy_weights(self, call: Call, mapping: Tensor, pairs: Sequence[SlotTensors]) -> None:
        window = self._window
        window.module.copy_weights(window.native, self._fields(call, mapping, pairs[0]), list(map(_fields_of, pairs)))

    def add_gradients(self, call: Call, mapping: Tensor, pair: SlotTensors) -> None:
        window, fields = self._window, self._fields(call, mapping, pair)
        elements = window.element[pair.slots.dtype], window.element[pair.experts.dtype]
        window.module.add_gradients(window.native, fields, _fields_of(pair), *elements)

    def _fields(self, call: Call, mapping: Tensor, pair: SlotTensors) -> tuple[Any, ...]:
        """This and `_fields_of` give the tuples that csrc/bindings/transfers.cpp reads."""
        blocks = min(call.num_sms, self._window.limits.sms)
        return call.streams, call.signature, mapping, mapping.size(1), len(pair.experts), blocks


def _fields_of(pair: SlotTensors) -> tuple[Any, ...]:
    return pair.slots, pair.experts, pair.slot_bytes, pair.offset
