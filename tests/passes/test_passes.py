import random
import re

import numpy as np
import pytest
from support import FLOATS, assert_bits, assert_trees_close, edge_values

import xtensor as xt
from lowering.ir.graph import Graph, Node, Var
from lowering.ir.ops import TracedOp
from lowering.ir.verify import verify
from lowering.passes import expand
from lowering.pipeline import inspecting
from lowering.stablehlo.ops import HloOp
from xtensor._reference.samples import SAMPLES


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_every_pass_leaves_a_well_formed_graph(backend, rng):
    samples = [sample for sample in SAMPLES if sample.takes(xt.float32)]
    arguments = [sample.arguments(xt.float32, rng) for sample in samples]
    lowered = xt.jit(lambda given: [s.function(*xs) for s, xs in zip(samples, given)]).lower(arguments, device=backend)
    results, seen = [t.mlir for t in lowered.graph.output_types], {}
    with inspecting(after=seen.__setitem__, verifies=True):
        lowered.as_text()
    assert ("pack_residuals" in seen) == (backend == "cuda")
    for graph in seen.values():
        assert [t.mlir for t in graph.output_types[: len(results)]] == results


def test_the_verifier_rejects_an_undefined_value():
    graph = xt.jit(xt.exp).lower(xt.ones(2)).graph
    with pytest.raises(ValueError, match="exp reads an undefined"):
        verify(Graph([Var(graph.inputs[0].type)], graph.nodes, graph.outputs), TracedOp)


def test_the_verifier_rejects_an_op_of_the_other_ir():
    with pytest.raises(ValueError, match="exp is not a HloOp"):
        verify(xt.jit(xt.exp).lower(xt.ones(2)).graph, HloOp)


@pytest.mark.parametrize(("after", "ir"), [("insert_converts", TracedOp), ("enforce_ieee", HloOp)])
def test_the_verifier_rejects_a_wrong_result_of_each_op(after, ir, rng):
    samples, seen = [sample for sample in SAMPLES if sample.takes(xt.float32)], {}
    every = xt.jit(lambda given: [s.function(*xs) for s, xs in zip(samples, given)])
    with inspecting(after=seen.__setitem__):
        every.lower([sample.arguments(xt.float32, rng) for sample in samples], device="cuda").as_text()
    nodes = {node.instruction.op: node for node in seen[after].walk() if node.inputs}
    assert len(nodes) > 40
    accepted = []
    for op, node in nodes.items():
        first, *rest = node.outputs
        longer = Var(first.type.with_shape((*first.type.shape, 7)))
        inputs = [Var(var.type) for var in node.inputs]
        try:
            verify(Graph(inputs, [Node(node.instruction, inputs, [longer, *rest], None)], []), ir)
            accepted.append(op.name)
        except ValueError:
            pass
    assert set(accepted) <= {"custom_call", "broadcast_in_dim"}  # which may give any shape


def test_the_driver_names_the_pass_that_breaks_a_graph():
    with inspecting(skip=["insert_converts"]), pytest.raises(ValueError, match="after expand: add does not take"):
        xt.jit(xt.add).lower(np.ones(2, np.float32), np.ones(2, np.float16)).as_text()


def random_movement(choose, shape):
    """A function of an array module and an array of this shape."""
    rank = len(shape)
    order, axis, kind = choose.sample(range(rank), rank), choose.randint(0, rank), choose.randrange(6)
    if kind == 0 and rank < 5:
        return lambda m, x: m.expand_dims(x, axis=axis)
    if kind == 1:
        return lambda m, x: m.broadcast_to(
            x, tuple(2 if n == 1 and a % 2 == axis % 2 else n for a, n in enumerate(shape))
        )
    if kind == 2:
        return lambda m, x: m.reshape(x, tuple(shape[a] for a in order))
    if kind == 3 and rank > 1:
        weights = np.arange(shape[-1] * 2, dtype=np.int32).reshape(-1, 2)
        return lambda m, x: x @ m.asarray(weights) if axis % 2 else x @ m.matrix_transpose(x % 3)
    return lambda m, x: m.permute_dims(x, order)


@pytest.mark.long
def test_merged_movements_and_products_equal_numpy_s():
    start = np.arange(24, dtype=np.int32).reshape(2, 1, 3, 4)
    chains, expected = [], []
    for seed in range(150):
        choose, chain, x = random.Random(seed), [], start
        for _ in range(6):
            chain.append(random_movement(choose, x.shape))
            x = chain[-1](np, x)
        chains.append(chain)
        expected.append(x)

    def run(x, chain):
        for step in chain:
            x = step(xt, x)
        return x

    for seed, found in enumerate(xt.jit(lambda x: [run(x, chain) for chain in chains])(start)):
        assert_bits(found, expected[seed], note=f"seed {seed}")


def text_of(function, *shapes):
    return xt.jit(function).lower(*[xt.ShapeDtypeStruct(shape, "float32") for shape in shapes], device="cuda").as_text()


def test_what_the_simplifier_removes():
    assert "stablehlo" not in text_of(lambda x: x.T.T.reshape(6).reshape(2, 3) * 1, (2, 3))
    assert "transpose" not in text_of(lambda x, y: (x.T @ y.T).T, (2, 3), (4, 2))
    assert text_of(lambda x: x * x + x * x, (2,)).count("multiply") == 1
    assert "divide" not in text_of(lambda x: x / 4, (2,))
    assert "tanh" not in text_of(lambda x: (xt.tanh(x), x)[1], (2,))


