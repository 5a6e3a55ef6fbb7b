"""Random numbers from explicit keys. The same key gives the same bits on every device and in every release."""

from xtensor.random._continuous import gumbel, normal, truncated_normal, uniform
from xtensor.random._discrete import bernoulli, categorical, choice, permutation, randint
from xtensor.random._keys import bits, fold_in, key, split

__all__ = [
    "bernoulli", "bits", "categorical", "choice", "fold_in", "gumbel", "key", "normal", "permutation", "randint",
    "split", "truncated_normal", "uniform",
]  # fmt: skip
