"""Passes tensors between PyTorch and xtensor without copying them."""

from __future__ import annotations

import ctypes
import math
from pathlib import Path

import numpy as np
import torch

import xtensor as xt
from lowering.dtypes import BY_NUMPY, DType, tensor_type
from xtensor import _pjrt
from xtensor._core.cache import BoundedCache
from xtensor._core.placement import placement_on, to_device
from xtensor._core.tensor import wrap
from xtensor._core.values import Buffer
from xtensor._pjrt import dlpack
from xtensor.errors import DeviceError, InterchangeError
from xtensor.torch._dtypes import from_torch_dtype, to_torch_dtype
from xtensor.torch._layouts import Layout, Stored, inverse, memory_order

_CPU_ALIGNMENT = 64  # of memory that XLA computes on in place
_CUDA_ALIGNMENT = 16

# What lies at an address, for each way that PyTorch has described it. An entry owns no memory, so it is used only while
# the caller holds a tensor with that description. The same weights come at every call, and so do most addresses.
_borrowed: BoundedCache[tuple[object, ...], Stored] = BoundedCache(16384)


def device_for(device: torch.device) -> _pjrt.Device:
    if device.type == "cpu":
        return _pjrt.devices("cpu")[0]
    if device.type != "cuda":
        raise DeviceError(f"[xtensor.torch] A tensor is on {device}. Move the model to the CPU or to CUDA.")
    found = to_device(f"cuda:{torch.cuda.current_device() if device.index is None else device.index}")
    assert isinstance(found, _pjrt.Device)
    return found


def borrow(tensor: torch.Tensor) -> Stored:
    """The memory of `tensor`, which the caller must keep alive and unchanged until its programs have finished."""
    if tensor.layout is not torch.strided:
        raise InterchangeError(f"[xtensor.torch] A tensor has the layout {tensor.layout}. Call to_dense() on it first.")
    if tensor.is_conj() or tensor.is_neg():
        return _copied(tensor.resolve_conj().resolve_neg())
    if not tensor.is_cpu:
        return _shared(tensor)
    description = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    if (found := _borrowed.get(description)) is not None:
        return found
    if tensor.data_ptr() % _CPU_ALIGNMENT and _align_mapped_file(tensor):
        return borrow(tensor)
    dense, layout = _in_memory_order(tensor)
    if not dense.is_contiguous() or dense.data_ptr() % _CPU_ALIGNMENT or not dense.numel():
        return _copied(tensor)
    view = _as_array(dense, layout.dtype).ravel().reshape(dense.shape)  # with usual strides on axes of length 1
    return _borrowed.store(description, Stored(_unowned(view), layout))


def _unowned(view: np.ndarray) -> xt.Tensor:
    """`from_dlpack` would list this as shared, in a list that each donating `jit` call reads."""
    device = _pjrt.devices("cpu")[0]
    spec = placement_on(device, True).spec(tensor_type(view.shape, BY_NUMPY[view.dtype].strong))
    return wrap(Buffer(spec, dlpack.share(view, device)))


def _in_memory_order(tensor: torch.Tensor) -> tuple[torch.Tensor, Layout]:
    """A view with the axes in memory's order and with expanded ones shrunk. It is contiguous unless it has gaps."""
    shape = tuple(tensor.shape)
    strides = tensor.stride()
    order = memory_order(shape, strides)
    lengths = [shape[axis] if strides[axis] else min(shape[axis], 1) for axis in order]
    dense = tensor.detach().as_strided(lengths, [strides[axis] for axis in order])
    return dense, Layout(shape, order, from_torch_dtype(tensor.dtype))


def _shared(tensor: torch.Tensor) -> Stored:
    device_for(tensor.device)
    dense, layout = _in_memory_order(tensor)
    if not dense.is_contiguous() or dense.data_ptr() % _CUDA_ALIGNMENT or not dense.numel():
        return _copied(tensor)
    return Stored(xt.from_dlpack(dense), layout)


def _copied(tensor: torch.Tensor) -> Stored:
    dense, layout = _in_memory_order(tensor)
    if not dense.numel():
        return Stored(xt.zeros(tuple(dense.shape), layout.dtype, device=device_for(tensor.device)), layout)
    copy = torch.empty(dense.shape, dtype=dense.dtype, device=dense.device)
    if not dense.is_cpu:
        return Stored(xt.from_dlpack(copy.copy_(dense)), layout)
    # After a copy of PyTorch's, its threads would spin on the cores that our program needs.
    np.copyto(_as_array(copy, layout.dtype), _as_array(dense, layout.dtype))
    # Naming the device commits the copy, as borrowed memory is committed, so that one program takes both.
    return Stored(xt.from_dlpack(copy, device=device_for(copy.device)), layout)


def _as_array(tensor: torch.Tensor, dtype: DType) -> np.ndarray:
    """A view that owns no memory. The tensor is on the CPU, and is not empty."""
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    span = sum((length - 1) * stride for length, stride in zip(tensor.shape, strides)) + tensor.element_size()
    memory = (ctypes.c_char * span).from_address(tensor.data_ptr())
    return np.ndarray(tensor.shape, dtype.dtype, memory, strides=strides)


def _align_mapped_file(tensor: torch.Tensor) -> bool:
    """Moves a weight that safetensors mapped from its file to aligned memory, once, with every view of it.

    Any other memory stays where it is, since its owner may write to it. The result says whether the weight was moved.
    """
    storage = tensor.untyped_storage()
    offset = tensor.data_ptr() - storage.data_ptr()
    if storage.resizable() or offset % _CPU_ALIGNMENT or hasattr(storage, "_xtensor_original"):
        return False
    storage._xtensor_original = None  # so that the process's maps are read once for each storage
    if not _is_private_file_map(storage.data_ptr()):
        return False
    other = storage.clone()
    storage._swap_data_ptr_(other)
    storage._xtensor_original = other  # a NumPy array may still point there
    return True


def _is_private_file_map(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode = line.split()[:5]
        start, end = (int(edge, 16) for edge in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False


def hand_over(stored: Stored, device: torch.device) -> torch.Tensor:
    """A PyTorch tensor that owns the memory of a program's result, which must be ready and which we no longer use."""
    data, (shape, order, dtype) = stored
    lengths = data.shape
    strides = [math.prod(max(length, 1) for length in lengths[place + 1 :]) for place in inverse(order)]
    if 0 in lengths:
        return torch.empty_strided(shape, strides, dtype=to_torch_dtype(dtype), device=device)
    data = data.to_device(device_for(device)) if data.device is not device_for(device) else data
    if device.type == "cpu":
        buffer = data.block_until_ready()._value
        assert isinstance(buffer, Buffer)
        tensor = torch.from_dlpack(dlpack.export_capsule(buffer.array))
    else:
        tensor = torch.from_dlpack(data)
    return tensor.as_strided_(shape, strides)
