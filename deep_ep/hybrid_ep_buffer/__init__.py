"""The interface of DeepEP's hybrid-ep branch, which Megatron, torchtitan and NeMo Automodel call."""

from deep_ep.hybrid_ep_buffer.buffer import HybridEPBuffer, indices_to_map
from deep_ep.hybrid_ep_buffer.sizes import HybridEpConfigInstance

__all__ = ["HybridEPBuffer", "HybridEpConfigInstance", "indices_to_map"]
