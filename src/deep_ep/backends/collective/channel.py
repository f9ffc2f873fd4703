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
from deep_ep.mailbox import NO_BODY, Letter, Mailbox, Messages, make_tag
from deep_ep.streams import is_capturing
from deep_ep.tracing.ring import SECOND_SPAN, Ring


class Hello(NamedTuple):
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
    def __init__(self, mailbox: Mailbox, number: int) -> None:
        self.rank, self.size, self.peers = mailbox.rank, mailbox.size, mailbox.peers
        self.calls = 0
        self.is_open = False
        self.ring: Ring | None = None
        self.entry = UNTRACED
        self._start_ns = 0
        self._mailbox = mailbox
        self._number = number
        self._operation = ""
        self._bad_expert: Exception | None = None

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
        self, signature: Signature, hello: Hello, bodies: Sequence[torch.Tensor] = ()
    ) -> tuple[list[Hello], list[torch.Tensor]]:
        """Sends each rank the hello, and its own of the int32 `bodies` if there are any. Returns those from each."""
        self.calls, self.is_open, self._operation = self.calls + 1, True, signature.name
        self.entry = open_entry(self.ring, self.calls, signature, hello.tokens, self._start_ns, SECOND_SPAN)
        header, bodies = (*signature, *hello), bodies or [NO_BODY] * self.size
        letters = {peer: Letter(header, bodies[peer]) for peer in self.peers}
        answers = self._mailbox.swap_letters(self._operation, self._tag, letters, self.entry.waiting)

        hellos, received = [hello] * self.size, list(bodies)
        for peer, (words, body) in answers.items():
            their_signature, hellos[peer] = Signature(*words[: len(signature)]), Hello(*words[len(signature) :])
            if their_signature != signature or hellos[peer].route != hello.route:
                raise mismatch(self.rank, signature, peer, their_signature)
            received[peer] = body.to(bodies[peer].device)
        return hellos, received

    def exchange(self, sends: Messages, receives: Messages) -> None:
        """One step of the open call."""
        self._mailbox.exchange(self._operation, self._tag, sends, receives)

    @property
    def _tag(self) -> int:
        return make_tag(self._number, self.calls)

    def note(self, error: Exception | None) -> None:
        """For a bad entry, which is raised once the call is over."""
        self._bad_expert = self._bad_expert or error

    def raise_bad_expert(self) -> None:
        error, self._bad_expert = self._bad_expert, None
        if error is not None:
            raise error
