"""Megatron looks for this module of DeepEP's, to learn whether `deep_ep.HybridEPBuffer` accepts `topk_idx`."""

from deep_ep import HybridEpConfigInstance

__all__ = ["HybridEpConfigInstance"]
