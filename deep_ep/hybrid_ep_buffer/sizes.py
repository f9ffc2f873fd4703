"""The records in which DeepEP keeps a `HybridEPBuffer`'s sizes. Frameworks read them, but here they limit nothing."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class HybridEpConfigInstance:
    """The largest sizes so far. Megatron takes the attribute `topk` to mean that `topk_idx` is accepted."""

    hidden_dim: int = 0
    max_num_of_tokens_per_rank: int = 0
    num_of_experts_per_rank: int = 0
    topk: int = 0

    def grow(self, **sizes: int) -> None:
        vars(self).update({name: max(size, getattr(self, name)) for name, size in sizes.items()})


@dataclass
class Configurer:
    buffer_config: HybridEpConfigInstance
