"""The public handle on one device."""

from typing import Any

from xtensor._pjrt import hardware
from xtensor._pjrt.bindings import hlo, xla


class Device:
    """A CPU or GPU that holds tensors and runs programs. There is one object for each; see `devices`."""

    __slots__ = (
        "_client",
        "_device_list",
        "_handle",
        "_handles",
        "_is_local",
        "_recipe",
        "_sharding",
        "index",
        "kind",
        "process_index",
    )

    def __init__(self, kind: str, index: int, handle: Any, recipe: tuple[Any, ...] = ()) -> None:
        self._recipe = recipe  # how another process finds this device, for pickles
        self.kind = kind
        self.index = index
        self.process_index: int = handle.process_index
        self._is_local = handle.process_index == handle.client.process_index()
        self._handle = handle
        self._handles = [handle]
        self._client = handle.client
        self._device_list = xla.DeviceList((handle,))
        self._sharding = xla.GSPMDSharding(self._device_list, hlo.HloSharding.replicate())

    @property
    def name(self) -> str:
        """The CPU model, or the name of the card."""
        return hardware.cpu_name() if self.kind == "cpu" else self._handle.device_kind

    def memory_stats(self) -> dict[str, int] | None:
        """The allocator's counters (`bytes_in_use`, `peak_bytes_in_use`, ...); None on the CPU."""
        return self._handle.memory_stats()

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" + ("" if self._is_local else f" of process {self.process_index}")

    def __repr__(self) -> str:
        return f"Device('{self}')"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe
