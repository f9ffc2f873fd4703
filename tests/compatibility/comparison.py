"""Finds what a release had that the installed package has lost or changed. Additions are allowed."""

import math
import pkgutil


def interface_changes(old, new, where=""):
    """For the result of `interface.describe`. Its dictionaries and lists may grow, and other values must be equal."""
    if isinstance(old, dict):
        for key, value in old.items():
            if key not in new:
                yield f"{where}/{key} is gone"
            elif key == "parameters":
                yield from _parameter_changes(value, new[key], where)
            else:
                yield from interface_changes(value, new[key], f"{where}/{key}")
    elif isinstance(old, list):
        yield from (f"{where} has lost {item}" for item in old if item not in new)
    elif old != new:
        yield f"{where} is {new!r}, not {old!r}"


def _parameter_changes(old, new, where):
    for kind in old | new:
        before, after = old.get(kind, []), new.get(kind, [])
        # A parameter that had no default may gain one.
        after = [name if (name := each.partition("=")[0]) in before else each for each in after]
        # A new parameter may stand anywhere among the keyword-only ones, but only at the end of the positional ones.
        kept = [each for each in after if each in before] if kind == "keyword-only" else after[: len(before)]
        if kept != before:
            yield f"{where} has the {kind} parameters {after}, not {before}"
        elif not kind.startswith("variadic"):
            yield from (f"{where} requires {each}" for each in after if each not in before and "=" not in each)


def import_changes(defined_in):
    """A definition may move, as long as the module that held it still offers the same object."""
    for public, definition in defined_in.items():
        try:
            if pkgutil.resolve_name(definition) is not pkgutil.resolve_name(public):
                yield f"{definition} is not the same object as {public}"
        except (ImportError, AttributeError) as error:
            yield f"{public}, defined as {definition}, cannot be imported: {error}"


def value_changes(old, new, where=""):
    """For other JSON. Only its dictionaries may grow. Floats may differ by the rounding of another numpy or CPU."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from value_changes(value, new[key], f"{where}/{key}") if key in new else [f"{where}/{key} is gone"]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from value_changes(*pair, f"{where}/{index}")
    elif type(old) is not type(new) or not (math.isclose(old, new, rel_tol=1e-5) if type(old) is float else old == new):
        yield f"{where} is {new!r}, not {old!r}"
