"""`xtensor doctor`."""

from __future__ import annotations

import argparse
import functools
import os
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import xtensor as xt
from xtensor import _pjrt
from xtensor._cli import cache
from xtensor._cli.table import table
from xtensor._core.settings import SETTINGS
from xtensor._verdict.elements import identical
from xtensor.errors import XtensorError

# These are not xtensor's, but they change which devices there are, or how the devices compute.
_OTHER_VARIABLES = (
    "XLA_FLAGS",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_TF32_OVERRIDE",
    "CUBLAS_EMULATE_SINGLE_PRECISION",
    "CUBLAS_EMULATE_DOUBLE_PRECISION",
)


class _DeviceProbe(NamedTuple):
    """A call whose result has only one right answer."""

    function: Callable[..., xt.Tensor]
    arguments: tuple[np.ndarray, ...]
    expected: np.ndarray


def _as_in_numpy(function: Callable[..., Any], *arguments: np.ndarray) -> _DeviceProbe:
    return _DeviceProbe(function, arguments, function(*arguments))


def _product_probe() -> _DeviceProbe:
    """Each sum has one term that is not zero, so every order is exact. TF32 would lose its last 13 bits."""
    x = np.linspace(1, 2, 256 * 256, dtype=np.float32).reshape(256, 256)
    reversal = np.eye(256, dtype=np.float32)[::-1]
    return _DeviceProbe(xt.matmul, (x, reversal), x[:, ::-1])


def _convolution_probe() -> _DeviceProbe:
    """Sums of small integers are exact. At this batch and width, cuDNN favours engines that spread a NaN."""
    generator = np.random.default_rng(0)
    x = generator.integers(-4, 5, (32, 10, 10, 64)).astype(np.float32)
    w = generator.integers(1, 5, (3, 3, 64, 64)).astype(np.float32)
    x[0, 4, 4, 0] = np.nan
    x[1, 4, 4, 0] = np.inf
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[:2], axis=(1, 2))
    expected = np.einsum("nhwcij,ijco->nhwo", windows, w)
    return _DeviceProbe(functools.partial(xt.nn.conv, padding="valid"), (x, w), expected)


@functools.cache
def _probes() -> dict[str, _DeviceProbe]:
    """For each way in which a device may break IEEE arithmetic, returns a call that shows it."""
    spread = np.linspace(0.1, 7, 512, dtype=np.float32)
    with_nan = np.ones((3, 100_000), np.float32)
    with_nan[[0, 1, 2], [0, 54_321, -1]] = np.nan
    return {
        "loses NaN in a long max": _as_in_numpy(lambda x: x.max(axis=1), with_nan),
        "fuses a product and a sum": _as_in_numpy(lambda x: x * x - x[::-1], spread),
        "flushes subnormals": _as_in_numpy(lambda x: x + x[::-1], spread * np.float32(2.0**-140)),
        "divides inexactly": _as_in_numpy(lambda x: x / x[::-1] / 49.0, spread),
        "loses bits in a matrix product": _product_probe(),
        "spreads NaN or rounds in a convolution": _convolution_probe(),
    }


def _passes(probe: _DeviceProbe, device: _pjrt.Device) -> bool:
    found = xt.jit(probe.function, device=device, fast_math=False)(*probe.arguments)
    return identical([np.asarray(found)], [probe.expected])


def _trial(device: _pjrt.Device) -> tuple[bool, str]:
    """Runs every probe. Returns whether the device passed, and a verdict to print."""
    try:
        broken = [fault for fault, probe in _probes().items() if not _passes(probe, device)]
    except XtensorError as error:
        return False, f"does not work: {error.args[0]}"
    if broken:
        return False, f"breaks the promise: it {', and '.join(broken)}"
    return True, "works"


def run(options: argparse.Namespace) -> int:
    rows = [
        ("xtensor", xt.__version__),
        ("jaxlib", _pjrt.JAXLIB_VERSION),
        ("numpy", np.__version__),
        ("ml_dtypes", ml_dtypes.__version__),
        ("python", f"{platform.python_version()} on {platform.platform()}"),
    ]
    cuda = _pjrt.cuda_status()
    healthy = cuda.available or options.require != "cuda"
    devices = list(_pjrt.devices("cpu"))
    if cuda.available:
        devices += _pjrt.devices("cuda")
    for device in devices:
        works, verdict = _trial(device)
        healthy &= works
        rows.append((str(device), f"{device.name}: {verdict}"))
    rows.append(("CUDA plugin", cuda.plugin_version or "none"))
    if cuda.libraries:
        rows.append(("NVIDIA's libraries", str(cuda.libraries)))
    if cuda.libraries and cuda.libraries.hazard:
        healthy = False
        rows.append(("Unsafe", cuda.libraries.hazard))
    if not cuda.available:
        rows += [("CUDA", f"unavailable: {cuda.reason}"), ("To fix it", str(cuda.fix))]
    try:
        rows.append(("default device", str(xt.config.device)))
    except XtensorError as error:
        healthy = False
        rows.append(("default device", error.args[0]))
    rows.append(("cache", cache.summary()))
    variables = [*(f"XT_{name.upper()}" for name in SETTINGS), *_OTHER_VARIABLES]
    rows += [(name, repr(os.environ[name])) for name in variables if name in os.environ]
    print(table(rows))
    return 0 if healthy else 1
