"""What to write for a name of JAX or NumPy that we lack."""

from __future__ import annotations

_SPECIAL = (
    "erfc erfinv ndtr log_ndtr ndtri gammaln digamma betaln gammainc gammaincc betainc "
    "i0e i1e expit logit xlogy xlog1py"
)
EQUIVALENTS: dict[str, dict[str, str]] = {
    "xtensor": {
        **{name: f"xt.special.{name}" for name in _SPECIAL.split()},
        **dict.fromkeys(("numpy", "lax"), "xt"),
        **dict.fromkeys(("ndarray", "Array"), "xt.Tensor"),
        "scipy": "xt.special and xt.linalg",
        "tree_util": "xt.tree",
        "tree_map": "xt.tree.map",
        "image": "xt.nn.resize",
        "remat": "xt.checkpoint",
        "jacobian": "xt.jacrev",
        "device_get": "np.asarray(x)",
        "device_count": "len(xt.devices())",
        "pmap": "xt.jit(f)(xt.shard(x, mesh, 'data'))",
        "make_jaxpr": "xt.jit(f).lower(x).graph",
        "amax": "xt.max",
        "amin": "xt.min",
        "around": "xt.round",
        "conjugate": "xt.conj",
        "fabs": "xt.abs",
        "fix": "xt.trunc",
        "true_divide": "xt.divide",
        "float_power": "xt.pow",
        "invert": "xt.bitwise_invert",
        "bitwise_not": "xt.bitwise_invert",
        "left_shift": "xt.bitwise_left_shift",
        "right_shift": "xt.bitwise_right_shift",
        "trapz": "xt.trapezoid",
        "select": "xt.where",
        "append": "xt.concat([x, y])",
        "average": "xt.sum(x * y) / xt.sum(y)",
        "cbrt": "xt.sign(x) * abs(x) ** (1 / 3)",
        "correlate": "xt.convolve(x, xt.conj(y)[::-1], 'valid')",
        "deg2rad": "x * (xt.pi / 180)",
        "rad2deg": "x * (180 / xt.pi)",
        "digitize": "xt.searchsorted(y, x, side='right')",
        "fliplr": "xt.flip(x, axis=-1)",
        "flipud": "xt.flip(x, axis=0)",
        "inner": "xt.tensordot(x, y, axes=(-1, -1))",
        "logspace": "10 ** xt.linspace(x[0], x[1], 50)",
        "ptp": "xt.max(x) - xt.min(x)",
        "tri": "xt.tril(xt.ones((3, 3)))",
        "dot_general": "xt.einsum",
        "conv_general_dilated": "xt.nn.conv",
        "convert_element_type": "xt.astype",
        "bitcast_convert_type": "xt.bitcast",
        "with_sharding_constraint": "xt.shard",
    },
    "xtensor.nn": {
        "swish": "xt.nn.silu",
        "tanh": "xt.tanh",
        "logsumexp": "xt.logsumexp",
        "relu6": "xt.clip(x, 0, 6)",
        "standardize": "xt.nn.layer_norm",
        "dot_product_attention": "xt.nn.attention, which takes the heads before the length",
        "Dense": "xt.nn.Linear",
        "Embed": "xt.nn.Embedding",
    },
    "xtensor.random": {
        "PRNGKey": "xt.random.key",
        "shuffle": "xt.random.permutation",
        "randn": "xt.random.normal",
        "rand": "xt.random.uniform",
        "seed": "xt.random.key",
        "default_rng": "xt.random.key",
    },
}


def missing(module: str, name: str) -> AttributeError:
    advice = f". Use {EQUIVALENTS[module][name]}" if name in EQUIVALENTS[module] else ""
    return AttributeError(f"module {module!r} has no attribute {name!r}{advice}")
