"""Registers the native extension's FFI handlers with XLA's CPU backend."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from xtensor._pjrt.bindings import xla

try:
    import xtensor._pjrt._native as native
except ImportError as error:
    raise ImportError(
        f"xtensor's native extension does not load ({error}). Install a C++ compiler, such as g++, and then "
        "xtensor again. In a clone, run `pip install --editable .`"
    ) from None

_CALL_PREFIX = "@xtensor_"
_PREPARE_POOL = """
func.func @main() {
  stablehlo.custom_call @xtensor_keep_subnormals_in_pool()
    {api_version = 4 : i32, backend_config = {}, has_side_effect = true} : () -> ()
  return
}
"""

_lock = threading.RLock()
_pool_is_prepared = False

for _name, _handler in native.handlers().items():
    xla.register_custom_call_target(_name, _handler, "cpu", 1)


@functools.cache
def matmul_kernels() -> tuple[str, ...]:
    """The matrix-product kernels that this CPU can run, the fastest first."""
    offered = native.handlers()
    return tuple(name for name in ("matmul_avx512", "matmul_avx2") if f"xtensor_{name}_nn" in offered)


def prepare(text: str, load: Callable[[str, Mapping[str, object]], Any]) -> None:
    """Readies the CPU client for the program `text`, if that calls any of our handlers."""
    global _pool_is_prepared
    if _pool_is_prepared or _CALL_PREFIX not in text:
        return
    with _lock:
        if _pool_is_prepared:
            return
        # A program of its own, because any other may hand work to the pool before its first call runs.
        program = load(_PREPARE_POOL, {})
        program.execute_sharded([], with_tokens=True).consume_token().block_until_ready()
        _pool_is_prepared = True
