"""Helpers for tests of error messages."""

import re

import pytest


def refuses(function, good, mistakes):
    """Checks that `function` raises for each mistake.

    A mistake is a tuple of changes to the `good` arguments, the error's class, and its text with ... for gaps.
    """
    for changes, error, text in mistakes:
        with pytest.raises(error, match=".*".join(map(re.escape, text.split("...")))):
            function(**good | changes)


def both(first, second):
    """A pattern for a message that gives two ranks' values, in either order."""
    return f"{first} on rank.*{second} on rank|{second} on rank.*{first} on rank"
