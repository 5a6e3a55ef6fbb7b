"""Makes the side that a device's name stands for."""

from __future__ import annotations

from lowering.fast_math import Policy
from xtensor._compare.target import simulated_target
from xtensor._core.placement import to_device
from xtensor._core.state import local
from xtensor._sides.side import REFERENCE, CompiledSide, DeviceSide, Side


def side_for(device: object, policy: Policy | None = None) -> Side:
    """Returns the side for `device`. `policy` only adds to its label: each node runs under its own policy."""
    if isinstance(device, str) and device == REFERENCE:
        return Side()
    side: CompiledSide
    if target := simulated_target(device):
        from xtensor._sides.simulated import SimulatedSide  # slow to import

        side = SimulatedSide(str(device), target)
    else:
        side = DeviceSide(to_device(device) or local.state.settings.device)
    if policy is None:
        return side
    if permissions := policy.on(side.backend):
        granted = "True" if repr(policy) == "True" else ",".join(permissions.granted)
        side.label += f" with fast_math={granted}"
    if policy.reproducible:
        side.label += " in reproducible mode"
    return side
