"""What a graph is lowered for."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    backend: str
    partitioned: bool = False  # the program runs on a mesh of several devices
    matmul_kernel: str | None = None  # the native kernel for matrix products that suits this CPU
    cores: int = 1
    repeatable: bool = True  # the whole program is compiled without atomics and autotuning
