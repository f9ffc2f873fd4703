"""The buffer that layers share, how long it lives, and the numbers by which ranks tell its layers apart."""

from __future__ import annotations

import collections
import uuid
import weakref

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from deep_ep._common import checks, settings
from deep_ep._common.signature import checksum
from deep_ep._runtime.endpoint import gather
from deep_ep.elastic import ElasticBuffer
from deep_ep.nn import sharding
from deep_ep.nn.faults import Faults

Group = dist.ProcessGroup | DeviceMesh | ElasticBuffer  # What a layer takes as its `group`.

# Layers and pending backward passes keep a connection alive. These two tables do not.
_by_pickle_id: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()
_by_source: weakref.WeakValueDictionary[object, Connection] = weakref.WeakValueDictionary()
# A pickled layer may be loaded again after the original is gone, so its connection stays while its group exists.
_pickled: set[Connection] = set()


class Connection:
    """A buffer, and what the layers that use it have in common."""

    def __init__(self, buffer: ElasticBuffer) -> None:
        self.buffer = buffer
        self.calls = 0  # Those that have succeeded on this buffer.
        self.layers = 0  # Those that have been constructed, and so the number of the latest.
        self.faults: Faults | None = None  # Made by the first call with `max_rows`.
        # Names the connection in a pickle. It is random, so that another process finds nothing under it.
        self.pickle_id = uuid.uuid4().int
        self._copies: collections.Counter[int] = collections.Counter()
        _by_pickle_id[self.pickle_id] = self

    def number_for_copy(self, original: int) -> int:
        """Returns a 31-bit number for a copy of a layer. It needs no communication, since one rank may copy alone.

        It depends only on the original's number and on how often that was copied. So ranks agree on it if they have
        made the same copies of this layer, whatever they did with other layers.
        """
        self._copies[original] += 1
        return checksum(f"{original} {self._copies[original]}")

    def id_for_pickle(self) -> int:
        _pickled.add(self)
        return self.pickle_id

    def job_ranks(self) -> list[int]:
        """The ranks of the buffer's group, by their numbers in the default group."""
        group = self.buffer.group
        if _exists(group):
            return dist.get_process_group_ranks(group)
        # torch does not know the members of a stand-in for a group, so only one that spans the job can be told.
        spans_job = dist.is_initialized() and self.buffer.group_size == dist.get_world_size()
        return list(range(self.buffer.group_size)) if spans_job else []


def find(pickle_id: int | None) -> Connection | None:
    return None if pickle_id is None else _by_pickle_id.get(pickle_id)


def connect_layer(group: Group | None, backend: str | None) -> tuple[Connection, int]:
    """Returns the connection for a new layer, and that layer's number, which is the same on all ranks."""
    _pickled.difference_update([each for each in _pickled if not _exists(each.buffer.group)])
    if isinstance(group, DeviceMesh):
        group = sharding.one_dimensional("group", group).get_group()
    if isinstance(group, ElasticBuffer):
        connection = _by_source.get(id(group)) or _by_source.setdefault(id(group), Connection(group))
    else:
        connection = _shared_connection(group, backend)
    connection.layers += 1
    return connection, connection.layers


def _shared_connection(group: dist.ProcessGroup | None, backend: str | None) -> Connection:
    """The ranks decide together whether the group's buffer can serve one more layer.

    None of them could tell alone. The garbage collector may have freed the buffer on some ranks only, and a rank that
    missed a call does not know that its peers have given up on it.
    """
    chosen = dist.group.WORLD if group is None else group
    if chosen is None:
        raise ValueError("group is None, and there is no default one; call torch.distributed.init_process_group first")
    source = checks.process_group(chosen), settings.backend(backend)
    connection, state = _by_source.get(source), None
    if connection is not None and not any(each.has_failed() for each in connection.buffer._endpoints()):
        state = [connection.buffer._endpoint.id.number, connection.calls]
    answers = gather(chosen, "making a deep_ep.nn layer", [state, connection.layers if connection else 0])

    if connection is None:
        connection = _by_source[source] = Connection(ElasticBuffer(chosen, backend=backend))
    elif any(theirs is None or theirs != state for theirs, _ in answers):
        connection.buffer, connection.calls = ElasticBuffer(chosen, backend=backend), 0  # The older layers move too.
    connection.layers = max(layers for _, layers in answers)
    return connection


def _exists(group: dist.ProcessGroup) -> bool:
    """Whether torch.distributed made the group, and has not destroyed it."""
    try:
        dist.get_backend(group)
    except (ValueError, TypeError):  # torch 2.5 raises the second.
        return False
    return True
