"""Expert parallelism for people without a framework: differentiable, and traceable by `torch.compile`."""

from deep_ep.fp8 import dequantize_fp8, quantize_fp8
from deep_ep.nn.dispatcher import Dispatched, Dispatcher
from deep_ep.nn.layer import ExpertParallel

__all__ = ["Dispatched", "Dispatcher", "ExpertParallel", "dequantize_fp8", "quantize_fp8"]
