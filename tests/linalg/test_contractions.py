"""matmul, einsum, tensordot and vecdot against NumPy. Small whole numbers make every order of summing exact."""

import numpy as np
import pytest
from support import ALL_DTYPES, assert_bits, assert_derivatives, assert_trees_close, loop_over

import xtensor as xt
from xtensor.errors import ArgumentError, DTypeError, IndexingError, ShapeError


def whole(rng, shape, dtype=xt.float32):
    real = rng.integers(0 if dtype.kind in "bu" else -3, 2 if dtype.kind == "b" else 4, shape)
    return np.asarray(real + 1j * rng.integers(-3, 4, shape) if dtype.kind == "c" else real).astype(dtype.dtype)


def assert_same(found, expected):
    for n, (x, y) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_array_equal(np.asarray(x), y, strict=True, err_msg=f"case {n}")


def test_matmul_shapes(rng):
    shapes = [
        *[((3,), (3,)), ((2, 3), (3,)), ((3,), (3, 2)), ((3,), (4, 3, 2)), ((4, 2, 3), (3,)), ((4, 2, 3), (3, 5))],
        *[((2, 3), (4, 3, 5)), ((4, 1, 2, 3), (5, 3, 2)), ((2, 1), (1, 3)), ((1, 1, 1), (1, 1, 1))],
        *[((2, 0), (0, 3)), ((0, 3), (3, 2)), ((0,), (0,)), ((0, 2, 3), (1, 3, 2)), ((40, 70), (70, 33))],
    ]
    pairs = [(whole(rng, left), whole(rng, right)) for left, right in shapes]
    assert_same(xt.jit(lambda pairs: [x @ y for x, y in pairs])(pairs), [x @ y for x, y in pairs])


def test_matmul_dtypes(rng):
    pairs = [(whole(rng, (2, 3, 5), dtype), whole(rng, (2, 5, 2), dtype)) for dtype in ALL_DTYPES]
    pairs += [(np.full((1, 3), 100, np.int8), np.full((3, 1), 99, np.int8))]
    pairs += [(np.array([[2**62 + 1, 3]]), np.array([[1], [5]])), (np.ones((1, 256), bool), np.ones((256, 1), bool))]
    found = xt.jit(lambda pairs: [x @ y for x, y in pairs])(pairs)
    assert_same(found, [(x @ y).astype(x.dtype) for x, y in pairs])


@pytest.mark.parametrize(
    ("dtype", "preferred", "value", "expected"),
    [
        (xt.int8, xt.int32, 100, 3_000_000),
        (xt.uint8, xt.int32, 200, 12_000_000),
        (xt.int8, xt.int16, 100, 3_000_000 - 46 * 2**16),
        (xt.int8, xt.uint64, 100, 3_000_000),
        (xt.int32, xt.float32, 2**20, 300 * 2.0**40),
        (xt.bool, xt.int32, 1, 300),
        (xt.bfloat16, None, 1, 300),  # a bfloat16 running sum stops at 256
        (xt.bfloat16, xt.float32, 129, 300 * 129**2),
        (xt.float16, xt.float32, 1024, 300 * 2.0**20),
        (xt.float32, xt.float64, 2**23 + 2**5, 300.0 * (2**23 + 2**5) ** 2),
        (xt.float32, xt.bfloat16, 1, 300),
        (xt.float32, xt.complex64, 2, 1200),
    ],
    ids=str,
)
def test_preferred_element_type(dtype, preferred, value, expected):
    def products(x):
        options = {"preferred_element_type": preferred}
        two = [function(x, x, **options) for function in (xt.matmul, xt.vecdot)]
        return [*two, xt.tensordot(x, x, 1, **options), xt.einsum("i,i,i", x, x, xt.ones_like(x), **options)]

    for result in xt.jit(products)(np.full(300, value, dtype.dtype)):
        assert_bits(result, expected, (preferred or dtype).dtype)


def test_the_gradient_of_a_widened_product_has_the_operands_dtype(rng):
    x, y = whole(rng, (2, 3), xt.bfloat16), whole(rng, (3, 2), xt.bfloat16)
    gradient = xt.jit(xt.grad(lambda x: xt.matmul(x, y, preferred_element_type=xt.float32).sum()))(x)
    assert_same([gradient], [(np.ones((2, 2)) @ y.T.astype(float)).astype(x.dtype)])


def test_nan_and_infinity_reach_a_product_through_zeros():
    assert_bits(xt.matmul(np.float32([[np.inf, 1], [np.nan, 1], [1, 2]]), np.float32([0, 1])), [np.nan, np.nan, 2])


def test_a_dense_layer_on_the_cpu_copies_no_operand(matmul_kernel):
    operands = [xt.ShapeDtypeStruct(shape, xt.float32) for shape in [(4, 16, 96), (96, 64)]]
    step = xt.jit(xt.grad(lambda x, w: xt.square(x @ w).sum(), argnums=(0, 1)))
    hlo = step.lower(*operands, device="cpu").compile().hlo()
    assert (matmul_kernel or " dot(") in hlo and " transpose(" not in hlo and " copy(" not in hlo


