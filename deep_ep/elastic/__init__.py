"""DeepEP's second interface, in both its versions, on the same backends as `Buffer`'s normal mode."""

from deep_ep.elastic.base import BufferBase
from deep_ep.elastic.buffer import ElasticBuffer
from deep_ep.elastic.ep_buffer import EPBuffer
from deep_ep.elastic.handle import EPHandle

__all__ = ["BufferBase", "EPBuffer", "EPHandle", "ElasticBuffer"]
