import argparse
import tempfile
from pathlib import Path

from wheels import audit, variants
from wheels.audit.wheel import Wheel


def _row_and_file(text: str) -> tuple[variants.Variant, Path]:
    row, _, file = text.partition("=")
    if row not in variants.VARIANTS:
        raise argparse.ArgumentTypeError(f"{row!r} is not in the table, which has {', '.join(variants.VARIANTS)}")
    if not Path(file).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {file!r}")
    return variants.VARIANTS[row], Path(file)


parser = argparse.ArgumentParser(prog="python -m wheels.audit", description=audit.__doc__)
parser.add_argument("wheels", nargs="+", type=_row_and_file, metavar="VARIANT=WHEEL")
with tempfile.TemporaryDirectory() as folder:
    wheels = [
        Wheel.unpack(file, variant, Path(folder, str(index)))
        for index, (variant, file) in enumerate(parser.parse_args().wheels)
    ]
    if problems := audit.audit(wheels):
        raise SystemExit("\n".join(problems))
    print(*(f"{wheel.name}: passed" for wheel in wheels), sep="\n")
