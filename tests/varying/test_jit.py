"""What a caller of `jit(f, varying=...)` sees: results, errors, warnings, and how often it traces and compiles."""

import dataclasses
import math
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_bits, assert_trees_close

import xtensor as xt
from xtensor import nn
from xtensor._transforms.varying import resizing

LENGTH = {"x": ("length",)}


class Counted:
    def __init__(self, function):
        self.function = function
        self.traces = iter(range(1000))

    def __call__(self, x, *rest):
        next(self.traces)
        return self.function(x, *rest)

    @property
    def count(self):
        return next(self.traces)


def ramp(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape) - 2


def centred(x):
    return x - x.mean(-1, keepdims=True)


def error_of(function, *args):
    with pytest.raises(Exception) as caught:
        xt.block_until_ready(function(*args))
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize(("buckets", "programs"), [(None, 7), ((40,), 1), ({"length": [10, 3]}, 5)])
def test_one_trace_and_one_program_for_each_bucket(buckets, programs, lowered):
    function = Counted(centred)
    jitted = xt.jit(function, varying=LENGTH, buckets=buckets)
    for length in [*range(1, 41), 32, 7]:
        for x in (ramp(length), xt.asarray(ramp(length))):
            assert_bits(jitted(x), centred(ramp(length)))
    assert (function.count, len(lowered)) == (programs, programs)


def test_an_empty_axis_has_a_program_of_its_own():
    jitted = xt.jit(lambda x: (x.sum(), x * 2), varying=LENGTH, buckets=(8,))
    assert_trees_close(jitted(ramp(0)), (np.float32(0), ramp(0)))
    assert_trees_close(jitted(ramp(3)), (ramp(3).sum(), ramp(3) * 2))


def test_names_apply_to_each_leaf_or_to_the_parts_of_an_argument():
    @dataclasses.dataclass
    class Pair:
        ids: object
        table: object

    xt.tree.register_dataclass(Pair)

    def function(batch, pair, scale=None, *, mask):
        return batch["x"].mean(1) + batch["y"] * batch["step"], pair.table[pair.ids].mean(), mask.sum(1)

    varying = {"batch": ("b", "n"), 1: {"ids": "n"}, "scale": "b", "mask": (None, "n")}
    jitted = xt.jit(function, varying=varying, buckets=(8,))
    for b, n in [(3, 5), (1, 6)]:
        args = {"x": ramp(b, n), "y": ramp(b), "step": 2.0}, Pair(np.arange(n), ramp(9))
        assert_trees_close(jitted(*args, mask=ramp(2, n)), xt.jit(function)(*args, mask=ramp(2, n)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"varying": ("n",)}, "is a dict from arguments"),
        ({"varying": {"z": "n"}}, "has no argument 'z'"),
        ({"varying": {2: "n"}}, "has no argument 2"),
        ({"varying": {"x": (0,)}}, "has a name that could be a variable's"),
        ({"varying": {"x": "{0}"}}, "has a name that could be a variable's"),
        ({"varying": {"x": "n"}, "static_argnums": 0}, "x is static"),
        ({"varying": {"x": "n"}, "buckets": {"m": (2,)}}, r"lists 'm'.*\['n'\]"),
        *[({"varying": {"x": "n"}, "buckets": bad}, "List the largest size") for bad in [(), (0,), (2.5,), 8, "16"]],
        ({"buckets": (2,)}, "needs axes that vary"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(xt.ArgumentError, match=message):
        xt.jit(lambda x, y: x, **options)


def test_arguments_that_do_not_fit_their_names():
    jitted = xt.jit(lambda x, y: x, varying={"x": ("b", "n"), "y": ("n",)})
    with pytest.raises(xt.ShapeError, match=r"'n' has length 3 in axis 1 of x, but 4 in axis 0 of y"):
        jitted(ramp(2, 3), ramp(4))
    with pytest.raises(xt.ShapeError, match="names 2 axes of x, which has only 1"):
        jitted(ramp(3), ramp(3))
    with pytest.raises(xt.ArgumentError, match=r"the part 'b' of x, whose parts are \['a'\]"):
        xt.jit(lambda x: x, varying={"x": {"b": "n"}})({"a": ramp(3)})


def in_a_reverse_scan(x, ids):
    return xt.scan(lambda total, i: (total + x[i], None), 0.0, ids, reverse=True)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: x[ids],
        lambda x, ids: x.at[ids].set(0),
        lambda x, ids: x[5],
        lambda x, ids: xt.dynamic_slice(x, (ids[1] - 2,), (3,)),
        lambda x, ids: nn.cross_entropy(x, ids[1]),
        lambda x, ids: 7 // (ids - 5),
        lambda x, ids: xt.sum(ids * 0 + 2**29),
        lambda x, ids: x[5:].max(),
        lambda x, ids: x.reshape(2, -1),
        lambda x, ids: x + xt.ones(3),
        lambda x, ids: x / (1 / (x.shape[0] - 5)),
        lambda x, ids: xt.int8(1) + x.shape[0] * 30,
        in_a_reverse_scan,
    ],
)
def test_errors_are_those_of_the_plain_call(function):
    args = ramp(5), np.int32([0, 5, 1, 2, 3])
    jitted = xt.jit(function, varying={0: "n", 1: "n"})
    assert error_of(jitted, *args) == error_of(xt.jit(function), *args)


