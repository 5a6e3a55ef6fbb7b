"""What `jitted.lower(...)` and its `.compile()` return."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

from lowering.ir.graph import Graph
from lowering.passes.traced.splits import requested_split
from lowering.pipeline import Lowering
from xtensor import _pjrt
from xtensor._core.executables import compile_lowering
from xtensor._core.placement import DeviceLike, Placement
from xtensor._core.program import choose_placement, lower_for, partitioning_for
from xtensor._core.shortcuts import Repeater, Shortcuts
from xtensor._core.state import local
from xtensor._core.values import Buffer, Value
from xtensor.errors import ArgumentError, DeviceError


class Compiled(Repeater):
    """A compiled program. One that was compiled for a device present can be called like the function."""

    def __init__(self, executable: _pjrt.Executable | _pjrt.OfflineExecutable, call: Callable[..., Any] | None) -> None:
        self._executable = executable
        self._call = _refuse_to_run if call is None else call
        self._shortcuts = Shortcuts(0)

    def hlo(self) -> str:
        """The program after XLA's optimizations."""
        return self._executable.hlo()

    def memory(self) -> _pjrt.Memory:
        """The bytes that one run needs on each device."""
        return self._executable.memory()

    def ptx(self) -> str:
        """The kernels of a CUDA program."""
        return self._executable.ptx()

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def _refuse_to_run(*args: object, **kwargs: object) -> NoReturn:
    raise DeviceError("[compile] A program compiled with target= can be inspected, but not run.")


class Lowered:
    """A traced function. `graph` is as it was traced, and `as_text()` is the StableHLO that the passes make of it."""

    def __init__(
        self,
        graph: Graph,
        backend: str,
        place: Callable[[], Placement],
        donated: Collection[int],
        call: Callable[..., Any],
        operands: Sequence[Value] = (),
        device: DeviceLike | None = None,
    ) -> None:
        self.graph = graph
        self._backend = backend
        self._place = place  # called late, because lowering for CUDA needs no GPU
        self._donated = donated
        self._call = call
        # Only where each operand is matters, so its memory is not held.
        self._operands = [Buffer(x.spec, None) if isinstance(x, Buffer) else x for x in operands]
        self._device = device

    @functools.cached_property
    def _mesh(self) -> _pjrt.Mesh | None:
        """The mesh to lower for. For "cuda" that is the arguments' mesh, wherever its devices are."""
        if isinstance(self._device, _pjrt.Mesh):
            return self._device
        if self._device not in (None, "cuda"):
            return getattr(self._device, "mesh", None)
        buffers = [x for x in self._operands if isinstance(x, Buffer)]
        is_on_a_mesh = any(isinstance(x.spec.placement.site, _pjrt.Mesh) for x in buffers)
        if not is_on_a_mesh and all(requested_split(node.instruction) is None for node in self.graph.walk()):
            return None
        placement = choose_placement("lower", self.graph, self._operands, local.state.settings, None)
        return cast(_pjrt.Mesh, placement.site)

    @functools.cached_property
    def _lowering(self) -> Lowering:
        partitioning = partitioning_for(self._mesh, self._operands) if self._mesh else None
        return lower_for(self.graph, self._backend, self._donated, partitioning)

    def as_text(self) -> str:
        """The StableHLO module."""
        return self._lowering.text

    def compile(self, target: str | None = None) -> Compiled:
        """Compiles for the device that this was lowered for, or, without a GPU, for a `target` such as "sm_90"."""
        lowering = self._lowering
        if target is None:
            site = self._place().site
            if self._mesh not in (None, site):
                raise ArgumentError(
                    f'[compile] This was lowered for "cuda" with the shape of {self._mesh}. '
                    'Pass a target such as "sm_90", or leave device= out to compile for that mesh itself.'
                )
            return Compiled(compile_lowering(lowering, site, local.state.settings), self._call)
        if self._backend != "cuda":
            raise ArgumentError(f'[compile] target={target!r} names a GPU. Lower with device="cuda" first.')
        count = self._mesh.size if self._mesh else 1
        return Compiled(_pjrt.compile_offline(lowering.text, lowering.options, target, device_count=count), None)
