"""The simple layers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import xtensor as xt
from lowering.ir.checks import Requirement
from xtensor._core.operands import Compressed, as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.checks import checked, unchecked
from xtensor._ops.gather import gather_op
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError
from xtensor.nn._activations import dropout
from xtensor.nn._checks import floats, integers, number_within, positive, require_features
from xtensor.nn._initial import parameter_dtype, uniform_parameters
from xtensor.nn._module import Module


class Linear(Module):
    """`x @ weight + bias` on the last axis. `weight` has shape `(in_features, out_features)`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, key: Any, dtype: Any = None) -> None:
        shape = positive("Linear", "in_features", in_features), positive("Linear", "out_features", out_features)
        self.weight, self.bias = uniform_parameters("Linear", key, dtype, shape[0], shape, shape[1:] if bias else None)

    def __call__(self, x: Any) -> Tensor:
        weight = self.weight
        if isinstance(weight, Compressed):  # promoting it would expand it
            x, _, bias = floats("Linear", x, xt.zeros((), self.weight.dtype), self.bias)
        else:
            x, weight, bias = floats("Linear", x, weight, self.bias)
        require_features("Linear", x, weight.shape[0])
        return affine(x, weight, bias)


@fused()
def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight if bias is None else x @ weight + bias


class Embedding(Module):
    """Looks integers up in `weight`, of shape `(count, features)`. One out of range, or negative, raises."""

    def __init__(self, count: int, features: int, *, key: Any, dtype: Any = None) -> None:
        shape = positive("Embedding", "count", count), positive("Embedding", "features", features)
        self.weight = xt.random.normal(key, shape, parameter_dtype("Embedding", dtype))

    def __call__(self, ids: Any) -> Tensor:
        table = self.weight if isinstance(self.weight, Compressed) else as_tensor(self.weight, "Embedding")
        return _rows(table, integers("Embedding", "The ids", ids))


@fused()
def _rows(table: Tensor, ids: Tensor) -> Tensor:
    count = table.shape[0]
    problem = f"The id {{}} is out of range for a table of {count} rows"
    fix = "Correct the ids, or give the table more rows."
    ids = checked(ids, Requirement("Embedding", "IndexingError", problem, fix, ((0, count - 1),)))
    if ids.dtype.kind == "i":  # an index would count from the end
        ids = xt.where(ids < 0, count, ids if ids.dtype.bits >= 32 else xt.astype(ids, xt.int32))
    with unchecked():
        return table[ids] if isinstance(table, Compressed) else gather_op(table, ids, axes=(0,), batch=0, mode="fill")


class Dropout(Module):
    """`dropout` with the `key=` of each call. After `nn.inference` it passes its input on, and needs no key."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = number_within("Dropout", "rate", rate, 1)
        self.training = True

    def __call__(self, x: Any, *, key: Any = None) -> Tensor:
        return dropout(x, self.rate if self.training else 0, key)


class Sequential(Module):
    """Applies modules and functions in turn. Each one that has a `key` parameter gets its own key from `key=`."""

    def __init__(self, *layers: Any) -> None:
        self.layers = list(layers[0] if len(layers) == 1 and isinstance(layers[0], list | tuple) else layers)
        for position, layer in enumerate(self.layers):
            if not callable(layer) or isinstance(layer, type):
                raise ArgumentError(f"[Sequential] Layer {position} is {layer!r}. Pass a module object or a function.")

    def __call__(self, x: Any, *, key: Any = None) -> Any:
        for position, layer in enumerate(self.layers):
            if key is not None and _takes_key(type(layer).__call__ if isinstance(layer, Module) else layer):
                x = layer(x, key=xt.random.fold_in(key, position))
            else:
                x = layer(x)
        return xt.positive(x) if type(x) is Tensor else x  # a handle of its own, even if no layer made one

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)


@functools.lru_cache(256)
def _takes_key(function: Callable[..., Any]) -> bool:
    return "key" in inspect.signature(function).parameters
