"""Describes the installed package's public interface as JSON. It uses only public names, so it runs on any release."""

import argparse
import contextlib
import ctypes
import importlib
import inspect
import io
import json
import os
import pkgutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import deep_ep
import deep_ep.cli

MODULES = ("deep_ep", "deep_ep.nn", "deep_ep.utils", "deep_ep.elastic")
NOT_IN_ALL = ("deep_ep.cli.main", "deep_ep.errors.SetupError", "deep_ep.version.__version__")
SPECIAL_METHODS = ("__init__", "__new__", "__call__", "__enter__", "__exit__")


def describe(group):
    """`group` is a process group of one rank."""
    exports = {module: sorted(importlib.import_module(module).__all__) for module in MODULES}
    paths = [f"{module}.{name}" for module, names in exports.items() for name in names] + list(NOT_IN_ALL)
    instances, variables = _make_instances(group)
    definitions = {}
    for value in map(pkgutil.resolve_name, paths):
        if inspect.isclass(value):
            definitions[value.__name__] = _describe_class(value, instances.get(value))
        elif callable(value):
            definitions[value.__name__] = describe_function(value)
    return {
        "exports": exports,
        "defined in": {path: _definition_of(path) for path in paths},
        "definitions": definitions | {"topk_idx_t": repr(deep_ep.topk_idx_t)},
        "command line": _describe_parser(_parser()),
        "environment variables": variables,
        "keys of doctor --json": _keys(_doctor()),
    }


def _definition_of(path):
    """The name under which pickle stores a class or function. A constant has no such name."""
    value = pkgutil.resolve_name(path)
    return f"{value.__module__}.{value.__name__}" if callable(value) else path


def describe_function(function):
    """The parameters of each kind, in order, as `name` or `name=default`."""
    kinds = {}
    for each in inspect.signature(function).parameters.values():
        default = "" if each.default is each.empty else f"={each.default!r}"
        kinds.setdefault(each.kind.description, []).append(each.name + default)
    return {"parameters": kinds}


def _describe_class(cls, instance):
    """What a class inherits from torch or from Python is not this package's to keep, and is left out."""
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "deep_ep"]
    names = {name for base in ours for name in vars(base)}
    if instance is not None:
        names |= set(dir(instance)) - set(dir(cls)) - set(vars(torch.nn.Module()))

    methods, readable, assignable = {}, [], []
    for name in sorted(name for name in names if not name.startswith("_") or name in SPECIAL_METHODS):
        member = getattr(cls, name, None)
        if inspect.isroutine(member):
            methods[name] = describe_function(member)
        else:  # A program cannot tell an attribute from a property, unless the property has no setter.
            readable.append(name)
            if not isinstance(member, property) or member.fset:
                assignable.append(name)
    bases = [base.__name__ for base in cls.__mro__[1:-1] if base not in ours or base.__name__ in deep_ep.__all__]
    assignable = [] if issubclass(cls, tuple) else assignable
    return {"bases": bases, "methods": methods, "attributes": readable, "assignable attributes": assignable}


def _make_instances(group):
    """Returns an instance for each class whose constructor sets attributes, and the variables that making them read."""
    environment = type(os.environ)
    with (
        mock.patch.dict(os.environ, DEEP_EP_BACKEND="collective"),
        mock.patch.object(environment, "__getitem__", autospec=True, side_effect=environment.__getitem__) as reads,
    ):
        buffer, elastic = deep_ep.Buffer(group, 1 << 20), deep_ep.ElasticBuffer(group)
    variables = sorted({call.args[1] for call in reads.call_args_list if call.args[1].startswith("DEEP_EP_")})

    indices = torch.zeros(1, 1, dtype=torch.int64)
    handle = elastic.dispatch(torch.zeros(1, 8, dtype=torch.bfloat16), indices, None, None, 1, 1)[3]
    layer = deep_ep.nn.ExpertParallel([torch.nn.Identity()], 1, elastic)
    others = [deep_ep.EventOverlap(), deep_ep.PeerTimeoutError(""), deep_ep.errors.SetupError("", "")]
    return {type(each): each for each in [buffer, elastic, handle, layer, layer.dispatcher, *others]}, variables


def _parser():
    """`main` makes its parser anew, so this takes it from the call of `parse_args`."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        deep_ep.cli.main([])
    return parse_args.call_args.args[0]


def _describe_parser(parser):
    arguments, commands, required = {}, {}, []
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            commands = {name: _describe_parser(command) for name, command in action.choices.items()}
        elif action.dest != "help":
            names = action.option_strings or [action.dest]
            required += names[:1] * action.required
            facts = {"nargs": action.nargs, "default": str(action.default), "without a value": str(action.const)}
            arguments |= dict.fromkeys(names, facts | ({"choices": list(action.choices)} if action.choices else {}))
    # `required` is one text, because a list may grow, and one more required argument would break a user.
    return {"required": " ".join(required), "arguments": arguments, "commands": commands}


def run_json(*arguments):
    """What `deep-ep <arguments> --json` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert deep_ep.cli.main([*arguments, "--json"]) == 0
    return json.loads(output.getvalue())


def _doctor():
    """On a mock machine with a driver, a GPU, a NIC and a conflicting package, so that every key is there.

    The mock driver reports CUDA 0.0, which is too old, so the command does not try to load the kernels.
    """
    gpu = SimpleNamespace(name="GPU", major=9, minor=0, total_memory=1 << 30)
    load_library, glob = ctypes.CDLL, Path.glob

    def with_driver(name, *arguments, **options):
        return mock.Mock() if name == "libcuda.so.1" else load_library(name, *arguments, **options)

    def with_nic(folder, pattern, **options):
        return [Path("cxi0")] if pattern == "sys/class/cxi/*" else glob(folder, pattern, **options)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(sys, "path", [*sys.path, folder]),
        mock.patch.object(ctypes, "CDLL", with_driver),
        mock.patch.object(Path, "glob", with_nic),
        mock.patch.object(torch.version, "cuda", "13.0"),
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, device_count=lambda: 1, get_device_properties=lambda index: gpu
        ),
    ):
        (conflict := Path(folder, "other-1.0.dist-info")).mkdir()
        (conflict / "METADATA").write_text("Name: other\nVersion: 1.0\n")
        (conflict / "RECORD").write_text("deep_ep/__init__.py,,\n")
        report = run_json("doctor")
    report["modules"].pop("nvshmem", None)  # Only one variant has it, with the same keys as `core`.
    return report


def _keys(value):
    """The path of each key, such as `gpus[].name`."""

    def paths(value, path):
        if isinstance(value, dict) and value:
            return {each for key, item in value.items() for each in paths(item, f"{path}.{key}")}
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            return {each for item in value for each in paths(item, f"{path}[]")}
        return {path[1:]}

    return sorted(paths(value, ""))