EQUATIONS = [
    ("ij,jk", [(2, 3), (3, 4)]),
    ("ba", [(2, 3)]),
    ("aB", [(2, 3)]),
    ("ii", [(3, 3)]),
    ("iji->ji", [(3, 2, 3)]),
    ("iii->i", [(3, 3, 3)]),
    ("ijij->", [(2, 3, 2, 3)]),
    ("ii->i", [(0, 0)]),
    (" i , -> i", [(3,), ()]),
    ("...ij,...jk->...ik", [(4, 1, 2, 3), (5, 3, 2)]),
    ("a...b,b...", [(2, 4, 3), (3, 5, 1)]),
    ("i...i", [(2, 3, 2)]),
    ("ij,ij->ij", [(2, 1), (1, 3)]),
    ("ij,jk->ik", [(2, 1), (3, 4)]),
    ("ij,kl->i", [(2, 3), (4, 2)]),
    ("ij,jk,kl->il", [(2, 0), (0, 3), (3, 2)]),
    ("i,i,i,i->i", [(3,)] * 4),
    ("ab,bc,cd,da,e->e", [(2, 3), (3, 4), (4, 5), (5, 2), (2,)]),
]


def random_equation(rng):
    lengths = dict(zip("abcde", rng.integers(1, 4, 5)))
    terms = ["".join(rng.choice(list(lengths), rng.integers(0, 4))) for _ in range(rng.integers(1, 5))]
    output = [letter for letter in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.5]
    return f"{','.join(terms)}->{''.join(output)}", [tuple(lengths[letter] for letter in term) for term in terms]


def test_einsum(rng):
    cases = EQUATIONS + [random_equation(rng) for _ in range(25)]
    operands = [[whole(rng, shape, xt.float64) for shape in shapes] for _, shapes in cases]

    def every(einsum, operands):
        return [einsum(equation, *xs) for (equation, _), xs in zip(cases, operands)]

    assert_same(xt.jit(lambda xs: every(xt.einsum, xs))(operands), every(np.einsum, operands))


def test_einsum_with_lists_of_numbers_and_other_dtypes(rng):
    def every(einsum, x, flags, small):
        return [
            einsum(x, [..., 30, 1], x, [..., 30, 2], [2, 1, ...]),
            einsum(x, [0, 27, 1]),
            einsum("ij,jk,k->i", flags, flags, flags[0]),
            einsum("ij->", flags),
            einsum("i,i,j->", small, small, small, optimize=False),
        ]

    args = whole(rng, (2, 3, 4), xt.complex64), whole(rng, (3, 3), xt.bool), np.int8([100, 27, -5])
    assert_same(xt.jit(lambda *args: every(xt.einsum, *args))(*args), every(np.einsum, *args))


def test_einsum_picks_a_cheap_order():
    def largest(optimize):
        chain = xt.jit(lambda a, b, c: xt.einsum("ij,jk,k->i", a, b, c, optimize=optimize))
        graph = chain.lower(*[xt.ShapeDtypeStruct(shape, xt.float32) for shape in [(90, 2), (2, 90), (90,)]]).graph
        return max(node.outputs[0].type.size for node in graph.walk() if node.instruction.op.name == "dot")

    assert (largest("auto"), largest(False)) == (90, 8100)


def test_einsum_under_transforms(rng):
    function = lambda x, y: xt.einsum("iij,jk,k->ki", x, y, y[0])
    x, y = rng.normal(size=(4, 2, 2, 3)), rng.normal(size=(3, 2))
    assert_derivatives(function, [x[0], y], order=1)
    assert_trees_close(
        *xt.jit(lambda *xs: (xt.vmap(function, (0, None))(*xs), loop_over(function, xs, (0, None))))(x, y)
    )


def test_tensordot_and_vecdot(rng):
    def every(xp, x, y):
        axes = [0, 1, ([0, -1], [2, 0]), (1, 1), ([], [])]
        vectors = [xp.vecdot(x, y[:, 0, 0]), xp.vecdot(x, y[:1, :, :1], axis=-2), xp.vecdot(x[..., :0], y[:0, 0, 0])]
        return [*[xp.tensordot(x, y, axes=one) for one in axes], xp.tensordot(x, x[0]), *vectors]

    args = whole(rng, (2, 3, 4), xt.complex64), whole(rng, (4, 3, 2), xt.complex64)
    assert_same(xt.jit(lambda *args: every(xt, *args))(*args), every(np, *args))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: xt.matmul(x, x), ShapeError),
        (lambda x: xt.matmul(x, 2.0), ShapeError),
        (lambda x: xt.matmul(x, x.T, preferred_element_type=xt.int32), DTypeError),
        (lambda x: xt.matmul(x, x.T, preferred_element_type=xt.float0), DTypeError),
        (lambda x: xt.tensordot(x, x, 1), ShapeError),
        (lambda x: xt.tensordot(x, x, 3), ShapeError),
        (lambda x: xt.tensordot(x, x, ([0], [0, 1])), ShapeError),
        (lambda x: xt.vecdot(x, x[:, :1]), ShapeError),
        (lambda x: xt.vecdot(x, x, axis=2), IndexingError),
        (lambda x: xt.einsum("ij,jk", x), ArgumentError),
        (lambda x: xt.einsum("ij,jk", x, x), ShapeError),
        (lambda x: xt.einsum("ii", x), ShapeError),
        (lambda x: xt.einsum("i", x), ShapeError),
        (lambda x: xt.einsum("ijk...", x), ShapeError),
        (lambda x: xt.einsum("i1", x), ArgumentError),
        (lambda x: xt.einsum("ij->k", x), ArgumentError),
        (lambda x: xt.einsum("ij->ii", x), ArgumentError),
        (lambda x: xt.einsum("ij->i->i", x), ArgumentError),
        (lambda x: xt.einsum("ij", x, optimize="best"), ArgumentError),
        (lambda x: xt.einsum(x, x), ArgumentError),
    ],
)
def test_errors_name_the_function(call, error):
    with pytest.raises(error, match=r"^\[(matmul|tensordot|vecdot|einsum)\] "):
        call(np.ones((2, 3), np.float32))
