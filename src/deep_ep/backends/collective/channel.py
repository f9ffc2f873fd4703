"""One buffer's calls on the mailbox: each has its own tag, and opens with a handshake."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from deep_ep import errors
from deep_ep.backends.collective.trace import UNTRACED, open_entry
from deep_ep.backends.signature import Signature, mismatch
from deep_ep.mailbox import Mailbox, Messages, Watch, make_tag
from deep_ep.streams import is_capturing
from deep_ep.tracing.ring import SECOND_SPAN, Ring


class Hello(NamedTuple):
    """What a rank tells a peer besides the signature. It has a fixed size, and gives the sizes of what follows."""

    route: int = 0  # The call that made the route in use; must agree.
    tokens: int = 0
    rows: int = 0  # For this peer. In an expanded combine, the most for any one token.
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
    def __init__(self, mailbox: Mailbox, number: int) -> None:
        self.rank, self.size, self.peers = mailbox.rank, mailbox.size, mailbox.peers
        self.calls = 0
        self.ring: Ring | None = None
        self.entry = UNTRACED
        self._start_ns = 0
        self._mailbox = mailbox
        self._number = number
        self._operation = ""
        self._bad_expert: Exception | None = None

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """To its caller. A dispatch that makes its route is two here, which share an entry in the trace."""
        self._start_ns, failed = time.monotonic_ns(), True
        try:
            yield
            failed = False
        finally:
            self.entry.end(failed)
            self.entry = UNTRACED

    def open_call(self, signature: Signature, hellos: Sequence[Hello]) -> list[Hello]:
        """Sends each rank its hello, and returns the one from each."""
        self.calls += 1
        self._operation = signature.name
        if self.entry is UNTRACED:
            self.entry = open_entry(self.ring, self.calls, signature, hellos[0].tokens, self._start_ns, SECOND_SPAN)
        ours = torch.tensor([(*signature, *hello) for hello in hellos], dtype=torch.int64, device="cpu")
        theirs = ours.clone()
        sends, receives = ({peer: [words[peer]] for peer in self.peers} for words in (ours, theirs))
        self.exchange(sends, receives, self.entry.waiting)

        answers = []
        for peer, words in enumerate(theirs.tolist()):
            their_signature, hello = Signature(*words[: len(signature)]), Hello(*words[len(signature) :])
            if their_signature != signature or hello.route != hellos[peer].route:
                raise mismatch(self.rank, signature, peer, their_signature)
            answers.append(hello)
        return answers

    def exchange(self, sends: Messages, receives: Messages, watch: Watch = contextlib.nullcontext) -> None:
        """One step of the open call."""
        self._mailbox.exchange(self._operation, make_tag(self._number, self.calls), sends, receives, watch)

    def note(self, error: Exception | None) -> None:
        """For a bad entry, which is raised once the call is over."""
        self._bad_expert = self._bad_expert or error

    def raise_bad_expert(self) -> None:
        error, self._bad_expert = self._bad_expert, None
        if error is not None:
            raise error
