"""Runs a Python snippet of the manual as it is written, but on the CPU."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import deep_ep.nn
from tests.docs.pages import blocks_outside_the_tutorial
from tests.nn.models import EXPERTS, HIDDEN


@dataclass(frozen=True)
class Snippet:
    page: Path
    code: str

    def run(self, member, **names):
        """Takes the names that the page assumes, and returns them together with those that the snippet sets.

        Where the snippet has `...`, it calls `meanwhile` with the names so far.
        """
        modules = {"torch": torch, "dist": dist, "deep_ep": deep_ep, "init_device_mesh": init_device_mesh}
        job = {"group": member.group, "rank": member.index, "ranks": member.size}
        scope = SimpleNamespace(**modules | job | {"num_experts": EXPERTS, "hidden": HIDDEN} | names)
        scope.scope = scope
        code = re.sub(r"(?m)^( *)\.\.\.", r"\1meanwhile(scope)", self.code.replace('"cuda"', '"cpu"'))
        exec(compile(code, f"<a snippet of {self.page.name}>", "exec"), vars(scope))
        return scope


ALL = [Snippet(page, code) for page, code in blocks_outside_the_tutorial("python")]
TESTED = set()


def snippets_with(text):
    """Runs a test once for each snippet that contains this text."""
    found = [each for each in ALL if text in each.code]
    assert found, f"no snippet contains {text!r}"
    TESTED.update(found)
    return pytest.mark.parametrize("snippet", found, ids=[each.page.name for each in found])
