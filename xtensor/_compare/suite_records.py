"""What passes between the pytest plugin and comparisons: a test's devices and records, and what was simulated."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from xtensor._core.config import config
from xtensor._records.archive import SUFFIX
from xtensor._sides.provenance import Provenance


@dataclasses.dataclass
class RunningTest:
    name: str  # the test's id, which is the same on every machine
    devices: list[str]  # an empty list stands for the default device
    record: Path | None  # the folder to write records to
    against: Path | None  # the folder of records to compare with
    calls: int = 0
    simulated: bool = False  # whether some call has run on the simulator

    @property
    def sides(self) -> list[str]:
        return self.devices or [str(config.device).removesuffix(":0")]

    @property
    def readable(self) -> str:
        """The end of the test's id, in characters that are safe in a file's name."""
        return re.sub(r"[^A-Za-z0-9_.-]+", "_", self.name)[-120:].strip("._-")

    @property
    def stem(self) -> str:
        """The start of the names of this test's records. A hash tells apart ids whose readable forms are equal."""
        digest = hashlib.sha256(self.name.encode(errors="backslashreplace")).hexdigest()
        return f"{self.readable}-{digest[:8]}"

    def next_stem(self) -> str:
        self.calls += 1
        return f"{self.stem}-{self.calls}"


def remove_records(folder: Path, tests: Sequence[RunningTest], by_prefix: bool) -> None:
    """Deletes the records that `tests` have on their devices.

    With `by_prefix`, it deletes the records of every test whose id starts with the id of one of `tests`.
    """
    wanted = {file_name(test.readable if by_prefix else test.stem, side) for test in tests for side in test.sides}
    for path in folder.glob(file_name("*", "*")):
        stem, _, device = path.stem.partition("@")
        if by_prefix:
            starts = [stem[: separator.start()] for separator in re.finditer("_", stem)]
        else:
            starts = [stem.rpartition("-")[0]]  # without the number of the call
        if any(file_name(start, device) in wanted for start in starts):
            path.unlink(missing_ok=True)


def file_name(stem: str, device: str) -> str:
    return f"{stem}@{device.replace(':', '')}{SUFFIX}"


def note_simulated(origins: Sequence[Provenance]) -> None:
    """Notes which parts of these runs the simulator modelled, for the summary at the end of pytest's output."""
    for origin in origins:
        if origin.simulated:
            device = origin.label.split()[0]
            simulated.setdefault(device, set()).update(origin.modelled)


simulated: dict[str, set[str]] = {}  # the modelled parts of each simulated device, until the plugin takes them
running: list[RunningTest] = []  # the plugin keeps the current test here
