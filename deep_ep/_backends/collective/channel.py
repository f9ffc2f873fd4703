"""One buffer's calls on the mailbox: each has its own tag, and opens with a handshake."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from deep_ep import errors
from deep_ep._backends.collective.trace import UNTRACED, open_entry
from deep_ep._backends.point_to_point import NO_BODY, Message, PointToPoint, TensorsByPeer, make_tag
from deep_ep._common.signature import Signature, mismatch
from deep_ep._common.streams import is_capturing
from deep_ep.tracing.ring import SECOND_SPAN, Ring


class CallHeader(NamedTuple):
    """What a rank tells a peer besides the signature."""

    route: int = 0  # The call that made the route in use; must agree.
    tokens: int = 0
    capacity: int = 0


def refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise errors.DeepEPError("the collective backend waits on the host, so a CUDA graph cannot capture its calls")


def find_bad_expert(indices: torch.Tensor, experts: int) -> errors.ExpertIdError | None:
    if not indices.numel():
        return None
    low, high = indices.aminmax()
    if low >= -1 and high < experts:
        return None
    token, column = ((indices < -1) | (indices >= experts)).nonzero()[0].tolist()
    return errors.bad_expert(int(indices[token, column]), token, experts)


class Channel:
    def __init__(self, p2p: PointToPoint, number: int) -> None:
        self.rank, self.size, self.peers = p2p.rank, p2p.size, p2p.peers
        self.calls = 0
        self.is_open = False
        self.ring: Ring | None = None
        self.entry = UNTRACED
        self._start_ns = 0
        self._p2p = p2p
        self._number = number
        self._operation = ""
        self._bad_input: Exception | None = None

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        self._start_ns, failed = time.monotonic_ns(), True
        try:
            yield
            failed = False
        finally:
            self.entry.end(failed)
            self.entry, self.is_open = UNTRACED, False

    def open_call(
        self, signature: Signature, header: CallHeader, bodies: Sequence[torch.Tensor] = ()
    ) -> tuple[list[CallHeader], list[torch.Tensor]]:
        """Sends each rank the hello, and its own of the int32 `bodies` if there are any. Returns those from each."""
        self.calls, self.is_open, self._operation = self.calls + 1, True, signature.name
        self.entry = open_entry(self.ring, self.calls, signature, header.tokens, self._start_ns, SECOND_SPAN)
        own_words, bodies = (*signature, *header), bodies or [NO_BODY] * self.size
        messages = {peer: Message(own_words, bodies[peer]) for peer in self.peers}
        answers = self._p2p.swap_messages(self._operation, self._tag, messages, self.entry.waiting)

        headers, received = [header] * self.size, list(bodies)
        for peer, (words, body) in answers.items():
            their_signature, headers[peer] = Signature(*words[: len(signature)]), CallHeader(*words[len(signature) :])
            if their_signature != signature or headers[peer].route != header.route:
                raise mismatch(self.rank, signature, peer, their_signature)
            received[peer] = body.to(bodies[peer].device)
        return headers, received

    def exchange(self, sends: TensorsByPeer, receives: TensorsByPeer) -> None:
        """One step of the open call."""
        self._p2p.exchange(self._operation, self._tag, sends, receives)

    @property
    def _tag(self) -> int:
        return make_tag(self._number, self.calls)

    def note(self, error: Exception | None) -> None:
        """For a bad entry, which is raised once the call is over."""
        self._bad_input = self._bad_input or error

    def raise_bad_input(self) -> None:
        error, self._bad_input = self._bad_input, None
        if error is not None:
            raise error
