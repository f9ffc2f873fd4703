"""A message's body arrives whole, whether it travels in one frame with the header or after it."""

import pytest
import torch

from deep_ep._backends.point_to_point import Message, PointToPoint
from deep_ep._backends.status import NO_SCOPE
from deep_ep._backends.transfers import make_tag
from deep_ep._backends.waiting import Step
from tests.pool import PEER_TIMEOUT, on_ranks


@pytest.mark.platforms("collective")
@on_ranks(3)
def test_bodies_around_the_size_of_the_frame(rank):
    p2p, tag = PointToPoint(rank.group, PEER_TIMEOUT), make_tag(-1, 0)
    step = Step("test", dict.fromkeys(p2p.peers, NO_SCOPE))
    room = 2 * (len(p2p._new_frame()) - 3)

    def message(source, target, length):
        body = torch.arange(length + source, dtype=torch.int32, device=rank.device) * 9 + 3 * source + target
        return Message([source, 1 << 40], body)

    # At the second length, the bodies of ranks 0 and 1 fit in the frame and that of rank 2 does not.
    for length in (0, room - 1, 10 * room):
        ours = {peer: message(rank.index, peer, length) for peer in p2p.peers}
        swapped = p2p.swap_messages(step, tag, ours)
        incoming = {peer: p2p.receive_message(peer, tag, header_words=2) for peer in ours}
        outgoing = {peer: [p2p.send_message(peer, tag, each), incoming[peer]] for peer, each in ours.items()}
        assert p2p.wait(step, outgoing) is None
        for peer in ours:
            header, body = message(peer, rank.index, length)
            for got in (swapped[peer], incoming[peer].result()):
                assert got.header == header and torch.equal(got.body, body.cpu())
