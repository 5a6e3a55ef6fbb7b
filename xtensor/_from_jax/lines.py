"""Finds the user's line and module for an equation."""

from __future__ import annotations

import contextlib
import functools
import os
import sysconfig
from typing import NamedTuple

import xtensor as xt
from xtensor._base.source import is_library_file
from xtensor._from_jax.library import Eqn, Jaxpr, jax

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


class JaxLine(NamedTuple):
    filename: str
    lineno: int
    module: str = ""
    backward: bool = False
    is_installed: bool = False  # the line is in an installed package, and not in the user's own files

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return xt.debug.written_at(self.filename, self.lineno, module=self.module, backward=self.backward)


@functools.lru_cache(maxsize=4096)
def _is_installed(filename: str) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(filename.split(os.sep))


@functools.lru_cache(maxsize=4096)
def _is_plumbing(filename: str) -> bool:
    """Whether the file belongs to JAX or to Python, or was made at run time by a decorator."""
    if _is_installed(filename):
        return filename.startswith(os.path.dirname(str(jax().__file__)) + os.sep)
    return filename.startswith((_STANDARD_LIBRARY, "<frozen ", "<@beartype"))


def place_of_function(jaxpr: Jaxpr) -> JaxLine:
    """The line of the function's `def`, for equations that have no other."""
    filename = jaxpr.debug_info.func_filename or "<jax>"
    return JaxLine(filename, jaxpr.debug_info.func_lineno or 0, is_installed=_is_installed(filename))


def place_of(eqn: Eqn, enclosing: JaxLine) -> JaxLine:
    """The innermost line in the user's own files. If the program has none, the innermost outside JAX.

    An equation records only the frames and names inside the function that was being traced. The rest are those of
    the call, loop or branch that encloses it.
    """
    stack = eqn.source_info.name_stack.stack
    transforms = [entry.name for entry in stack if type(entry).__name__ == "Transform"]
    scopes = [entry.name for entry in stack if type(entry).__name__ == "Scope"]
    place = enclosing._replace(
        module="/".join(filter(None, [enclosing.module, *scopes])),
        backward=enclosing.backward or "transpose" in transforms,
    )
    traceback = eqn.source_info.traceback
    installed = None
    for code, instruction in zip(*traceback.raw_frames()) if traceback else ():
        filename = code.co_filename
        if _is_plumbing(filename) or is_library_file(filename):
            continue
        if not _is_installed(filename):
            lineno = traceback.code_addr2line(code, instruction)
            return place._replace(filename=filename, lineno=lineno, is_installed=False)
        if installed is None and enclosing.is_installed:
            installed = place._replace(filename=filename, lineno=traceback.code_addr2line(code, instruction))
    return installed or place
