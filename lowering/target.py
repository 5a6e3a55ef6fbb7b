"""What a graph is lowered for."""

from __future__ import annotations

from typing import NamedTuple

MeshShape = tuple[tuple[str, int], ...]
# For each leading dimension of a tensor, the mesh axes that divide it, the major one first. () is replicated.
Split = tuple[tuple[str, ...], ...]


class LoweringTarget(NamedTuple):
    backend: str
    partitioned: bool = False  # the program runs on a mesh of several devices
    native_kernels: bool = True  # the CPU has the native extension's sorts, scans and searches
    matmul_kernel: str | None = None  # the native kernel for matrix products that suits this CPU
    cores: int = 1
    exported: bool = False  # the program is stored in a file, and may run in any process on any machine
    repeatable: bool = True  # the whole program is compiled without atomics and autotuning
    reproducible: bool = False  # some op of the program is in reproducible mode
    any_size: bool = False  # the passes that save a GPU's memory act on small tensors too, as their tests need
    optimized: bool = True  # without this the CPU compiles twice as fast, for tests that are not about numerics


class Partitioning(NamedTuple):
    """How a program's arguments and results are split over a mesh.

    An argument whose split is None is not on the mesh, and arrives replicated. A result whose split is None may be
    split as XLA likes.
    """

    mesh: MeshShape
    arguments: tuple[Split | None, ...]
    results: tuple[Split | None, ...] = ()


class Unsupported(Exception):
    """The graph has an op that the target lacks. The message is for the user."""
