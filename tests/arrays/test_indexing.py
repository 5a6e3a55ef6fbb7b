"""Random indices of every form that NumPy has, for reading, assignment and `.at[]`."""

import numpy as np
import pytest
from support import INTEGERS, assert_bits

import xtensor as xt
from xtensor import _pjrt

nan = np.nan
UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def random_item(rng, lengths):
    """One part of an index for the leading axes of `lengths`, and how many it takes. It may be invalid."""
    length = lengths[0] if lengths else 1
    kind = rng.choice(["int", "slice", "new", "array", "mask", "bool"], p=[0.17, 0.33, 0.1, 0.26, 0.1, 0.04])
    if kind == "int":
        return int(rng.integers(-length, length + 1)), 1
    if kind == "slice":
        start, stop = (None if rng.random() < 0.6 else int(rng.integers(-6, 7)) for _ in range(2))
        return slice(start, stop, rng.choice([None, None, 1, 2, 3, -1, -2])), 1
    if kind == "array":
        shape = [(), (2,), (2,), (1,), (3, 1), (3, 2), (0,)][rng.integers(7)]
        array = rng.integers(-length, max(length, 1), shape).astype(rng.choice([np.int8, np.int32, np.int64]))
        return array.tolist() if rng.random() < 0.2 else array, 1
    if kind == "mask":
        shape = lengths[: rng.integers(1, 3)]
        return np.asarray(rng.random(shape) < 0.6), len(shape)
    return None if kind == "new" else bool(rng.random() < 0.8), 0


def random_case(rng):
    shape = tuple(rng.choice(6, rng.integers(5), p=[0.03, 0.1, 0.2, 0.27, 0.2, 0.2]).tolist())
    items, axis = [], 0
    while rng.random() < (0.85 if axis < len(shape) else 0.15):
        if rng.random() < 0.12:
            item, used = ..., int(rng.integers(3))
        else:
            item, used = random_item(rng, shape[axis:])
        items.append(item)
        axis += used
    return rng.integers(-9, 9, shape, np.int32), items[0] if len(items) == 1 and rng.random() < 0.5 else tuple(items)


def valid_cases(rng, count):
    """On the way, checks that what NumPy refuses is refused."""
    cases = []
    while len(cases) < count:
        x, index = random_case(rng)
        try:
            x[index]
        except IndexError:
            with pytest.raises(IndexError):
                xt.eval_shape(lambda x: x[index], x)
        else:
            cases.append((x, index))
    return cases


def with_tensors(index, kinds):
    def convert(item):
        return xt.asarray(item) if isinstance(item, np.ndarray) and item.dtype.kind in kinds else item

    return tuple(map(convert, index)) if isinstance(index, tuple) else convert(index)


def test_result_shapes(rng):
    for x, index in valid_cases(rng, 1000):
        assert xt.eval_shape(lambda x: x[index], x).shape == x[index].shape, (x.shape, index)


def test_reading(rng):
    arrays, indices = zip(*valid_cases(rng, 150))
    given = [with_tensors(index, "i") if n % 2 else index for n, index in enumerate(indices)]
    results = xt.jit(lambda xs: [x[index] for x, index in zip(xs, given)])(arrays)
    for x, index, found in zip(arrays, indices, results):
        assert_bits(found, x[index], note=(x.shape, index))


@pytest.mark.quick_for(method="set")
@pytest.mark.parametrize(("method", "count"), [("set", 80), ("add", 30), ("multiply", 10), ("min", 10), ("max", 10)])
def test_writing(method, count, rng):
    arrays, indices = zip(*valid_cases(rng, count))
    shapes = [x[index].shape[rng.integers(3) :] for x, index in zip(arrays, indices)]
    values = [rng.integers(-9, 9, [1 if rng.random() < 0.1 else n for n in shape], np.int32) for shape in shapes]

    def write(x, index, value):
        if method != "set":
            return getattr(x.at[index], method)(value)
        x = x.copy()
        x[index] = value
        return x

    results = xt.jit(lambda xs, values: list(map(write, xs, indices, values)))(arrays, values)
    for x, index, value, found in zip(arrays, indices, values, results):
        if method == "set":
            x[index] = value
        else:
            places = np.arange(x.size).reshape(x.shape)[index]
            UFUNCS[method].at(x.reshape(-1), places.ravel(), np.broadcast_to(value, places.shape).ravel())
        assert_bits(found, x, note=(x.shape, index))


@xt.config.override(checks=False)
def test_tensor_masks_stay_on_the_device(rng, monkeypatch):
    x, mask = rng.normal(size=(3, 4, 5)), rng.random((4, 5)) < 0.5
    tensor, tensor_mask, values = xt.asarray(x), xt.asarray(mask), rng.normal(size=mask.sum())
    fetched, download = [], _pjrt.download
    monkeypatch.setattr(_pjrt, "download", lambda raw: fetched.append(raw.aval.shape) or download(raw))
    results = [tensor[:, tensor_mask], tensor.at[1, tensor_mask].set(values), tensor[tensor_mask.any(), 0]]
    assert fetched == [(), (), ()]
    written = x.copy()
    written[1, mask] = values
    for found, expected in zip(results, [x[:, mask], written, x[True, 0]]):
        assert_bits(found, expected)


def test_masks_that_work_under_jit():
    x, known = xt.asarray([[1, -2], [-3, 4]]), xt.asarray([False, True])
    found = xt.jit(lambda x: (x.at[x < 0].set(0), x.at[x[0] > 0].add(10), x[known]))(x)
    assert [y.tolist() for y in found] == [[[1, 0], [0, 4]], [[11, 8], [-3, 4]], [[-3, 4]]]


