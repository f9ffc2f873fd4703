"""The file that `deep-ep check` writes. Field names here are its keys."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deep_ep.tools.bench.ranks import BenchError
from deep_ep.tools.bench.results import Results
from deep_ep.tools.formatting import printable

FORMAT, VERSION = "deep-ep check", 1
_OPENING = json.dumps({"format": FORMAT}, indent=1).removesuffix("\n}").encode()


@dataclass
class Step:
    backend: str
    name: str
    outcome: str = "running"  # Then "ok", "failed" or "unavailable".
    detail: str = ""


@dataclass
class Record:
    created: str
    ranks: int
    options: dict[str, Any]
    hosts: dict[str, Any]  # For each host: its ranks, its settings, and what `deep-ep doctor --json` says there.
    finished: bool = False
    passed: bool = False
    steps: list[Step] = field(default_factory=list)
    bench: Results | None = None

    @property
    def failures(self) -> list[Step]:
        return [step for step in self.steps if step.outcome == "failed"]

    def write(self, path: Path) -> None:
        """Replaces an earlier record, or an empty file, but no other file."""
        text = json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}, indent=1)
        try:
            if path.is_file() and path.stat().st_size:
                with path.open("rb") as file:
                    if file.read(len(_OPENING)) != _OPENING:
                        raise BenchError(
                            f"{printable(path)} exists, and is not from deep-ep check; choose another name"
                        )
            path.write_text(text + "\n", encoding="utf-8")
        except OSError as error:
            raise BenchError(f"cannot write {printable(path)}: {error.strerror}") from None
