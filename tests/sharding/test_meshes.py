import itertools
import pickle

import numpy as np
import pytest
from support import ALL_DTYPES, assert_bits, assert_derivatives, edge_values

import xtensor as xt
from xtensor._pjrt import download, shards
from xtensor._pjrt.mesh import sharding_from_xla
from xtensor.errors import ArgumentError, DeviceError, DonatedTensorError, ShapeError

A = np.arange(32, dtype=np.float32).reshape(8, 4)
BOTH = ("data", "model")


def parts(x):
    return [download(part) for part in shards._shards(x._value.array)]


def test_a_mesh_is_its_axes_and_devices():
    mesh = xt.Mesh({"data": -1, "model": 2}, xt.devices("cpu")[:4])
    assert (mesh.shape, mesh.size, mesh.devices) == ({"data": 2, "model": 2}, 4, tuple(xt.devices("cpu")[:4]))
    assert mesh is xt.Mesh({"data": 2, "model": 2}, ["cpu:0", "cpu:1", "cpu:2", "cpu:3"])
    assert pickle.loads(pickle.dumps(xt.Sharding(mesh, "model"))) is xt.Sharding(mesh, ["model"], None)
    assert xt.Mesh({"data": 1}).devices == (xt.devices()[0],)
    assert xt.Sharding(mesh, None, BOTH).shard_shape((3, 8, 5)) == (3, 2, 5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (({"data": 2**40},), DeviceError, "takes 1099511627776 devices"),
        (({"data": 3}, ["cpu:0", "cpu:1"]), DeviceError, "takes 3 devices, but there are 2"),
        (({"data": -1, "model": 2}, ["cpu:0", "cpu:1", "cpu:2"]), DeviceError, "3 devices do not fill"),
        (({"data": 2}, ["cpu:0", "cpu:0"]), DeviceError, "distinct"),
        (({"data": 1}, []), DeviceError, "distinct"),
        (({"data": 1}, "cpu"), ArgumentError, "must be a list"),
        (({"data": 0},), ArgumentError, "positive"),
        (({"data": -1, "model": -1},), ArgumentError, "one may be -1"),
        (({"data": 1.5},), ArgumentError, "names and sizes"),
        (({},), ArgumentError, "names and sizes"),
        ((("data", 2),), ArgumentError, "names and sizes"),
        (({'a"=1]>': 1},), ArgumentError, "cannot name an axis"),
    ],
)
def test_bad_meshes(arguments, error, message):
    with pytest.raises(error, match=message):
        xt.Mesh(*arguments)


def test_bad_shardings(grid, mode):
    def shard(x, *axes):
        return mode(lambda x: xt.shard(x, grid, *axes))(x)

    with pytest.raises(ShapeError, match=r"\['w'\] of shape \(8, 3\).*dimension 1 has length 3.*2 devices.*'model'"):
        shard({"w": A[:, :3]}, "data", "model")
    with pytest.raises(ShapeError, match="too few dimensions"):
        shard(A[0], "data", "model")
    with pytest.raises(ArgumentError, match="no axis 'batch'"):
        shard(A, "batch")
    with pytest.raises(ArgumentError, match="named twice"):
        shard(A, "data", "data")
    with pytest.raises(ShapeError, match="Pad it to 8"):
        mode(lambda: xt.zeros(6, device=xt.Sharding(grid, BOTH)))()


def test_places_do_not_mix(grid, line, mode):
    x = xt.shard(A, grid, "data")
    for other in (xt.shard(A, line, "data"), xt.asarray(A, device="cpu")):
        with pytest.raises(DeviceError, match=r"different places, Mesh\(\{'data': 2, 'model': 2\}.*xt.shard"):
            mode(xt.add)(x, other)
    with pytest.raises(DeviceError, match="different places"):
        xt.jit(lambda x: xt.shard(x, line))(x)


def test_an_abstract_mesh_runs_nothing(mode):
    mesh = xt.Mesh({"data": 8}, abstract=True)
    with pytest.raises(DeviceError, match="holds no data"):
        mode(lambda x: xt.shard(x, mesh, "data"))(A)


def test_each_device_holds_its_part(grid):
    expected = {
        (): [A] * 4,
        ("data",): [A[:4], A[:4], A[4:], A[4:]],
        (None, "model"): [A[:, :2], A[:, 2:]] * 2,
        ("model", "data"): [A[:4, :2], A[4:, :2], A[:4, 2:], A[4:, 2:]],
        (("model", "data"),): [A[:2], A[4:6], A[2:4], A[6:]],
    }
    moved = xt.asarray(A)
    for axes, wanted in expected.items():
        moved = xt.shard(moved, grid, *axes)
        for x in (xt.shard(A, grid, *axes), moved, xt.jit(lambda x: xt.shard(x, grid, *axes))(A)):
            assert (x.device, x.sharding.axes) == (grid, axes)
            np.testing.assert_array_equal(parts(x), wanted)
            assert_bits(x, A)


