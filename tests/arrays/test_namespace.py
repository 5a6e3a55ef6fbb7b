"""The inspection API, errors, and libraries that are written against the standard."""

import numpy as np
import pytest
from support import assert_bits, run_python

import xtensor as xt


def test_inspection():
    info, x = xt.__array_namespace_info__(), xt.asarray([1.0])
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is xt
    assert info.default_device() is x.device and x.device in info.devices()
    assert info.capabilities() == np.__array_namespace_info__().capabilities()
    assert info.dtypes() == np.__array_namespace_info__().dtypes()
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert info.default_dtypes()["indexing"] is xt.argmax(x).dtype
    with xt.config.override(default_dtype_bits=64):
        assert info.default_dtypes() == np.__array_namespace_info__().default_dtypes()
    with xt.config.override(x64=False):
        assert list(info.dtypes(kind="complex floating")) == ["complex64"]


def test_numpys_functions_reach_the_methods():
    array = np.array([[3.0, 1.0], [2.0, 5.0]])
    x = xt.asarray(array)
    for function in (np.sum, np.mean, np.cumsum, np.trace, lambda x: np.argsort(x, axis=None).astype(np.int64)):
        assert_bits(function(x), function(array))
    assert 5 in x and 4 not in x
    assert round(x[0, 0] / 7, 2) == 0.43


@pytest.mark.parametrize(
    "settings", [{"promotion": name} for name in ("strict", "safe", "tensorflow")] + [{"x64": False}]
)
def test_composed_functions_work_under_every_promotion_setting(settings):
    def use(x, n):
        moved = xt.pad(x, 1, "wrap"), xt.pad(x, 1, constant_values=2), xt.roll(x, n[0]), xt.repeat(x, [1, 2], 0)
        reduced = [f(x) for f in (xt.nanmean, xt.nansum, xt.nanstd, xt.nanmax, xt.var, xt.median, xt.logsumexp)]
        found = xt.top_k(x, 1), xt.searchsorted(n, n), xt.isin(n, n), xt.isclose(x, x), xt.argwhere(x, size=2)
        counted = xt.bincount(n, length=2), xt.cumulative_sum(n, include_initial=True), xt.count_nonzero(x)
        return moved, reduced, found, counted, xt.tril(x), xt.diff(x), xt.eye(2, dtype=x.dtype), x.at[n].add(x)

    arguments = np.ones((2, 2), np.float16), np.ones(2, np.int8)
    with xt.config.override(**settings):
        found = xt.eval_shape(use, *arguments)
    assert found == xt.eval_shape(use, *arguments)


