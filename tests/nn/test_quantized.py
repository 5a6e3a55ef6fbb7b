import pickle

import numpy as np
import pytest
from support import ROOT, assert_bits

import xtensor as xt
from xtensor import nn

BOTH_WIDTHS = pytest.mark.parametrize("bits", [8, 4])


def by_the_manual(matrix):
    """The elements, from the layout that docs/quantization.md gives."""
    codes, scales = np.asarray(matrix.codes), np.asarray(matrix.scales)
    if codes.dtype == np.uint8:
        runs = codes.reshape(*scales.shape, -1, 16)
        codes = np.concatenate([runs % 16, runs // 16], axis=-1).reshape(*scales.shape, -1).astype(int) - 8
    with np.errstate(invalid="ignore"):
        rows = (codes * scales.astype(np.float32)[..., None]).astype(scales.dtype).reshape(len(codes), -1)
    return rows[:, : matrix.length].T if matrix.is_transposed else rows[:, : matrix.length]


def small_model(dtype=None):
    keys = xt.random.split(xt.random.key(0), 3)
    layers = [nn.Embedding(50, 70, key=keys[0]), nn.Linear(70, 96, key=keys[1]), nn.gelu, nn.Linear(96, 3, key=keys[2])]
    return nn.cast(nn.Sequential(layers), dtype or xt.float32)


IDS = np.array([[3, 49, 0], [7, 7, 20]], np.int32)


@BOTH_WIDTHS
@pytest.mark.parametrize(("group_size", "axis"), [(32, 1), (64, 0)])
def test_each_element_is_the_nearest_that_its_scale_allows(bits, group_size, axis, rng):
    w = (
        rng.normal(size=(150, 200)) * 10.0 ** rng.integers(-3, 4, (150, 200)[1 - axis : 2 - axis] + (1,) * axis)
    ).astype("f")
    matrix = nn.QuantizedMatrix(w, bits, group_size, axis)
    assert (matrix.shape, matrix.dtype, matrix.bits) == (w.shape, xt.float32, bits)
    assert_bits(matrix.dequantize(), by_the_manual(matrix))
    rows, found = (x if axis else x.T for x in (w, by_the_manual(matrix)))
    steps = np.repeat(np.asarray(matrix.scales), group_size, axis=1)[:, : rows.shape[1]]
    nearest = np.clip(np.round(rows / steps), *((-127, 127) if bits == 8 else (-8, 7))) * steps
    np.testing.assert_array_equal(found, nearest)
    groups = np.pad(rows, ((0, 0), (0, -rows.shape[1] % group_size))).reshape(len(rows), -1, group_size)
    extremes = np.take_along_axis(groups, np.abs(groups).argmax(axis=2, keepdims=True), axis=2)[..., 0]
    assert_bits(matrix.scales, extremes / np.float32({8: 127, 4: -8}[bits]))


@BOTH_WIDTHS
def test_zeros_extremes_and_nan_stay_in_their_groups(bits):
    w = np.ones((4, 64), np.float16)
    w[0], w[1, :32], w[2, 3], w[3, 40] = 0, 65504, np.nan, np.inf
    found = np.asarray(nn.QuantizedMatrix(w, bits).dequantize())
    w[2, :32], w[3, 32:] = np.nan, np.nan
    np.testing.assert_allclose(found, w, rtol=0.01)


@pytest.mark.quick_for(dtype=xt.bfloat16, group_size=32)
@BOTH_WIDTHS
@pytest.mark.parametrize("dtype", [xt.bfloat16, xt.float32, xt.float16], ids=str)
@pytest.mark.parametrize("group_size", [32, 96])
def test_the_kernel_reads_every_element_exactly(bits, dtype, group_size, matmul_kernel, rng):
    w = rng.normal(size=(70, 2100 if group_size == 96 else 555))
    w[-1] *= 2.0**-125  # bfloat16's scales are then subnormal
    matrix = nn.QuantizedMatrix(w.astype(dtype.dtype), bits, group_size)
    elements = by_the_manual(matrix) + dtype.dtype.type(0)
    picks = [rng.permutation(n)[:rows] for rows in (1, 5, 12, 600) for n in elements.shape]
    rows = [np.eye(n, dtype=dtype.dtype)[each] for n, each in zip(elements.shape * 4, picks)]
    products = xt.jit(lambda w, rows: [x @ (w.T if n % 2 else w) for n, x in enumerate(rows)])
    is_native = matmul_kernel is not None and xt.config.device.kind == "cpu"
    assert products.lower(matrix, rows).as_text().count("_quantized_") == 8 * is_native
    for n, (found, each) in enumerate(zip(products(matrix, rows), picks)):
        assert_bits(found, (elements.T if n % 2 else elements)[each])


@BOTH_WIDTHS
def test_it_stands_for_its_matrix_in_other_ops(bits, mode, rng):
    matrix = nn.QuantizedMatrix(rng.normal(size=(40, 50)).astype(np.float32), bits)
    x = rng.normal(size=(2, 50, 3)).astype(np.float32)

    def uses(w):
        products = [w @ x, w @ x[0, :, 0], x.mT @ w.T, xt.vmap(lambda x: x @ w.T)(x.mT)]
        return [*products, w[IDS % 40], w[-1], w[2:5], w.T[3], w[:, 4], xt.asarray(x[0, :, 0]) + w, xt.sum(w)]

    for found, wanted in zip(mode(uses)(matrix), uses(xt.asarray(by_the_manual(matrix)))):
        np.testing.assert_allclose(found, wanted, atol=1e-4, strict=True)


@BOTH_WIDTHS
def test_a_model_computes_and_differentiates_as_its_dequantized_twin(bits):
    model = nn.quantize(small_model(), bits)
    assert [type(model[n].weight).__name__ for n in (0, 1, 3)] == ["QuantizedMatrix", "QuantizedMatrix", "Tensor"]
    assert (model[0].weight.scales.shape, model[1].weight.scales.shape) == ((50, 3), (96, 3))
    twin = small_model()
    for n in (0, 1):
        twin[n].weight = xt.asarray(by_the_manual(model[n].weight))
    np.testing.assert_allclose(model(IDS), twin(IDS), atol=1e-5)
    gradient = xt.jit(xt.grad(lambda x, model: xt.sum(model[1:](x) ** 2)))
    np.testing.assert_allclose(gradient(twin[0](IDS), model), gradient(twin[0](IDS), twin), atol=1e-5)
    with xt.config.override(reproducible=True):
        assert_bits(xt.jit(model)(IDS), xt.jit(twin)(IDS))
    with pytest.raises(xt.IndexingError, match="The id 50 is out of range"):
        model(IDS + 1).tolist()


def test_where_picks_the_matrices():
    model = nn.quantize(small_model(), where=lambda path, matrix: "[3]" in path)
    assert [isinstance(model[n].weight, nn.QuantizedMatrix) for n in (0, 1, 3)] == [False, False, True]
    again = nn.quantize({"model": model, "ids": xt.ones((40, 40), int), "kept": nn.Buffer(xt.ones((40, 40)))}, 4)
    assert again["model"][3].weight.codes.dtype == xt.int8
    assert type(again["ids"]) is type(again["kept"].value) is xt.Tensor


@BOTH_WIDTHS
def test_it_saves_pickles_exports_and_compares(bits, tmp_path):
    model = nn.quantize(small_model(xt.bfloat16), bits)
    xt.save(tmp_path / "model.safetensors", model)
    like = xt.eval_shape(lambda: nn.quantize(small_model(xt.bfloat16), bits))
    for loaded in (xt.load(tmp_path / "model.safetensors", like), pickle.loads(pickle.dumps(model))):
        assert_bits(loaded(IDS), model(IDS))
    xt.export(lambda ids: model(ids), IDS, path=tmp_path / "model.xtp")
    np.testing.assert_allclose(
        np.float32(xt.load_program(tmp_path / "model.xtp")(IDS)), np.float32(model(IDS)), atol=0.01
    )
    xt.testing.assert_same(lambda model: model(IDS), model, on=(xt.config.device, "reference"))


def test_it_compares_in_reproducible_mode():
    model = nn.quantize(small_model(), 4)
    with xt.config.override(reproducible=True):
        xt.testing.assert_same(lambda model: model(IDS), model, on=(xt.config.device, "reference"))


@BOTH_WIDTHS
def test_stored_codes_keep_their_meaning(bits):
    stored = xt.load(ROOT / "tests" / "nn" / "quantized.safetensors")
    matrix = nn.QuantizedMatrix(xt.zeros((3, 40)), bits)
    matrix.codes, matrix.scales = stored[f"{bits}.codes"], stored[f"{bits}.scales"]
    np.testing.assert_allclose(matrix.dequantize(), np.sin(np.arange(120)).reshape(3, 40), atol=2 / 2**bits)


def generation(bits, device):
    """Eight matrices of 32 MiB in bfloat16, which a prompt and then a loop multiply by."""

    def tokens(x, weights):
        def layers(_, x):
            for w in weights:
                x = xt.tanh(x @ w.T)
            return x

        return xt.fori_loop(0, 5, layers, layers(0, x))

    weights = xt.eval_shape(lambda: nn.quantize([xt.ones((4096, 4096), xt.bfloat16)] * 8, bits))
    return xt.jit(tokens).lower(xt.ShapeDtypeStruct((8, 4096), xt.bfloat16), weights, device=device)


@pytest.mark.cuda_compile
@BOTH_WIDTHS
def test_cuda_agrees_and_expands_one_matrix_at_a_time(bits):
    model = nn.quantize(small_model(xt.bfloat16), bits)
    xt.testing.assert_same(lambda model: model(IDS), model, on=("cpu", "cuda-sim"))
    assert generation(bits, "cuda").compile("sm_90").memory().temp_bytes < 40 * 2**20


def test_reproducible_mode_expands_one_matrix_at_a_time():
    with xt.config.override(reproducible=True):
        assert generation(4, "cpu").compile().memory().temp_bytes < 96 * 2**20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.quantize([], 3), "bits is 8 or 4"),
        (lambda: nn.quantize([], group_size=48), "multiple of 32"),
        (lambda: nn.quantize([], where="all"), "Expected a function"),
        (lambda: nn.QuantizedMatrix(xt.ones(40)), "takes a matrix"),
        (lambda: nn.QuantizedMatrix(xt.ones((4, 4), int)), "takes floats"),
        (lambda: xt.ones(5) @ nn.QuantizedMatrix(xt.ones((4, 4))), "inner lengths 5 and 4"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(xt.XtensorError, match=message):
        call()
