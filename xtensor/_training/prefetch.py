"""An iterator that reads batches and copies them to the device while the previous step runs."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from xtensor import tree
from xtensor._core.config import config
from xtensor._core.operands import ForeignArray
from xtensor._core.placement import to_device
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._ops.base import to_integer
from xtensor._ops.devices import device_put
from xtensor.errors import ArgumentError

# How long closing waits for a source that is busy with an item. Its thread ends when the item comes.
_PATIENCE_SECONDS = 1.0


class _Worker(threading.Thread):
    """It holds no reference to its `Prefetcher`, so that dropping that one stops it."""

    def __init__(self, source: Iterator[Any], size: int, place: Callable[[Any], Any]) -> None:
        super().__init__(name="xtensor-prefetch", daemon=True)
        self.ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        # A token for each batch that may be read. Unlike a semaphore, this queue is safe to use in a finalizer.
        self.room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._source, self._initial_room, self._place = source, size, place
        self._overrides = dict(local.state.overrides)
        self._stopping = False

    def run(self) -> None:
        try:
            with config.override(**self._overrides):
                while self._has_room():
                    self.ready.put((self._place(next(self._source)), None))
            raise StopIteration
        except BaseException as error:
            self.ready.put((None, error))
        finally:
            del self._source

    def _has_room(self) -> bool:
        if self._initial_room:
            self._initial_room -= 1
        else:
            self.room.get()
        return not self._stopping

    def stop(self) -> None:
        self._stopping = True
        self.room.put(True)
        if threading.current_thread() is not self:
            self.join(_PATIENCE_SECONDS)


class Prefetcher:
    """The iterator that `prefetch` returns. It stops its thread when it ends, is closed or is dropped."""

    def __init__(self, worker: _Worker) -> None:
        self._ready, self._room = worker.ready, worker.room
        worker.start()
        self._stop = weakref.finalize(self, worker.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._stop.alive:
            raise StopIteration
        batch, error = self._ready.get()
        if error is not None:
            self.close()
            raise error
        self._room.put(True)
        return batch

    def close(self) -> None:
        """Stops reading, and frees the batches that were read ahead."""
        self._stop()
        self._ready = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prefetch(iterable: Iterable[Any], size: int = 2, device: Any = None) -> Prefetcher:
    """Iterates over pytrees of NumPy, PyTorch or JAX arrays as tensors on `device`, reading `size` ahead on a thread.

    Other leaves pass through. An error of the source is raised in its turn. Each batch is copied before the next
    is read, so the source may reuse its buffers. `device` may also be a sharding, or a function that places one batch.
    """
    size = to_integer("prefetch", "size", size)
    if size < 1:
        raise ArgumentError(f"[prefetch] size must be at least 1, not {size}.")
    try:
        source = iter(iterable)
    except TypeError:
        if isinstance(iterable, Iterable):
            raise
        raise ArgumentError(f"[prefetch] Expected an iterable of batches, not a {type(iterable).__name__}.") from None
    if callable(device):
        return Prefetcher(_Worker(source, size, device))
    target = to_device(device)

    def put(leaf: Any) -> Any:
        numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUTMm"
        return device_put(leaf, target) if numeric or isinstance(leaf, Tensor | ForeignArray) else leaf

    return Prefetcher(_Worker(source, size, lambda batch: tree.map(put, batch)))
