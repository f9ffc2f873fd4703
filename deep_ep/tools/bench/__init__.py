"""`deep-ep bench`: checks and times every kind of call, beside the same work done with `all_to_all_single`."""
