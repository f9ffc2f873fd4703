"""The `deep-ep` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from deep_ep.tools.commands import bench, demo, doctor, report
from deep_ep.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="deep-ep", description="Mixture-of-Experts dispatch and combine for PyTorch.")
    parser.add_argument("--version", action="version", version=f"deep-ep {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    demo.add_to(commands)
    bench.add_to(commands)
    doctor.add_to(commands)
    report.add_to(commands)
    options = parser.parse_args(argv)
    return options.command(options)
