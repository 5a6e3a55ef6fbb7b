"""Compiles StableHLO text into a program loaded on a device."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xtensor._base.version import __version__
from xtensor._pjrt import clients, cuda_driver, disk_cache, hardware, kernels, solvers
from xtensor._pjrt.bindings import JAXLIB_VERSION, ArrayType, ShardedType, XlaError, result_handler
from xtensor._pjrt.device import Device
from xtensor._pjrt.inspection import Inspectable
from xtensor._pjrt.library_fusions import has_untrusted_fusion
from xtensor._pjrt.mesh import Mesh, Sharding, sharding_from_xla
from xtensor._pjrt.mesh_callbacks import DeferredFailure
from xtensor._pjrt.mesh_queue import execute_in_turn
from xtensor._pjrt.mlir import parse_module
from xtensor._pjrt.options import compile_with_options, placement, require_suitable_environment
from xtensor.errors import CompileError, DeviceError

Callback = Callable[..., Sequence[np.ndarray]]


class Executable(Inspectable):
    """A loaded program. Run it with `execute(raw_arrays).consume_with_handlers(handlers)`.

    PJRT checks only the byte size of each argument: the caller answers for shapes and dtypes.
    """

    __slots__ = ("_device", "execute", "handlers", "result_homes")

    def __init__(
        self,
        loaded: Any,
        device: Device | Mesh,
        results: Sequence[tuple[Sequence[int], np.dtype]],
        options: Mapping[str, object],
        recompile: Callable[[Mapping[str, object]], object],
    ) -> None:
        super().__init__(loaded, options, recompile)
        self._device = device
        self.execute = loaded.execute_sharded
        self.result_homes = _result_homes(loaded, device, len(results))
        self.handlers = [
            _handler(tuple(shape), np.dtype(dtype), home) for (shape, dtype), home in zip(results, self.result_homes)
        ]

    def ptx(self) -> str:
        if self._device.kind != "cuda":
            raise DeviceError(f"Only CUDA programs have PTX; this one was compiled for {self._device}.")
        return super().ptx()


def _result_homes(loaded: Any, device: Device | Mesh, count: int) -> Sequence[Device | Sharding]:
    if isinstance(device, Device):
        return [device] * count
    if device.size == 1 or count == 0:
        return [Sharding(device)] * count
    found = [sharding_from_xla(device, chosen) for chosen in loaded.get_output_shardings()]
    if None in found:
        raise CompileError(
            f"XLA split result {found.index(None)} over part of a mesh axis. Choose its sharding with xt.shard."
        )
    return list(filter(None, found))


def _handler(shape: tuple[int, ...], dtype: np.dtype, home: Device | Sharding) -> Any:
    if isinstance(home, Device):
        return result_handler(ArrayType(shape, dtype), home._sharding)
    return result_handler(ShardedType(shape, dtype, home), home._for_jaxlib(len(shape)))


def compile_program(
    text: str,
    options: Mapping[str, object],
    device: Device | Mesh,
    results: Sequence[tuple[Sequence[int], np.dtype]],
    *,
    callbacks: Sequence[Callback] = (),
    cache_dir: Path | None = None,
) -> Executable:
    """Compiles the module `text`, whose @main returns arrays of the shapes and dtypes in `results`.

    `options` override XLA's flags, XLA_FLAGS included; see options.py for those that are our own.
    A callback borrows its arguments for the call only, and must return exactly the shapes and dtypes
    that its custom call declares.
    """
    require_suitable_environment(options)
    if isinstance(device, Mesh):
        device._require_devices()
        if device.kind == "cuda" and len(device._local) < device.size:
            cache_dir = None  # the processes autotune together, so either all compile or none may
    if device.kind == "cpu":
        solvers.prepare(text)
        kernels.prepare(text, functools.partial(_load_or_compile, _first_local(device), cache_dir))
    deferred = DeferredFailure(callbacks) if callbacks and len(device._handles) > 1 else None
    compile_with = functools.partial(_compile, text, device, deferred.callbacks if deferred else callbacks)
    loaded = compile_with(options) if callbacks else _load_or_compile(device, cache_dir, text, options)
    executable = Executable(loaded, device, results, options, compile_with)
    if deferred:
        executable.execute = functools.partial(deferred.execute, executable.execute)
    elif isinstance(device, Mesh) and device.kind == "cpu" and device.size > 1:
        executable.execute = functools.partial(execute_in_turn, executable.execute)
    if isinstance(device, Mesh) and device.kind == "cpu" and _spans_processes(loaded, device, executable.result_homes):
        executable.execute = _meeting_first(executable.execute, device, text)
    return executable


def _spans_processes(loaded: Any, mesh: Mesh, results: Sequence[Device | Sharding]) -> bool:
    if len(mesh._local) == mesh.size:
        return False
    arguments = [sharding_from_xla(mesh, given) for given in loaded.get_parameter_shardings() or ()]
    return any(isinstance(home, Sharding) and not home.is_local for home in (*arguments, *results))


def _meeting_first(execute: Callable[..., Any], mesh: Mesh, text: str) -> Callable[..., Any]:
    """Gloo gives processes only 30 s to reach a group's first collective, and one may compile for longer."""

    @functools.cache
    def meet() -> None:
        assert clients.cluster is not None
        key = disk_cache.key_of(str(_ids(mesh)), text)
        for process in {device.process_index for device in mesh.devices}:
            clients.cluster.exchange(f"program/{key}", "ready", process)

    def run(arrays: Sequence[Any]) -> Any:
        meet()
        return execute(arrays)

    return run


