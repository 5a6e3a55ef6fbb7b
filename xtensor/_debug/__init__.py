"""What runs a program when `debug_nans`, `debug_infs` or `checks` is True."""

from typing import Any


def watched_program(*arguments: Any) -> Any:
    from xtensor._debug.program import WatchedProgram  # only now, to keep `import xtensor` quick

    return WatchedProgram(*arguments)
