"""The `deep-ep` command."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from deep_ep.tools.commands import bench, check, demo, doctor, report
from deep_ep.tools.console import EXPECTED_ERRORS, describe, say, show
from deep_ep.version import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Names the mistake in one line, without the usage."""
        say(f"{message}; see {self.prog} --help")
        self.exit(2)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="deep-ep", description="Mixture-of-Experts dispatch and combine for PyTorch.")
    parser.add_argument("--version", action="version", version=f"deep-ep {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    demo.add_to(commands)
    bench.add_to(commands)
    check.add_to(commands)
    doctor.add_to(commands)
    report.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label or a host's name may not fit the locale.
    try:
        try:
            options = _make_parser().parse_args(argv)
            return options.command(options)
        finally:
            show(end="")  # Writes what is still buffered, while a failure to do so can be reported.
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except EXPECTED_ERRORS as error:
        say(describe(error))
        return 1
