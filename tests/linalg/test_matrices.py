"""Every op on one stack that mixes ordinary, extreme and impossible matrices."""

import functools

import numpy as np
import pytest
from support import assert_bits, assert_trees_close, run_python

import xtensor as xt
from xtensor._reference.interpreter import expected_of, tolerances_of
from xtensor.errors import ArgumentError, DTypeError, ShapeError

la = xt.linalg
N = 5
ORDINARY, SINGULAR, ZERO, IDENTITY, TINY, HUGE, NOT_FINITE = slice(8), 8, 9, 10, 11, 12, slice(13, None)
CALLS = {
    "solve": lambda a: la.solve(a, a[..., :2, :].mT),
    "solve_triangular": lambda a: la.solve_triangular(a, a[..., :2, :].mT, lower=True),
    "det": la.det,
    "slogdet": la.slogdet,
    "cholesky": la.cholesky,
    "eigh": la.eigh,
    "eig": la.eig,
    "qr": lambda a: la.qr(a[..., :4], mode="complete"),
    "qr wide": lambda a: la.qr(a[..., :3, :]),
    "svd": lambda a: la.svd(a[..., :4]),
    "svd wide": lambda a: la.svd(a[..., :3, :], full_matrices=False),
}
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.complex128])


def adjoint(a):
    return a.conj().mT


def stack_for(name, dtype):
    rng = np.random.default_rng(1)
    a = rng.normal(size=(16, N, N)) + (1j * rng.normal(size=(16, N, N)) if np.dtype(dtype).kind == "c" else 0)
    a = a @ adjoint(a) / N + np.eye(N) if name in ("cholesky", "eigh") else a
    a = a + 4 * np.eye(N) if name == "solve_triangular" else a  # a random triangle is badly conditioned
    a[SINGULAR, 1] = a[SINGULAR, :, 1] = a[ZERO] = 0
    a[IDENTITY] = np.eye(N)
    a[TINY] *= np.finfo(dtype).tiny / 4
    a[HUGE] *= np.finfo(dtype).max / 16
    a[NOT_FINITE, 1, 0] = np.nan, np.inf, -np.inf
    return a.astype(dtype)


@functools.cache
def outcome(name, dtype):
    a = stack_for(name, dtype)
    return a, [np.asarray(x) for x in xt.tree.leaves(xt.jit(CALLS[name])(a))]


