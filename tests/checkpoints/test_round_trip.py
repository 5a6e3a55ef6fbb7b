import collections
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import ALL_DTYPES, assert_bits, edge_values

import xtensor as xt

VERSION_1 = Path(__file__).with_name("version1.safetensors")
Pair = collections.namedtuple("Pair", "left right")


@xt.tree.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    name: str = dataclasses.field(default="dense", metadata={"static": True})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_same_tree(actual, expected):
    assert xt.tree.structure(actual) == xt.tree.structure(expected)
    for got, wanted in zip(xt.tree.leaves(actual), xt.tree.leaves(expected)):
        assert type(got) is type(wanted)
        if isinstance(wanted, xt.Tensor | np.ndarray):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            assert getattr(got, "weak_type", False) == getattr(wanted, "weak_type", False)
            assert np.asarray(got).tobytes() == np.asarray(wanted).tobytes()
        else:
            assert repr(got) == repr(wanted)


def mixed_state():
    """What version1.safetensors holds."""
    return {
        "layers": [
            Layer(xt.asarray(np.array([[1.5, -2]], xt.bfloat16))),
            Pair(xt.asarray(np.complex128(1 - 2j)), None),
        ],
        "key": xt.asarray(np.uint32([0, 42])),
        "weak": xt.asarray(2.5),
        "tangent": xt.zeros((2, 3), xt.float0),
        "python": (True, -7, 2**100, 0.1, -0.0, float("nan"), complex(-0.0, float("inf")), 'naïve "text"\n'),
        "numpy": [np.arange(3, dtype=np.int16), np.float64(0.1)],
        "a.b": 1,
        "a": {"b": 2},
    }


def test_every_kind_of_leaf(path):
    xt.save(path, mixed_state())
    assert_same_tree(xt.load(path, like=mixed_state()), mixed_state())


def test_version_1_still_opens():
    assert_same_tree(xt.load(VERSION_1, like=mixed_state()), mixed_state())
    assert xt.load_metadata(VERSION_1) == {"step": 3}


def test_every_dtype_bit_for_bit(path):
    arrays = [shaped for dtype in ALL_DTYPES for x in [edge_values(dtype)] for shaped in (x, x[:0], x[1:2].reshape(()))]
    arrays.append(np.uint32([0xFFC12345]).view(np.float32))  # a NaN with a payload
    state = [xt.asarray(x) for x in arrays]
    xt.save(path, state)
    assert_same_tree(xt.load(path, like=state), state)
    assert_same_tree(xt.load(path, like=xt.eval_shape(lambda: state)), state)


def test_numpy_layouts(path):
    grid = np.arange(12.0).reshape(3, 4)
    state = [grid.T, grid[::-1, ::2], grid.astype(">f4"), (grid * 1j).T, np.broadcast_to(grid[0], (2, 4))]
    xt.save(path, state)
    for got, wanted in zip(xt.load(path, like=state), state):
        np.testing.assert_array_equal(got, wanted)


def test_names_are_dotted_and_other_readers_see_them(path):
    xt.save(path, {"layers": [Layer(np.ones(2)), Pair(np.zeros(1), 3)]})
    assert list(xt.load(path)) == ["layers.0.weight", "layers.1.left", "layers.1.right"]
    assert_bits(load_file(path)["layers.0.weight"], np.ones(2))
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["xtensor"])["version"] == 1


@pytest.mark.parametrize(
    "state",
    [
        {"a.b": np.ones(1), "a": {"b": np.ones(2)}},
        collections.OrderedDict([(1, np.ones(1)), ("1", np.ones(2))]),
        {"__metadata__": np.ones(1), "": np.ones(2), '"\\\n\u00e9': np.ones(3)},
        np.ones(2),
        {},
    ],
)
def test_no_two_leaves_share_a_name(path, state):
    xt.save(path, state)
    assert len(xt.load(path)) == len(xt.tree.leaves(state))
    assert_same_tree(xt.load(path, like=state), state)


def test_a_clash_that_no_spelling_resolves_is_refused(path):
    with pytest.raises(xt.ArgumentError, match="Two leaves"):
        xt.save(path, {"a.b": 1, "a": {"b": 2}, "['a.b']": 3})


def test_a_number_and_a_scalar_tensor_stand_for_each_other(path):
    start = {"step": 0, "total": 0}
    later = xt.jit(lambda state: {"step": state["step"] + 1, "total": state["total"] + 0.5})(start)
    for saved, like in ((later, start), (start, later)):
        xt.save(path, saved)
        assert_same_tree(xt.load(path, like=like), saved)


def test_metadata(path):
    xt.save(path, [], {"loss": xt.asarray(0.5), "history": (np.int8(1), float("inf")), "note": {"é": None}})
    assert xt.load_metadata(path) == {"loss": 0.5, "history": [1, float("inf")], "note": {"é": None}}


def test_a_file_from_elsewhere(path):
    weight = np.array([[1.5, -3e38]], xt.bfloat16)
    save_file({"h.0.weight": weight, "mask": np.array([True, False])}, path, {"format": "pt"})
    assert_bits(xt.load(str(path))["h.0.weight"], weight)
    assert xt.load_metadata(path) == {"format": "pt"}
    like = {"h": [Layer(xt.ShapeDtypeStruct((1, 2), xt.bfloat16))], "mask": np.zeros(2, bool)}
    assert_bits(xt.load(path, like=like)["h"][0].weight, weight)


def test_without_x64_values_narrow_or_raise(path):
    xt.save(path, {"x": np.array([0.5])})
    with xt.config.override(x64=False):
        assert_bits(xt.load(path)["x"], np.float32([0.5]))
        xt.save(path, {"count": np.array([2**40])})
        with pytest.raises(OverflowError, match="count"):
            xt.load(path)


def test_transformers_finds_the_format_key(tmp_path):
    xt.save(tmp_path / "model.safetensors", {"w": xt.ones(2)})
    assert safe_open(tmp_path / "model.safetensors", "np").metadata()["format"] == "pt"
