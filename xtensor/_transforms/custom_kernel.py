"""`custom_kernel`: users' own kernels for a function of ordinary ops."""

from __future__ import annotations

import functools
import hashlib
import math
import numbers
import re
from _ctypes import CFuncPtr
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import float0
from lowering.expand.user_kernels import ForeignCall, UserKernel
from lowering.stablehlo.spelling import Attribute
from xtensor import _pjrt, tree
from xtensor._core.tensor import float0_error, wrap
from xtensor._transforms.composite import offer
from xtensor._transforms.flat import (
    P,
    R,
    ShapeDtypeStruct,
    call_user,
    flatten_values,
    name_of,
    require_callable,
    settle,
    to_arguments,
)
from xtensor._transforms.jitted import Jitted
from xtensor.errors import ArgumentError

__all__ = ["FfiKernel", "PtxKernel", "custom_kernel"]

PTX_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)
_MOST_THREADS = 1024  # of a block


class FfiKernel:
    """A handler of XLA's FFI: a function of a `ctypes` library, or a capsule.

    It gets the arguments' tensors and then the results', all row-major. `attributes` are bools, strings and numbers.
    Python's numbers arrive as int64 and float64, and NumPy's keep their dtypes.

    >>> from pathlib import Path
    >>> (Path(xt.FfiKernel.include_dir()) / "xla/ffi/api/ffi.h").exists()
    True
    """

    def __init__(self, handler: object, /, **attributes: Attribute) -> None:
        if not isinstance(handler, CFuncPtr) and type(handler).__name__ != "PyCapsule":
            raise ArgumentError(
                f"[FfiKernel] The handler is a {type(handler).__name__}. Pass a function of a compiled library, as in "
                "ctypes.CDLL(path).Handler, or a capsule."
            )
        self._handler = handler
        self._attributes = tuple([(name, _typed(name, value)) for name, value in attributes.items()])

    @staticmethod
    def include_dir() -> str:
        """The folder that holds `xla/ffi/api/ffi.h`, for the compiler's `-I`."""
        return _pjrt.ffi_include_dir()

    def _call(self, name: str, backend: str, buffers: int) -> ForeignCall:
        return ForeignCall(_pjrt.UserHandler.of(self._handler, backend), self._attributes)