def test_short_paths_agree_with_numpy():
    x = np.arange(8.0).reshape(4, 2)
    for index in (0, 3, -1, slice(1, 3), slice(-2, None), slice(None, -2), slice(2, 10**30), slice(3, 1), slice(0, 4)):
        assert_bits(xt.asarray(x)[index], x[index])


@pytest.mark.parametrize(
    "index", [5, 3, -4, 10**30, [0, 3], np.array([-4]), np.uint64(2**63), (0, 0), np.ones(2, bool)]
)
def test_a_literal_index_out_of_range_raises(index, mode):
    for use in (lambda x: x[index], lambda x: x.at[index].set(0)):
        with pytest.raises(IndexError):
            mode(use)(xt.asarray([10, 20, 30]))


@xt.config.override(checks=False)
def test_a_tensor_index_out_of_range_reads_nan_writes_nothing_and_has_no_derivative(mode):
    def use(x, i):
        clipped = x.at[i].get(mode="clip")
        return x[i], x.astype(int)[i], x.at[i].set(0), x.at[i].add(1), clipped, xt.grad(lambda x: x[i].sum())(x)

    found = mode(use)(xt.asarray([10.0, 20.0, 30.0]), xt.asarray(np.array([-1, 3, -4, 2**32, -(2**63)])))
    expected = [[30, *[nan] * 4], [30, 0, 0, 0, 0], [10, 20, 0], [10, 20, 31], [30, 30, 10, 30, 10], [0, 0, 1]]
    for got, wanted in zip(found, expected):
        assert_bits(got, wanted)


@xt.config.override(checks=False)
def test_any_integer_dtype_can_index():
    indices = [np.array([127, xt.iinfo(dtype).max, xt.iinfo(dtype).min], dtype) for dtype in INTEGERS]
    results = xt.jit(lambda x, indices: [x[i] for i in indices])(np.arange(1, 301), indices)
    for index, found in zip(indices, results):
        assert found.tolist() == [i % 300 + 1 if -300 <= i < 300 else 0 for i in index.tolist()]


def test_take(like_numpy, rng):
    cases = [
        lambda xp, x, i: [xp.take(x, i), xp.take(x, i, axis=1), xp.take(x, [], axis=0), x.take(-1, axis=2)],
        lambda xp, x, i: [xp.take_along_axis(x, i[:, :, None], axis) for axis in (1, -1)],
        lambda xp, x, i: [xp.take_along_axis(x[:1], i[:, :, None], 2), xp.take_along_axis(x[:, :0], i[:, :0, None], 1)],
    ]
    like_numpy(cases, rng.normal(size=(2, 3, 4)), rng.integers(-3, 3, (2, 3)))
    with pytest.raises(IndexError, match="out of range"):
        xt.take_along_axis(xt.ones(2), np.array([2]))


def test_the_gradient_of_a_crowded_gather_repeats(rng, mode):
    indices, weights = xt.asarray(rng.integers(4, size=20_000)), xt.asarray(rng.normal(size=20_000), xt.float32)
    gradient = mode(xt.grad(lambda x: (x[indices] * weights).sum()))
    first, *others = (gradient(xt.ones(4)) for _ in range(5))
    np.testing.assert_allclose(first, np.bincount(np.asarray(indices), np.asarray(weights)), atol=0.01)
    for other in others:
        assert_bits(other, first)


@pytest.mark.quick_for(dtype=np.float32)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64, np.complex128])
def test_repeated_divisions_equal_numpy_s_where_the_divisors_product_leaves_the_range(dtype):
    info = np.finfo(dtype)
    large, small = float(info.max) ** 0.6, float(info.smallest_subnormal) ** 0.49
    turn = 0.6 + 0.8j if np.dtype(dtype).kind == "c" else -1
    cases = [
        (info.max / 2, [large, large * turn]),
        (info.smallest_normal, [1 / large, turn / large]),
        (info.smallest_normal, [small, small, large]),  # only a partial product is subnormal
        (info.smallest_normal, [info.smallest_subnormal * 3]),
        (3, [2, 0.25, 2] * 40),
        (np.inf, []),
    ]
    x = np.array([start for start, _ in cases], dtype)
    index = np.array([n for n, (_, divisors) in enumerate(cases) for _ in divisors])
    divisors = np.array([each for _, divisors in cases for each in divisors], dtype)
    expected = x.astype(np.promote_types(dtype, np.longdouble))
    np.divide.at(expected, index, divisors)
    found = np.asarray(xt.jit(lambda x, v: x.at[index].divide(v))(x, divisors))
    np.testing.assert_allclose(found[:4], expected[:4].astype(dtype), rtol=4 * info.eps)
    assert_bits(found[4:], x[4:])


def test_repeated_divisions_keep_special_values_and_have_derivatives():
    index = np.array([0, 0, 1, 2, 3, 4, 5, 5])
    divided = lambda x, v: x.at[index].divide(v)
    x, v = np.float32([1e30, 1, 0, -1, 1, 6]), np.float32([1e20, 1e20, -0.0, 0, np.inf, np.nan, 2, 3])
    found, by_divisors = xt.jit(lambda x, v: (divided(x, v), xt.grad(lambda v: divided(x, v)[::5].sum())(v)))(x, v)
    assert_bits(found[1:], [-np.inf, np.nan, -0.0, np.nan, 1])
    np.testing.assert_allclose(np.asarray(by_divisors)[[0, 1, 6, 7]], [-1e-30, -1e-30, -1 / 2, -1 / 3], rtol=1e-6)