def test_every_sharding_is_read_back_from_xla(four_devices):
    for shape in ({"a": 2, "b": 2}, {"a": 1, "b": 4}, {"a": 2, "c": 1, "b": 2}):
        mesh = xt.Mesh(shape, four_devices)
        for names, places in itertools.product(["ab", "ba"], itertools.product(range(4), repeat=2)):
            sharding = xt.Sharding(mesh, *[[a for a, place in zip(names, places) if place == n] for n in range(3)])
            assert sharding_from_xla(mesh, sharding._hlo(3).to_proto()) is sharding


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_moving_keeps_every_bit(dtype, grid, line):
    values = np.resize(edge_values(dtype), (12, 4))
    x = xt.shard(xt.shard(values, grid, None, BOTH), grid, "model")
    assert_bits(xt.shard(x, line, "data").to_device("cpu:1"), values)


def test_the_order_of_devices_is_the_meshs(four_devices):
    mesh = xt.Mesh({"data": 2}, [four_devices[3], four_devices[1]])
    x = xt.shard(A, mesh, "data")
    assert_bits(xt.flip(x, axis=0) + x, A[::-1] + A)


def test_a_mesh_of_one_device():
    mesh = xt.Mesh({"data": 1})
    y = xt.jit(lambda x: xt.shard(x * 2, mesh, "data"))(xt.shard(A, mesh, "data"))
    assert y.sharding is xt.Sharding(mesh)
    assert_bits(y, A * 2)


def test_ops_follow_their_operands(grid, mode):
    x, captured = xt.shard(A, grid, "data", "model"), xt.shard(A, grid, "data", "model")
    loose = xt.asarray(A)
    found = mode(lambda x, y: (x * 2 + captured, y + x - A[0], x.T, x.sum(axis=0), x @ loose.T))(x, loose)
    for y, wanted in zip(found, (3 * A, 2 * A - A[0], A.T, A.sum(axis=0), A @ A.T), strict=True):
        assert_bits(y, wanted)
    assert [y.sharding.axes for y in found[:4]] == [BOTH, BOTH, ("model", "data"), ("model",)]
    assert loose.sharding is loose.device is xt.devices()[0]


def test_any_device_argument_takes_a_sharding(grid):
    x = xt.shard(A, grid, "model")
    made = [xt.zeros_like(x), xt.ones((2, 3), device=x.sharding), xt.arange(4, device=x.sharding)]
    made += [xt.asarray(A, device=x.sharding), *xt.device_put([A, xt.asarray(A)], x.sharding)]
    assert {y.sharding for y in made} == {x.sharding}
    assert xt.ones(3, device=x.device).sharding is xt.Sharding(grid)
    placed = xt.device_put({"a": A, "b": 1.5}, {"a": x.sharding, "b": "cpu:1"})
    assert (placed["a"].sharding, str(placed["b"].sharding)) == (x.sharding, "cpu:1")
    alone = xt.jit(lambda x: xt.shard(x + 1, grid, "data"), device="cpu:1")(x)
    assert str(alone.device) == "cpu:1"
    assert_bits(alone, A + 1)
    assert_bits(xt.jit(xt.add, device=grid)(x, alone), 2 * A + 1)


def test_scalars_are_replicated(grid):
    state = xt.shard({"count": np.int32(3), "rate": 0.5, "w": A}, grid, "data")
    assert xt.tree.map(lambda x: x.sharding.axes, state) == {"count": (), "rate": (), "w": ("data",)}
    assert (state["count"].item(), state["rate"].weak_type) == (3, True)


def test_printing(line):
    assert repr(xt.shard(A[0], line, "data")) == (
        "Tensor([0., 1., 2., 3.], dtype=float32, mesh={'data': 4}, axes=('data',))"
    )
    large = np.arange(4000)
    assert str(xt.shard(large, line, "data")) == str(large)


def test_derivatives_of_a_constraint(grid):
    assert_derivatives(lambda x: xt.sin(xt.shard(x * x, grid, "data", "model")), [np.linspace(0, 1, 8).reshape(4, 2)])


def test_a_gradient_is_placed_like_its_argument(grid, mode):
    gradient = mode(xt.grad(lambda x: xt.sum(xt.shard(x, grid, "data") ** 2)))
    for x in (xt.shard(A, grid, "data"), A):
        assert gradient(x).sharding.axes == ("data",)
        assert_bits(gradient(x), 2 * A)
    assert str(xt.grad(lambda x: xt.sum(xt.shard(x, grid, "data")))(xt.asarray(A, device="cpu:1")).device) == "cpu:1"