def _typed(name: str, value: object) -> Attribute:
    if not (name.isascii() and name.isidentifier()):
        raise ArgumentError(f"[FfiKernel] {name!r} cannot name an attribute. Use letters, digits and underscores.")
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str | np.integer | np.float32 | np.float64):
        return value
    if isinstance(value, float):
        return np.float64(value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return np.int64(value)
    raise ArgumentError(
        f"[FfiKernel] The attribute {name} is {value!r}. Pass a bool, a string, an integer of up to 64 bits, or a "
        "float32 or float64 number."
    )


class PtxKernel:
    """PTX text with one `.entry`, and how to launch it. `grid` and `block` are one to three lengths.

    Its parameters are a pointer to each of the arguments' tensors and then to each of the results', all row-major.

    >>> ptx = ".version 7.0 .target sm_80 .address_size 64 .entry idle(.param .u64 x, .param .u64 out) { ret; }"
    >>> kernel = xt.PtxKernel(ptx, grid=(4, 2), block=128)
    """

    def __init__(
        self, ptx: str, /, grid: int | Sequence[int], block: int | Sequence[int], shared_bytes: int = 0
    ) -> None:
        text = PTX_COMMENT.sub("", ptx) if isinstance(ptx, str) else ""
        entries = _ENTRY.findall(text)
        if len(entries) != 1:
            raise ArgumentError(f"[PtxKernel] The PTX must be text with one .entry, but it has {len(entries)}.")
        ((name, parameters),) = entries
        # XLA and the simulator find a kernel by its name, which two texts may share.
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        self._name = f"{name}_{digest[:12]}"
        self._text = _ENTRY.sub(lambda entry: f".entry {self._name}({entry[2]})", text)
        self._parameters = parameters.count(".param")
        self._grid = _launch_lengths("grid", grid, _LARGEST_GRID)
        self._block = _launch_lengths("block", block, _LARGEST_BLOCK)
        if math.prod(self._block) > _MOST_THREADS:
            raise ArgumentError(f"[PtxKernel] A block has at most {_MOST_THREADS} threads, but it is {block}.")
        if not isinstance(shared_bytes, numbers.Integral) or not 0 <= shared_bytes < 2**31:
            raise ArgumentError(f"[PtxKernel] shared_bytes is a count of bytes, not {shared_bytes!r}.")
        self._shared_bytes: int = shared_bytes

    def _call(self, name: str, backend: str, buffers: int) -> ForeignCall:
        if backend != "cuda":
            raise ArgumentError(f"[{name}] PTX runs only on CUDA. Pass it as cuda=, and give the CPU an FfiKernel.")
        if self._parameters != buffers:
            raise ArgumentError(
                f"[{name}] The PTX has {self._parameters} parameters, but the arguments and the results are {buffers} "
                "tensors. Give it one pointer for each, and write any sizes into its text."
            )
        attributes: dict[str, Attribute] = {"name": self._name, "kernel_type": "ptx", "kernel_data": self._text}
        for kind, lengths in (("grid", self._grid), ("block", self._block)):
            attributes |= {f"{kind}_{axis}": np.int32(length) for axis, length in zip("xyz", lengths)}
        attributes["shared_mem_bytes"] = np.int32(self._shared_bytes)
        return ForeignCall(_ptx_target, tuple(attributes.items()))


def _ptx_target() -> str:
    return "__gpu$xla.gpu.ptx"


def _launch_lengths(what: str, given: object, largest: tuple[int, ...]) -> tuple[int, ...]:
    lengths = list(given) if isinstance(given, list | tuple) else [given]
    fit = [isinstance(n, numbers.Integral) and 1 <= int(n) <= most for n, most in zip(lengths, largest)]
    if not 1 <= len(lengths) <= 3 or not all(fit):
        raise ArgumentError(f"[PtxKernel] {what} is one to three integers from 1 up to {largest}, not {given!r}.")
    padding = [1] * (3 - len(lengths))
    return (*map(int, lengths), *padding)  # type: ignore[arg-type]


_Choice = FfiKernel | PtxKernel | Callable[..., FfiKernel | PtxKernel | None] | None


def custom_kernel(
    fun: Callable[P, R],
    *,
    cpu: _Choice = None,
    cuda: _Choice = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    takes_batches: bool = False,
) -> Jitted[P, R]:
    """Compiles `fun`, with kernels that compute it on the CPU and on CUDA. `fun` still gives the derivatives, and runs
    wherever no kernel does. `compare` holds each kernel to it, within `atol + rtol * abs(result)`.

    `cpu` and `cuda` are each a kernel, or a function that is given the arguments as `ShapeDtypeStruct`s and returns a
    kernel or None. Under `vmap` the formula runs, unless the kernels are `FfiKernel`s and `takes_batches` says that
    they accept more leading axes on every tensor.

    >>> no_kernel_fits = lambda x: None
    >>> xt.custom_kernel(xt.square, cuda=no_kernel_fits)(3.0).item()
    9.0
    """
    require_callable("custom_kernel", fun)
    name = f"custom_kernel({name_of(fun)})"
    for what, bound in (("rtol", rtol), ("atol", atol)):
        if not isinstance(bound, numbers.Real) or not 0 <= float(bound) < math.inf:
            raise ArgumentError(f"[{name}] {what} must be a finite number that is not negative, not {bound!r}.")

    @functools.wraps(fun, updated=())
    def with_kernels(*args: object, **kwargs: object) -> Any:
        if kwargs:
            raise ArgumentError(f"[{name}] A kernel takes its tensors by position. Pass {min(kwargs)} without a name.")
        given, in_tree = flatten_values(name, "Argument ", args)
        operands = settle(given)
        returned = call_user(fun, *to_arguments(in_tree, operands))
        found, out_tree = flatten_values(name, "The result", returned)
        results = settle(found)
        if any(value.type.dtype is float0 for value in operands + results):
            raise float0_error(name)
        if not any(value.type.size for value in results):
            return tree.unflatten(out_tree, map(wrap, results))
        structs = in_tree.unflatten([ShapeDtypeStruct(x.type.shape, x.type.dtype) for x in operands])
        calls = []
        for backend, choice in (("cpu", cpu), ("cuda", cuda)):
            if (kernel := _chosen(name, backend, choice, structs, takes_batches)) is not None:
                calls.append((backend, kernel._call(name, backend, len(operands) + len(results))))
        kernels = UserKernel(name, tuple(calls), (float(rtol), float(atol)), takes_batches)
        offered = offer(kernels, list(map(wrap, results)), list(map(wrap, operands)))
        return tree.unflatten(out_tree, offered)

    return Jitted(with_kernels)


def _chosen(
    name: str, backend: str, choice: _Choice, structs: Sequence[object], takes_batches: bool
) -> FfiKernel | PtxKernel | None:
    is_chooser = callable(choice) and not isinstance(choice, CFuncPtr)
    kernel = call_user(choice, *structs) if is_chooser else choice  # type: ignore[arg-type]
    if not isinstance(kernel, FfiKernel | PtxKernel | None):
        raise ArgumentError(
            f"[{name}] {backend}= gave a {type(kernel).__name__}. Wrap a handler in FfiKernel, or PTX in PtxKernel."
        )
    if takes_batches and isinstance(kernel, PtxKernel):
        raise ArgumentError(f"[{name}] A PtxKernel is launched for one shape, so leave out takes_batches=True.")
    return kernel
