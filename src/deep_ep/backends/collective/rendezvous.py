"""A barrier that stays in step when some attempts at it time out.

A counting barrier would pair a rank's next attempt with its peer's abandoned one. Here each rank greets with the number
of its attempt, answers every greeting that it hears, and is done with a peer only on the answer to its current one.
"""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Sequence
from concurrent.futures import Future

from deep_ep.mailbox import Letter, Mailbox

_GREETING, _ANSWER = 0, 1


class Rendezvous:
    def __init__(self, mailbox: Mailbox, tag: int) -> None:
        self._mailbox = mailbox
        self._tag = tag
        self._listening: dict[int, Future[Letter]] = {}  # A receive that an attempt leaves open serves the next.

    def meet(self, peers: Sequence[int], attempt: int, value: int) -> dict[int, int]:
        """The `value` of each peer that came in time. `attempt` must differ from this rank's earlier ones."""
        deadline = time.monotonic() + self._mailbox.timeout
        sends = {peer: [self._say(peer, _GREETING, attempt, value)] for peer in peers}
        values: dict[int, int] = {}
        waiting = set(peers)
        while waiting:
            listeners = {self._listen(peer): peer for peer in waiting}
            heard, _ = concurrent.futures.wait(
                listeners, deadline - time.monotonic(), concurrent.futures.FIRST_COMPLETED
            )
            if not heard:
                break
            for future in heard:
                peer = listeners[future]
                del self._listening[peer]
                if future.exception():
                    waiting.remove(peer)
                    continue
                kind, number, theirs = future.result().header
                if kind == _GREETING:
                    sends[peer].append(self._say(peer, _ANSWER, number, value))
                elif number == attempt:
                    values[peer] = theirs
                    waiting.remove(peer)
        # If this process ended now, its last answers would be lost.
        concurrent.futures.wait([send for peer in values for send in sends[peer]], deadline - time.monotonic())
        return values

    def _say(self, peer: int, *words: int) -> Future[None]:
        return self._mailbox.send_letter(peer, self._tag, Letter(words))

    def _listen(self, peer: int) -> Future[Letter]:
        if peer not in self._listening:
            self._listening[peer] = self._mailbox.receive_letter(peer, self._tag, header_words=3)
        return self._listening[peer]
