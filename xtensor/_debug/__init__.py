"""Runs a program when `debug_nans`, `debug_infs` or `checks` is True."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xtensor._debug.program import DebugProgram


def debug_program(*arguments: Any) -> DebugProgram:
    """Builds a `DebugProgram`. Its module is imported at the first call, to keep `import xtensor` quick."""
    from xtensor._debug.program import DebugProgram

    return DebugProgram(*arguments)
