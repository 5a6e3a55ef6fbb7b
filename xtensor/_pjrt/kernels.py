"""Registers the native extension's FFI handlers with XLA's CPU backend."""

import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from xtensor._pjrt.bindings import XlaError, xla
from xtensor._pjrt.failures import summarize
from xtensor.errors import XtensorWarning

_CALL_PREFIX = "@xtensor_"
_PREPARE_POOL = """
func.func @main() {
  stablehlo.custom_call @xtensor_keep_subnormals_in_pool()
    {api_version = 4 : i32, backend_config = {}, has_side_effect = true} : () -> ()
  return
}
"""

_lock = threading.RLock()
_warned = False
_pool_is_prepared = False


def native_extension() -> Any:
    """None if it was not built, which `keeps_subnormals` reports."""
    try:
        return importlib.import_module("xtensor._pjrt._native")
    except ImportError:
        return None


def keeps_subnormals() -> bool:
    """Whether CPU programs can call the handler that turns on gradual underflow. Warns once if not."""
    global _warned
    with _lock:
        problem = _register_handlers()
        should_warn = problem is not None and not _warned
        _warned = True
    if should_warn:
        warnings.warn(
            f"Subnormal numbers will flush to zero on the CPU: xtensor's native extension is not usable "
            f"({problem}). Install a C++ compiler, then reinstall xtensor.",
            XtensorWarning,
            stacklevel=2,
        )
    return problem is None


@functools.cache
def matmul_kernels() -> tuple[str, ...]:
    """Those that this CPU can run, the fastest first."""
    offered = native_extension().handlers() if _register_handlers() is None else ()
    return tuple(name for name in ("matmul_avx512", "matmul_avx2") if f"xtensor_{name}_nn" in offered)


def prepare(text: str, load: Callable[[str, Mapping[str, object]], Any]) -> None:
    """Readies the CPU client for the program `text`, if that calls any of our handlers."""
    global _pool_is_prepared
    if _pool_is_prepared or _CALL_PREFIX not in text:
        return
    with _lock:
        if _pool_is_prepared or _register_handlers() is not None:
            return
        # A program of its own, because any other may hand work to the pool before its first call runs.
        program = load(_PREPARE_POOL, {})
        program.execute_sharded([], with_tokens=True).consume_token().block_until_ready()
        _pool_is_prepared = True


@functools.cache
def _register_handlers() -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        for name, handler in importlib.import_module("xtensor._pjrt._native").handlers().items():
            xla.register_custom_call_target(name, handler, "cpu", 1)
    except (ImportError, XlaError) as error:
        return summarize(error)
    return None
