"""Says which buffer made a handle, and which other buffers can use it."""

from __future__ import annotations

from typing import NamedTuple


class BufferId(NamedTuple):
    """Identifies a buffer, alike on all ranks."""

    number: int
    group_id: str  # Equal for groups of the same processes in the same order.
    backend: str
    node_of: tuple[int, ...]

    def check_can_use(self, maker: BufferId) -> None:
        """A handle's route does not refer to its buffer's memory, so it serves any buffer of the same kind."""
        if maker.group_id != self.group_id:
            raise ValueError("handle comes from a buffer of another group; it must be from one with the same ranks")
        if (maker.backend, maker.node_of) != (self.backend, self.node_of):
            raise ValueError(
                f"handle comes from a buffer on the {maker.backend} backend with {max(maker.node_of) + 1} nodes; "
                f"it must be from one like this, on {self.backend} with {max(self.node_of) + 1}"
            )
