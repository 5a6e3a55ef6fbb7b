"""Each op in NumPy, independently of the lowering. It exists for comparing and testing only."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from xtensor._compare.reference.registry import REGISTERED, Reference


@functools.cache
def references() -> dict[str, Reference]:
    """By op name. Each module here registers its family."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return REGISTERED
