"""cuDNN's attention. Without a GPU, its call is checked against JAX's and what surrounds it runs in NumPy."""

import json
import re

import numpy as np
import pytest

import xtensor as xt
from xtensor import nn
from xtensor._reference.interpreter import interpret

SHAPES = (2, 4, 6, 16), (2, 2, 8, 16), (2, 2, 8, 16), (1, 4, 6, 8)
MASK = (np.arange(6)[:, None] != 1) & (np.arange(8) > 0)  # with `causal`, the first query sees nothing either
CASES = {
    "plain": {},
    "causal": {"causal": "first"},
    "masked": {"mask": MASK, "causal": "first"},
    "biased": {},
    "last": {"causal": "last"},
}


def with_gradients(implementation, **options):
    def f(q, k, v, *bias):
        def attend(q, k, v, bias=None):
            return nn.attention(q, k, v, bias=bias, implementation=implementation, **options)

        y, pullback = xt.vjp(attend, q, k, v, *bias)
        return [y, *pullback(q)]

    return f


def operands(rng, case, dtype=xt.float16, leading=()):
    return [rng.normal(size=leading + shape).astype(dtype.dtype) for shape in SHAPES[: 3 + (case == "biased")]]


def assert_near(found, wanted):
    for got, expected in zip(found, wanted, strict=True):
        expected = np.asarray(expected, float)
        np.testing.assert_allclose(np.asarray(got, float), expected, 0, 4e-3 * abs(expected).max())


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_portable_results(case, rng):
    """The kernel itself runs on a CUDA device. Elsewhere its reference stands in."""
    args = operands(rng, case)
    fused = xt.jit(with_gradients("cudnn", **CASES[case]))
    on_cuda = xt.asarray(0).device.kind == "cuda"
    found = fused(*args) if on_cuda else interpret(fused.lower(*args).graph, [MASK] * (case == "masked") + args)
    assert_near(found, xt.jit(with_gradients(None, **CASES[case]))(*[x.astype("f") for x in args]))


@pytest.mark.parametrize("nondeterministic", [False, True])
def test_equal_layers_share_a_kernel(nondeterministic, rng):
    def gradient(implementation):
        attend = lambda x: nn.attention(x, x, x, causal=True, implementation=implementation)
        return lambda x: xt.vjp(lambda x: attend(attend(x)), x)[1](x)

    x = (rng.normal(size=(2, 2, 64, 32)) / 2).astype(np.float16)
    fused = xt.jit(gradient("cudnn"), fast_math=xt.FastMath(nondeterministic=nondeterministic))
    found = fused(x) if xt.config.device.kind == "cuda" else interpret(fused.lower(x).graph, [x])
    assert_near(found, xt.jit(gradient(None))(x.astype("f")))


def test_vmap_makes_one_call_of_all_lanes(rng):
    args = operands(rng, "biased", leading=(3,))
    graph = xt.jit(xt.vmap(with_gradients("cudnn"))).lower(*args).graph
    assert sum("cudnn" in node.instruction.op.name for node in graph.walk()) == 2
    assert_near(interpret(graph, args), xt.jit(xt.vmap(with_gradients(None)))(*[x.astype("f") for x in args]))


def without_defaults(message):
    """Protobuf reads a missing field as its default."""
    if not isinstance(message, dict):
        return message
    defaults = ("0", 0, [], "PRIMITIVE_TYPE_INVALID")
    return {name: without_defaults(value) for name, value in message.items() if value not in defaults}


def cudnn_calls(text):
    def parts(line):
        config = re.search(r'backend_config = "(.*?)"', line)[1].replace("\\22", '"')
        return {
            "target": re.search(r"__cudnn\$\w+", line)[0],
            "api": re.findall(r"api_version = (\d)", line),
            "config": without_defaults(json.loads(config)),
            "layouts": re.findall(r"(?:operand|result)_layouts = \[.*?index>\]", line),
            "types": line.rpartition(" : ")[2],
        }

    return [parts(line) for line in text.splitlines() if "__cudnn$" in line]


