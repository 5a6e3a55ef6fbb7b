"""Imported first, to name a user's file that stands in the way of our other top-level package."""

import importlib.util
from pathlib import Path

_found = importlib.util.find_spec("lowering")
if _found is not None and _found.origin is not None and not Path(_found.origin).with_name("fast_math.py").exists():
    raise ImportError(f"{_found.origin} hides xtensor's package `lowering`, which has the same name. Rename it.")
