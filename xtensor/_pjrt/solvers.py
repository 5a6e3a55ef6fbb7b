"""Registers jaxlib's LAPACK kernels with XLA's CPU backend. cuSOLVER's are registered with the CUDA plugin."""

import threading

from xtensor._pjrt.bindings import xla

_CALL_PREFIX = "lapack_"

_lock = threading.Lock()
_is_ready = False


def prepare(text: str) -> None:
    """Readies LAPACK if the program `text` calls it. A cached executable needs this too, or it crashes."""
    global _is_ready
    if _is_ready or _CALL_PREFIX not in text:
        return
    with _lock:
        if not _is_ready:
            from jaxlib.cpu import _lapack

            _lapack.initialize()  # imports SciPy, whose LAPACK the kernels call
            for name, handler in _lapack.registrations().items():
                xla.register_custom_call_target(name, handler, "cpu", 1)
            _is_ready = True
