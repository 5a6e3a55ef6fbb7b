"""Holds signals back while the program's state has no name, as between a donation and the assignment of its result.

native/signals.cc does the holding, below Python's handlers, which stay as the program set them.
"""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from xtensor._pjrt import native

__all__ = ["uninterrupted"]

native.bind_signals(threading.main_thread().ident)
atexit.register(native.deliver_signals)

# Call this just before a donation. The hold ends by itself, once the user's call has returned and been assigned.
hold_until_assigned: Callable[[], None] = native.hold_signals_until_assigned


class _Uninterrupted(AbstractContextManager[None]):
    def __enter__(self) -> None:
        native.hold_signals()

    def __exit__(self, *_: object) -> None:
        native.release_signals()


def uninterrupted() -> AbstractContextManager[None]:
    """Holds Ctrl-C, SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 back until the end of a `with` block.

    Their handlers run then, so they see the state of a whole step. Outside the main thread it does nothing.

    >>> step = xt.jit(lambda w: (w - 1, w.sum()), donate_argnums=0)
    >>> w = xt.ones(2)
    >>> with xt.uninterrupted():
    ...     w, loss = step(w)
    ...     print(float(loss))
    2.0
    """
    return _Uninterrupted()
