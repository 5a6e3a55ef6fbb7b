"""The CUDA lowering without a GPU: its calls against JAX's, and what surrounds them against stand-in kernels."""

import re
import types

import numpy as np
import pytest
from support import assert_trees_close

import xtensor as xt
from lowering.expand import expansion_of, solver_calls
from lowering.expand.builder import EXPANSIONS
from xtensor._pjrt.mlir import parse_module

la = xt.linalg
SVD_SHAPES = [(5, 3), (3, 5), (1025, 3), (2, 3, 1025)]
# With one side past 32, JAX asks for full factors unless both are, and whenever it wants none. We never do.
JACOBI_SHAPES = [(2, 40, 33), (1024, 40)]
# Each takes a `linalg` namespace and a stack of matrices.
CASES = [
    *[(lambda la, a: la.svd(a), shape) for shape in [*SVD_SHAPES, *JACOBI_SHAPES, (32, 40)]],
    *[(lambda la, a: la.svd(a, full_matrices=False), shape) for shape in SVD_SHAPES + JACOBI_SHAPES],
    *[(lambda la, a: la.svdvals(a), shape) for shape in SVD_SHAPES],
    *[(lambda la, a: la.qr(a), shape) for shape in [(5, 3), (2, 3, 5)]],
    (lambda la, a: la.qr(a, mode="complete"), (2, 5, 3)),
    *[
        (function, shape)
        for shape in [(4, 4), (2, 3, 4, 4)]
        for function in [
            lambda la, a: la.solve(a, a),
            lambda la, a: (la.slogdet(a), la.inv(a)),  # JAX leaves the permutation in, used or not
            lambda la, a: la.cholesky(a),
            lambda la, a: la.eigh(a),
            lambda la, a: la.eigvalsh(a),
            lambda la, a: la.eig(a),
            lambda la, a: la.eigvals(a),
        ]
    ],
]


def library_calls(text):
    """Every attribute and type of each call of a kernel, whichever way the text spells them."""
    found = set()

    def visit(operation):
        if operation.name in ("stablehlo.custom_call", "stablehlo.triangular_solve"):
            attributes = {name: str(operation.attributes[name]) for name in operation.attributes}
            config = attributes.get("mhlo.backend_config") or attributes.get("backend_config") or "{}"
            ignored = ("mhlo.", "sdy.", "backend_config", "api_version", "has_side_effect", "called_computations")
            kept = [item for item in attributes.items() if not item[0].startswith(ignored) and item[1] != "[]"]
            signature = [tuple(str(x.type) for x in values) for values in (operation.operands, operation.results)]
            found.add((*sorted(kept), config, *signature))
        for region in operation.regions:
            for block in region:
                for inner in block:
                    visit(inner.operation)

    visit(parse_module(text).operation)
    return found


@pytest.mark.jax
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_calls_equal_those_of_jax(dtype, monkeypatch):
    import jax
    from jax._src.lax import linalg

    # JAX asks the installed cuSOLVER whether it has geev.
    monkeypatch.setattr(linalg, "cuda_versions", types.SimpleNamespace(cusolver_get_version=lambda: 12000))
    targets = set()
    for function, shape in CASES:
        ours = xt.jit(lambda a: function(la, a)).lower(xt.ShapeDtypeStruct(shape, dtype), device="cuda").as_text()
        with jax.enable_x64():
            traced = jax.jit(lambda a: function(jax.numpy.linalg, a)).trace(jax.ShapeDtypeStruct(shape, dtype))
            theirs = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert library_calls(ours) == library_calls(theirs) != set(), shape
        assert ours.count("stablehlo.custom_call") == ours.count("api_version = 4")
        targets.update(re.findall(r'call_target_name = "(\w+)"', ours))
    assert len(targets) == 9


@pytest.mark.cuda_compile
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_what_the_samples_leave_out_compiles(dtype):
    def others(a, wide):
        inverse_gradient = xt.grad(lambda a: xt.real(la.inv(a)).sum())(a)
        return inverse_gradient, la.svdvals(wide), la.svd(wide, full_matrices=False), la.eigvals(a), xt.fft.irfftn(a)

    arguments = [xt.ShapeDtypeStruct(shape, dtype) for shape in [(2, 4, 4), (3, 1025)]]
    hlo = xt.jit(others).lower(*arguments, device="cuda").compile(target="sm_90").hlo()
    assert all(name in hlo for name in ("cusolver_gesvd_ffi", "cusolver_geev_ffi", "triangularSolve", "IRFFT"))


