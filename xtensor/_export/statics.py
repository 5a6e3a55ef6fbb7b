"""Describes the static parts of a program's arguments, such as whether a `Dropout` is training.

The program was traced for those values, and cannot be traced again. Their text is the same in every process, so that a
loaded program can refuse arguments that would have given another program.
"""

from __future__ import annotations

import collections
import enum
import functools
import re
import types
from collections.abc import Iterator, Mapping

from xtensor import tree
from xtensor.nn._module import Module, _Static

LeafPath = tuple[str, ...]
# For each module or other registered node: its class under "class", and each static attribute under ".name".
Statics = dict[LeafPath, dict[str, str]]

_PLAIN_CONTAINERS = (tuple, list, dict, collections.OrderedDict, collections.defaultdict, type(None))
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def statics_of(arguments: object) -> Statics:
    return dict(_walk(arguments, ()))


def _walk(node: object, path: LeafPath) -> Iterator[tuple[LeafPath, dict[str, str]]]:
    children, structure = tree.flatten_with_path(node, lambda other: other is not node)
    if structure.node_data() is None:
        return
    kind, static = structure.node_data()
    if isinstance(node, Module):
        attributes = {f".{name}": describe(value) for name, _, value in static.static}
        yield path, {"class": kind.__name__, **attributes}
    elif isinstance(node, _Static):
        yield path, {"": describe(node.value)}
    elif kind not in _PLAIN_CONTAINERS and not hasattr(node, "_fields"):
        yield path, {"class": kind.__name__, "static fields": describe(static)}
    for steps, child in children:
        yield from _walk(child, (*path, tree._step_of(steps[0])))


def describe(value: object, within: tuple[int, ...] = ()) -> str:
    """Like `repr`, but without addresses, the names of modules, or the order of a set."""
    if id(value) in within:
        return "..."
    inner = functools.partial(describe, within=(*within, id(value)))

    def called(name: str, *parts: object) -> str:
        return f"{name}({', '.join(map(inner, parts))})" if parts else name

    match value:
        case enum.Enum():
            return f"{type(value).__name__}.{value.name}"
        case tuple() | list():
            return f"({', '.join(map(inner, value))})"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(inner, value)))}}}"
        case Mapping():
            return f"{{{', '.join(sorted(f'{inner(key)}: {inner(item)}' for key, item in value.items()))}}}"
        case type():
            return value.__name__
        case functools.partial():
            return called("partial", value.func, value.args, value.keywords)
        case types.MethodType():
            return called(value.__name__, value.__self__)
        case types.FunctionType():
            return called(value.__name__, *_parts_of_function(value))
    if hasattr(value, "__wrapped__"):  # a jitted function, say
        return inner(value.__wrapped__)
    if type(value).__repr__ is object.__repr__ or hasattr(value, "__dataclass_fields__"):
        return called(type(value).__name__, value.__getstate__())
    return _ADDRESS.sub("", repr(value))


def _parts_of_function(function: types.FunctionType) -> list[object]:
    """What tells it from another function of its name. xtensor's own have one meaning for each name."""
    if str(function.__module__).startswith("xtensor."):
        return []
    parts: list[object] = [cell.cell_contents for cell in function.__closure__ or ()]
    parts += function.__defaults__ or ()
    parts += (function.__kwdefaults__ or {}).values()
    if function.__name__ == "<lambda>":
        constants = [x for x in function.__code__.co_consts if isinstance(x, int | float | complex | str)]
        parts += [*function.__code__.co_names, *constants]
    return parts


def first_difference(exported: Statics, given: Statics, leaves: set[LeafPath]) -> str | None:
    """Plain containers may stand for modules, and the other way round. Where both have a module, they must agree.

    `leaves` has the paths of the tensors, which both have.
    """
    in_both = exported.keys() & given.keys()
    holding_leaves = {path[:depth] for path in leaves for depth in range(len(path) + 1)}
    for path in sorted(exported.keys() | given.keys()):
        where = ".".join(path)
        was = exported.get(path, {})
        now = given.get(path, {})
        inside_a_shared_module = any(path[:depth] in in_both for depth in range(len(path) + 1))
        is_an_added_layer = path not in exported and path not in holding_leaves
        if not (inside_a_shared_module or is_an_added_layer):
            continue
        for name in {**was, **now}:
            if was.get(name) != now.get(name):
                subject = f"The {name} of {where}" if name[:1].isalpha() else f"The static value {where}{name}"
                return f"{subject}: {now.get(name, 'absent')} here, but {was.get(name, 'absent')} at export"
    return None