def test_a_constraint_under_vmap_leaves_the_batch_alone(grid):
    mapped = xt.vmap(lambda row: xt.shard(row + 1, grid, "model"))
    assert mapped(A).sharding.axes == (None, "model")
    y = xt.jit(mapped)(xt.shard(A, grid, "data"))
    assert y.sharding.axes == BOTH
    assert_bits(y, A + 1)


def test_a_constraint_in_a_loop(line):
    def run(x):
        return xt.scan(lambda total, row: (xt.shard(total + row, line, "data"), total), xt.zeros(4), x)

    total, partial = xt.jit(run)(A)
    assert total.sharding.axes == ("data",)
    assert_bits(partial, np.cumsum(A, axis=0) - A)
    assert_bits(xt.jit(xt.grad(lambda x: run(x)[0].sum()))(A), np.ones_like(A))


def test_an_update_keeps_its_arguments_sharding(line):
    def update(w, m):
        m = 0.5 * m + 1
        return m, w - 0.5 * m

    def looped(w, m):
        return xt.fori_loop(0, 2, lambda _, state: update(*state[::-1]), (m, w))

    def guarded(w, m):
        return xt.cond(w[0, 0] == 0, update, lambda w, m: (m, w), w, m)

    for function, donated in itertools.product((update, looped, guarded), ((), (0, 1))):
        m, w = xt.jit(function, donate_argnums=donated)(xt.shard(A, line), xt.shard(A, line, "data"))
        assert (m.sharding.axes, w.sharding.axes) == (("data",), ())


def test_donation(line):
    x = xt.shard(A, line, "data")
    assert_bits(x, A)  # reading must not stop its memory from being reused
    raw = x._value.array
    y = xt.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert raw.is_deleted()
    with pytest.raises(DonatedTensorError):
        x + 1
    assert_bits(xt.jit(xt.add, donate_argnums=0)(y, y), 2 * A + 2)


@pytest.mark.long
def test_random_numbers_do_not_depend_on_the_mesh(grid):
    def draw(key):
        return xt.random.normal(key, (8, 6)), xt.random.randint(key, (8, 6), 0, 100), xt.random.permutation(key, 8)

    spread = xt.jit(lambda key: xt.shard(draw(key), grid, BOTH))
    for found, wanted in zip(
        spread(xt.shard(xt.random.key(3), grid)), xt.jit(draw, device=grid.kind)(xt.random.key(3))
    ):
        assert_bits(found, wanted)
    assert "all-" not in xt.jit(lambda key: spread(key)[0]).lower(xt.random.key(3)).compile().hlo()


def test_callbacks_run_once_on_whole_tensors(grid, capfd):
    seen = []

    def host(x):
        seen.append(x)
        return -x

    @xt.jit
    def function(x):
        xt.debug.print("first {}", x.sum())
        xt.debug.print("second {}", x[7, 3])
        return xt.pure_callback(host, x, x), x * 2

    negated, doubled = xt.block_until_ready(function(xt.shard(A, grid, "data", "model")))
    assert capfd.readouterr() == ("first 496.0\nsecond 31.0\n", "")
    np.testing.assert_array_equal(seen, [A])
    assert_bits(negated, -A)
    assert doubled.sharding.axes == BOTH


def test_a_failing_callback_leaves_no_device_waiting(line):
    def host(x):
        if x[0, 0] == 0:
            raise KeyError("no such row")
        return x

    function, x = xt.jit(lambda x: (xt.pure_callback(host, x, x) * x).sum()), xt.shard(A, line, "data")
    with pytest.raises(RuntimeError, match="no such row"):
        function(x).item()
    assert function(x + 1).item() == ((A + 1) ** 2).sum()


def test_a_compiled_program_can_be_called(line):
    x = xt.shard(A, line, "data")
    lowered = xt.jit(xt.sum).lower(x)
    assert '[{"data"}, {}]' in lowered.as_text()
    assert lowered.compile()(x).item() == A.sum()


def test_one_process_needs_no_initialization(line):
    assert (xt.distributed.process_index(), xt.distributed.process_count()) == (0, 1)
    assert xt.distributed.global_devices() == xt.devices()
    xt.distributed.barrier()
    whole = xt.distributed.gather({"x": xt.distributed.shard_local(A, line, "data"), "name": "a"})
    assert (type(whole["x"]), whole["name"]) == (np.ndarray, "a")
    assert_bits(whole["x"], A)