def _first_local(device: Device | Mesh) -> Device:
    return device if isinstance(device, Device) else device.devices[device._local[0]]


def _ids(device: Device | Mesh) -> list[int]:
    return [handle.id for handle in device._handles]


def _compile(text: str, device: Device | Mesh, callbacks: Sequence[Callback], options: Mapping[str, object]) -> Any:
    def compile_(built: Any) -> Any:
        if callbacks:
            return device._client.compile_and_load(parse_module(text), device._device_list, built, callbacks)
        return device._client.compile_and_load(text, device._handles, built)

    loaded = compile_with_options(compile_, options, device.kind, _ids(device))
    if device.kind == "cpu" and has_untrusted_fusion(loaded.hlo_modules()[0].to_string()):
        return compile_with_options(compile_, {**options, "without_library_reductions": True}, "cpu", _ids(device))
    return loaded


def _load_or_compile(device: Device | Mesh, cache_dir: Path | None, text: str, options: Mapping[str, object]) -> Any:
    if cache_dir is None:
        return _compile(text, device, (), options)
    key = disk_cache.key_of(
        __version__,
        JAXLIB_VERSION,
        _hardware_fingerprint(_first_local(device)),
        os.environ.get("XLA_FLAGS", ""),
        repr(sorted(options.items())),
        text,
    )
    blob = disk_cache.read(cache_dir, key)
    if blob is not None:
        built = placement(device.kind, _ids(device))
        try:
            return device._client.deserialize_executable(blob, device._device_list, built)
        except XlaError:
            pass  # compiled below, and the entry replaced
    loaded = _compile(text, device, (), options)
    try:
        blob = device._client.serialize_executable(loaded)
    except XlaError:
        return loaded  # XLA cannot serialize every program that it can run
    disk_cache.write(cache_dir, key, blob)
    return loaded


@functools.cache
def _hardware_fingerprint(device: Device) -> str:
    if device.kind == "cpu":
        return hardware.cpu_fingerprint()
    handle = device._handle
    driver = cuda_driver.supported_cuda_version()
    return f"{handle.device_kind}|{handle.compute_capability}|{device._client.platform_version}|{driver}"
