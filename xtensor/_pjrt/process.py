"""XLA's threads and memory maps, at the process's limits, when it forks and when it ends."""

import atexit
import ctypes
import os
import sys
import threading
from pathlib import Path

from xtensor._pjrt import clients
from xtensor._pjrt.kernels import native
from xtensor.errors import DeviceError

lost_threads = False  # by a fork


def share_of_maps_in_use() -> float:
    if sys.platform != "linux":
        return 0
    limit = Path("/proc/sys/vm/max_map_count")
    return Path("/proc/self/maps").read_bytes().count(b"\n") / (int(limit.read_text()) if limit.exists() else 65_530)


def require_threads() -> None:
    if lost_threads:
        raise DeviceError(
            "This process was forked from one that had used xtensor, so it lacks XLA's threads. Start it with "
            'multiprocessing.get_context("spawn"), or give a DataLoader multiprocessing_context="spawn".'
        )


def _after_fork() -> None:
    global lost_threads
    lost_threads = bool(clients._devices)


os.register_at_fork(after_in_child=_after_fork)


@atexit.register
def _abandon_work() -> None:
    """A client waits for its queue and its threads when it is destroyed, so where those may never end it is kept alive.
    Python ends an interrupted script by raising SIGINT, which tears nothing down under threads that are at work."""
    interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1")
    daemons = any(thread.daemon for thread in threading.enumerate())
    if interrupted or daemons or lost_threads:
        for found in clients._devices.values():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(found[0]._client))
    if daemons:
        native.park_ended_threads()
