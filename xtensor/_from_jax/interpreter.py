"""Applies the rule of each equation of a jaxpr, at that equation's line."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import xtensor as xt
from xtensor._from_jax import rules as rules
from xtensor._from_jax.equation import RULES
from xtensor._from_jax.library import Eqn, Jaxpr, definition_of, jax, plain_jaxpr
from xtensor._from_jax.lines import JaxLine, place_of
from xtensor._from_jax.values import cast, constant, type_of
from xtensor.errors import UnsupportedOpError, XtensorError


class JaxprInterpreter:
    """The state of one trace."""

    def __init__(self, checks: bool | str) -> None:
        self.checks = checks
        self.expansions: dict[tuple[Any, ...], Jaxpr] = {}
        self._constants: dict[tuple[int, Any], tuple[Any, xt.Tensor]] = {}

    def run(self, jaxpr: Jaxpr, operands: Sequence[xt.Tensor], enclosing: JaxLine) -> list[xt.Tensor]:
        literal = jax("_src.core").Literal
        constants = zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True)
        tensors = {var: self._captured(value, var) for var, value in constants}
        tensors.update(zip(jaxpr.invars, operands, strict=True))

        def read(var: Any) -> xt.Tensor:
            return self._captured(var.val, var) if isinstance(var, literal) else tensors[var]

        for eqn in _live_equations(jaxpr):
            place = place_of(eqn, enclosing)
            try:
                with place.entered():
                    results = _Equation(self, eqn, place).apply([read(var) for var in eqn.invars])
            except XtensorError as error:
                _blame(error, place)
                raise
            tensors.update(zip(eqn.outvars, results))
        return [read(var) for var in jaxpr.outvars]

    def _captured(self, value: Any, var: Any) -> xt.Tensor:
        """An array goes to the device once, however often its jaxpr is called."""
        if not var.aval.shape or jax().dtypes.issubdtype(var.aval.dtype, jax().dtypes.extended):
            return constant(value, var.aval)
        key = id(value), var.aval.dtype
        if key not in self._constants:
            self._constants[key] = value, constant(value, var.aval)  # holding the array keeps its id in use
        return self._constants[key][1]


def _live_equations(jaxpr: Jaxpr) -> list[Eqn]:
    """As in JAX, an equation that has no effect and no reader is not compiled."""
    needed = {id(var) for var in jaxpr.outvars}
    live = []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or any(id(var) in needed for var in eqn.outvars):
            needed.update(map(id, eqn.invars))
            live.append(eqn)
    return live[::-1]


def _blame(error: XtensorError, place: JaxLine) -> None:
    """Gives an error the line of the innermost equation, in the place of the line that called the function."""
    if not hasattr(error, "module"):
        error.filename = place.filename
        error.lineno = place.lineno
        error.module = place.module  # type: ignore[attr-defined]
        text = linecache.getline(place.filename, place.lineno).strip()
        error._where = f"{place.filename}:{place.lineno}: {text}"


class _Equation:
    """What `equation.Equation` describes."""

    def __init__(self, interpreter: JaxprInterpreter, eqn: Eqn, place: JaxLine) -> None:
        self._interpreter = interpreter
        self._place = place
        self.eqn = eqn
        self.results = [type_of(var.aval) for var in eqn.outvars]
        self.checks = interpreter.checks

    def apply(self, operands: Sequence[xt.Tensor]) -> list[xt.Tensor]:
        eqn = self.eqn
        if not eqn.effects and all(wanted.dtype == xt.float0 for wanted in self.results):
            return [xt.zeros(wanted.shape, xt.float0) for wanted in self.results]
        if (rule := RULES.get(eqn.primitive.name)) is not None:
            found = rule(*operands, equation=self, **eqn.params)
        elif (definition := definition_of(eqn.primitive)) is not None:
            found = self.expand(functools.partial(definition, **eqn.params), *operands)
        else:
            raise _unknown(eqn)
        results = [found] if isinstance(found, xt.Tensor) else found
        if [x.shape for x in results] != [wanted.shape for wanted in self.results]:
            raise UnsupportedOpError(
                f"[from_jax] The primitive {eqn.primitive.name} is not supported with these parameters: its rule gives "
                f"the shapes {[x.shape for x in results]}, and JAX expects {[x.shape for x in self.results]}."
            )
        return [cast(x, wanted.dtype) for x, wanted in zip(results, self.results)]

    def run(self, jaxpr: Jaxpr, *operands: xt.Tensor) -> list[xt.Tensor]:
        return self._interpreter.run(jaxpr, operands, self._place)

    def expand(self, function: Callable[..., Any], *operands: xt.Tensor) -> Sequence[xt.Tensor]:
        eqn = self.eqn
        avals = [var.aval for var in eqn.invars]
        key = (eqn.primitive, eqn.ctx, *avals, *eqn.params.items())
        expansions = self._interpreter.expansions
        if key not in expansions:
            arguments = [jax().ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
            with eqn.ctx.manager:  # the settings under which the equation was made
                expansions[key] = plain_jaxpr(jax().jit(lambda *args: function(*args)).trace(*arguments))
        if any(inner.primitive is eqn.primitive for inner in expansions[key].eqns) and len(expansions[key].eqns) == 1:
            raise _unknown(eqn)
        return self.run(expansions[key], *operands)


def _unknown(eqn: Eqn) -> UnsupportedOpError:
    return UnsupportedOpError(
        f"[from_jax] The primitive {eqn.primitive.name} has no rule. "
        "Write that line with other JAX functions, or call it through jax.pure_callback."
    )
