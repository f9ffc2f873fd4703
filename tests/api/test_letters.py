"""A letter's body arrives whole, whether it travels in the envelope or after it."""

import pytest
import torch

from deep_ep.mailbox import Letter, Mailbox, make_tag
from tests.pool import PEER_TIMEOUT, on_ranks


@pytest.mark.platforms("collective")
@on_ranks(3)
def test_bodies_around_the_size_of_the_envelope(rank):
    mailbox, tag = Mailbox(rank.group, PEER_TIMEOUT), make_tag(-1, 0)
    room = 2 * (len(mailbox._new_envelope()) - 3)

    def letter(source, target, length):
        body = torch.arange(length + source, dtype=torch.int32, device=rank.device) * 9 + 3 * source + target
        return Letter([source, 1 << 40], body)

    for length in (0, room - 1, 10 * room):  # In the second, ranks 0 and 1 fit and rank 2 does not.
        ours = {peer: letter(rank.index, peer, length) for peer in mailbox.peers}
        swapped = mailbox.swap_letters("test", tag, ours)
        incoming = {peer: mailbox.receive_letter(peer, tag, header_words=2) for peer in ours}
        outgoing = {peer: [mailbox.send_letter(peer, tag, each), incoming[peer]] for peer, each in ours.items()}
        assert mailbox.wait("test", outgoing, stop_at_loss=True) is None
        for peer in ours:
            header, body = letter(peer, rank.index, length)
            for got in (swapped[peer], incoming[peer].result()):
                assert got.header == header and torch.equal(got.body, body.cpu())
