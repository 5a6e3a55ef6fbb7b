import re

import numpy as np
import pytest
from sharding import job
from support import run_python

import xtensor as xt

pytestmark = pytest.mark.long

LAYOUTS = [job.data_parallel, job.sharded_optimizer, job.fully_sharded, job.tensor_parallel]


def collectives(compiled):
    return set(re.findall(r" (all-reduce|all-gather|reduce-scatter|all-to-all)(?:-start)?\(", compiled.hlo()))


def shardings(state):
    return [leaf.sharding for leaf in xt.tree.leaves(state)]


@pytest.fixture(scope="module")
def one_device_losses():
    losses = job.train(job.initial_state())[1]
    assert losses[-1] < 0.5 * losses[0]
    return losses


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_follows_one_device(layout, grid, one_device_losses):
    state = layout(job.initial_state(), grid)
    before, first = shardings(state), state["model"].up.weight
    state, losses = job.train(state, lambda ids: xt.shard(ids, grid, "data"))
    np.testing.assert_allclose(losses, one_device_losses, rtol=1e-5)
    assert shardings(state) == before  # so every step ran the first one's program
    with pytest.raises(xt.errors.DonatedTensorError):
        np.asarray(first)


def test_state_that_was_never_placed_is_replicated(grid, one_device_losses):
    state, losses = job.train(job.initial_state(), lambda ids: xt.shard(ids, grid, "data"))
    np.testing.assert_allclose(losses, one_device_losses, rtol=1e-5)
    assert set(shardings(state)) == {xt.Sharding(grid)}


def test_collectives_and_memory(grid):
    ids = xt.shard(job.batch(0), grid, "data")
    alone = job.step.lower(job.initial_state(), job.batch(0), 0).compile()
    copies, moments, everything, columns = (
        job.step.lower(layout(job.initial_state(), grid), ids, 0).compile() for layout in LAYOUTS
    )
    assert collectives(alone) == set()
    assert collectives(copies) == collectives(columns) == {"all-reduce"}
    assert "all-gather" in collectives(moments) & collectives(everything)

    whole = alone.memory().argument_bytes
    shares = [program.memory().argument_bytes / whole for program in (copies, moments, everything)]
    assert shares == pytest.approx([1, 2 / 3, 1 / 2], abs=0.01)
    assert columns.memory().argument_bytes < 0.6 * whole
    for program in (copies, moments, everything, columns):
        assert program.memory().alias_bytes > 0.99 * program.memory().argument_bytes


def test_a_checkpoint_moves_between_meshes(grid, line, one_device_losses, tmp_path):
    path, losses = tmp_path / "state.safetensors", []
    stages = [
        (job.tensor_parallel(job.initial_state(), grid), lambda ids: xt.shard(ids, grid, "data"), range(3)),
        (job.fully_sharded(job.initial_state(), line), lambda ids: xt.shard(ids, line, "data"), range(3, 6)),
        (job.initial_state(), lambda ids: ids, range(6, job.STEPS)),
    ]
    for like, feed, numbers in stages:
        state = xt.load(path, like=like) if losses else like
        assert shardings(state) == shardings(like)
        state, more = job.train(state, feed, numbers)
        losses += more
        xt.save(path, state)
    np.testing.assert_allclose(losses, one_device_losses, rtol=1e-5)


def compile_for_gpus(state, ids, mesh, layout):
    lowered = job.step.lower(layout(state, mesh), xt.shard(ids, mesh, "data"), 0, device="cuda")
    return lowered.compile(target="sm_90")


@pytest.mark.cuda_compile
@pytest.mark.parametrize(
    ("shape", "layout", "share"),
    [
        ({"data": 2}, job.data_parallel, 1),
        ({"data": 2}, job.fully_sharded, 1 / 2),
        ({"data": 1, "model": 2}, job.tensor_parallel, 0.55),
        ({"data": 8}, job.data_parallel, 1),
        ({"data": 8}, job.fully_sharded, 1 / 8),
        ({"data": 2, "model": 4}, job.tensor_parallel, 0.32),
    ],
)
def test_the_step_compiles_for_gpus(shape, layout, share):
    state, ids = xt.eval_shape(job.initial_state), xt.ShapeDtypeStruct(job.batch(0).shape, xt.int32)
    mesh = xt.Mesh(shape, abstract=True)
    compiled = compile_for_gpus(state, ids, mesh, layout)
    assert f"num_partitions={mesh.size}" in compiled.hlo()
    assert "all-reduce" in collectives(compiled)
    whole = sum(leaf.size * leaf.dtype.itemsize for leaf in xt.tree.leaves(state))
    assert compiled.memory().argument_bytes / whole == pytest.approx(share, abs=0.02)


@pytest.mark.cuda_compile
def test_a_real_mesh_lends_its_shape(line):
    def extremes(x):
        xt.debug.print("{}", x[5])
        return xt.max(x, axis=0), x[xt.argmin(x[:, 0])]

    x = xt.shard(np.ones((8, 8), xt.bfloat16), line, "data")
    compiled = xt.jit(extremes).lower(x, device="cuda").compile(target="sm_90")
    assert "num_partitions=4" in compiled.hlo()
    assert ".target sm_90" in compiled.ptx()


def test_a_loop_that_reads_nothing_finishes():
    """The host runs far ahead of the devices. A new process is used, since the failure is a hang in native code."""
    script = """
        import numpy as np, xtensor as xt
        mesh = xt.Mesh({"data": 4})
        x = xt.shard(np.ones((64, 256), np.float32), mesh, "data")
        total = xt.shard(np.zeros((256, 256), np.float32), mesh)
        step = xt.jit(lambda total, x: total + x.T @ x, donate_argnums=0)
        for _ in range(1000):
            total = step(total, x)
        print(int(total[0, 0]))
    """
    assert run_python(script, timeout=120, XT_CPU_DEVICES="4", XT_DEVICE="cpu").stdout.split() == ["64000"]
