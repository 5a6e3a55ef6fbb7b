"""Makes the side that a device's name stands for."""

from __future__ import annotations

from typing import Any

from xtensor._compare.target import simulated_target
from xtensor._core.placement import to_device
from xtensor._core.state import local
from xtensor._sides.side import REFERENCE, CompiledSide, DeviceSide, Side


def side_for(device: Any, policy: Any = None) -> Side:
    """`policy` only names the side. What counts is the policy that each node was traced under."""
    if isinstance(device, str) and device == REFERENCE:
        return Side()
    side: CompiledSide
    if target := simulated_target(device):
        from xtensor._sides.simulated import SimulatedSide  # slow to import

        side = SimulatedSide(device, target)
    else:
        side = DeviceSide(to_device(device) or local.state.settings.device)
    if policy is not None and (granted := policy.on(side.backend)):
        side.label += f" with fast_math={'True' if repr(policy) == 'True' else ','.join(granted.granted)}"
    if policy is not None and policy.reproducible:
        side.label += " in reproducible mode"
    return side
