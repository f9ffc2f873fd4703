"""The installed package offers all that each recorded release did."""

import argparse
import json
from unittest import mock

import pytest

import deep_ep
from deep_ep._common import settings
from deep_ep.tools import diagnosis
from deep_ep.tools.commands import demo, doctor
from tests.compatibility import RELEASES, interface
from tests.compatibility.comparison import import_changes, interface_changes
from tests.pool import PLATFORMS

CPU = PLATFORMS["collective_cpu"]


def changes_since(rank, release):
    recorded = json.loads((RELEASES / release / "interface.json").read_text())
    imports = list(import_changes(recorded.pop("defined in")))
    return imports + list(interface_changes(recorded, interface.describe(rank.group)))


@pytest.mark.parametrize("release", sorted(folder.name for folder in RELEASES.iterdir()))
def test_nothing_is_lost_or_changed(pool, release):
    assert pool.run(changes_since, 1, CPU, release=release) == [[]]


def with_flag(*arguments, **options):
    """Gives `deep-ep demo` one more argument, or replaces one."""
    add_to = demo.add_to

    def add_with_flag(commands):
        add_to(commands)
        parser = argparse.ArgumentParser(parents=[commands.choices["demo"]], conflict_handler="resolve")
        parser.add_argument(*arguments, **options)
        commands.choices["demo"] = parser

    return mock.patch.object(demo, "add_to", add_with_flag)


def without_key(key):
    def diagnose(probe):
        return {name: value for name, value in diagnosis.diagnose().items() if name != key}

    return mock.patch.object(doctor, "diagnose", diagnose)


# For each planted change: what the comparison must say, and the patch that makes the change.
BREAKS = {
    "exports/deep_ep.utils has lost EventHandle": lambda: mock.patch("deep_ep.utils.__all__", ["EventOverlap"]),
    "deep_ep.build.build_info is not the same object": lambda: mock.patch("deep_ep.build.build_info", dict),
    "Buffer/methods/internode_combine is gone": lambda: mock.patch.object(deep_ep.Buffer, "internode_combine", None),
    "Buffer/methods/capture requires stream": lambda: mock.patch.object(deep_ep.Buffer, "capture", lambda stream: None),
    "Buffer/assignable attributes has lost num_sms": lambda: mock.patch.object(deep_ep.Buffer, "num_sms", property(id)),
    "has lost DEEP_EP_TRACE": lambda: mock.patch.object(settings, "trace_folder", lambda: None),
    "doctor --json has lost gpus[].name": lambda: without_key("gpus"),
    "commands/demo is gone": lambda: mock.patch.object(demo, "add_to"),
    "--mode/default is 'low-latency', not 'normal'": lambda: with_flag(
        "--mode", choices=demo.MODES, default="low-latency"
    ),
    "--mode/choices has lost low-latency": lambda: with_flag("--mode", choices=["normal"], default="normal"),
    "demo/required is '--seed'": lambda: with_flag("--seed", required=True),
}


def changes_after_break(rank, expected):
    with BREAKS[expected]():
        return changes_since(rank, "1.3.0")


@pytest.mark.parametrize("expected", BREAKS)
def test_a_planted_change_is_found(pool, expected):
    (changes,) = pool.run(changes_after_break, 1, CPU, expected=expected)
    assert expected in "\n".join(changes)


def changes_after_additions(rank):
    with (
        mock.patch.multiple(deep_ep, create=True, __all__=[*deep_ep.__all__, "new"], new=argparse.Namespace),
        mock.patch.multiple(deep_ep.Buffer, create=True, new_method=lambda self, x: None, new_attribute=1),
        mock.patch.object(doctor, "diagnose", lambda probe: diagnosis.diagnose() | {"new": 1}),
        with_flag("--mode", choices=["new", "normal", "low-latency"], default="normal"),
        with_flag("--seed"),
    ):
        return changes_since(rank, "1.3.0")


def test_additions_are_allowed(pool):
    assert pool.run(changes_after_additions, 1, CPU) == [[]]


@pytest.mark.parametrize(
    ("parameters", "compatible"),
    [
        ("a, b=1, *, c=2, d=3", True),
        ("a, b=1, e=4, *, f=5, c=2, d=3, **more", True),
        ("a=0, b=1, *, c=2, d=3", True),
        ("a, *, c=2, d=3", False),
        ("a, b=1, *, c=2", False),
        ("renamed, b=1, *, c=2, d=3", False),
        ("b=1, a=0, *, c=2, d=3", False),
        ("a, b=1, *, d=3, c=2", False),
        ("a, e=4, b=1, *, c=2, d=3", False),
        ("a, b=2, *, c=2, d=3", False),
        ("a, b, *, c=2, d=3", False),
        ("a, b=1, *, c=None, d=3", False),
        ("a, *, b=1, c=2, d=3", False),
        ("a, /, b=1, *, c=2, d=3", False),
        ("a, b=1, *, c=2, d=3, e", False),
    ],
)
def test_which_signatures_are_compatible(parameters, compatible):
    old = interface.describe_function(lambda a, b=1, *, c=2, d=3: None)
    new = interface.describe_function(eval(f"lambda {parameters}: None"))
    assert bool(list(interface_changes(old, new))) != compatible


def test_a_module_that_has_moved_is_found():
    (change,) = import_changes({"deep_ep.Config": "deep_ep.no_such_module.Config"})
    assert "cannot be imported" in change