def test_a_failed_check_names_each_call_s_own_length():
    jitted = xt.jit(lambda x, i: x[i], varying=LENGTH)
    for length in (5, 8, 8, 7):
        with pytest.raises(xt.IndexingError, match=f"Index 9 is out of range for an axis of length {length},"):
            jitted(xt.asarray(ramp(length)), xt.asarray(9)).item()


def test_a_pending_failure_passes_through_padding():
    spoiled = xt.jit(lambda x, i: x + x[i])(ramp(5), xt.asarray(9))
    with pytest.raises(xt.IndexingError):
        xt.jit(centred, varying=LENGTH)(spoiled).tolist()


def swallowing(x):
    try:
        return x / float(x.shape[0])
    except Exception:
        return x


@dataclasses.dataclass(frozen=True)
class Tagged:
    x: object
    tag: int = dataclasses.field(metadata={"static": True})


xt.tree.register_node(Tagged, lambda t: ([t.x], t.tag), lambda tag, children: Tagged(children[0], tag))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / len(x),
        lambda x: x * math.sqrt(x.shape[0]),
        lambda x: x * np.sqrt(x.shape[0]).item(),
        lambda x: x * x.shape[0] ** -0.5,
        lambda x: abs(x) ** (1 / x.shape[0]),
        lambda x: sum(x[i] for i in range(x.shape[0])),
        lambda x: x * (x.shape[0] in {5, 7}),
        lambda x: x * {5: 2.0}.get(x.shape[0], 3.0),
        lambda x: {f"{x.shape[0]}": x},
        lambda x: x * int(x.shape[0] / 2),
        lambda x: xt.fft.fft(x),
        lambda x: xt.pure_callback(np.cumsum, x, x),
    ],
)
def test_what_has_no_rule_is_right_and_warns_once_with_its_line(function):
    jitted = xt.jit(function, varying=LENGTH)
    with pytest.warns(xt.RecompileWarning) as caught:
        found = [jitted(ramp(length)) for length in (5, 6, 3)]
    assert_trees_close(found, [xt.jit(function)(ramp(length)) for length in (5, 6, 3)], 0)
    (warning,) = caught
    assert f"{__file__}:{function.__code__.co_firstlineno}:" in str(warning.message)


@pytest.mark.parametrize("function", [swallowing, lambda x: Tagged(x, x.shape[0])])
def test_a_length_cannot_slip_past(function):
    jitted = xt.jit(function, varying=LENGTH)
    with pytest.warns(xt.RecompileWarning):
        assert_trees_close([jitted(ramp(n)) for n in (5, 6)], [xt.jit(function)(ramp(n)) for n in (5, 6)], 0)


def test_a_length_that_was_stored_away_raises():
    kept = []
    xt.jit(lambda x: kept.append(x.shape[0]) or x, varying=LENGTH)(ramp(5))
    for use in (int, xt.zeros, lambda n: n + 1, lambda n: xt.ones(2) * n):
        with pytest.raises(xt.ConcretizationError, match="no single value"):
            use(kept[0])


