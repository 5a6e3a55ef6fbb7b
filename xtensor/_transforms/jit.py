"""`jit` and `eval_shape`, and the decorator that makes a library function one program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import (
    Any,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from xtensor._core.context import as_library
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._transforms.flat import (
    P,
    R,
    ShapeDtypeStruct,
)
from xtensor._transforms.jitted import JitOptions, Jitted
from xtensor._transforms.varying.axes import VaryingOption
from xtensor._transforms.varying.buckets import BucketsOption
from xtensor._transforms.watching.frames import unobserved
from xtensor.errors import ArgumentError

__all__ = ["eval_shape", "jit"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_WITHOUT_USER_CODE = frozenset({Tensor, type(None), bool, int, float, str})


class _Options(JitOptions, total=False):
    varying: VaryingOption | None
    buckets: BucketsOption | None


@overload
def jit(fun: Callable[P, R], /, **options: Unpack[_Options]) -> Jitted[P, R]: ...


@overload
def jit(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: Any = None,
    static_argnames: Any = None,
    donate_argnums: Any = None,
    donate_argnames: Any = None,
    device: Any = None,
    fast_math: Any = None,
    reproducible: bool | None = None,
    varying: VaryingOption | None = None,
    buckets: BucketsOption | None = None,
) -> Any:
    """Compiles `fun`, once for each combination of shapes, dtypes, static arguments and settings.

    A static argument is any hashable object, and reaches `fun` as it is. A donated tensor gives its memory to the
    result, and cannot be used again. `device` copies arguments and captured tensors there. `fast_math` and
    `reproducible` replace those settings inside `fun`. A change to anything else that `fun` reads traces it again.

    `varying` names the leading axes of arguments whose lengths change from call to call. One program then serves each
    bucket of sizes, and gives what the plain call would. The buckets are the powers of two, unless `buckets` lists the
    largest size of each.

    >>> xt.jit(lambda x: x * x + 1)(3.0).item()
    10.0
    >>> average = xt.jit(lambda x: x.mean(), varying={"x": ("length",)})
    >>> average(xt.arange(5.0)).item(), average(xt.arange(9.0)).item()
    (2.0, 4.0)
    """
    options = JitOptions(
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
        device=device,
        fast_math=fast_math,
        reproducible=reproducible,
    )
    if varying is None and buckets is not None:
        raise ArgumentError('[jit] buckets= needs axes that vary. Name them, as in varying={"x": ("length",)}.')

    def decorate(function: Callable[P, R]) -> Jitted[P, R]:
        if varying is None:
            return Jitted(function, **options)
        from xtensor._transforms.varying.function import VaryingJitted  # only now, to keep `import xtensor` quick

        return VaryingJitted(function, varying, buckets, **options)

    return decorate if fun is None else decorate(fun)


def fused(*static_argnames: str) -> Callable[[_Function], _Function]:
    """Makes a library function of several ops one program when it is called eagerly. It runs `as_library`."""

    def decorate(function: _Function) -> _Function:
        jitted = Jitted(function, static_argnames=static_argnames, is_op=True)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with as_library():
                if local.state.context is None:
                    return jitted(*args, **kwargs)
                if _WITHOUT_USER_CODE.issuperset(map(type, (*args, *kwargs.values()))):
                    return _call_unobserved(function, args, kwargs)
                return function(*args, **kwargs)

        return cast(_Function, wrapper)

    return decorate


@unobserved
def _call_unobserved(function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    return function(*args, **kwargs)


def eval_shape(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The shapes and dtypes of `fun(*args, **kwargs)`, as a pytree of `ShapeDtypeStruct`. Nothing is computed.

    >>> xt.eval_shape(xt.matmul, xt.ones((2, 3)), xt.ones((3, 5))).shape
    (2, 5)
    """
    jitted = Jitted(fun)
    graph, _, out_tree = jitted._trace_anew(jitted._arguments(args, kwargs))
    return out_tree.unflatten([ShapeDtypeStruct(t.shape, t.dtype, t.weak) for t in graph.output_types])
