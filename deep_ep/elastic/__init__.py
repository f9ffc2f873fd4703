"""DeepEP's second interface, on the same backends as `Buffer`'s normal mode."""

from deep_ep.elastic.buffer import ElasticBuffer
from deep_ep.elastic.handle import EPHandle

__all__ = ["EPHandle", "ElasticBuffer"]
