"""No public function rounds a large integer, or an intermediate of 16-bit floats, where its result would show that.

Each function runs on numbers that are large and close together, and is compared with NumPy or SciPy in 64 bits.
"""

import functools
import types
from typing import NamedTuple

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from support import assert_bits

import xtensor as xt
from lowering.pipeline import inspecting
from xtensor import nn
from xtensor._reference.casts import cast
from xtensor._reference.table import ulp

MODULES = {"": xt, "linalg.": xt.linalg, "fft.": xt.fft, "special.": xt.special, "random.": xt.random, "nn.": nn}
STEPS = np.array([1, 4, 9, 17, 22, 35])
OTHER_STEPS = np.array([7, 2, 10, 30, 19, 35])
DEFINITE = np.array([[40, 3, 1], [3, 27, 5], [1, 5, 18]])


class Numbers(NamedTuple):
    x: np.ndarray  # a rising vector
    y: np.ndarray  # a vector near `x`, perhaps of another dtype
    matrix: np.ndarray  # positive definite, with the dtype of `x`


def numbers(start, unit, dtype, other=None):
    x, y, matrix = (start + unit * steps for steps in (STEPS, OTHER_STEPS, DEFINITE))
    return Numbers(cast(x, dtype), cast(y, other or dtype), cast(matrix, dtype))


NUMBERS = {
    "int32": numbers(1_700_000_000, 1, xt.int32),
    "int64": numbers(30_000_000_000, 7, xt.int64),
    "int32 with float32": numbers(1_700_000_000, 13, xt.int32, xt.float32),
    "int32 with float16": numbers(65_400, 5, xt.int32)._replace(y=cast(OTHER_STEPS / 512, xt.float16)),
    "bfloat16": numbers(100, 0.5, xt.bfloat16),
    "float16": numbers(40_000, 32, xt.float16),
}


class Case(NamedTuple):
    call: object  # takes the function and the fields of `Numbers`
    oracle: object  # takes the place of the function
    mixes: bool = False  # it reads `y` as well
    normwise: bool = False  # its error is relative to the largest result


def standardized(x, axis=-1, eps=1e-5):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def rotated(x, positions):
    angles = positions[:, None] * 10000.0 ** -np.array([0, 0.5])
    turned = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=1)


def betaln(a, b):
    """SciPy's cancels for large arguments, which Stirling's series does not."""
    a, b = a * 1.0, b * 1.0
    rest = (1 / a + 1 / b - 1 / (a + b)) / 12
    stirling = a * np.log(a / (a + b)) + b * np.log(b / (a + b)) + np.log(2 * np.pi * (1 / a + 1 / b)) / 2 + rest
    return np.where(np.minimum(a, b) > 1e4, stirling, scipy.special.betaln(a, b))


ORACLES = {
    "erf": scipy.special.erf,
    "lgamma": scipy.special.gammaln,
    "logsumexp": scipy.special.logsumexp,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: 1 / x,
    "trapezoid": lambda y, x: np.trapezoid(y * 1.0, x),
    "fma": lambda x, y, z: x * y + z,
    "squared_difference": lambda x, y: (x - y) ** 2,
    "segment_sum": lambda x, ids, count: np.array([x[ids == n].sum() for n in range(count)]),
    "linalg.expm": lambda a: scipy.linalg.expm(a * 1.0),
    "linalg.lu_factor": lambda a: scipy.linalg.lu_factor(a * 1.0),
    "linalg.cho_factor": lambda a: (np.linalg.cholesky(a).T, False),
    "linalg.solve_triangular": scipy.linalg.solve_triangular,
    "special.betaln": betaln,
    "nn.sigmoid": scipy.special.expit,
    "nn.log_sigmoid": scipy.special.log_expit,
    "nn.softplus": lambda x: np.logaddexp(x, 0),
    "nn.softmax": scipy.special.softmax,
    "nn.log_softmax": lambda x: x - x.max() - scipy.special.logsumexp(x - x.max()),
    "nn.layer_norm": standardized,
    "nn.rms_norm": lambda x: x / np.sqrt(np.mean(x * 1.0 * x)),
    "nn.GroupNorm": lambda *_: standardized,
    "nn.BatchNorm": lambda *_: functools.partial(standardized, axis=0),
    "nn.cross_entropy": lambda x, label: -scipy.special.log_softmax(x)[label],
    "nn.binary_cross_entropy": lambda x, p: np.mean(np.logaddexp(0, x) - x * p),
    "nn.mean_squared_error": lambda x, y: np.mean((x - y) ** 2),
    "nn.rotary": rotated,
    **{f"nn.{name}": lambda x: x for name in ("relu", "leaky_relu", "elu", "gelu", "silu")},
}
CASES = {}


