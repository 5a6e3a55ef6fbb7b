"""The division by a constant that a GPU gets."""

import numpy as np
import pytest
from support import assert_bits, edge_values

import xtensor as xt

INVERTED = [3, -7, 49, 768, 1000, 0.1, 1 - 2**-11, 6e-8]
DIVIDED = [98, -206, 0, np.inf, np.nan]  # the first two have inverses that would round a tie the wrong way


@pytest.mark.parametrize("dtype", [xt.float32, xt.float16, xt.bfloat16], ids=str)
def test_it_has_the_bits_of_the_quotient(cuda_jit, dtype, rng):
    """The first 2**16 patterns are every 16-bit float, and the subnormals of float32 that divide into ties."""
    patterns = np.concatenate([np.arange(2**16), rng.integers(0, 2**32, 2**16)]).astype(f"u{dtype.bits // 8}")
    x = np.concatenate([patterns.view(dtype.dtype), edge_values(dtype)])
    extremes = [float(size) for size in edge_values(dtype)]
    divisors = [*INVERTED, *DIVIDED, *extremes, *rng.integers(2, 2000, 20).tolist()]
    quotients = cuda_jit(lambda x: [x / divisor for divisor in divisors])(x)
    for divisor, found in zip(divisors, quotients, strict=True):
        with np.errstate(all="ignore"):
            assert_bits(found, x / np.array(divisor).astype(x.dtype), note=f"by {divisor}")


def test_most_constants_need_no_division():
    def divides(function):
        return "divide" in xt.jit(function).lower(xt.ones(4), device="cuda").as_text()

    assert not divides(lambda x: [x / divisor for divisor in INVERTED])
    assert all(divides(lambda x, divisor=divisor: x / divisor) for divisor in DIVIDED)
    assert divides(lambda x: x + xt.exp(xt.ones_like(x) / 3))  # or XLA would work the exponential out by other code
