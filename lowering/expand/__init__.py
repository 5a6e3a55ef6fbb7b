"""What each traced op means in StableHLO ops. Each module here registers the expansions of one family."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from lowering.expand import arithmetic, conversion, movement  # noqa: F401  what nearly every program needs
from lowering.stablehlo.builder import EXPANSIONS


def expansion_of(op: str) -> Callable[..., Any]:
    if op not in EXPANSIONS:
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}")
    return EXPANSIONS[op]
