"""The `options` of `torch.compile`, which are xtensor's settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from xtensor import _pjrt
from xtensor._compare.target import simulated_target
from xtensor._core.placement import to_device
from xtensor._core.settings import Settings, parse_setting
from xtensor._core.state import local
from xtensor._transforms.varying.buckets import bucket_sizes
from xtensor.errors import ArgumentError

_SETTINGS = ("reproducible", "fast_math", "debug_nans", "debug_infs", "checks", "cache_dir")
# PyTorch has chosen every dtype, and the rules count on being given the ones that they name.
FIXED_SETTINGS = {"promotion": "standard", "x64": True, "default_dtype_bits": 32}


class Bucketing(NamedTuple):
    """Says that dynamic shapes are padded: to these sizes, or else to powers of two."""

    sizes: tuple[int, ...] | None


def _bucketing(given: object) -> Bucketing | None:
    if given is False:
        return None
    if given is None or given is True:
        return Bucketing(None)
    if not isinstance(given, list | tuple | range):
        raise ArgumentError(
            f"[xtensor.torch] buckets is {given!r}. List sizes for the dynamic axes, as in (8, 64), or pass False."
        )
    return Bucketing(tuple(bucket_sizes("xtensor.torch", "the dynamic axes", given)))


class Options:
    """`simulator` names the simulated GPU that runs the graphs, and `device` a real device. Both may be None."""

    def __init__(self, given: Mapping[str, object]) -> None:
        for name in given:
            if name not in (*_SETTINGS, "device", "buckets"):
                raise ArgumentError(
                    f"[xtensor.torch] There is no option {name!r}. "
                    f"The options are {', '.join(_SETTINGS)}, buckets and device."
                )
        self._changes = {name: parse_setting(name, given[name]) for name in _SETTINGS if name in given} | FIXED_SETTINGS
        self._settings: dict[Settings, Settings] = {}
        device = given.get("device")
        self.simulator = str(device) if simulated_target(device) else None
        found = None if self.simulator else to_device(device)
        if isinstance(found, _pjrt.Sharding):
            raise ArgumentError('[xtensor.torch] A graph runs on one device. Name one, such as "cuda:0", not a mesh.')
        self.device = found
        self.bucketing = _bucketing(given.get("buckets"))

    def current_settings(self) -> Settings:
        """The calling thread's settings, with these options in place of theirs."""
        around = local.state.settings
        if around not in self._settings:
            self._settings[around] = around.replace(**self._changes)
        return self._settings[around]
