"""The function that `from_jax` gives. Each time that it is traced, it has JAX trace too, and interprets the result."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import xtensor as xt
from xtensor._from_jax.interpreter import JaxprInterpreter
from xtensor._from_jax.keys import PRNGKeyArray, register_keys
from xtensor._from_jax.library import jax, plain_jaxpr, settings_digest
from xtensor._from_jax.lines import place_of_function
from xtensor._from_jax.values import abstract, from_argument, to_result
from xtensor._transforms.flat import name_of
from xtensor._transforms.jitted import Jitted
from xtensor._transforms.underivable import refusing_derivatives
from xtensor._transforms.watching.frames import observe
from xtensor._transforms.watching.guards import CALL, Guard, Watch
from xtensor._transforms.watching.recording import depend_on
from xtensor.errors import ArgumentError, UnsupportedOpError

# How to get from the `jit` of a library to JAX's own.
_ADVICE = {
    "equinox": "Split the model with eqx.partition(model, eqx.is_array), and combine it inside a function for jax.jit",
    "flax": "Give the function to jax.jit in the place of nnx.jit, and have it return the modules that it changes",
}


def imported(jitted: Callable[..., Any]) -> Jitted[..., Any]:
    if isinstance(jitted, types.MethodType) and hasattr(jitted, "_jit_info"):  # its `trace` lacks the instance
        return imported(jitted.__func__).__get__(jitted.__self__)
    options = getattr(jitted, "_jit_info", None)
    if "jax" not in sys.modules or not isinstance(options, jax("_src.pjit").PjitInfo) or not hasattr(jitted, "trace"):
        advice = _ADVICE.get(type(jitted).__module__.partition(".")[0], "Write xt.from_jax(jax.jit(f))")
        raise ArgumentError(f"[from_jax] Expected the result of jax.jit, but got a {type(jitted).__name__}. {advice}.")
    xt.tree._follows_jax = True
    register_keys()
    return xt.jit(
        _Function(jitted),
        static_argnums=options.static_argnums,
        static_argnames=options.static_argnames,
        donate_argnums=options.donate_argnums,
        donate_argnames=options.donate_argnames,
    )


_without_derivative = refusing_derivatives(
    "[from_jax] A function from JAX cannot be differentiated from outside, which would lose its custom rules and "
    "stop_gradient. Put jax.grad inside, as in xt.from_jax(jax.jit(jax.grad(f))), or pass its arguments through "
    "xt.stop_gradient."
)


def _is_traced(leaf: object) -> bool:
    """`jit` has made a tensor of each leaf, except in static arguments."""
    return isinstance(leaf, xt.Tensor | PRNGKeyArray)


def _abstract_argument(argument: Any) -> Any:
    """A static argument reaches JAX as the very object that was passed."""
    has_tensors = any(map(_is_traced, jax().tree.leaves(argument)))
    return jax().tree.map(abstract, argument) if has_tensors else argument


def _watch_settings() -> None:
    config = jax("_src.config")
    name = "jax.config"
    depend_on(Watch([Guard(CALL, config, settings_digest, settings_digest(config), name, name)]))


class _Function:
    # JAX keeps its traces whatever the function has read, so there is nothing for `jit` to watch.
    _watched_attributes = ()

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted
        self.__wrapped__ = jitted._fun  # `inspect` finds the signature there
        self.__name__ = name_of(jitted._fun)
        self.__doc__ = jitted._fun.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _watch_settings()
        return observe(functools.partial(self._interpret, args, kwargs), lambda frame: None)[0]

    def _interpret(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        abstract_args = map(_abstract_argument, args)
        abstract_kwargs = {name: _abstract_argument(argument) for name, argument in kwargs.items()}
        traced = self._jitted.trace(*abstract_args, **abstract_kwargs)
        jaxpr = plain_jaxpr(traced)
        leaves = list(filter(_is_traced, jax().tree.leaves((args, kwargs))))
        if len(leaves) != len(jaxpr.invars) or traced.out_tree.num_leaves != len(jaxpr.outvars):
            raise UnsupportedOpError(
                f"[from_jax] {self.__name__} closes over a jax.Ref or a value that JAX is tracing, or returns what is "
                "not an array. Pass arrays as arguments, and return the new ones."
            )
        place = place_of_function(jaxpr)
        interpreter = JaxprInterpreter(xt.config.checks)
        with xt.config.override(promotion="standard", x64=True), place.entered():
            operands = [from_argument(leaf, var.aval) for leaf, var in zip(leaves, jaxpr.invars)]
            operands = [_without_derivative(x) if x.dtype.kind in "fc" else x for x in operands]
            with xt.config.override(checks=False):
                results = interpreter.run(jaxpr, operands, place)
            return traced.out_tree.unflatten([to_result(x, var.aval) for x, var in zip(results, jaxpr.outvars)])
