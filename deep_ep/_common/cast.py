"""The FP8 cast of low-latency dispatch, in torch. It gives the same bits as the kernel."""

from __future__ import annotations

import enum

import torch

GROUP = 128  # Channels that share a scale.
_LARGEST = 448.0  # The largest finite e4m3 value.
_SMALLEST_RANGE = 1e-4  # A group's largest magnitude counts as at least this, so that no scale is zero.
MANTISSA_BITS = 23  # The width of an fp32's mantissa.


class Cast(enum.IntEnum):
    """Whether a dispatch casts to FP8, and the form of its scales. It is false only for `NONE`."""

    NONE = 0
    FP8 = 1
    FP8_POWER_OF_TWO = 2
    FP8_UE8M0 = 3  # Powers of two, stored as four biased exponents in each int32.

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
    """Casts `[tokens, hidden]` to e4m3. Returns the values, and the scales to multiply them by to get `x` back."""
    groups = x.float().unflatten(1, (-1, GROUP))
    largest = groups.abs().nan_to_num_(nan=0, posinf=torch.inf).amax(2).clamp_min_(_SMALLEST_RANGE)
    scales = largest * (1 / _LARGEST)
    if cast is Cast.FP8:
        # `448 / tensor` would multiply by a reciprocal, which can round differently from the kernel's division.
        factors = torch.full_like(largest, _LARGEST) / largest
    else:
        exponents = (scales.view(torch.int32) + (1 << MANTISSA_BITS) - 1) >> MANTISSA_BITS
        scales = (exponents << MANTISSA_BITS).view(torch.float32)
        factors = scales.reciprocal()
        if cast is Cast.FP8_UE8M0:
            scales = exponents.to(torch.uint8).view(torch.int32)
    # GPUs produce one NaN and CPUs produce one of each sign, so all NaNs are replaced by the same one.
    return (groups * factors[..., None]).nan_to_num_(nan=torch.nan).flatten(1).to(torch.float8_e4m3fn), scales
