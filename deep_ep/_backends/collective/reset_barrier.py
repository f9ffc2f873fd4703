"""The barrier of a low-latency reset, which stays in step even when some attempts at it time out.

A barrier that only counted arrivals would pair a rank's next attempt with one that its peer has abandoned. Here each
rank sends a request with the number of its attempt, and replies to every request that it gets. It is done with a peer
only when it has the reply to its current attempt.
"""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Sequence
from concurrent.futures import Future

from deep_ep._backends.point_to_point import Message, PointToPoint

_REQUEST, _REPLY = 0, 1


class ResetBarrier:
    def __init__(self, p2p: PointToPoint, tag: int) -> None:
        self._p2p = p2p
        self._tag = tag
        # The pending receive from each peer. gloo cannot cancel one, so an attempt that times out leaves it for the
        # next.
        self._listening: dict[int, Future[Message]] = {}

    def wait(self, peers: Sequence[int], attempt: int, value: int) -> dict[int, int]:
        """Returns the `value` of each peer that replied in time. `attempt` must be new for this rank."""
        deadline = time.monotonic() + self._p2p.timeout
        sends = {peer: [self._send(peer, _REQUEST, attempt, value)] for peer in peers}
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
                if kind == _REQUEST:
                    sends[peer].append(self._send(peer, _REPLY, number, value))
                elif number == attempt:
                    values[peer] = theirs
                    waiting.remove(peer)
        # Wait for the sends too. If this process exited now, its last replies would be lost.
        concurrent.futures.wait([send for peer in values for send in sends[peer]], deadline - time.monotonic())
        return values

    def _send(self, peer: int, *words: int) -> Future[None]:
        return self._p2p.send_message(peer, self._tag, Message(words))

    def _listen(self, peer: int) -> Future[Message]:
        if peer not in self._listening:
            self._listening[peer] = self._p2p.receive_message(peer, self._tag, header_words=3)
        return self._listening[peer]
