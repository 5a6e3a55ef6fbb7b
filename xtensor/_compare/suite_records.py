"""What the pytest plugin tells `assert_same`: a test's devices, and where its records are."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from pathlib import Path

from xtensor._compare.archive import SUFFIX


@dataclasses.dataclass
class RunningTest:
    name: str  # the same on every machine
    devices: list[str]  # none stands for the default device
    record: Path | None
    against: Path | None
    calls: int = 0
    simulated: bool = False  # some call has run on the simulator

    def next_stem(self) -> str:
        """Names the test's next record. A test's id may hold any text, so a hash tells it from others."""
        self.calls += 1
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", self.name)[-120:].strip("._-")
        digest = hashlib.sha256(self.name.encode(errors="backslashreplace")).hexdigest()[:8]
        return f"{readable}-{digest}-{self.calls}"


def file_name(stem: str, device: str) -> str:
    return f"{stem}@{device.replace(':', '')}{SUFFIX}"


running: list[RunningTest] = []  # the plugin keeps the current test here
