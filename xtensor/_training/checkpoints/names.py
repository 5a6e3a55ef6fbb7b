"""The name that each leaf of a pytree has in a file."""

from __future__ import annotations

import collections
from typing import Any

from xtensor import tree
from xtensor._pjrt import PyTreeDef
from xtensor.errors import ArgumentError

_RESERVED = "__metadata__"  # by safetensors


def named_leaves(caller: str, pytree: Any) -> tuple[dict[str, Any], PyTreeDef]:
    """Names are dotted, as in published models. Those that would clash are spelled as in Python instead."""
    found, treedef = tree.flatten_with_path(pytree)
    dotted = [".".join(map(tree._step_of, path)) if path else "value" for path, _ in found]
    uses = collections.Counter([*dotted, _RESERVED])
    named = {}
    for name, (path, leaf) in zip(dotted, found):
        name = name if uses[name] == 1 else tree.keystr(path)
        if name in named:
            raise ArgumentError(f"[{caller}] Two leaves have the name {name!r}. Give one of them another key.")
        named[name] = leaf
    return named, treedef
