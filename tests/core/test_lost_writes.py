"""A write takes effect or raises, and no program outlives what it was traced from."""

import collections
import copy
import dataclasses
import inspect
import pickle
import types
from pathlib import Path

import numpy as np
import pytest

import xtensor as xt
from xtensor import nn, optim

KEY = xt.random.key(0)


class Net(nn.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


class Options:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def reset(self):
        self.k = 0


@pytest.mark.parametrize("kind", [dict, lambda items: collections.defaultdict(list, items)])
def test_a_dict_keeps_its_order(kind, tmp_path):
    def apply(model, x):
        for w in model.layers.values():
            x = x * w + 1
        return x

    stem, head = xt.float32(2).copy(), xt.float32(5).copy()
    model, swapped = (Net(layers=kind(x)) for x in ({"stem": stem, "head": head}, {"head": head, "stem": stem}))
    xt.save(tmp_path / "m", model)
    jitted, optimizer = xt.jit(apply), optim.sgd(0.0)
    updated = optim.apply_updates(model, optimizer.update(swapped, optimizer.init(model))[0])
    for same in (model, xt.load(tmp_path / "m", model), xt.jit(lambda m: m)(model), copy.deepcopy(model), updated):
        assert apply(same, 1.0) == jitted(same, 1.0) == xt.value_and_grad(apply)(same, 1.0)[0] == 16
    assert jitted(swapped, 1.0) == 13
    assert list(xt.tree.map(xt.subtract, model, swapped).layers.items()) == [("stem", 0), ("head", 0)]


def test_a_module_keeps_the_order_of_its_attributes():
    assert list(vars(xt.jit(lambda m: m)(Net(z=xt.ones(1), rate=2, a=xt.ones(1))))) == ["z", "rate", "a"]


def test_a_write_into_a_copy_that_nothing_holds_raises(mode):
    def into_rows(x):
        for row in x:
            row[0] = 5

    def chained(x):
        x[0][1] += 5

    def transposed(x):
        x.T[0] = 5

    for write in (into_rows, chained, transposed):
        with pytest.raises(xt.errors.ArgumentError, match=r"x\[i, j\] = v"):
            mode(write)(xt.zeros((2, 2)))
    held = [xt.zeros((2, 2))[0]]
    held[0][1] = 5
    assert held[0].tolist() == [0, 5]


def test_a_result_is_never_its_argument_s_handle():
    x = xt.ones((1, 1))
    functions = [f for name in xt.__all__ if inspect.isfunction(f := getattr(xt, name))]
    functions += [nn.inference(nn.Dropout(0.5)), nn.Sequential(), lambda x: xt.reshape(x, (1, 1)), lambda x: x[...]]
    functions += [lambda x: xt.roll(x, 0), lambda x: xt.pad(x, 0), lambda x: xt.diff(x, 0), lambda x: xt.concat([x])]
    functions += [lambda x: xt.broadcast_to(x, (1, 1)), lambda x: xt.tile(x, 1), lambda x: xt.transpose(x, (0, 1))]
    functions += [lambda x: xt.moveaxis(x, 0, 0), lambda x: xt.squeeze(x, ()), lambda x: xt.einsum("ij", x)]
    functions += [lambda x: xt.flip(x, ()), lambda x: xt.split(x, 1)[0], lambda x: x.at[...].set(x), lambda x: x**1]
    same = []
    for n, function in enumerate(functions):
        try:
            same += [(n, getattr(function, "__name__", ""))] * (function(x) is x)
        except (TypeError, ValueError):
            continue
    assert [name for _, name in same] == ["block_until_ready"], same


def test_numpy_s_operators():
    array = alias = np.zeros(2, np.float32)
    array += xt.ones(2)
    array *= 3 * xt.ones(2)
    assert array is alias and alias.tolist() == [3, 3]
    results = [array + xt.ones(2), np.float32(2) * xt.ones(2), array > xt.ones(2), array @ xt.ones(2)]
    assert [type(y) for y in results] == [xt.Tensor] * 4 and type(np.sin(xt.ones(2))) is np.ndarray
    with pytest.raises(xt.errors.ArgumentError, match="cannot write"):
        np.add.at(xt.ones(2), 0, 1)


def test_an_operator_gives_way():
    class Point(collections.namedtuple("Point", "x")):
        def __rmul__(self, other):
            return "scaled"

    class Unknown:
        def __radd__(self, other):
            return "added"

        __rmatmul__ = __rpow__ = __gt__ = __radd__

    x = xt.ones(2)
    assert x * Point(1) == "scaled" and {x + Unknown(), x @ Unknown(), x ** Unknown(), x < Unknown()} == {"added"}


def test_round_when_traced():
    found = xt.jit(lambda x: (round(x), round(x, 1), round(x * 100, -1)))(2.56)
    assert [y.item() for y in found] == [3, np.float32(2.6), 260] and found[0].dtype is xt.int32


def test_a_change_to_what_jit_captured_is_seen():
    w, array, layers = xt.zeros(1), np.zeros(1, np.float32), {"a": xt.zeros(1)}
    model, options, rate = Net(w=xt.zeros(1), shift=0), Options(k=0), 0
    inner = xt.jit(lambda: model.w + model.shift)
    f = xt.jit(lambda x: x + w + array + sum(layers.values()) + inner() + options.k + rate)
    assert f(0.0) == f(0.0) == 0
    w[0] = 1
    assert f(0.0) == 1
    array[0] = 1
    assert f(0.0) == 2
    layers["b"] = xt.ones(1)
    assert f(0.0) == 3
    model.w = xt.ones(1)
    assert f(0.0) == 4
    model.shift = 1
    assert f(0.0) == 5
    options.k = 1
    assert f(0.0) == 6
    rate = 1
    assert f(0.0) == 7
    w = w + 1
    with pytest.warns(xt.errors.RecompileWarning, match="captured"):
        assert f(0.0) == 8


def test_slots_pytrees_classes_and_python_modules_are_watched():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        k: int = 0

    class Defaults:
        of_class = of_instance = 0

        @staticmethod
        def extra():
            return settings.extra

    @dataclasses.dataclass
    class Pair:
        first: int = 0

    xt.tree.register_dataclass(Pair)
    slotted, defaults, pair, settings = Slotted(), Defaults(), Pair(), types.ModuleType("settings")
    exec("rate = extra = hidden = 0\ndef read(): return hidden", vars(settings))

    @xt.jit
    def f(x):
        x += slotted.k + Defaults.of_class + defaults.of_instance + Defaults.extra() + sum(xt.tree.leaves(pair))
        return x + settings.rate + settings.read()

    changes = [(slotted, "k"), (Defaults, "of_class"), (defaults, "of_instance"), (pair, "first")]
    assert f(0.0) == 0
    for count, (owner, name) in enumerate(changes + [(settings, name) for name in ("rate", "extra", "hidden")], 1):
        setattr(owner, name, 1)
        assert f(0.0) == count, name


def test_a_global_is_watched_and_a_count_of_traces_is_not():
    scope = {"xt": xt, "w": xt.ones(()), "traces": 0, "__name__": "script"}
    exec("@xt.jit\ndef f(x):\n    global traces\n    traces += 1\n    return x * w", scope)
    assert [scope["f"](x).item() for x in (1.0, 2, 3.0, 4)] == [1, 2, 3, 4] and scope["traces"] == 2
    scope["w"] = xt.zeros(())
    assert scope["f"](1.0) == 0


def test_a_list_is_watched_unless_the_function_or_its_callback_writes_it():
    rates, log, calls = [0.5], [], {"n": 0}

    def host(x):
        calls["n"] += 1
        return x

    first, second = (xt.jit(lambda x: log.append(x.shape) or x * rates[0]) for _ in range(2))
    third = xt.jit(lambda x: log.append(x.shape) or xt.pure_callback(host, x, x))
    assert [f(2.0).item() for f in (first, second, third) * 3] == [1, 1, 2] * 3 and (len(log), calls["n"]) == (3, 3)
    rates[0] = 2
    assert first(2.0) == 4


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: object


@pytest.mark.parametrize("wrap", [lambda k: (k,), lambda k: [k], lambda k: Frozen([k][0]), lambda k: frozenset([k])])
def test_static_values_that_python_calls_equal_trace_apart(wrap):
    def f(model):
        (k,) = [model.s.k] if isinstance(model.s, Frozen) else model.s
        return xt.asarray(k)

    jitted = xt.jit(f)
    assert [repr(jitted(Net(s=wrap(k))).item()) for k in (2, 2.0, 0.0, -0.0)] == ["2", "2.0", "0.0", "-0.0"]


def test_a_plain_object_that_changes_traces_again():
    model = Net(config=Options(k=2, sizes=[1]))
    through_module = xt.jit(lambda m: m.config.k * len(m.config.sizes))
    as_static = xt.jit(lambda config: config.k * len(config.sizes), static_argnums=0)
    assert through_module(model) == as_static(model.config) == 2
    model.config.k = 3
    model.config.sizes.append(1)
    assert through_module(model) == as_static(model.config) == 6


@pytest.mark.parametrize("hide", [lambda w: lambda x: x * w, lambda w: Options(w=[w]), lambda w: xt.jit(lambda: w)])
def test_a_tensor_that_a_module_would_not_train_raises(hide):
    w = xt.ones(2)
    with pytest.raises(xt.errors.ArgumentError, match="neither trained nor saved"):
        xt.tree.leaves(Net(w=w, f=hide(w)))
    assert xt.tree.leaves(Net(f=nn.gelu, g=xt.jit(xt.tanh), h=types.MethodType(Options.reset, Options()))) == []


def trained_batch_norm():
    model, optimizer = nn.Sequential(nn.Linear(2, 2, bias=False, key=KEY), nn.BatchNorm(2), nn.relu), optim.adam(0.1)
    grads = xt.tree.map(xt.ones_like, model)
    return model, grads, optimizer.update(grads, optimizer.init(model), model)[1]


@pytest.mark.parametrize(
    "restore",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda _: pickle.loads(Path(__file__).with_name("adam_version1.pickle").read_bytes()),
    ],
)
def test_a_copied_optimizer_state_goes_on(restore):
    model, grads, state = trained_batch_norm()
    stored_model, stored_state = restore((model, state))
    expected = optim.adam(0.1).update(grads, state, model)[1]
    xt.testing.assert_close(optim.adam(0.1).update(grads, stored_state, stored_model)[1], expected)


@pytest.mark.torch
def test_prefetch_copies_a_reused_torch_tensor():
    import torch

    reused = torch.zeros(16)
    assert [x[0].item() for x in list(xt.prefetch(reused.fill_(n) for n in range(4)))] == [0, 1, 2, 3]
