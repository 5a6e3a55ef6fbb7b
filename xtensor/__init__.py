"""A tensor runtime on XLA whose programs give the answer they say, on every device."""

import importlib as _importlib
import importlib.util as _importing
import pathlib as _pathlib
import typing as _typing

# A user's file can stand in the way of our other top-level package.
_origin = getattr(_importing.find_spec("lowering"), "origin", None)
if _origin and not _pathlib.Path(_origin).with_name("fast_math.py").exists():
    raise ImportError(f"{_origin} hides xtensor's package `lowering`, which has the same name. Rename it.")

from lowering.fast_math import FastMath as FastMath
from xtensor import errors as errors
from xtensor import tree as tree
from xtensor._base.equivalents import missing as _missing
from xtensor._base.version import __version__ as __version__
from xtensor._compare.api import *
from xtensor._core import program as _program
from xtensor._core.config import config as config
from xtensor._core.operands import default_dtype as _default_dtype
from xtensor._core.placement import mesh_devices as _mesh_devices
from xtensor._core.signals import *
from xtensor._core.tensor import Tensor as Tensor
from xtensor._debug import debug_program as _debug_program
from xtensor._from_jax import from_jax as from_jax
from xtensor._functions.closeness import *
from xtensor._functions.contractions import *
from xtensor._functions.covariance import *
from xtensor._functions.curves import *
from xtensor._functions.grids import *
from xtensor._functions.manipulation import *
from xtensor._functions.methods import MEMBERS as _MEMBERS
from xtensor._functions.samples import *
from xtensor._functions.searching import *
from xtensor._functions.segments import *
from xtensor._functions.sets import *
from xtensor._functions.signals import *
from xtensor._functions.spellings import *
from xtensor._functions.statistics import *
from xtensor._functions.vectors import *
from xtensor._ops.arithmetic import *
from xtensor._ops.comparison import *
from xtensor._ops.creation import *
from xtensor._ops.cumulative import *
from xtensor._ops.devices import *
from xtensor._ops.dtype_functions import *
from xtensor._ops.elementary import *
from xtensor._ops.indexing import *
from xtensor._ops.inspection import __array_namespace_info__ as __array_namespace_info__
from xtensor._ops.interchange import from_dlpack as from_dlpack
from xtensor._ops.products import matmul as matmul
from xtensor._ops.reductions import *
from xtensor._ops.shapes import *
from xtensor._ops.sorting import *
from xtensor._ops.special import *
from xtensor._ops.trigonometric import *
from xtensor._ops.windows import *
from xtensor._pjrt import Device as Device
from xtensor._pjrt import Mesh as Mesh
from xtensor._pjrt import Sharding as Sharding
from xtensor._program_files import *
from xtensor._training.checkpoints.trees import *
from xtensor._training.memory import memory_stats as memory_stats
from xtensor._training.prefetch import prefetch as prefetch
from xtensor._training.profile import profile as profile
from xtensor._transforms.autodiff import *
from xtensor._transforms.branches import *
from xtensor._transforms.callback import pure_callback as pure_callback
from xtensor._transforms.checkpoint import checkpoint as checkpoint
from xtensor._transforms.custom import *
from xtensor._transforms.custom_kernel import *
from xtensor._transforms.flat import ShapeDtypeStruct as ShapeDtypeStruct
from xtensor._transforms.jacobians import *
from xtensor._transforms.jit import *
from xtensor._transforms.linear_solve import custom_linear_solve as custom_linear_solve
from xtensor._transforms.linearize import linearize as linearize
from xtensor._transforms.loops import *
from xtensor._transforms.roots import custom_root as custom_root
from xtensor._transforms.scan import scan as scan
from xtensor._transforms.sharding import shard as shard
from xtensor._transforms.vmap import vmap as vmap
from xtensor.errors import *

# The four places where a lower layer calls a higher one. Nothing else is installed anywhere.
DType._cast = lambda value, dtype: asarray(value, dtype)
Mesh._find_devices = staticmethod(_mesh_devices)
_program.build_for_debugging = _debug_program
for _name, _member in _MEMBERS.items():
    setattr(Tensor, _name, _member)

bool = bool_
__array_api_version__ = "2025.12"

__all__ = sorted(name for name in globals() if not name.startswith("_"))

_DEFAULT_DTYPES = {"int_": "i", "uint": "u", "float_": "f", "complex_": "c"}
# Imported on first use, to keep `import xtensor` quick.
_SUBMODULES = ("debug", "distributed", "fft", "linalg", "nn", "optim", "random", "special", "testing", "torch")


if _typing.TYPE_CHECKING:  # a checker that saw `__getattr__` would accept any name
    from xtensor import debug as debug
    from xtensor import distributed as distributed
    from xtensor import fft as fft
    from xtensor import linalg as linalg
    from xtensor import nn as nn
    from xtensor import optim as optim
    from xtensor import random as random
    from xtensor import special as special
    from xtensor import testing as testing
    from xtensor import torch as torch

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
        raise _missing(__name__, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_DEFAULT_DTYPES, *_SUBMODULES})