def add(names, call, **traits):
    for name in names.split():
        module, _, short = name.rpartition(".")
        library = {"": np, "linalg": np.linalg, "fft": np.fft, "special": scipy.special}.get(module)
        CASES[name] = Case(call, ORACLES.get(name) or getattr(library, short), **traits)


def within(module, names):
    return " ".join(f"{module}.{name}" for name in names.split())


def batch_norm(layer, x):
    if isinstance(layer, nn.Module):
        return nn.stateful(lambda model, x: model(x))(layer, x)[0]
    return layer(x)


def on_x(f, x, y, matrix):
    return f(x)


def on_both(f, x, y, matrix):
    return f(x, y)


def on_matrix(f, x, y, matrix):
    return f(matrix)


add(
    """abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh ceil cos cosh
    cumsum cumulative_sum erf exp exp2 expm1 floor lgamma log log10 log1p log2 logsumexp mean median nanmean nanstd
    nansum nanvar reciprocal rint round rsqrt sin sinh sqrt square std sum tan tanh trunc var linalg.norm
    linalg.vector_norm""",
    on_x,
)
add(within("special", "digamma erf erfc erfinv expit gammaln i0e i1e log_ndtr logit ndtr ndtri"), on_x)
add(within("nn", "elu gelu leaky_relu log_sigmoid log_softmax relu rms_norm sigmoid silu softmax softplus"), on_x)
add("nn.layer_norm", on_x, normwise=True)
add(
    """add arctan2 atan2 copysign divide dot equal floor_divide greater greater_equal hypot isin kron less less_equal
    logaddexp maximum minimum mod multiply not_equal outer remainder searchsorted squared_difference subtract vdot
    vecdot matmul convolve array_equal corrcoef cov linalg.outer linalg.matmul linalg.vecdot special.betaln
    special.gammainc special.gammaincc nn.mean_squared_error""",
    on_both,
    mixes=True,
)
add("special.xlogy special.xlog1py trapezoid", lambda f, x, y, _: f(y, x), mixes=True)
add("cross linalg.cross", lambda f, x, y, _: f(x[:3], y[:3]), mixes=True)
add("tensordot linalg.tensordot", lambda f, x, y, _: f(x, y, axes=1), mixes=True)
add("einsum", lambda f, x, y, _: f("i,i", x, y), mixes=True)
add("isclose allclose", lambda f, x, y, _: f(x, y, rtol=0, atol=2.5), mixes=True)
add("diff", lambda f, x, y, _: f(x, prepend=y[:1]), mixes=True)
add("interp", lambda f, x, y, _: f(y, x, x[::-1]), mixes=True)
add("fma", lambda f, x, y, _: f(x, -1, y), mixes=True)
add("pow power", lambda f, x, *_: f(-1.0, x))
add("prod cumprod cumulative_prod", lambda f, x, *_: f(x[:2]))
add("sinc", lambda f, x, *_: f(x) + 1)  # NumPy's is only near zero at an integer
add("quantile", lambda f, x, *_: f(x, 0.3))
add("percentile", lambda f, x, *_: f(x, 30))
add("histogram", lambda f, x, *_: [*f(x, 8), f(x, 8, density=True)[0]])
add("linspace", lambda f, x, *_: f(x[0], x[-1], 7, dtype=np.float64))
add("bincount", lambda f, x, *_: f(np.array([0, 1, 1]), x[:3] // 4, **({"length": 2} if f is xt.bincount else {})))
add("segment_sum", lambda f, x, *_: f(x, np.array([0, 1, 1, 0, 1, 1]), 2))
add("special.betainc", lambda f, x, *_: f(3, x, np.float32(2**-30)))
add("nn.cross_entropy", lambda f, x, *_: f(x, 4))
add("nn.binary_cross_entropy", lambda f, x, *_: f(x, np.full(6, 0.5, np.float32)))
add("nn.GroupNorm", lambda f, x, *_: f(1, 6)(x[None]), normwise=True)
add("nn.BatchNorm", lambda f, x, *_: batch_norm(f(1), x[:, None]), normwise=True)
add("nn.rotary", lambda f, x, *_: f(np.ones((6, 4), np.float32), x.astype(np.int64) % 2**31 + 2**20), normwise=True)
add("trace " + within("linalg", "cholesky det eigvalsh matrix_norm matrix_rank slogdet svdvals trace"), on_matrix)
add(within("linalg", "inv pinv lu_factor"), on_matrix, normwise=True)
add("linalg.cho_factor linalg.eigh", lambda f, x, y, matrix: f(matrix)[0])
add("linalg.svd linalg.qr", lambda f, x, y, matrix: abs(f(matrix)[1]))
add("linalg.eigvals", lambda f, x, y, matrix: f(matrix).real.min())
add("linalg.eig", lambda f, x, y, matrix: f(matrix)[0].real.min())
add("linalg.expm", lambda f, x, y, matrix: f(matrix[:2, :2] // 2048 * np.int8([[0, 1], [-1, 0]])), normwise=True)
add("linalg.matrix_power", lambda f, x, y, matrix: f(matrix, -1), normwise=True)
add("linalg.solve linalg.solve_triangular", lambda f, x, y, matrix: f(matrix, y[:3]), mixes=True, normwise=True)
add("linalg.lstsq", lambda f, x, y, matrix: f(matrix, y[:3])[0], mixes=True, normwise=True)
# Leaving out the first term, which is the largest, shows the digits of the others.
add(within("fft", "fft ifft rfft irfft hfft ihfft"), lambda f, x, *_: f(x)[1:], normwise=True)
add(within("fft", "fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn"), lambda f, x, y, m: f(m)[1:], normwise=True)

# The other public functions, by the reason that they cannot lose digits.
EXEMPT = {
    "They move, select or sort elements, which commutes with rounding": """
        all any argmax argmin argsort argwhere array array_split asarray astype atleast_1d atleast_2d bitcast
        broadcast_arrays broadcast_to clip column_stack concat concatenate conj copy count_nonzero cummax cummin diag
        diagonal dynamic_slice dynamic_update_slice expand_dims flatnonzero flip from_dlpack hstack imag
        matrix_transpose max meshgrid min moveaxis nan_to_num nanmax nanmin negative nonzero pad permute_dims positive
        ravel real repeat reshape roll sort split squeeze stack swapaxes take take_along_axis tile top_k transpose tril
        triu unique unique_all unique_counts unique_inverse unique_values unstack vstack where linalg.diagonal
        linalg.matrix_transpose fft.fftshift fft.ifftshift nn.max_pool nn.Embedding nn.cast random.permutation""",
    "They read signs, classes or bits": """
        bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor isfinite isinf isnan
        logical_and logical_not logical_or logical_xor nextafter sign signbit nn.one_hot""",
    "They make tensors from sizes and numbers on the host": """
        arange empty empty_like eye full full_like identity ones ones_like tril_indices triu_indices zeros zeros_like
        fft.fftfreq fft.rfftfreq""",
    "They scale or sum their input in the dtype that the model computes in": """
        nn.LSTM nn.Conv nn.ConvTranspose nn.Dropout nn.Linear nn.MultiHeadAttention nn.attention nn.avg_pool nn.conv
        nn.conv_transpose nn.dropout nn.resize nn.quantize nn.QuantizedMatrix""",
    "They call a function that is tested here": "nn.LayerNorm nn.RMSNorm",
    "They take factors that are rounded already": "linalg.cho_solve linalg.lu_solve",
    "They iterate to a tolerance that is wider than the rounding of their input": "linalg.cg linalg.gmres",
    "They take no parameter, or exact integers": """
        random.bits random.exponential random.fold_in random.gumbel random.key random.laplace random.normal
        random.randint random.split""",
    "tests/random/test_whole_domain.py has their large parameters": """
        random.bernoulli random.beta random.categorical random.choice random.dirichlet random.gamma
        random.multivariate_normal random.poisson random.t random.truncated_normal random.uniform""",
    "They describe, place or store tensors, or run the user's functions": """
        associative_scan block_until_ready broadcast_shapes can_cast canonicalize_dtype checkpoint compare cond
        custom_root device_put devices dtype dtype_of eval_shape export finfo fori_loop grad hessian iinfo isdtype
        issubdtype custom_linear_solve uninterrupted from_jax custom_kernel
        jacfwd jacrev jit jvp linearize load load_metadata load_program memory_stats ndim prefetch profile
        promote_types pure_callback record result_type save scan shape shard size stop_gradient switch value_and_grad
        vjp vmap while_loop nn.Buffer nn.Module nn.Sequential nn.inference nn.stateful""",
}


def public(name):
    prefix, dot, short = name.rpartition(".")
    return getattr(MODULES[prefix + dot], short)


def test_every_public_function_is_tested_or_has_a_reason_not_to_be():
    names = {prefix + name for prefix, module in MODULES.items() for name in module.__all__}
    functions = {name for name in names if name.startswith("nn.") or isinstance(public(name), types.FunctionType)}
    exempt = {name for group in EXEMPT.values() for name in group.split()}
    forgotten = sorted(functions - exempt - set(CASES))
    assert not forgotten, f"Add a case, or a reason in EXEMPT, for {forgotten}."
    assert not exempt & set(CASES) and exempt <= names


def disagreement(case, found, expected, given_dtype):
    """The largest error, in units of what is allowed."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.dtype.kind in "biu":
        return 0 if np.array_equal(found, expected.astype(found.dtype)) else np.inf
    rounded = cast(expected, xt.dtype_of(found.dtype))
    size = np.full_like(rounded, abs(rounded).max()) if case.normwise else rounded
    wide = np.complex128
    # 64-bit results only need to show that float32 was not used.
    allowed = ulp(size) * {2: 1, 4: 4, 8: 2**16}[found.real.itemsize]
    if given_dtype.itemsize == 2:  # a wider result has only the accuracy of its input
        allowed = np.maximum(allowed, abs(size.astype(wide)) * float(xt.finfo(given_dtype).eps) / 2)
    same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    errors = np.where(same, 0, abs(found.astype(wide) - expected.astype(wide)) / allowed)
    return np.nan_to_num(errors, nan=np.inf).max()


@pytest.mark.quick_for(kind="int32")
@pytest.mark.parametrize("kind", NUMBERS)
def test_results_are_the_exact_ones_rounded(kind):
    given = NUMBERS[kind]
    cases = {name: case for name, case in CASES.items() if case.mixes or given.x.dtype == given.y.dtype}
    # Sums of the integers overflow, and wrap as NumPy's do. LLVM's optimizer has no say in which dtypes are used.
    with xt.config.override(checks=False), inspecting(optimized=False):
        results = xt.jit(lambda *xs: {name: case.call(public(name), *xs) for name, case in cases.items()})(*given)
    exact = [x if x.dtype.kind == "i" else x.astype(np.float64) for x in given]
    wrong = {}
    with np.errstate(all="ignore"):
        for name, case in cases.items():
            expected = case.call(case.oracle, *exact)
            for found, wanted in zip(xt.tree.leaves(results[name]), xt.tree.leaves(expected), strict=True):
                if disagreement(case, found, wanted, given.x.dtype) > 1:
                    wrong[name] = np.asarray(found).tolist(), np.asarray(wanted).tolist()
    assert not wrong, "\n".join(f"{name}: {found} is not {wanted}" for name, (found, wanted) in wrong.items())


SECONDS = 1_700_000_000 + np.arange(0, 50, 10)


@pytest.mark.parametrize("x64", [True, False])
def test_arithmetic_keeps_the_digits_of_integers(mode, x64):
    def arithmetic(t, start):
        return t - start, t % 7.0, (t + 63) / (t - 2), xt.cov(t), xt.ones(1, xt.float16) / (t[0] // 20_000)

    with xt.config.override(x64=x64):
        found = mode(arithmetic)(xt.asarray(SECONDS), 1_700_000_000.5)
    expected = SECONDS - 1_700_000_000.5, SECONDS % 7, (SECONDS + 63) / (SECONDS - 2), 250
    for ours, theirs in zip(found, expected):
        assert_bits(ours, np.float32(theirs))
    assert_bits(found[-1], np.float16([1 / 85_000]))


def test_gradients_and_batches_pass_through_the_wide_dtype():
    def loss(start, t):
        return xt.sum(xt.square(t - start) / (t - 1_699_999_999))

    starts = np.float32([1.7e9, 1.7e9 + 128])
    found = xt.vmap(xt.grad(loss), in_axes=(0, None))(starts, SECONDS)
    expected = (2 * (starts[:, None].astype(float) - SECONDS) / (SECONDS - 1_699_999_999)).sum(1)
    assert found.dtype == xt.float32
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert xt.compare(loss, starts[0], SECONDS, on=("cpu", "reference")).ok


def test_integers_past_float64_are_subtracted_first(mode):
    def statistics(t, edges):
        return xt.cov(t), xt.corrcoef(t, -t)[0, 1], xt.trapezoid(xt.ones(5), t), xt.histogram(t, edges)[0]

    nanoseconds = 1_700_000_000 * 10**9 + np.arange(0, 50, 10)
    found = mode(statistics)(nanoseconds, nanoseconds[[0, 1, 4]])
    assert [x.tolist() for x in found] == [250, -1, 40, [1, 4]]


@pytest.mark.parametrize(
    ("dtype", "size"), [(np.int64, 10**18), (np.float32, 1e18), (np.float32, 1e-22), (np.float64, 1e154)]
)
def test_a_covariance_is_right_wherever_it_is_representable(mode, dtype, size):
    found = mode(xt.cov)(np.array([size, -size] * 500, dtype))
    assert found.item() == pytest.approx(size**2 * (1000 / 999), rel=1e-5, abs=1e-45)


def test_extreme_sizes_cancel_from_correlations_and_weights():
    x = np.float32([[3.4e38, -3.4e38, 0], [-1e-45, 1e-45, 0]])
    np.testing.assert_allclose(xt.corrcoef(x), [[1, -1], [-1, 1]], rtol=1e-6)
    for scale in (1e-300, 1e300):
        found = xt.cov(np.float32([1, 2, 4]), aweights=scale * np.array([1, 2, 3]))
        assert found.item() == pytest.approx(np.cov([1, 2, 4], aweights=[1, 2, 3]), rel=1e-6)


def test_a_histogram_of_16_bit_floats_has_distinct_edges(mode):
    x = cast(np.array([100, 100.5, 101]), xt.bfloat16)
    density, edges = mode(lambda x: xt.histogram(x, 10, density=True))(x)
    expected = np.histogram(x.astype(np.float32), 10, density=True)
    np.testing.assert_allclose(density, expected[0], rtol=1e-6)
    assert_bits(edges, expected[1])


def test_interp_does_not_round_a_python_float():
    for times in (SECONDS, SECONDS.astype(np.float64)):
        assert xt.interp(1_700_000_012.5, times, np.float32([0, 1, 2, 3, 4])).item() == 1.25
