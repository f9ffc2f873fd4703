"""The backends, which move tokens between ranks. `base` and `low_latency` define the interface that they share."""
