"""Expert parallelism for use without a framework. It is differentiable, and `torch.compile` can trace it."""

from deep_ep.fp8 import dequantize_fp8, quantize_fp8
from deep_ep.nn.dispatcher import Dispatched, Dispatcher
from deep_ep.nn.layer import ExpertParallel

__all__ = ["Dispatched", "Dispatcher", "ExpertParallel", "dequantize_fp8", "quantize_fp8"]
