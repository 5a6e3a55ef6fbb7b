"""Names a side of a comparison."""

from __future__ import annotations

import dataclasses
from typing import Any

from xtensor._core.placement import device_name
from xtensor._core.settings import parse_setting
from xtensor._pjrt.gpu_targets import require_known_target
from xtensor.errors import ArgumentError

_DEFAULT_ARCHITECTURE = "sm_90"


def simulated_target(device: object) -> str | None:
    """Returns the architecture that "cuda-sim" or "cuda-sim:sm_80" names, or None for any other device."""
    if not isinstance(device, str):
        return None
    name, colon, architecture = device.partition(":")
    if name != "cuda-sim":
        return None
    if not colon:
        architecture = _DEFAULT_ARCHITECTURE
    require_known_target(architecture)
    return architecture


@dataclasses.dataclass(frozen=True)
class Target:
    """A side of a comparison: a device or "cuda-sim", and the settings that it is traced under.

    If one side is `reproducible`, so is any other that does not say."""

    device: Any
    fast_math: Any = None
    reproducible: bool | None = None

    def __post_init__(self) -> None:
        if self.device == "reference":
            if self.fast_math:
                raise ArgumentError("[Target] The reference has no fast math. Leave out fast_math, or name a device.")
        elif simulated_target(self.device) is None:
            device_name(self.device)  # it raises for anything that is not a device
        parse_settings(self)


def parse_settings(target: Target) -> dict[str, Any]:
    """Validates and returns the settings for which `target` has a value."""
    given = {"fast_math": target.fast_math, "reproducible": target.reproducible}
    return {name: parse_setting(name, value) for name, value in given.items() if value is not None}
