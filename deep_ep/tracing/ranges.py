"""What the host does around a traced call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from deep_ep.tracing.writer import Writer

Function = TypeVar("Function", bound=Callable[..., Any])


class Range:
    """Marks a call with an NVTX range. If the call raises, it flushes the trace, since the process may end soon."""

    def __init__(self, writer: Writer, name: str) -> None:
        self._writer, self._name = writer, f"deep_ep {name}"
        self._has_nvtx = torch.version.cuda is not None

    def __enter__(self) -> None:
        if self._has_nvtx:
            torch.cuda.nvtx.range_push(self._name)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._has_nvtx:
            torch.cuda.nvtx.range_pop()
        if error is not None:
            self._writer.flush()

    def around(self, function: Function) -> Function:
        def call(*arguments: Any) -> Any:
            with self:
                return function(*arguments)

        return cast(Function, call)