def test_a_user_s_names_stay_out_of_the_stablehlo():
    def function(x):
        return x['"} evil'] + 1

    function.__name__ = 'evil" { \n'
    jitted, argument = xt.jit(function), {'"} evil': xt.ones(1)}
    assert jitted(argument).item() == 2 and "evil" not in jitted.lower(argument).as_text()


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize("dtype", [xt.bfloat16, xt.float32, xt.float64], ids=str)
def test_a_repeated_function_is_written_once_and_gives_the_same_bits(dtype, rng):
    def each(xs):
        return [f(x * 3) + x for x in xs for f in (xt.tanh, xt.log1p, xt.erf, xt.nn.gelu)]

    xs = [np.append(rng.normal(size=300), edge_values(dtype)).astype(dtype) for _ in range(3)]
    assert "func.call" in xt.jit(each).lower(xs).as_text()
    for found, expected in zip(xt.jit(each)(xs), each(map(xt.asarray, xs))):
        assert_bits(found, expected)


def test_the_gradients_of_slices_are_joined_and_keep_their_bits():
    def gradient(weights):
        parts = lambda x: [x[:, :2], x[:, 2:3], x[:, 3:6], x[:1, 6:], x[1:, 6:]]
        return xt.grad(lambda x: sum(xt.sum(p * w) for p, w in zip(parts(x), parts(weights))))(xt.ones((2, 8)))

    weights = xt.asarray(np.resize(np.float32([1, -0.0, np.nan, 2, 0]), (2, 8)))
    assert "concatenate" in xt.jit(gradient).lower(weights).as_text()
    assert_bits(xt.jit(gradient)(weights), gradient(weights))


def test_a_donated_weight_is_updated_without_a_copy(rng):
    def step(weights, x):
        gradient = xt.grad(lambda ws: xt.sum(xt.tanh(xt.tanh(x @ ws[0]) @ ws[1])))(weights)
        return [w - 0.1 * g for w, g in zip(weights, gradient)]

    weights, x = list(rng.normal(size=(2, 128, 128)) / 12), rng.normal(size=(8, 128))
    donating = xt.jit(step, donate_argnums=0, device="cpu")
    assert not re.search(r"f64\[128,128\]\S* copy\(", donating.lower(weights, x).compile().hlo())
    assert_trees_close(donating(weights, x), step(xt.device_put(weights), xt.asarray(x)), 1e-12)


def test_a_long_loop_transposes_once_and_writes_all_of_its_stacks(rng):
    def loss(scan):
        return lambda w, xs: sum(map(xt.sum, scan(lambda h, x: (xt.tanh(h @ w + x), (h * x, h + x)), xs[0], xs)[1]))

    def in_python(step, carry, xs):
        rows = []
        for x in xs:
            carry, row = step(carry, x)
            rows += row
        return carry, rows

    arguments = rng.normal(size=(768, 768)) / 30, rng.normal(size=(6, 4, 768))
    compiled = xt.jit(xt.value_and_grad(loss(xt.scan)), device="cpu")
    assert {"xtensor_allocate", "transpose"} <= set(re.findall(r"\w+", compiled.lower(*arguments).as_text()))
    assert_trees_close(compiled(*arguments), xt.value_and_grad(loss(in_python))(*arguments), 1e-11)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_kernels_of_max_and_min_equal_the_reference(dtype, rng):
    edges = edge_values(dtype)
    x = np.array([rng.choice(rng.choice(edges, 1 + n % 5), 70) for n in range(120)]).astype(dtype)
    f = lambda x, y: [(g(x, axis=1), g(y, axis=0), g(y.reshape(2, 35, 120), axis=1), g(x)) for g in (xt.max, xt.min)]
    assert xt.jit(f, device="cpu").lower(x, x.T).as_text().count("xtensor_m") == 8
    xt.testing.assert_same(f, x, x.T, exact=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_argmax_kernel_and_the_plain_lowering_equal_numpy(dtype, rng):
    edges = edge_values(dtype)
    rows = [rng.choice(rng.choice(edges, 1 + n % 7), 300) for n in range(100)] + list(rng.normal(size=(20, 300)))
    x = np.array(rows).astype(dtype)
    f = xt.jit(
        lambda x: [(g(x, axis=1), g(x.T, axis=0), g(x[100:].ravel())) for g in (xt.argmax, xt.argmin)], device="cpu"
    )
    assert f.lower(x).as_text().count("xtensor_arg") == 4
    wide = x.astype(np.float64)
    assert_trees_close(f(x), [(g(wide, axis=1), g(wide, axis=1), g(wide[100:])) for g in (np.argmax, np.argmin)], 0)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_copy_of_an_expansion_is_what_building_it_again_would_give(backend, rng, monkeypatch):
    samples = [sample for sample in SAMPLES if sample.takes(xt.float32)]
    arguments = [sample.arguments(xt.float32, rng) for sample in samples]

    def function(first, second, x, y):
        alike = [x * x, x * y, y * x, x * 2.0, x * 3.0, x * 0.0, x * -0.0]
        alike.append(y * x)  # from another line
        stacks = [xt.scan(lambda carry, _: (-carry, carry), z, None, length=4096) for z in (x, y)]
        return alike, stacks, [s.function(*xs) for given in (first, second) for s, xs in zip(samples, given)]

    def expanded():
        graphs = {}
        with inspecting(after=graphs.__setitem__):
            text = xt.jit(function).lower(arguments, arguments, *np.ones((2, 64), "f"), device=backend).as_text()
        return text, list(graphs["expand"].walk())

    text, nodes = expanded()
    monkeypatch.setattr(expand, "_may_be_copied", lambda node: False)
    built_text, built_nodes = expanded()
    assert len({node.instruction for node in nodes}) < len({node.instruction for node in built_nodes})
    assert [node.source for node in nodes] == [node.source for node in built_nodes]
    assert text.splitlines() == built_text.splitlines()