BAD_CALLS = {
    "sort": [lambda x: xt.sort(x, axis=2), lambda x: xt.sort(x[0, 0]), lambda x: xt.sort([2, 1])],
    "top_k": [lambda x: xt.top_k(x, 4), lambda x: xt.top_k(x, 1.5), lambda x: xt.top_k(x, 1, mode="best")],
    "searchsorted": [lambda x: xt.searchsorted(x, 1), lambda x: xt.searchsorted(x[0], 1, side="up")],
    "cumulative_sum": [xt.cumulative_sum],
    "split": [lambda x: xt.split(x, 2, axis=1), lambda x: xt.split(x, 0), lambda x: xt.split(x, [0.5])],
    "tile": [lambda x: xt.tile(x, -1), lambda x: xt.tile(x, 2**58)],
    "repeat": [
        lambda x: xt.repeat(x, -1),
        lambda x: xt.repeat(x, [1, 2]),
        lambda x: xt.repeat(x, [[1], []]),
        lambda x: xt.repeat(x, 1.5),
    ],
    "roll": [lambda x: xt.roll(x, (1, 2, 3), (0, 1)), lambda x: xt.roll(x, 0.5), lambda x: xt.roll(x, x[0, 0])],
    "pad": [
        lambda x: xt.pad(x, -1),
        lambda x: xt.pad(x, (1, 2, 3)),
        lambda x: xt.pad(x, 1, "mirror"),
        lambda x: xt.pad(x[:0], 1, "edge"),
        lambda x: xt.pad(x, 1, constant_values=1e300),
        lambda x: xt.pad(x, 1, constant_values=1j),
    ],
    "diff": [lambda x: xt.diff(x, -1)],
    "diag": [lambda x: xt.diag(x[0], 2**40), lambda x: xt.diag(x[None])],
    "expand_dims": [lambda x: xt.expand_dims(x, range(63))],
    "tril": [lambda x: xt.tril(x[0])],
    "meshgrid": [lambda x: xt.meshgrid(x[0], indexing="yx")],
    "nonzero": [lambda x: xt.nonzero(x[0, 0]), lambda x: xt.nonzero(x, size=-1)],
    "max": [lambda x: xt.max(x[:0]), lambda x: xt.max(x * 1j), lambda x: xt.max(x, (0, 0))],
    "var": [lambda x: xt.var(x, correction=1, ddof=2), lambda x: xt.var(x, correction="1")],
    "sum": [lambda x: x.sum(out=x), lambda x: xt.sum(x * 1j, dtype=xt.float32)],
    "reshape": [lambda x: x.reshape(4, -1), lambda x: x.reshape(-1, -1), lambda x: x[:0].reshape(0, -1)],
    "concat": [lambda x: xt.concat([]), lambda x: xt.concat([x, x.T])],
    "index": [
        lambda x: x[1.0],
        lambda x: x[::0],
        lambda x: x[[[0], [0, 1]]],
        lambda x: x["a"],
        lambda x: x[x],
        lambda x: x[(None,) * 63],
    ],
    "take": [lambda x: xt.take(x, x > 0), lambda x: xt.take(x, [True]), lambda x: xt.take(x, None)],
    "asarray": [lambda x: xt.asarray([[1], [1, 2]]), lambda x: xt.asarray([2**31]), lambda x: xt.asarray(["1"])],
    "arange": [lambda x: xt.arange(0, 1, 0), lambda x: xt.arange(np.inf), lambda x: xt.arange(0, 1e300, 1e-300)],
    "from_dlpack": [
        lambda x: xt.from_dlpack([1]),
        lambda x: xt.from_dlpack(np.ma.zeros(0)),
        lambda x: xt.from_dlpack(np.array(["a"])),
    ],
    "__array_namespace__": [lambda x: x.__array_namespace__(api_version="1999.12")],
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_input_gets_an_error_that_names_the_function(name):
    for call in BAD_CALLS[name]:
        with pytest.raises(xt.XtensorError, match=rf"^\[{name}\] "):
            xt.eval_shape(call, np.ones((2, 3), np.float32))


def test_einops(rng):
    from einops import array_api as einops

    def use(x):
        packed, shapes = einops.pack([x, x[:, 0]], "a * c")
        return [
            einops.rearrange(x, "a (b k) c -> k (c a) b", k=2),
            einops.reduce(x, "a b c -> c a", "max"),
            einops.repeat(x, "a b c -> a (n b) c", n=2),
            *einops.unpack(packed, shapes, "a * c"),
        ]

    x = rng.normal(size=(2, 4, 3))
    for found, expected in zip([*use(xt.asarray(x)), *xt.jit(use)(x)], use(x) * 2):
        assert isinstance(found, xt.Tensor)
        assert_bits(found, expected)


@pytest.mark.long
def test_scipy_and_scikit_learn():
    """In a process of its own, because SciPy reads its switch when it is imported."""
    script = """
        import numpy as np, sklearn, xtensor as xt
        from scipy import fft, special, stats
        from sklearn.decomposition import PCA
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
        from sklearn.linear_model import Ridge

        def use(x, target, labels):
            classifier = LinearDiscriminantAnalysis().fit(x, labels)
            return {
                "fft": fft.fft(x),
                "irfft": fft.irfft(fft.rfft(x, axis=0), axis=0),
                "logsumexp": special.logsumexp(x, axis=1),
                "zscore": stats.zscore(x),
                "pca": PCA(2, svd_solver="full").fit(x).transform(x),
                "ridge": Ridge(solver="svd").fit(x, target).predict(x),
                "classes": classifier.predict(x),
                "probabilities": classifier.predict_proba(x),
            }

        rng = np.random.default_rng(0)
        labels = np.arange(30) % 3
        arrays = rng.normal(size=(30, 4)) + labels[:, None], rng.normal(size=30), labels
        expected = use(*arrays)
        with sklearn.config_context(array_api_dispatch=True):
            for name, found in use(*map(xt.asarray, arrays)).items():
                assert isinstance(found, xt.Tensor), name
                np.testing.assert_allclose(found, expected[name], rtol=1e-9, atol=1e-12, err_msg=name, strict=True)
    """
    run_python(script, SCIPY_ARRAY_API="1")