@DTYPES
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.long
def test_results_are_within_the_tolerance_of_the_reference_and_that_is_tight(name, dtype):
    a, found = outcome(name, dtype)
    graph = xt.jit(CALLS[name]).lower(a).graph
    op = {"solve_triangular": "triangular_solve"}.get(name, name.split()[0])
    (node,) = [node for node in graph.walk() if node.instruction.op.name == op]
    rows, columns = node.inputs[0].type.shape[-2:]
    operands = [a[..., :rows, :columns], a[..., :2, :].mT][: len(node.inputs)]
    expected = expected_of(node, operands)
    found = [found[1], found[0], found[2]] if op == "svd" else found
    for x, y, bound in zip(found, expected, tolerances_of(node, expected, operands), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        with np.errstate(all="ignore"):
            assert ((abs(x - y) <= bound) | (x == y) | (np.isnan(x) & np.isnan(y)) | np.isinf(bound)).all()
        assert np.median(bound[ORDINARY] / np.maximum(abs(y[ORDINARY]), 1)) < 2e4 * np.finfo(dtype).eps
        assert np.isnan(x[NOT_FINITE]).all() and np.isfinite(bound[NOT_FINITE]).all()


@pytest.mark.quick_for(dtype=xt.float32)
@DTYPES
@pytest.mark.parametrize("name", ["cholesky", "eigh", "eig", "qr", "qr wide", "svd", "svd wide"])
def test_factors_multiply_back(name, dtype):
    a, found = outcome(name, dtype)
    chosen = [n for n in range(NOT_FINITE.start) if name != "cholesky" or n not in (SINGULAR, ZERO)]
    a, *factors = (x[chosen].astype(complex) for x in (a, *found))
    bases = []
    if name == "cholesky":
        product = factors[0] @ adjoint(factors[0])
        assert not np.triu(factors[0], 1).any()
    elif name.startswith("eig"):
        w, v = factors
        product, a, bases = v * w[:, None], a @ v, [v] * (name == "eigh")
        assert_trees_close(np.linalg.norm(v, axis=1), np.ones(w.shape))
    elif name.startswith("qr"):
        q, r = factors
        product, bases = q @ r, [q]
        assert not np.tril(r, -1).any() and np.array_equal(r.diagonal(0, 1, 2), abs(r.diagonal(0, 1, 2)))
    else:
        u, s, vh = factors
        product, bases = (u[..., : s.shape[1]] * s[:, None]) @ vh, [u, adjoint(vh)]
    a, tolerance = a[:, : product.shape[1], : product.shape[2]], 30 * np.finfo(dtype).eps
    assert (abs(product - a).max(axis=(1, 2)) <= tolerance * abs(a).max(axis=(1, 2))).all()
    for basis in bases:
        assert abs(adjoint(basis) @ basis - np.eye(basis.shape[2])).max() <= tolerance


@pytest.mark.quick_for(dtype=xt.float32)
@DTYPES
def test_singular_matrices(dtype):
    for name in ("solve", "solve_triangular", "cholesky"):
        assert np.isnan(outcome(name, dtype)[1][0][[SINGULAR, ZERO]]).all()
    for name, values in [("det", [0]), ("slogdet", [0, -np.inf])]:
        for x, value in zip(outcome(name, dtype)[1], values):
            assert (x[[SINGULAR, ZERO]] == value).all()


def test_signs_are_fixed_where_elements_tie():
    a = np.float32([[2, 1], [1, 2]])
    found = xt.jit(lambda a: (la.eigh(a)[1], la.svd(a).U))(a)
    assert_trees_close(found, (np.array([[1, 1], [-1, 1]]) / 2**0.5, np.array([[1, 1], [1, -1]]) / 2**0.5))


def test_other_functions_equal_numpy(rng):
    def every(la, a, b, tall):
        return [
            *[la.solve(a, b), la.solve(a[0], b), la.solve(a, b[0, 0, :, 0]), la.inv(a)],
            *[la.matrix_power(a, n) for n in (-2, 0, 1, 5)],
            *[la.eigvalsh(a, UPLO="U"), la.svdvals(tall), la.cholesky(a + 9 * np.eye(3), upper=True)],
            *[la.pinv(tall), la.pinv(tall.mT, rtol=0.5), la.matrix_rank(tall, rtol=np.array([1e-9, 0.5]))],
            *[la.diagonal(tall, offset=k) for k in (-9, -2, 0, 1, 3)],
            *[la.trace(tall, offset=-1), la.outer(a[0, 0], tall[0, :, 0]), la.cross(a, b[..., :1], axis=-2)],
        ]

    args = [rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in [(2, 3, 3), (4, 1, 3, 2), (2, 4, 3)]]
    assert_trees_close(xt.jit(lambda *args: every(la, *args))(*args), every(np.linalg, *args), 1e-11)


def test_lstsq_triangular_solves_and_eigvals(rng):
    a, b = rng.normal(size=(5, 3)), rng.normal(size=(5, 2))
    spoiled = np.where(np.tri(3, dtype=bool), np.nan, a[:3])

    @xt.jit
    def every(a, b, spoiled):
        return [
            tuple(la.lstsq(a, b)),
            la.lstsq(a.T, b[:3, 0]).solution,
            la.solve_triangular(spoiled, b[:3], unit_diagonal=True),
            la.eigvals(a[:3] - a[:3].T),
            la.matrix_rank(xt.stack([spoiled, a[:3, :1] * a[0]])),
        ]

    spin = np.linalg.norm(a[:3] - a[:3].T) / 2**0.5
    expected = [
        np.linalg.lstsq(a, b),
        np.linalg.lstsq(a.T, b[:3, 0])[0],
        np.linalg.solve(np.triu(a[:3], 1) + np.eye(3), b[:3]),
        np.array([-1j, 0, 1j]) * spin,
        np.array([-1, 1]),
    ]
    assert_trees_close(every(a, b, spoiled), expected, 1e-11)


@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 2, 2), (2, 0, 3), (3, 0)])
def test_empty_matrices(shape):
    def every(la, a):
        results = [la.qr(a), la.qr(a, mode="complete"), la.svd(a), la.svd(a, full_matrices=False), la.svdvals(a)]
        results += [la.pinv(a), la.trace(a), la.matrix_norm(a), la.vector_norm(a, axis=-1)]
        if shape[-1] == shape[-2]:
            functions = (la.det, la.slogdet, la.inv, la.cholesky, la.eigh, la.eig, la.eigvals, la.eigvalsh)
            results += [la.solve(a, a), la.matrix_power(a, 0), *[function(a) for function in functions]]
        return xt.tree.leaves(results)

    def total(a):
        return sum(xt.real(x).sum() for x in every(la, a))

    a = np.ones(shape)
    found, rank, gradient = xt.jit(lambda a: (every(la, a), la.matrix_rank(a), xt.grad(total)(a)))(a)
    assert_trees_close(found, every(np.linalg, a))
    assert_trees_close((rank, gradient), (np.zeros(shape[:-2]), a))


