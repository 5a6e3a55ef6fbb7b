"""A quick run of the measurement behind docs/accuracy.md, with each function's special values in the same program."""

import functools

import numpy as np
import pytest
from support import assert_bits, edge_values

import xtensor as xt
from benchmarks import accuracy
from xtensor._reference.casts import cast
from xtensor._reference.interpreter import REFERENCES

DTYPES = [xt.bfloat16, xt.float32, xt.float64, xt.complex64, xt.complex128]
BOUNDS = {xt.bfloat16: 0.501, xt.float32: 4, xt.float64: 4, xt.complex64: 1, xt.complex128: 8}
CASES = [
    pytest.param(function, dtype, id=f"{function.name}-{dtype}")
    for dtype in DTYPES
    for function in accuracy.FUNCTIONS
    if dtype.kind in function.kinds
]


def edge_grid(dtype, arity):
    values = edge_values(dtype)[:: 11 if dtype.kind == "c" and arity == 2 else 1]
    return [axis.ravel() for axis in np.meshgrid(*[values] * arity)]


@functools.cache
def measured(dtype):
    """By name: the random arguments, their results, the edge arguments and theirs."""
    functions = [function for function in accuracy.FUNCTIONS if dtype.kind in function.kinds]
    drawn = [accuracy.arguments_for(function, dtype, 8000, seed=1) for function in functions]
    edges = [edge_grid(dtype, function.arity) for function in functions]
    joined = [[np.concatenate(pair) for pair in zip(*both)] for both in zip(drawn, edges)]
    results = xt.jit(lambda joined: [function.measured(*xs) for function, xs in zip(functions, joined)])(joined)
    return {
        function.name: (xs, np.asarray(y)[: xs[0].size], edge, np.asarray(y)[xs[0].size :])
        for function, xs, edge, y in zip(functions, drawn, edges, results)
    }


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize(("function", "dtype"), CASES)
def test_error_is_within_the_bound(function, dtype):
    error, place = accuracy.worst_error(function, *measured(dtype)[function.name][:2])
    assert error <= BOUNDS[dtype], place


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize(("function", "dtype"), CASES)
def test_special_values_and_branch_cuts(function, dtype):
    """The references are the C library's functions wherever it has them."""
    *_, arguments, found = measured(dtype)[function.name]
    reference = REFERENCES["direction" if (function.name, dtype.kind) == ("sign", "c") else function.name]
    with np.errstate(all="ignore"):
        expected = cast(reference.evaluate(*arguments), xt.dtype_of(found.dtype))
        tolerance = reference.tolerance and reference.tolerance(expected, *arguments)
        if tolerance is None:
            return assert_bits(found, expected)
        # Where a part of a complex result underflows or cancels, C99 leaves the sign of its zero open.
        ordinary = np.all([np.isfinite(x) & (x.real != 0) & (x.imag != 0) for x in arguments], axis=0)
        open_sign = dtype.kind == "c" and (ordinary | (function.arity == 2) | (function.name == "expm1"))
        for part in (np.real, np.imag) if found.dtype.kind == "c" else (np.real,):
            got, wanted = part(found).astype(np.float64), part(expected).astype(np.float64)
            same_zero = (got != 0) | (wanted != 0) | (np.signbit(got) == np.signbit(wanted)) | open_sign
            close = (got == wanted) | (abs(got - wanted) <= tolerance) | (np.isnan(got) & np.isnan(wanted))
            wrong = ~(close & same_zero) & (tolerance != np.inf)
            assert not wrong.any(), ([x[wrong][:5] for x in arguments], found[wrong][:5], expected[wrong][:5])


@pytest.mark.parametrize("dtype", [xt.float32, xt.float64], ids=str)
def test_the_formulas_chosen_for_cuda_are_within_the_bound(cuda_jit, dtype):
    functions = accuracy.FUNCTIONS
    arguments = [accuracy.arguments_for(function, dtype, 8000, seed=2) for function in functions]
    program = cuda_jit(lambda arguments: [function.measured(*xs) for function, xs in zip(functions, arguments)])
    for function, xs, found in zip(functions, arguments, program(arguments)):
        assert accuracy.worst_error(function, xs, found)[0] <= 4, function.name