def test_python_s_if_divides_a_bucket():
    function = Counted(lambda x: x.sum() if x.shape[0] > 5 else x.max() if isinstance(x.shape[0], int) else None)
    jitted = xt.jit(function, varying=LENGTH, buckets=(16,))
    assert [jitted(ramp(n)).item() for n in range(1, 17)] == [function.function(ramp(n)) for n in range(1, 17)]
    assert function.count == 2
    squeezed = xt.jit(xt.squeeze, varying={0: ("b", "n")}, buckets=(4,))
    assert [squeezed(ramp(*shape)).shape for shape in [(2, 3), (1, 3), (2, 1)]] == [(2, 3), (3,), (2,)]


def test_a_loop_in_python_over_a_length_warns():
    def total(x):
        n = 0
        while n < x.shape[0]:
            n += 1
        return x.sum() * n

    jitted = xt.jit(total, varying=LENGTH, buckets=(16,))
    with pytest.warns(xt.RecompileWarning, match="(?s)more than 8 parts.*while n < x.shape"):
        assert [jitted(ramp(n)).item() for n in range(1, 12)] == [total(ramp(n)) for n in range(1, 12)]


def loss(x, w):
    return nn.softmax(x * w).var() + (x[-1] * w).sum()


TRANSFORMS = {
    "grad": lambda f: xt.grad(f, (0, 1)),
    "jvp": lambda f: lambda x, w: xt.jvp(f, (x, w), (x, w)),
    "vmap": lambda f: lambda x, w: xt.vmap(f, (0, None))(np.stack([x, x * 2]), w),
    "vmap of grad": lambda f: lambda x, w: xt.vmap(xt.grad(f), (0, None))(np.stack([x, x * 2]), w),
    "grad of grad": lambda f: xt.grad(xt.grad(f, 1), 1),
    "hessian": lambda f: xt.hessian(f),
    "checkpoint": lambda f: xt.grad(xt.checkpoint(f)),
    "scan": lambda f: lambda x, w: xt.scan(lambda w, row: (w + f(row, w), w), w, np.stack([x, x])),
    "jit": lambda f: xt.jit(xt.grad(f)),
    "closure": lambda f: lambda x, w: xt.grad(lambda w: xt.jit(lambda x: f(x, w), varying=LENGTH)(x))(w),
    "pullback under jit": lambda f: lambda x, w: xt.jit(xt.vjp(f, x, w)[1])(np.float32(1)),
}


@pytest.mark.parametrize("reproducible", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_transforms(name, reproducible):
    varying, plain = (TRANSFORMS[name](xt.jit(loss, varying=axes)) for axes in (LENGTH, None))
    with xt.config.override(reproducible=reproducible):
        args = ramp(6) / 4, np.float32(0.7)
        assert_trees_close(varying(*args), plain(*args), 0 if reproducible else 1e-5)


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap"])
def test_an_outer_transform_traces_and_compiles_once_for_a_bucket(name, lowered):
    function = Counted(loss)
    transformed = TRANSFORMS[name](xt.jit(function, varying=LENGTH))
    transformed(ramp(5), np.float32(0.7))
    lowered.clear()
    for length in (6, 7, 8):
        transformed(ramp(length), np.float32(0.7))
    assert (function.count, lowered) == (1, [])


def test_a_custom_gradient_that_needs_the_number():
    def scaled(x):
        length = x.shape[0]
        rule = xt.custom_vjp(lambda y: y.sum())
        rule.defvjp(lambda y: (y.sum(), None), lambda _, t: (xt.full(length, t * math.sqrt(length)),))
        return rule(x)

    with pytest.warns(xt.RecompileWarning):
        assert_trees_close(xt.grad(xt.jit(scaled, varying=LENGTH))(ramp(5)), np.full(5, math.sqrt(5)))


@pytest.mark.parametrize("debug_nans", [False, True])
def test_donation(debug_nans):
    step = xt.jit(lambda w, x: (w + x.mean(), x * 2), donate_argnums=(0, 1), varying=LENGTH)
    w = xt.zeros(3)
    with xt.config.override(debug_nans=debug_nans):
        for length in (5, 8, 8, 7):
            before, x = w, xt.asarray(ramp(length))
            w, doubled = step(w, x)
            assert_bits(doubled, ramp(length) * 2)
            for gone in (before, x):
                with pytest.raises(xt.DonatedTensorError):
                    gone.tolist()
    assert w.tolist() == [4.0] * 3


def test_debug_nans_sees_no_padding():
    def function(x):
        return xt.log(x / x.sum() * x.sum())

    jitted = xt.jit(function, varying=LENGTH)
    with xt.config.override(debug_nans=True, debug_infs=True):
        assert_trees_close(jitted(ramp(5) + 3), np.log(ramp(5) + 3))
    with xt.config.override(debug_nans=True):
        x = ramp(6) + 0.5
        assert error_of(jitted, x) == error_of(xt.jit(function), x)
        assert "2 of 6 elements" in error_of(xt.grad(lambda x: jitted(x).sum()), x)[1]


def test_compare_sees_no_padding():
    jitted = xt.jit(lambda x: xt.log(x) / x.sum(), varying=LENGTH)
    assert xt.compare(jitted, ramp(5) + 3, on=("cpu", "reference")).ok


def test_prints_show_the_true_elements(capsys):
    def function(x):
        xt.debug.print("{} of {}", x, x.shape[0])
        return x

    jitted = xt.jit(function, varying=LENGTH)
    xt.block_until_ready([jitted(ramp(3)), jitted(ramp(4))])
    assert capsys.readouterr().out == "[-2. -1.  0.] of 3\n[-2. -1.  0.  1.] of 4\n"


def test_a_change_to_what_it_reads_traces_again():
    settings = {"scale": 2.0}
    jitted = xt.jit(lambda x: x.mean() * settings["scale"], varying=LENGTH)
    full = xt.asarray(ramp(8))
    assert [jitted(x).item() for x in (ramp(7), full, full)] == [2, 3, 3]
    settings["scale"] = 4.0
    assert [jitted(x).item() for x in (full, ramp(7))] == [6, 4]


def test_threads_share_one_trace():
    function = Counted(centred)
    jitted = xt.jit(function, varying=LENGTH, buckets=(64,))
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda n: jitted(ramp(n)), range(1, 65)))
    assert_trees_close(found, [centred(ramp(n)) for n in range(1, 65)])
    assert function.count == 1


