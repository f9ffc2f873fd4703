"""Tags, and the posting of sends and receives on a gloo group.

gloo cannot cancel a transfer. Its `Work` must be kept until the transfer has ended or the group is gone: if the peer
matches a transfer whose `Work` has been dropped, their connection stalls for good, also for the group's other users.
"""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from deep_ep._common import torch_private

FOREVER = datetime.timedelta(days=365)

# A tag has 31 bits: | 1 | channel | number |. Each buffer has its own channels, and the number tells a channel's calls
# apart. The top bit keeps these tags clear of the small ones that the caller may use on the same group.
_CHANNELS, _NUMBER_BITS = 1 << 16, 14


def make_tag(channel: int, number: int) -> int:
    return (_CHANNELS | channel % _CHANNELS) << _NUMBER_BITS | number % (1 << _NUMBER_BITS)


# These tags belong to no buffer.
FIRST_CONTACT_TAG = make_tag(0, 0)  # All versions use it, so that they can tell each other apart.
PROBE_TAG = make_tag(0, -1)  # Nothing is ever sent with it.
STATUS_TAG = make_tag(0, -2)


def post(
    works: list[dist.Work],
    group: dist.ProcessGroup,
    peer: int,
    tag: int,
    sends: Sequence[torch.Tensor],
    receives: Sequence[torch.Tensor],
) -> None:
    """Starts transfers with one peer, and appends them to `works`. Raises `RuntimeError` if the connection is closed.

    Sends go first, because gloo is faster that way. No Python code runs from the first transfer until the last is in
    `works`, so Ctrl-C can neither come between two of them nor drop one.

    torch's profiler must not see them. It notes a transfer's end in the profile's memory, even if that has been freed
    by then, and probes and status messages stay posted for as long as the group lives.
    """
    sending, receiving = ([([tensor], peer, tag) for tensor in tensors] for tensors in (sends, receives))
    try:
        torch_private.show_to_profiler(False)
        works.extend(itertools.chain(itertools.starmap(group.send, sending), itertools.starmap(group.recv, receiving)))
    finally:
        torch_private.show_to_profiler(True)


def post_receive(group: dist.ProcessGroup, peer: int, tag: int, tensor: torch.Tensor) -> dist.Work:
    works: list[dist.Work] = []
    post(works, group, peer, tag, (), [tensor])
    return works[0]


def finish(works: Sequence[dist.Work]) -> None:
    for work in works:
        work.wait(FOREVER)
