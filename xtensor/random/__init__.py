"""Random numbers from explicit keys. The same key gives the same bits on every device and in every release."""

import typing

from xtensor._base.equivalents import missing
from xtensor.random._continuous import (
    exponential,
    gumbel,
    laplace,
    multivariate_normal,
    normal,
    truncated_normal,
    uniform,
)
from xtensor.random._discrete import bernoulli, categorical, choice, permutation, randint
from xtensor.random._gamma import beta, dirichlet, gamma, t
from xtensor.random._keys import bits, fold_in, key, split
from xtensor.random._rejection import poisson

__all__ = [
    "bernoulli", "beta", "bits", "categorical", "choice", "dirichlet", "exponential", "fold_in", "gamma", "gumbel",
    "key", "laplace", "multivariate_normal", "normal", "permutation", "poisson", "randint", "split", "t",
    "truncated_normal", "uniform",
]  # fmt: skip

if not typing.TYPE_CHECKING:  # a checker that saw this would accept any name

    def __getattr__(name: str) -> typing.Any:
        raise missing(__name__, name)
