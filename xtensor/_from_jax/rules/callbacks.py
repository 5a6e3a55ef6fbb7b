"""Calls into Python. Those by which equinox raises become run-time checks, which can be exported."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

import xtensor as xt
from lowering.ir.checks import Requirement
from xtensor import Tensor
from xtensor._core.tensor import wrap
from xtensor._from_jax.equation import Equation, rule
from xtensor._from_jax.keys import is_key
from xtensor._from_jax.rules.reductions import limits
from xtensor._ops.checks import checked
from xtensor._transforms.callback import HostFunction, call_host
from xtensor._transforms.flat import declared_type, name_of
from xtensor.errors import UnsupportedOpError


@rule("io_callback", "debug_callback", "debug_print")
def _call_python(*operands: Tensor, equation: Equation, **params: Any) -> list[Tensor]:
    eqn = equation.eqn
    if any(is_key(var.aval.dtype) for var in (*eqn.invars, *eqn.outvars)):
        raise UnsupportedOpError("[from_jax] A callback cannot take or give typed keys. Pass jax.random.key_data(key).")
    dtypes = [wanted.dtype.dtype for wanted in equation.results]

    def callback(*arrays: np.ndarray) -> list[np.ndarray]:
        results = list(map(np.asarray, eqn.primitive.impl(*arrays, **params)))
        # JAX narrows a result of 64 bits to the one that was declared.
        narrowed = [x.astype(dtype) if _narrows_to(x.dtype, dtype) else x for x, dtype in zip(results, dtypes)]
        return narrowed + results[len(dtypes) :]

    callback.__name__ = name_of(_user_function(params)) if "callback" in params else "jax.debug.print"
    structure = xt.tree.structure((operands, {}))
    function = HostFunction(callback, structure, tuple(map(declared_type, equation.results)))
    return list(map(wrap, call_host(function, [x._value for x in operands], bool(eqn.effects), "sequential")))


def _narrows_to(given: np.dtype[Any], declared: np.dtype[Any]) -> bool:
    return given.kind == declared.kind and given.itemsize == 2 * declared.itemsize >= 8


def _user_function(params: dict[str, Any]) -> Any:
    return getattr(params["callback"], "callback_func", params["callback"])


@rule("check")
def _checkify_check(*operands: Tensor, debug: bool, **_: Any) -> list[Tensor]:
    """Outside `checkify`, JAX drops a `debug_check`, and cannot compile any other."""
    if not debug:
        raise UnsupportedOpError(
            "[from_jax] checkify.check needs its transform. Wrap the function in checkify.checkify."
        )
    return []


@rule("pure_callback")
def _pure_callback(*operands: Tensor, equation: Equation, **params: Any) -> Sequence[Tensor]:
    function = _user_function(params)
    match getattr(function, "__module__", None), name_of(function):
        case "equinox._errors", "raises":
            return _failure(operands[0], inspect.getclosurevars(function).nonlocals["msgs"], equation)
        case "equinox._errors", "tpu_msg":  # it follows the other, for devices on which a callback cannot raise
            return operands[:-1]
    return _call_python(*operands, equation=equation, **params)


def _failure(number: Tensor, messages: Sequence[str], equation: Equation) -> list[Tensor]:
    """Raises the message of this number. Without checks, it gives what equinox does with `on_error="nan"`."""
    fix = "The program asked for this check, with equinox's error_if."
    with xt.config.override(checks=equation.checks):
        for position, message in enumerate(messages):
            problem = message.strip().rstrip(".").replace("{", "{{").replace("}", "}}")
            number = checked(number, Requirement("error_if", "FailedAssertionError", problem, fix), number != position)

    def spoiled(wanted: xt.ShapeDtypeStruct) -> Tensor:
        if wanted.dtype == xt.float0:
            return xt.zeros(wanted.shape, xt.float0)
        filler = xt.full(wanted.shape, xt.nan if wanted.dtype.kind in "fc" else limits(wanted.dtype)[1], wanted.dtype)
        # A result that reads the number keeps the check alive, and so it is dropped only with all of them.
        return xt.where(xt.min(number) >= 0, filler, xt.zeros_like(filler))

    return list(map(spoiled, equation.results))
