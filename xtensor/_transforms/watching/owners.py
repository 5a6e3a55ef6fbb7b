"""Whose code a module is. Only the variables of the user's own modules are watched."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Mapping

_OUR_PACKAGES = ("xtensor", "lowering")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


class Owner(enum.Enum):
    XTENSOR = enum.auto()
    PYTHON = enum.auto()  # the standard library
    PACKAGE = enum.auto()  # any other installed package
    USER = enum.auto()


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def owner_of(namespace: Mapping[str, object]) -> Owner:
    """Returns the owner of the module whose globals are `namespace`."""
    file = namespace.get("__file__")
    if not file and getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen"):
        return Owner.PYTHON
    return _owner(str(namespace.get("__name__")), str(file or ""))


def namespace_of(kind: type) -> Mapping[str, object]:
    """Returns the globals of the module that defines a class."""
    name = str(getattr(kind, "__module__", "builtins"))
    return getattr(sys.modules.get(name), "__dict__", None) or {"__name__": name}


def is_misplaced(kind: type) -> bool:
    """Whether a class names a standard module that does not hold it, as one from `make_dataclass` may."""
    namespace = namespace_of(kind)
    outermost_name = kind.__qualname__.partition(".")[0]
    return owner_of(namespace) is Owner.PYTHON and outermost_name not in namespace


@functools.lru_cache(maxsize=4096)
def _owner(module: str, file: str) -> Owner:
    package = package_of(module)
    if package in _OUR_PACKAGES:
        return Owner.XTENSOR
    if module == "__main__":  # even where a debugger or a profiler has lent it a `__file__`
        return Owner.USER
    if not _INSTALL_FOLDERS.isdisjoint(file.split(os.sep)):
        return Owner.PACKAGE
    if file:
        return Owner.PYTHON if file.startswith(_STANDARD_LIBRARY) else Owner.USER
    if module.startswith("namedtuple_"):  # the globals of its `__new__`
        return Owner.PYTHON
    parent = sys.modules.get(package) if package != module else None  # a part of an extension has no file
    return owner_of(vars(parent)) if parent else Owner.USER
