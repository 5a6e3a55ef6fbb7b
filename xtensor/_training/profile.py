"""Records a timeline of compilation, dispatch and kernels."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xtensor._base.files import replacing, user_path
from xtensor._core.state import local
from xtensor._pjrt import profiler
from xtensor.errors import ArgumentError

_recording = threading.Lock()  # XLA has one profiler, and a second session would silently record nothing


class Profile:
    """A recording. `path` is its trace, which exists once the `with` block has ended."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def span(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """Labels a `with` block in the trace."""
        return profiler.span(str(name))


@contextlib.contextmanager
def profile(dir: Any, *, python: bool = False) -> Iterator[Profile]:
    """Records a `with` block, and writes a trace for Perfetto and an `.xplane.pb` for XProf into the folder `dir`.

    `python=True` also records each Python call, which slows the block down.
    """
    folder = user_path(dir).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{datetime.datetime.now():%Y%m%d-%H%M%S-%f}-{os.getpid()}"
    recording = Profile(folder / f"{stem}.trace.json.gz")
    local.state.settings.device  # noqa: B018  starts CUDA, which must precede the session to be traced
    with contextlib.ExitStack() as cleanup:
        if not _recording.acquire(blocking=False):
            raise ArgumentError("[profile] A profile is already being recorded. Use its span(name) to label a part.")
        cleanup.callback(_recording.release)
        # Made first, so that a folder that cannot be written fails before the work and not after it.
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=folder)))
        profiler.wait_for_devices()
        session = profiler.Session(python)
        try:
            yield recording
            profiler.wait_for_devices()
        finally:
            session.export(scratch)
            next(scratch.rglob("*.xplane.pb")).replace(folder / f"{stem}.xplane.pb")
            _copy_events(next(scratch.rglob("*.trace.json.gz")), recording.path)


def _copy_events(source: Path, target: Path) -> None:
    """XLA adds a `metadata` section and a last empty event, neither of which belongs to the Trace Event Format."""
    import gzip

    with gzip.open(source) as file:
        events = [event for event in json.load(file)["traceEvents"] if event]
    with replacing(target) as draft:
        draft.write_bytes(gzip.compress(json.dumps({"displayTimeUnit": "ns", "traceEvents": events}).encode(), 1))
