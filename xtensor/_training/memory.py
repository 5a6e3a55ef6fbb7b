"""How much memory a device is using."""

from __future__ import annotations

import os
import resource
import sys
from typing import Any

from xtensor._core.placement import to_device
from xtensor._core.state import local
from xtensor._pjrt import Device
from xtensor._pjrt.profiler import live_bytes
from xtensor.errors import DeviceError


def memory_stats(device: Any = None) -> dict[str, int]:
    """`bytes_in_use`, `peak_bytes_in_use` and `bytes_limit` of a device, and any other counters that it keeps.

    On the CPU these are the size of its live tensors, the peak resident size of the process, and the machine's
    physical memory.
    """
    target = to_device(device) or local.state.settings.device
    if not isinstance(target, Device):
        raise DeviceError("[memory_stats] Each device of a mesh has its own figures. Pass one of xt.devices().")
    if counters := target.memory_stats():
        return dict(counters)
    in_use = live_bytes(target)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {"bytes_in_use": in_use, "peak_bytes_in_use": max(peak, in_use), "bytes_limit": limit}
