"""The Array API standard's inspection API."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType
from xtensor import _pjrt
from xtensor._core.operands import default_dtype
from xtensor._core.placement import to_device
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._ops.base import MAX_RANK
from xtensor._ops.dtype_functions import canonicalize_dtype, isdtype
from xtensor.errors import ArgumentError

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_DEFAULT_KINDS = {"real floating": "f", "complex floating": "c", "integral": "i", "indexing": "i"}


class NamespaceInfo:
    """What this namespace offers under the current settings. Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        """Shapes that depend on data work eagerly and under `grad`, but not while `jit` traces."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> _pjrt.Device:
        return local.state.settings.device

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        to_device(device)
        return {name: default_dtype(kind) for name, kind in _DEFAULT_KINDS.items()}

    def devices(self) -> tuple[_pjrt.Device, ...]:
        kinds = dict.fromkeys([_pjrt.best_device().kind, "cpu"])
        return tuple([device for kind in kinds for device in _pjrt.devices(kind)])

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The dtypes that the standard names, which leaves out the 16-bit floats."""
        to_device(device)
        standard = [dtype for dtype in dtypes.DEVICE_DTYPES if dtype.accumulator is dtype]
        offered = [dtype for dtype in standard if canonicalize_dtype(dtype) is dtype]
        return {dtype.name: dtype for dtype in offered if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The devices, dtypes and capabilities of this namespace."""
    return NamespaceInfo()


def array_namespace(x: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """The `xtensor` module."""
    if api_version is not None and api_version not in _VERSIONS:
        raise ArgumentError(f"[__array_namespace__] There is no version {api_version!r}. Use {', '.join(_VERSIONS)}.")
    return importlib.import_module("xtensor")