@pytest.mark.jax
@pytest.mark.parametrize(("case", "dtype"), [("plain", xt.float16), ("causal", xt.bfloat16), ("biased", xt.bfloat16)])
def test_the_custom_calls_are_those_of_jax(case, dtype, rng, monkeypatch):
    import jax
    from jax._src.cudnn import fused_attention_stablehlo as theirs

    monkeypatch.setattr(theirs, "check_cudnn_version", lambda: 91000)  # it would ask a GPU

    def f(q, *rest):
        mask_type = theirs.MaskType.CAUSAL if case == "causal" else theirs.MaskType.NO_MASK

        def attend(q, k, v, *bias):
            swapped = [x.swapaxes(1, 2) for x in (q, k, v)]
            return theirs.dot_product_attention(*swapped, *bias, scale=0.25, mask_type=mask_type).swapaxes(1, 2)

        y, pullback = jax.vjp(attend, q, *rest)
        return y, pullback(q)

    args = operands(rng, case, dtype)
    wanted = cudnn_calls(jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text())
    for repeatable in (False, True):
        ours = xt.jit(with_gradients("cudnn", **CASES[case]), fast_math=xt.FastMath(nondeterministic=not repeatable))
        found = cudnn_calls(ours.lower(*args, device="cuda").as_text())
        assert found[1]["config"]["cudnn_fmha_backend_config"].pop("force_deterministic", False) == repeatable
        assert len(wanted) == 2 and found == wanted


def test_it_raises_on_the_cpu(mode):
    x = xt.ones((1, 1, 2, 8), xt.bfloat16, device="cpu")
    with pytest.raises(xt.DeviceError, match="needs a CUDA device"):
        mode(lambda x: nn.attention(x, x, x, implementation="cudnn"))(x)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        ((1, 1, 2, 8), xt.float32, {}, "bfloat16 or float16"),
        ((1, 1, 2, 12), xt.float16, {}, "multiple of 8"),
        ((1, 1, 3, 8), xt.float16, {"mask": True}, "even lengths"),
        ((1, 1, 2, 8), xt.float16, {"dropout": 0.1, "key": np.uint32([0, 0])}, "dropout"),
    ],
)
def test_what_the_kernel_does_not_take(shape, dtype, options, message):
    x = xt.ShapeDtypeStruct(shape, dtype)
    with pytest.raises(xt.errors.XtensorError, match=message):
        xt.eval_shape(lambda x: nn.attention(x, x, x, implementation="cudnn", **options), x)


def test_there_is_no_forward_or_second_derivative():
    f = lambda x: xt.sum(nn.attention(x, x, x, implementation="cudnn"))
    for derivative in (lambda x: xt.jvp(f, (x,), (x,)), xt.grad(lambda x: xt.sum(xt.grad(f)(x)))):
        with pytest.raises(xt.errors.ArgumentError, match="first reverse-mode"):
            xt.eval_shape(derivative, xt.ShapeDtypeStruct((1, 1, 2, 8), xt.float16))


@pytest.mark.parametrize("case", ["causal", "biased"])
def test_a_large_gradient_is_taken_in_parts(case, rng, monkeypatch):
    large = [xt.ShapeDtypeStruct((3, 8, 8192, 64), xt.float16)] * 3
    nodes = xt.jit(with_gradients("cudnn")).lower(*large).graph.walk()
    assert {n.inputs[0].type.shape[:2] for n in nodes if n.instruction.op.name == "cudnn_attention_gradient"} == {
        (1, 4)
    }

    monkeypatch.setattr("xtensor._ops.fused_attention._MOST_SCORES", 1)
    args = operands(rng, case)
    found = interpret(xt.jit(with_gradients("cudnn", **CASES[case])).lower(*args).graph, args)
    assert_near(found, xt.jit(with_gradients(None, **CASES[case]))(*[x.astype("f") for x in args]))
