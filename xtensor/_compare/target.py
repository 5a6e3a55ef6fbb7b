"""Names a side of a comparison."""

from __future__ import annotations

import dataclasses
from typing import Any

from xtensor._core.placement import device_name
from xtensor._core.settings import parse_setting
from xtensor._pjrt.gpu_targets import require_known_target
from xtensor.errors import ArgumentError


def simulated_target(device: Any) -> str | None:
    """The architecture that "cuda-sim" or "cuda-sim:sm_80" names. None for anything else."""
    name, named, target = device.partition(":") if isinstance(device, str) else ("", "", "")
    if name != "cuda-sim":
        return None
    require_known_target(target if named else "sm_90")
    return target or "sm_90"


@dataclasses.dataclass(frozen=True)
class Target:
    """A side of a comparison: a device or "cuda-sim", and the settings that it is traced under.

    If one side is `reproducible`, so is any other that does not say."""

    device: Any
    fast_math: Any = None
    reproducible: bool | None = None

    def __post_init__(self) -> None:
        if self.device != "reference":
            simulated_target(self.device) or device_name(self.device)
        elif self.fast_math:
            raise ArgumentError("[Target] The reference has no fast math. Leave out fast_math, or name a device.")
        parse_settings(self)


def parse_settings(target: Target) -> dict[str, Any]:
    """The settings that `target` gives a value."""
    given = {"fast_math": target.fast_math, "reproducible": target.reproducible}
    return {name: parse_setting(name, value) for name, value in given.items() if value is not None}
