"""Chains of ops that a compiler fuses, and may be tempted to rewrite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import xtensor as xt
from xtensor._reference.samples.sample import elementwise

_CHAINS: dict[str, Callable[..., Any]] = {
    "x * y + z": lambda x, y, z: x * y + z,
    "x * x - y * y": lambda x, y: x * x - y * y,
    "z - where(x < y, x * y, y)": lambda x, y, z: z - xt.where(x < y, x * y, y),
    "((x * 0.3 + 0.7) * x - 1.1) * x": lambda x: ((x * 0.3 + 0.7) * x - 1.1) * x,
    "x / 49": lambda x: x / 49.0,
    "x / y / z": lambda x, y, z: x / y / z,
    "x / sqrt(y)": lambda x, y: x / xt.sqrt(y),
    "x / x": lambda x: x / x,
    "x - x": lambda x: x - x,
    "(x + 1024) - 1024": lambda x: (x + 1024.0) - 1024.0,
    "(x * 3) * 0.1": lambda x: (x * 3.0) * 0.1,
    "((x + y) - x) - y": lambda x, y: ((x + y) - x) - y,
    "1 / (x + 0)": lambda x: 1 / (x + 0.0),
    "x * 0": lambda x: x * 0.0,
    "x * (y > 0)": lambda x, y: x * (y > 0),
    "sqrt(x * x)": lambda x: xt.sqrt(x * x),
    "log(exp(x))": lambda x: xt.log(xt.exp(x)),
    "exp(x) * exp(y)": lambda x, y: xt.exp(x) * xt.exp(y),
    "maximum(x * y, z) + x": lambda x, y, z: xt.maximum(x * y, z) + x,
    "isnan(x * y - x)": lambda x, y: xt.isnan(x * y - x),
    "float32(x + y)": lambda x, y: xt.astype(x + y, xt.float32),
    "float32(bfloat16(x))": lambda x: xt.astype(xt.astype(x, xt.bfloat16), xt.float32),
}

CHAINS = [elementwise(chain, chain.__code__.co_argcount, "f", name=name) for name, chain in _CHAINS.items()]
