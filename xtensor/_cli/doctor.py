"""`xtensor doctor`."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import xtensor as xt
from xtensor import _pjrt
from xtensor._cli import cache
from xtensor._cli.table import table
from xtensor._compare.judge import identical
from xtensor._core.settings import SETTINGS
from xtensor.errors import XtensorError


def _probes() -> dict[str, tuple[Callable[..., Any], np.ndarray]]:
    """For each way of breaking the promise, a function that NumPy can run too, and an argument that shows it."""
    spread = np.linspace(0.1, 7, 512, dtype=np.float32)
    with_nan = np.ones((3, 100_000), np.float32)
    with_nan[[0, 1, 2], [0, 54_321, -1]] = np.nan
    return {
        "loses NaN in a long max": (lambda x: x.max(axis=1), with_nan),
        "fuses a product and a sum": (lambda x: x * x - x[::-1], spread),
        "flushes subnormals": (lambda x: x + x[::-1], spread * np.float32(2.0**-140)),
        "divides inexactly": (lambda x: x / x[::-1] / 49.0, spread),
    }


def _trial(device: _pjrt.Device) -> tuple[bool, str]:
    try:
        broken = [
            fault
            for fault, (function, x) in _probes().items()
            if not identical([np.asarray(xt.jit(function, device=device, fast_math=False)(x))], [function(x)])
        ]
    except XtensorError as error:
        return False, f"does not work: {error.args[0]}"
    return not broken, f"breaks the promise: it {', and '.join(broken)}" if broken else "works"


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
    for device in _pjrt.devices("cpu") + (_pjrt.devices("cuda") if cuda.available else []):
        works, verdict = _trial(device)
        healthy &= works
        rows.append((str(device), f"{device.name}: {verdict}"))
    rows.append(("CUDA plugin", cuda.plugin_version or "none"))
    if not cuda.available:
        rows += [("CUDA", f"unavailable: {cuda.reason}"), ("To fix it", str(cuda.fix))]
    try:
        rows.append(("default device", str(xt.config.device)))
    except XtensorError as error:
        healthy = False
        rows.append(("default device", error.args[0]))
    rows.append(("cache", cache.summary()))
    variables = [*(f"XT_{name.upper()}" for name in SETTINGS), "XLA_FLAGS", "CUDA_VISIBLE_DEVICES"]
    rows += [(name, repr(os.environ[name])) for name in variables if name in os.environ]
    print(table(rows))
    return 0 if healthy else 1
