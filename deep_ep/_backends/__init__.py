"""The backends, which move tokens between ranks.

`base`, `normal`, `low_latency` and `redundancy` define the interface that they share.
"""
