"""The ways of moving tokens. `base` has the interface that they share."""
