"""Formats counts, durations and untrusted names for the commands' output."""

from __future__ import annotations


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def duration(us: float) -> str:
    return f"{round(us, 1):.3g} us" if us < 999.5 else f"{us / 1e3:.3g} ms" if us < 999_500 else f"{us / 1e6:.1f} s"


def printable(text: object) -> str:
    """Escapes control characters, so that a file name or a label cannot send commands to the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
