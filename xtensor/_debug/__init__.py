"""What runs a program when `debug_nans`, `debug_infs` or `checks` is True. Nothing here loads until one is."""

from __future__ import annotations

from typing import Any

from xtensor._core.program import watched_builders


def _build_watched(*arguments: Any, **options: Any) -> Any:
    from xtensor._debug.watched import WatchedProgram

    return WatchedProgram(*arguments, **options)


watched_builders.append(_build_watched)