@pytest.mark.parametrize("on_host", [True, False], ids=["as on the CPU", "as on a GPU"])
@pytest.mark.parametrize("devices", [1, 2, 3])
def test_on_meshes(devices, on_host, monkeypatch):
    monkeypatch.setattr(resizing, "copies_on_host", lambda placement: on_host)
    mesh = xt.Mesh({"data": devices}, xt.devices()[:devices]) if xt.config.device.kind == "cpu" else None
    w = xt.asarray(ramp(3))

    def step(x):
        return xt.grad(lambda w: nn.softmax(x * w / 9, axis=1).max(1).mean())(w), centred(x), x[1:]

    jitted = xt.jit(step, varying={"x": ("batch", "length")})
    x = ramp(6, 5, 3)
    found = jitted(xt.shard(x, mesh, "data") if mesh else xt.asarray(x))
    assert_trees_close(found, xt.jit(step)(x), 1e-5)
    if devices == 2 and mesh:
        assert found[1].sharding == xt.Sharding(mesh, "data")


def test_the_warning_of_recompiling_shows_what_to_write():
    def score(weights, batch):
        return batch["ids"].sum() + batch["pixels"].sum() + weights.sum()

    def call(jitted, n):
        return jitted(ramp(3), {"ids": ramp(n // 4 + 1, n), "pixels": ramp(n // 4 + 1, 2)})

    jitted = xt.jit(score)
    with pytest.warns(xt.RecompileWarning, match=r"axis 1 of the argument batch\['ids'\] changed") as caught:
        for n in range(1, 10):
            call(jitted, n)
    option = eval(re.search(r"varying=(.*) to xt.jit", str(caught[0].message))[1])
    assert option == {"batch": {"ids": ("n1", "n2"), "pixels": ("n1",)}}
    with warnings.catch_warnings(action="error"):
        varying = xt.jit(score, varying=option, buckets=(16,))
        assert [call(varying, n).item() for n in range(1, 10)] == [call(jitted, n).item() for n in range(1, 10)]


def test_an_inner_jit_does_not_warn_of_the_buckets():
    inner = xt.jit(centred)
    outer = xt.jit(lambda x: inner(x), varying=LENGTH, buckets=range(2, 24, 2))
    for length in range(2, 24, 2):
        assert_bits(outer(ramp(length)), centred(ramp(length)))
