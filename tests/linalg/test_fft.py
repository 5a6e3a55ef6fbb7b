import numpy as np
import pytest
from support import assert_bits, assert_derivatives, assert_trees_close

import xtensor as xt
from xtensor.errors import ArgumentError, DTypeError, IndexingError, ShapeError

ONE_AXIS = [{}, {"n": 7, "norm": "ortho"}, {"n": 2, "axis": 0, "norm": "forward"}, {"n": 1, "axis": -2}]
SEVERAL = [{}, {"s": (5, 2), "axes": (3, 0), "norm": "ortho"}, {"s": (-1, 3), "axes": (1, 2), "norm": "forward"}]
CALLS = [
    *[(name, options) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft") for options in ONE_AXIS],
    *[(name, options) for name in ("fftn", "ifftn", "rfftn", "irfftn") for options in SEVERAL],
    *[(name, {}) for name in ("fft2", "ifft2", "rfft2", "irfft2", "fftshift", "ifftshift")],
    *[(name, {"axes": axes}) for name in ("fftshift", "ifftshift") for axes in (1, (0, -1))],
]


@pytest.mark.quick_for(dtype=np.complex64)
@pytest.mark.parametrize(
    ("dtype", "tolerance", "calls"), [(np.complex64, 1e-5, CALLS[1::4]), (np.complex128, 1e-13, CALLS)]
)
def test_every_transform_equals_numpy(dtype, tolerance, calls, rng):
    def every(xp, z):
        return [
            getattr(xp.fft, name)(xp.real(z) if name[:2] in ("rf", "ih") else z, **options) for name, options in calls
        ]

    z = (rng.normal(size=(3, 2, 5, 4)) + 1j * rng.normal(size=(3, 2, 5, 4))).astype(dtype)
    found, expected = xt.jit(lambda z: every(xt, z))(z), every(np, z)
    assert_trees_close(found, expected, tolerance)
    assert [x.dtype for x in found] == [x.dtype for x in expected]


def test_narrow_integer_and_empty_input():
    for dtype in (xt.bfloat16, xt.float16, xt.int32, xt.bool):
        assert_bits(abs(xt.fft.rfft(np.ones(2, dtype.dtype))), np.float32([2, 0]))
    assert xt.fft.rfft(np.ones((0, 4))).shape == (0, 3)
    assert_bits(abs(xt.fft.fft(np.ones(0), n=2)), np.zeros(2))
    assert xt.fft.fftshift(np.ones((0, 3))).shape == (0, 3)


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies(n):
    found = xt.jit(lambda d: (xt.fft.fftfreq(n, d=d), xt.fft.rfftfreq(n, d=d, dtype=xt.float64)))(0.1)
    assert_trees_close(found, (np.fft.fftfreq(n, 0.1), np.fft.rfftfreq(n, 0.1)), 1e-7)
    assert [x.dtype for x in found] == [xt.float32, xt.float64]


def test_derivatives_of_the_hermitian_transforms(rng):
    def function(z):
        return [xt.fft.irfft(z, n=5), xt.fft.hfft(z, norm="ortho"), xt.fft.irfft2(z), xt.fft.ihfft(xt.real(z))]

    assert_derivatives(function, [rng.normal(size=(2, 3)) + 1j * rng.normal(size=(2, 3))], order=1)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: xt.fft.fft(x, n=0), ShapeError),
        (lambda x: xt.fft.fft(x, n=-1), ShapeError),
        (lambda x: xt.fft.fft(x, n=2.0), ArgumentError),
        (lambda x: xt.fft.fft(x, n=2**70), ShapeError),
        (lambda x: xt.fft.fft(x[:, :0]), ShapeError),
        (lambda x: xt.fft.fft(x, axis=2), IndexingError),
        (lambda x: xt.fft.fft(x, norm="unit"), ArgumentError),
        (lambda x: xt.fft.irfft(x[:, :1]), ShapeError),
        (lambda x: xt.fft.rfft(x * 1j), DTypeError),
        (lambda x: xt.fft.fftn(x, s=(2,), axes=(0, 1)), ShapeError),
        (lambda x: xt.fft.fftn(x, axes=(0, 0)), ShapeError),
        (lambda x: xt.fft.rfftn(x, axes=()), ShapeError),
        (lambda x: xt.fft.fftfreq(0), ShapeError),
        (lambda x: xt.fft.fftfreq(4, dtype=xt.int32), DTypeError),
    ],
)
def test_errors_name_the_function(call, error):
    with pytest.raises(error, match=r"^\[\w*fft\w*\] "):
        call(np.ones((2, 3)))