@pytest.mark.cuda_compile
@pytest.mark.parametrize("function", [la.svdvals, lambda a: la.svd(a, full_matrices=False)])
def test_a_stack_of_tall_matrices_needs_no_full_factors(function):
    stack = xt.ShapeDtypeStruct((4096, 1000, 3), xt.float32)
    memory = xt.jit(function).lower(stack, device="cuda").compile(target="sm_90").memory()
    assert memory.peak_bytes < 5 * memory.argument_bytes


def test_no_product_in_a_derivative_may_use_tf32():
    def total(a):
        results = [la.svd(a), la.qr(a), la.eigh(a), la.eig(a), la.pinv(a), la.cholesky(a), la.matrix_power(a, -3)]
        return sum(xt.real(x).sum() for x in xt.tree.leaves([results, xt.einsum("ij,jk,kl", a, a, a)]))

    text = xt.jit(xt.grad(total)).lower(xt.ShapeDtypeStruct((4, 4), xt.float32), device="cuda").as_text()
    assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 20


def stand_in(target, a, settings, column_major):
    """What a kernel gives for one matrix, without the last result, `info`. None stands for scratch space."""
    import scipy.linalg

    if target == "cusolver_getrf_ffi":
        lu, pivots = scipy.linalg.lu_factor(a)
        return [lu, pivots + 1]
    if target == "cu_lu_pivots_to_permutation":
        rows = np.arange(len(a))
        for n, other in enumerate(a):
            rows[[n, other]] = rows[[other, n]]
        return [rows]
    if target == "cusolver_geev_ffi":
        w, v = np.linalg.eig(a)
        return [None, w, None, np.where(w.imag < 0, -v.imag, v.real)]
    seen = a if column_major else a.T
    u, s, vh = np.linalg.svd(seen, full_matrices=settings["full_matrices"])
    if target == "cusolver_gesvdj_ffi":
        return [None, s, u, vh.conj().T]
    assert len(seen) >= len(seen.T) and settings["transposed"] != column_major
    return [None, s, u, vh] if column_major else [None, s, u.T, vh.T]


def emulated_call(target, operands, results, settings, overwrites, column_major):
    def kernel(a):
        outputs = [np.zeros(t.shape, t.dtype.dtype) for t in results]
        for output, value in zip(outputs, stand_in(target, a, settings, column_major)):
            output[...] = 0 if value is None else value
        return tuple(outputs)

    return operands[0].builder.emit_many("callback", operands, results, function=kernel, effectful=False)


def test_the_results_of_cuda_kernels_are_read_rightly(monkeypatch, rng):
    def every(a, z):
        gradient = xt.grad(lambda b: la.solve(a, b)[0])(a[0])
        return la.solve(a, a[0]), gradient, la.eig(a), la.svd(z[:, :3], full_matrices=False), la.svd(z[:2])

    def as_on_cuda(b, *args, **params):
        with monkeypatch.context() as patch:
            patch.setattr(b, "backend", "cuda")
            return fft(b, *args, **params)

    fft = expansion_of("fft")
    monkeypatch.setitem(EXPANSIONS, "fft", as_on_cuda)
    monkeypatch.setattr(solver_calls, "_on_cpu", lambda a: False)
    monkeypatch.setattr(solver_calls, "_JACOBI_LIMIT", 4)
    monkeypatch.setattr(solver_calls, "custom_call", emulated_call)
    a, z = rng.normal(size=(6, 6)), rng.normal(size=(4, 5)) + 1j * rng.normal(size=(4, 5))
    found = xt.jit(lambda a, z: (*every(a, z), xt.fft.irfftn(z)), device="cpu")(a, z)
    x, gradient, (w, v), thin, full, signal = xt.tree.map(np.asarray, found)
    assert np.count_nonzero(w.imag) == 4
    assert_trees_close([a @ x, gradient, a @ v, signal], [a[0], np.linalg.inv(a)[0], v * w, np.fft.irfftn(z)], 1e-12)
    for (u, s, vh), matrix in [(thin, z[:, :3]), (full, z[:2])]:
        assert_trees_close((u * s) @ vh[: len(s)], matrix, 1e-12)