def test_det_neither_overflows_nor_underflows_inside():
    for dtype, size in [(np.float32, 2.0**100), (np.float64, 2.0**1000)]:
        tiny = np.finfo(dtype).smallest_subnormal * 16
        diagonals = np.array([[size, size, -1 / size, 3 / size], [2, 3, 5, 7], [1, 1, 1, tiny]], dtype)
        found = np.asarray(la.det(diagonals[:, None] * np.eye(4, dtype=dtype)))
        np.testing.assert_allclose(found[0], -3, rtol=1e-12)
        assert_bits(found[1:], [210, tiny])


def test_subnormal_matrices():
    unit = np.float32(2.0**-149)
    a = np.float32([[1, 2], [-4, 5]]) * unit
    found = xt.jit(lambda a: (la.solve(a, a), la.slogdet(a)[1], la.eigvals(a)))(a)
    assert_trees_close(found[:2], (np.eye(2), np.log(13) - 298 * np.log(2)))
    assert_bits(found[2], np.complex64([3 - 2j, 3 + 2j]) * unit)


def test_dtypes():
    def results(a):
        return [la.inv(a), la.svdvals(a), la.det(a), la.matrix_norm(a), la.eigvals(a), la.matrix_power(a, 2)]

    expected = {
        xt.bfloat16: "bfloat16 bfloat16 bfloat16 bfloat16 complex64 bfloat16",
        xt.int8: "float32 float32 float32 float32 complex64 int8",
        xt.complex64: "complex64 float32 complex64 float32 complex64 complex64",
    }
    with xt.config.override(promotion="strict"):
        for dtype, names in expected.items():
            assert [x.dtype for x in xt.eval_shape(results, np.eye(2, dtype=dtype.dtype))] == names.split()
    a = np.float16([[300, 299], [301, 300]])  # its products overflow float16
    assert_trees_close(la.det(a), 1.0, 2e-2)


@pytest.mark.long
def test_a_new_process_loads_lapack_late_and_quietly_also_from_the_cache(tmp_path):
    script = """
        import sys, numpy as np, xtensor as xt
        xt.linalg.vector_norm(np.ones(2)).item()
        assert "scipy" not in sys.modules
        spoiled = np.array([[1, 2, 3], [np.inf, 1, 2], [3, np.nan, 1]])
        both = xt.jit(lambda a: (xt.linalg.svdvals(a), xt.linalg.eigvals(a)), fast_math=xt.FastMath(no_nans=True))
        assert np.isnan(np.asarray(both(spoiled)[0])).all() and "jax" not in sys.modules
    """
    for _ in range(2):
        result = run_python(script, XT_CACHE_DIR=str(tmp_path), XT_DEVICE="cpu")
        assert result.stdout + result.stderr == ""


@pytest.mark.parametrize(
    ("name", "args", "options", "error"),
    [
        *[(name, [(2, 3)], {}, ShapeError) for name in ("inv", "det", "slogdet", "cholesky", "eigh", "eig")],
        *[(name, [(3,)], {}, ShapeError) for name in ("svd", "qr", "pinv", "matrix_rank", "trace", "matrix_norm")],
        ("solve", [(4, 3, 3), (4, 3)], {}, ShapeError),
        ("solve", [(4, 3, 3), (2, 3, 1)], {}, ShapeError),
        ("solve_triangular", [(3, 3), ()], {}, ShapeError),
        ("lstsq", [(4, 3), (3,)], {}, ShapeError),
        ("outer", [(2, 2), (2,)], {}, ShapeError),
        ("cross", [(2,), (2,)], {}, ShapeError),
        ("matrix_power", [(2, 2), ()], {}, ArgumentError),
        ("qr", [(2, 2)], {"mode": "r"}, ArgumentError),
        ("eigh", [(2, 2)], {"UPLO": ""}, ArgumentError),
        ("pinv", [(2, 2)], {"rtol": np.ones(3)}, ShapeError),
        ("pinv", [(2, 2)], {"rtol": 1j}, DTypeError),
        ("vector_norm", [(2,)], {"ord": "fro"}, ArgumentError),
        ("matrix_norm", [(2, 2)], {"ord": 3}, ArgumentError),
        ("norm", [(2, 2, 2)], {"ord": 2}, ShapeError),
    ],
)
def test_errors_name_the_function(name, args, options, error):
    with pytest.raises(error, match=rf"^\[{name}\] "):
        getattr(la, name)(*map(np.ones, args), **options)
