"""How the commands write times, and names that come from outside."""

from __future__ import annotations


def duration(us: float) -> str:
    return f"{round(us, 1):.3g} us" if us < 999.5 else f"{us / 1e3:.3g} ms" if us < 999_500 else f"{us / 1e6:.1f} s"


def printable(text: object) -> str:
    """Names and labels must not steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
