"""What passes between the pytest plugin and comparisons: a test's devices and records, and what was simulated."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from xtensor._core.config import config
from xtensor._records.archive import SUFFIX
from xtensor._sides.side import Provenance


@dataclasses.dataclass
class RunningTest:
    name: str  # the same on every machine
    devices: list[str]  # none stands for the default device
    record: Path | None
    against: Path | None
    calls: int = 0
    simulated: bool = False  # some call has run on the simulator

    @property
    def sides(self) -> list[str]:
        return self.devices or [str(config.device).removesuffix(":0")]

    @property
    def readable(self) -> str:
        return re.sub(r"[^A-Za-z0-9_.-]+", "_", self.name)[-120:].strip("._-")

    @property
    def stem(self) -> str:
        """A test's id may hold any text, so a hash tells it from others."""
        return f"{self.readable}-{hashlib.sha256(self.name.encode(errors='backslashreplace')).hexdigest()[:8]}"

    def next_stem(self) -> str:
        self.calls += 1
        return f"{self.stem}-{self.calls}"


def remove_records(folder: Path, tests: Sequence[RunningTest], by_prefix: bool) -> None:
    """Those of these tests on their devices or, `by_prefix`, of every test whose id starts like one of these."""
    wanted = {file_name(test.readable if by_prefix else test.stem, side) for test in tests for side in test.sides}
    for path in folder.glob(file_name("*", "*")):
        stem, _, device = path.stem.partition("@")
        starts = [stem[: found.start()] for found in re.finditer("_", stem)] if by_prefix else [stem.rpartition("-")[0]]
        if any(file_name(start, device) in wanted for start in starts):
            path.unlink(missing_ok=True)


def file_name(stem: str, device: str) -> str:
    return f"{stem}@{device.replace(':', '')}{SUFFIX}"


def note_simulated(origins: Sequence[Provenance]) -> None:
    """Keeps what the verdicts on these runs rest on, for the end of pytest's output."""
    for origin in origins:
        if origin.simulated:
            simulated.setdefault(origin.label.split()[0], set()).update(origin.modelled)


simulated: dict[str, set[str]] = {}  # the modelled parts of each simulated device, until the plugin takes them
running: list[RunningTest] = []  # the plugin keeps the current test here
