"""Records every call, for `deep-ep report`. Backends fill rings, and a thread copies them to a file."""
