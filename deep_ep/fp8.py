"""The FP8 cast of low-latency dispatch, and its inverse, for callers who cast their own tokens."""

from __future__ import annotations

import torch

from deep_ep._common import checks
from deep_ep._common.cast import GROUP, MANTISSA_BITS, cast_of, quantize


def quantize_fp8(
    x: torch.Tensor, round_scale: bool = False, use_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Casts `[tokens, hidden]` to e4m3 with a scale for every 128 channels: a pair that `dispatch` takes as `x`.

    The scales are fp32. `round_scale` rounds them up to powers of two. `use_ue8m0`, which needs `round_scale`, packs
    the biased exponents of four scales into each int32.
    """
    rows, cast = (
        checks.tensor("x", x, ("tokens", "hidden"), (torch.bfloat16, torch.float16, torch.float32)),
        cast_of(True, round_scale, use_ue8m0),
    )
    if rows.size(1) % (multiple := cast.channels_per_scale_word):
        raise ValueError(f"x has hidden size {rows.size(1)}; it must be a multiple of {multiple}")
    return quantize(rows.detach(), cast)


def dequantize_fp8(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Undoes `quantize_fp8`, or the cast of a dispatch. `values` is `[..., hidden]`, and `scales` `[..., groups]`."""
    if values.dtype != torch.float8_e4m3fn or scales.dtype not in (torch.float32, torch.int32):
        raise TypeError(
            f"values and scales are {values.dtype} and {scales.dtype}; they must be float8_e4m3fn, and float32 or int32"
        )
    if scales.dtype == torch.int32:
        exponents = scales[..., None] >> torch.arange(0, 32, 8, dtype=torch.int32, device=scales.device) & 0xFF
        scales = (exponents.flatten(-2) << MANTISSA_BITS).view(torch.float32)
    if (*scales.shape[:-1], GROUP * scales.size(-1)) != values.shape:
        raise ValueError(
            f"values has shape {list(values.shape)}, but there are {list(scales.shape)} scales of {GROUP} channels"
        )
    # These types hold every e4m3 value, and torch multiplies in fp32 and rounds once. So no fp32 copy is needed.
    wide = values.to(dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32)
    wide.unflatten(-1, (scales.size(-1), GROUP)).mul_(scales[..., None])
    return wide.to(dtype)
