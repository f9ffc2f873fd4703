"""The FP8 cast of low-latency dispatch, in torch. It gives the same bits as the kernel."""

from __future__ import annotations

import enum

import torch

GROUP = 128  # Channels that share a scale.
_LARGEST = 448.0
_SMALLEST_RANGE = 1e-4
MANTISSA_BITS = 23


class Cast(enum.IntEnum):
    NONE = 0
    FP8 = 1
    FP8_POWER_OF_TWO = 2
    FP8_UE8M0 = 3  # Powers of two, with four biased exponents to an int32.

    @property
    def channels_per_scale_word(self) -> int:
        return 4 * GROUP if self is Cast.FP8_UE8M0 else GROUP

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.int32 if self is Cast.FP8_UE8M0 else torch.float32


def cast_of(use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> Cast:
    if not use_fp8:
        return Cast.NONE
    if use_ue8m0 and not round_scale:
        raise ValueError("use_ue8m0 is True, which needs round_scale=True")
    return Cast.FP8_UE8M0 if use_ue8m0 else Cast.FP8_POWER_OF_TWO if round_scale else Cast.FP8


def quantize(x: torch.Tensor, cast: Cast) -> tuple[torch.Tensor, torch.Tensor]:
    """`[tokens, hidden]` to e4m3 values, and the scales that they are to be multiplied by."""
    groups = x.float().unflatten(1, (-1, GROUP))
    largest = groups.abs().nan_to_num_(nan=0, posinf=torch.inf).amax(2).clamp_min_(_SMALLEST_RANGE)
    scales = largest * (1 / _LARGEST)
    if cast is Cast.FP8:
        factors = torch.full_like(largest, _LARGEST) / largest  # `448 / tensor` would multiply by a reciprocal.
    else:
        exponents = (scales.view(torch.int32) + (1 << MANTISSA_BITS) - 1) >> MANTISSA_BITS
        scales = (exponents << MANTISSA_BITS).view(torch.float32)
        factors = scales.reciprocal()
        if cast is Cast.FP8_UE8M0:
            scales = exponents.to(torch.uint8).view(torch.int32)
    # GPUs have one NaN, and CPUs one of each sign.
    return (groups * factors[..., None]).nan_to_num_(nan=torch.nan).flatten(1).to(torch.float8_e4m3fn), scales
