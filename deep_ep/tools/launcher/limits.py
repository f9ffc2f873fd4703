"""How long a command waits for a rank outside a buffer's calls: `DEEP_EP_TIMEOUT`, plus one of these allowances."""

from __future__ import annotations

import datetime

from deep_ep._common import settings

ANSWER = 3.0  # For a heartbeat. Loading a library can keep a healthy rank's Python threads from running for a while.
JOIN = 10.0  # For a rank on another node to join. Nothing tells a slow start there from an absent node.
BUSY = 120.0  # For a rank that is known to be running, but is still importing or has more work than the others.


def limit(allowance: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=settings.timeout(None) + allowance)


def gave_up(what: str, allowance: float) -> str:
    return f"{what} after {limit(allowance).total_seconds():g} s; if it is only slow, raise DEEP_EP_TIMEOUT"
