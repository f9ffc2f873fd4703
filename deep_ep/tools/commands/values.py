"""Parsers for the values of command-line options, which accept the variations that people type."""

from __future__ import annotations

import argparse
from pathlib import Path

from deep_ep._common import settings


def word(text: str) -> str:
    return text.strip().lower().replace("_", "-")


def path(text: str) -> Path:
    try:
        return settings.path("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def counts(text: str) -> list[int]:
    return [count(each) for each in text.replace(",", " ").replace(";", " ").split()]


def seconds(text: str) -> float:
    try:
        return settings.seconds("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
