"""The CUDA lowering without a GPU: its calls against JAX's, and what surrounds them on the simulator."""

import re
import types

import numpy as np
import pytest
from support import assert_trees_close

import xtensor as xt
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


def test_the_results_of_cuda_kernels_are_read_rightly(cuda_jit, rng):
    def every(a, z):
        gradient = xt.grad(lambda b: la.solve(a, b)[0])(a[0])
        return la.solve(a, a[0]), gradient, la.eig(a), la.svd(z[:, :3], full_matrices=False), la.svd(z[:2])

    a, z = rng.normal(size=(6, 6)), rng.normal(size=(4, 5)) + 1j * rng.normal(size=(4, 5))
    x, gradient, (w, v), thin, full, signal = cuda_jit(lambda a, z: (*every(a, z), xt.fft.irfftn(z)))(a, z)
    assert np.count_nonzero(w.imag) == 4
    assert_trees_close([a @ x, gradient, a @ v, signal], [a[0], np.linalg.inv(a)[0], v * w, np.fft.irfftn(z)], 1e-12)
    for (u, s, vh), matrix in [(thin, z[:, :3]), (full, z[:2])]:
        assert_trees_close((u * s) @ vh[: len(s)], matrix, 1e-12)


@pytest.mark.parametrize("shape", [(6, 1000, 3), (2, 5, 40), (3, 40, 33), (1030, 3), (2, 3, 1030)], ids=str)
def test_thin_factors_of_oblong_matrices(cuda_jit, rng, shape):
    a = (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(np.complex64)
    (u, s, vh), values = cuda_jit(lambda a: (la.svd(a, full_matrices=False), la.svdvals(a)))(a)
    np.testing.assert_allclose(u * s[..., None, :] @ vh, a, atol=1e-3)
    np.testing.assert_allclose(values, np.linalg.svdvals(a), rtol=1e-4)