def test_the_measure_sees_a_wrong_result():
    exact = np.array([1, 1, 1, 1e-45, 1e39], np.longdouble)
    found = np.array([1 + 2**-21, np.nan, np.inf, 0, np.inf], np.float32)
    errors = accuracy.errors_in_ulp(found, exact)
    assert errors[0] == 4 and errors[1] == np.inf and errors[2] > 1e30 and 0.7 < errors[3] < 0.8 and errors[4] == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_representable_results_are_exact(dtype):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    tens = np.arange(int(np.log10(info.smallest_normal)), int(np.log10(info.max)) + 1)

    @xt.jit
    def results(of_two, of_ten, zero):
        ones = [f(zero) for f in (xt.exp, xt.cos, xt.cosh)] + [2 * xt.nn.sigmoid(zero), xt.hypot(zero + 3, 4) - 4]
        zeros = [f(zero + 1) for f in (xt.log, xt.acos, xt.acosh, xt.lgamma)] + [xt.lgamma(zero + 2)]
        return xt.log2(of_two), xt.log10(of_ten), xt.stack(ones), xt.stack(zeros)

    found = results(np.ldexp(dtype(1), twos), np.array([f"1e{n}" for n in tens], dtype), np.zeros((), dtype))
    for actual, expected in zip(found, (twos, tens, [1] * 5, [0] * 5)):
        assert_bits(actual, np.array(expected, dtype))


def test_known_hard_cases(mode):
    tiny = np.float32([2.0**-140])
    assert_bits(mode(xt.log)(tiny), np.float32([-140 * np.log(2)]))
    assert_bits(mode(xt.log2)(np.array([8.0, 8192.0])), np.array([3.0, 13.0]))
    cut = np.complex64([complex(-9, 0.0), complex(-9, -0.0)])
    assert_bits(mode(xt.sqrt)(cut), np.complex64([complex(0, 3), complex(0, -3)]))
    assert_bits(mode(xt.abs)(np.complex64([complex(np.inf, np.nan)])), np.float32([np.inf]))

    def rewritable(x, y, z):
        return xt.stack([xt.log(xt.exp(x)), xt.sqrt(xt.square(y)), xt.exp(x) * xt.exp(z)])

    assert_bits(mode(rewritable)(*np.float32([[95], [3e25], [-120]])), np.float32([[np.inf], [np.inf], [np.nan]]))


def test_complex_quotients_keep_range_and_infinities():
    big, small, inf, nan = 1.7e308, 5e-324, np.inf, np.nan
    finite = [
        (complex(big, big), complex(big, big), 1),
        (complex(big, big), 1 + 1j, big),
        (complex(small, small), complex(small, -small), 1j),
        (complex(inf, 1), 2, complex(inf, 0.5)),
        (1 - 2j, 0, complex(inf, -inf)),
        (1 + 1j, complex(inf, inf), 0),
        (1 + 1j, complex(nan, inf), 0),
    ]
    infinite = [(complex(inf, nan), 1 + 1j, inf), (complex(inf, inf), 1 - 1j, inf)]
    x, y, expected = np.array(finite + infinite).T
    found = np.asarray(xt.divide(x, y))
    np.testing.assert_array_equal(found[: len(finite)], expected[: len(finite)])
    assert np.isinf(found[len(finite) :]).all()


def test_numpy_names():
    assert (xt.arctan2, xt.power, xt.absolute, xt.arcsinh) == (xt.atan2, xt.pow, xt.abs, xt.asinh)


@pytest.mark.parametrize("function", [xt.erf, xt.lgamma, lambda z: xt.hypot(z, z), lambda z: xt.fma(z, z, z)])
def test_real_functions_refuse_complex_numbers(function):
    with pytest.raises(xt.errors.DTypeError, match="real floating"):
        function(np.complex64([1j]))
