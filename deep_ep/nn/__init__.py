"""Expert parallelism for use without a framework. It is differentiable, and `torch.compile` can trace it."""

import importlib
from types import ModuleType

from deep_ep.fp8 import dequantize_fp8, quantize_fp8
from deep_ep.nn.clipping import clip_grad_norm_
from deep_ep.nn.dispatcher import Dispatched, Dispatcher
from deep_ep.nn.gated import GatedExperts
from deep_ep.nn.layer import ExpertParallel
from deep_ep.nn.parameters import exclude_experts_from_ddp, expert_parameters, parameter_groups
from deep_ep.nn.selection import select_experts
from deep_ep.nn.transformers_plugin import register_transformers

__all__ = [
    "Dispatched",
    "Dispatcher",
    "ExpertParallel",
    "GatedExperts",
    "clip_grad_norm_",
    "dequantize_fp8",
    "exclude_experts_from_ddp",
    "expert_parameters",
    "parameter_groups",
    "quantize_fp8",
    "register_transformers",
    "select_experts",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `checkpoint` on first use, because importing torch's distributed checkpoints takes a second."""
    if name == "checkpoint":
        return importlib.import_module("deep_ep.nn.checkpoint")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
