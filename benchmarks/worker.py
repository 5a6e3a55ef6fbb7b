"""What runs in a peer's own process. It keeps its workloads, so that the peers can take short turns at each."""

from __future__ import annotations

import functools
import time
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.workloads import WORKLOADS, Work

TURN_SECONDS = 0.03

_load = functools.cache(peers.load)
_prepared: dict[str, tuple[peers.Peer, Work]] = {}


def _seconds_each(peer: peers.Peer, work: Work, count: int) -> float:
    run = work.run
    started = time.perf_counter()
    for _ in range(count):
        result = run()
    peer.wait(result)
    return (time.perf_counter() - started) / count


def prepare(peer_name: str, device: str, name: str) -> dict[str, Any] | None:
    """Compiles a workload, and gives some of its results. None if the peer cannot do it."""
    peer, workload = _load(peer_name, device), WORKLOADS[name]
    work = workload.make(peer)
    if work is None:
        return None
    seconds = [_seconds_each(peer, work, 1)] if workload.once else []
    values = peer.to_numpy((work.check or work.run)()).ravel()
    _seconds_each(peer, work, 1)
    _prepared[name] = peer, work
    return {
        "values": values[np.linspace(0, len(values) - 1, 16).astype(int)].tolist(),
        "seconds": seconds,
        "peak_bytes": None if workload.once else work.peak_bytes(),
    }


@functools.cache
def _runs_in_a_turn(name: str) -> int:
    count = 1
    while _seconds_each(*_prepared[name], count) * count < TURN_SECONDS:
        count *= 2
    return count


def take_turn(name: str) -> float:
    (peer, work), count = _prepared[name], _runs_in_a_turn(name)
    _seconds_each(peer, work, max(count // 2, 1))  # takes back the caches, while the last peer's threads stop spinning
    return _seconds_each(peer, work, count)
