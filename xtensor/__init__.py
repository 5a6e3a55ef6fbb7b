"""A tensor runtime on XLA whose programs give the answer they say, on every device."""

import importlib as _importlib
import typing as _typing

from xtensor import errors, tree
from xtensor._api.arrays import *
from xtensor._api.core import *
from xtensor._api.debugging import *
from xtensor._api.elementary import *
from xtensor._api.sharding import *
from xtensor._api.training import *
from xtensor._api.transforms import *
from xtensor._base import shadowing as _shadowing
from xtensor._base.version import __version__ as __version__
from xtensor._core.operands import default_dtype as _default_dtype
from xtensor._ops import methods as _methods

__array_api_version__ = "2025.12"

__all__ = sorted(name for name in globals() if not name.startswith("_"))

_DEFAULT_DTYPES = {"int_": "i", "uint": "u", "float_": "f", "complex_": "c"}
# Imported on first use, to keep `import xtensor` quick.
_SUBMODULES = ("debug", "distributed", "fft", "linalg", "nn", "optim", "random", "testing")


if _typing.TYPE_CHECKING:  # a checker that saw `__getattr__` would accept any name
    from xtensor import debug as debug
    from xtensor import distributed as distributed
    from xtensor import fft as fft
    from xtensor import linalg as linalg
    from xtensor import nn as nn
    from xtensor import optim as optim
    from xtensor import random as random
    from xtensor import testing as testing

    int_: DType
    uint: DType
    float_: DType
    complex_: DType
else:

    def __getattr__(name: str) -> _typing.Any:
        if name in _DEFAULT_DTYPES:
            return _default_dtype(_DEFAULT_DTYPES[name])
        if name in _SUBMODULES:
            return _importlib.import_module(f"xtensor.{name}")
        raise AttributeError(f"module 'xtensor' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_DEFAULT_DTYPES, *_SUBMODULES})
