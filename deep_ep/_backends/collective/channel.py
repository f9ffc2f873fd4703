"""The framing of one buffer's normal-mode calls. Each call has its own tag, and opens with a handshake."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from deep_ep import errors
from deep_ep._backends import nccl
from deep_ep._backends.collective.trace import UNTRACED, start_trace
from deep_ep._backends.point_to_point import NO_BODY, Message, PointToPoint
from deep_ep._backends.transfers import make_tag
from deep_ep._backends.waiting import Step
from deep_ep._common.signature import Signature, mismatch
from deep_ep._common.streams import is_capturing
from deep_ep.tracing.ring import SECOND_SPAN, TraceRing


class CallHeader(NamedTuple):
    """What a rank tells its peers at the start of a call, besides the signature."""

    route: int = 0  # The number of the call that made the route in use, or 0 for a new route. Ranks must agree on it.
    tokens: int = 0  # The number of tokens that the sender has.
    fixed_rows: int = 0  # The rows that the sender's outputs have room for, or 0 if it has not fixed them.
    has_bad_input: int = 0  # Whether the sender has found invalid expert ids for a new route.
    gpu: int = 0  # The `nccl.gpu_id` of the sender's tensors, which `Channel.open_call` fills in.


def refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise errors.DeepEPError("the collective backend waits on the host, so a CUDA graph cannot capture its calls")


def find_bad_expert(indices: torch.Tensor, experts: int) -> errors.ExpertIdError | None:
    """Returns the error for the first expert id that is out of range, if there is one."""
    if not indices.numel():
        return None
    low, high = indices.aminmax()
    if low >= -1 and high < experts:
        return None
    token, column = ((indices < -1) | (indices >= experts)).nonzero()[0].tolist()
    return errors.bad_expert(int(indices[token, column]), token, experts)


class Channel:
    """Numbers a buffer's normal-mode calls, and carries the transfers of the current one."""

    def __init__(self, p2p: PointToPoint, number: int) -> None:
        self.rank, self.size, self.peers = p2p.rank, p2p.size, p2p.peers
        self.calls = 0
        self.is_open = False  # Whether the current call has begun its handshake.
        self.ring: TraceRing | None = None  # Where calls are recorded while tracing is on.
        self.trace = UNTRACED
        self._start_ns = 0
        self._p2p = p2p
        self._number = number
        self._operation = ""
        self._scopes = dict.fromkeys(self.peers, number)  # A failure is permanent, so one scope serves all calls.
        # Each call's handshake decides these two. The first says that all ranks have rows on GPUs that NCCL serves.
        self.on_gpus = self._rows_go_by_nccl = False
        self._has_connected_nccl = not p2p.has_tags or not self.peers  # Construction connects a group without tags.
        self.bad_input: Exception | None = None

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """Wraps a whole call. At its end, this completes the call's trace record and closes the call."""
        self._start_ns, failed = time.monotonic_ns(), True
        try:
            yield
            failed = False
        finally:
            self.trace.end(failed)
            self.trace, self.is_open = UNTRACED, False

    def open_call(
        self, signature: Signature, header: CallHeader, device: torch.device, bodies: Sequence[torch.Tensor] = ()
    ) -> tuple[list[CallHeader], list[torch.Tensor]]:
        """Makes the handshake, and raises if a peer is making a different call or using a different route.

        Every peer gets the signature and the header. If there are `bodies`, one int32 tensor on the CPU for each
        rank, each peer also gets its own. Returns the headers and the bodies from all ranks, including this one.
        `device` is where this rank's rows are.
        """
        self.calls, self.is_open, self._operation = self.calls + 1, True, signature.name
        self.trace = start_trace(self.ring, self.calls, signature, header.tokens, self._start_ns, SECOND_SPAN)
        header = header._replace(gpu=nccl.gpu_id(self._p2p.real_group, device))
        own_words, bodies = (*signature, *header), bodies or [NO_BODY] * self.size
        messages = {peer: Message(own_words, bodies[peer]) for peer in self.peers}
        answers = self._p2p.swap_messages(Step(self._operation, self._scopes), self._tag, messages, self.trace.waiting)

        headers, received = [header] * self.size, list(bodies)
        for peer, (words, body) in answers.items():
            their_signature, headers[peer] = Signature(*words[: len(signature)]), CallHeader(*words[len(signature) :])
            if their_signature != signature or headers[peer].route != header.route:
                raise mismatch(self.rank, signature, peer, their_signature)
            received[peer] = body.cpu()
        self._choose_path([each.gpu for each in headers], device)
        return headers, received

    def exchange(self, sends: nccl.TensorsByPeer, receives: nccl.TensorsByPeer) -> None:
        """Sends and receives tensors as one step of the open call."""
        if self._rows_go_by_nccl:
            nccl.exchange(self._p2p.real_group, sends, receives)
        else:
            self._p2p.exchange(Step(self._operation, self._scopes, is_opening=False), self._tag, sends, receives)

    def _choose_path(self, gpus: list[int], device: torch.device) -> None:
        """A group that has both gloo and NCCL sends rows by NCCL, unless some are on the CPU or ranks share a GPU."""
        self.on_gpus = all(gpus)
        if self._p2p.has_tags:
            self._rows_go_by_nccl = self.on_gpus and len(set(gpus)) == self.size
        else:  # Both paths then post the same transfers, so the ranks need not agree.
            self._rows_go_by_nccl = device == self._p2p.device
        if self._rows_go_by_nccl and not self._has_connected_nccl:
            nccl.connect(self._p2p.real_group, device)
            self._has_connected_nccl = True

    def break_off(self, out_of_memory: bool) -> None:
        self._p2p.break_off(self._scopes, out_of_memory)

    @property
    def _tag(self) -> int:
        return make_tag(self._number, self.calls)

    def defer_bad_input(self, error: Exception | None) -> None:
        """Keeps the first bad-input error for `raise_bad_input`, so that the call can finish and peers do not hang."""
        self.bad_input = self.bad_input or error

    def raise_bad_input(self) -> None:
        error, self.bad_input = self.bad_input, None
        if error is not None:
            raise error
