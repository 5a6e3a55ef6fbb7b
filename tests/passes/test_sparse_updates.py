import functools

import numpy as np
import pytest
from support import CUDA_SIDES, JitOn, assert_bits, edge_values

import xtensor as xt
from lowering.pipeline import inspecting

ROWS, WIDTH = 200, 40
STEPS = {
    "descent": lambda table, gradient: table - 0.3 * gradient,
    "an optimizer's update": lambda table, gradient: table + gradient * -0.3,
    "ascent": lambda table, gradient: table - gradient * -3.0,
    "a tied weight": lambda table, gradient: gradient + table,
    "no rate": lambda table, gradient: table - 0.0 * gradient,
    "an ascent that underflows": lambda table, gradient: table + gradient * 0.3,
    "an ascent at no rate": lambda table, gradient: table + gradient * 0.0,
    "an infinite rate": lambda table, gradient: table - np.inf * gradient,
    "a rate that varies": lambda table, gradient: table - table[1, 0] * gradient,
    "a rate that varies, the other way": lambda table, gradient: table + gradient * abs(table[1, 0]),
}
DENSE_STEPS = {
    "two roundings": lambda table, gradient: table - 0.3 * (0.7 * gradient),
    "the other way round": lambda table, gradient: gradient - table,
    "a second use": lambda table, gradient: (table - gradient) * gradient,
    "a rate for each column": lambda table, gradient: table - table[0] * gradient,
}


@pytest.fixture(params=["cpu", *CUDA_SIDES])
def jit(request):
    """The CPU compacts the rows, and CUDA sorts them."""
    return functools.partial(JitOn, request.param)


def problem(dtype, rng):
    """Each row's sum is exact in any order, and its scaling and the update both round."""
    table = rng.choice(np.concatenate([edge_values(dtype), rng.normal(size=40).astype(dtype.dtype)]), (ROWS, WIDTH))
    ids = np.array([[3, 3, -1, ROWS - 1, ROWS, 3], [0, -ROWS - 1, 7, 9, 9, ROWS + 5]])
    updates = rng.integers(-99, 99, (*ids.shape, WIDTH)).astype(dtype.dtype)
    updates[1, 2] = rng.choice(edge_values(dtype), WIDTH)
    updates[1, 0], table[1, 0] = -0.0, 0.3
    table[7, :2], updates[1, 2, :2] = -0.0, np.finfo(dtype.dtype).smallest_subnormal * np.array([1, -1])
    inside = (ids >= -ROWS) & (ids < ROWS)
    gradient = np.zeros_like(table)
    np.add.at(gradient, ids[inside], updates[inside])
    return table, ids, updates, gradient


def with_scatter(step):
    return lambda table, ids, updates: step(table, xt.zeros_like(table).at[ids].add(updates))


def scatters_into_its_argument(function, *arguments):
    with inspecting(skip=["sparse_updates"]):
        dense = xt.jit(function).lower(*arguments).as_text()
    return xt.jit(function).lower(*arguments).as_text() != dense


@pytest.mark.quick_for(dtype=xt.float32)
@pytest.mark.parametrize("dtype", [xt.float32, xt.float64], ids=str)
def test_a_sparse_update_has_the_bits_of_the_dense_one(jit, dtype, rng):
    *arguments, gradient = problem(dtype, rng)
    steps = STEPS | DENSE_STEPS
    found = jit(lambda *given: [with_scatter(step)(*given) for step in steps.values()])(*arguments)
    for (name, step), result in zip(steps.items(), found):
        assert scatters_into_its_argument(with_scatter(step), *arguments) == (name in STEPS), name
        with np.errstate(all="ignore"):
            assert_bits(result, step(arguments[0], gradient), note=name)


@pytest.mark.cuda_compile
@pytest.mark.parametrize("fast_math", [False, True])
def test_a_gpu_needs_no_gradient_of_the_table_s_size(fast_math):
    table, updates = (xt.ShapeDtypeStruct((rows, 64), "float32") for rows in (2**16, 256))
    step = xt.jit(with_scatter(STEPS["descent"]), donate_argnums=0, fast_math=fast_math)
    memory = step.lower(table, np.arange(256), updates, device="cuda").compile(target="sm_90").memory()
    assert memory.temp_bytes < memory.output_bytes / 2


def test_under_vmap_and_along_a_later_axis(jit, rng):
    tables, ids = rng.normal(size=(2, WIDTH, ROWS)), rng.integers(0, 4, (2, 6))
    updates = rng.integers(-99, 99, (2, WIDTH, 6)).astype(float)
    step = xt.vmap(lambda table, ids, updates: table - 0.3 * xt.zeros_like(table).at[:, ids].add(updates))
    gradients = np.zeros_like(tables)
    for n in range(2):
        np.add.at(gradients[n], (slice(None), ids[n]), updates[n])
    assert scatters_into_its_argument(step, tables, ids, updates)
    assert_bits(jit(step)(tables, ids, updates), tables - 0.3 * gradients)


@pytest.mark.long
@pytest.mark.parametrize("head", [lambda rows, w: rows * w[0], lambda rows, w: xt.tanh(rows @ w)], ids=["sum", "layer"])
def test_training_an_embedding_takes_no_memory_of_its_size(head, rng):
    optimizer = xt.optim.sgd(0.1)

    def step(params, state, ids):
        loss, gradients = xt.value_and_grad(lambda p: head(p[0][ids], p[1]).mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return xt.optim.apply_updates(params, updates), state, loss

    params = [xt.asarray(rng.normal(size=(rows, 64)).astype(np.float32)) for rows in (2**16, 64)]
    arguments = params, optimizer.init(params), rng.integers(0, 50, 256)
    wanted, table_bytes = xt.tree.map(np.asarray, step(*arguments)), params[0].nbytes
    compiled = xt.jit(step, donate_argnums=0)
    assert compiled.lower(*arguments).compile().memory().temp_bytes < table_bytes / 2
    np.testing.assert_allclose(compiled(*arguments)[0][0], wanted[0][0], rtol=1e-6, atol=1e-7)
