"""Memory, threads and asyncio tasks behave as they do without xtensor."""

import asyncio
import contextvars
import gc
import sys
import threading

import numpy as np
import pytest
from support import run_python

import xtensor as xt
from xtensor._checks import pending

look_up = xt.jit(lambda x, i: x[i])
advance = xt.jit(lambda x: x + 1, donate_argnums=0)


def jobs():
    x, host = xt.ones(4), np.ones(4, np.float32)
    good, bad = xt.asarray([1, 2]), xt.asarray([1, 9])
    mesh = xt.Mesh({"data": 2}, devices=xt.devices("cpu")[:2])
    split = xt.shard(x, mesh, "data")
    state = [xt.ones(4)]

    def caught():
        with pytest.raises(IndexError):
            look_up(x, bad).tolist()

    return {
        "eager op": lambda: x + x,
        "eager op of NumPy's": lambda: xt.sin(host),
        "op with no shortcut": lambda: x[1:],
        "checked call": lambda: look_up(x, good),
        "failed call": caught,
        "donating call": lambda: state.append(advance(state.pop())),
        "read": x.tolist,
        "wait": x.block_until_ready,
        "read from a mesh": split.tolist,
        "resharding": lambda: xt.device_put(split, xt.Sharding(mesh)),
    }


def test_memory_is_flat():
    def blocks_after(job):
        for _ in range(400):
            job()
        gc.collect()
        return sys.getallocatedblocks()

    # JAX frees jaxlib's garbage from a callback of the collector, and another test may have imported it.
    callbacks, gc.callbacks[:] = list(gc.callbacks), []
    try:
        growth = {name: -blocks_after(job) + blocks_after(job) for name, job in jobs().items()}
    finally:
        gc.callbacks[:] = callbacks
    assert {name: blocks for name, blocks in growth.items() if blocks > 150} == {}


def test_of_failures_that_nothing_can_read_only_the_first_is_kept(monkeypatch):
    monkeypatch.setattr(pending, "_abandoned", [])
    x = xt.ones(2)
    before = len(pending._failures)
    for n in range(2, 102):
        look_up(x, n)
    for _ in range(40):
        look_up(x, 0).item()
    assert len(pending._failures) <= before
    assert len(pending._abandoned) == 1 and "Index 2 " in pending._abandoned[0]


@pytest.mark.long
@pytest.mark.jax
def test_a_jax_in_the_process_keeps_its_source_lines():
    script = """
        import jax, xtensor as xt
        for _ in range(50):
            (xt.ones(2) + 1).tolist()
        def marked(x):
            return jax.numpy.sin(x)
        assert "marked" in str(jax.make_jaxpr(marked)(1.0).eqns[0].source_info.traceback)
        assert marked(1.0).traceback is not None
    """
    run_python(script, JAX_PLATFORMS="cpu")


def test_a_failure_that_two_threads_find_at_once_is_read_once(monkeypatch):
    result = look_up(xt.ones(2), 5)
    both_found = threading.Barrier(2, timeout=60)
    find, found = pending.CheckedRun.failure, []

    def find_together(run):
        found.append(failure := find(run))
        both_found.wait()
        return failure

    monkeypatch.setattr(pending.CheckedRun, "failure", find_together)
    other = threading.Thread(target=result._value.pending._resolve)  # as any checked call does, for older calls
    other.start()
    with pytest.raises(IndexError):
        result.item()
    other.join()
    assert [failure.unread for failure in found] == [False, False]


@pytest.mark.long
def test_a_thread_that_catches_its_errors_leaves_a_clean_exit():
    script = """
        import sys, threading, xtensor as xt
        look_up, x, caught = xt.jit(lambda x, i: x[i]), xt.ones(2), []
        def good():
            while len(caught) < 1000:
                look_up(x, 1)
        sys.setswitchinterval(1e-5)
        for _ in range(3):
            threading.Thread(target=good).start()
        for n in range(1000):
            try:
                look_up(x, 5).item()
            except IndexError:
                caught.append(n)
    """
    assert run_python(script).stderr == ""


def test_an_override_belongs_to_its_asyncio_task():
    seen = []

    async def note(name, turns):
        for _ in range(turns):
            await asyncio.sleep(0)
            seen.append((name, add_one(1.0).dtype, xt.config.default_dtype_bits))

    async def with_block():
        with xt.config.override(default_dtype_bits=64):
            await note("wide", 2)
            seen.append(("wide", await asyncio.to_thread(lambda: xt.zeros(1).dtype), 64))
        await note("narrow", 2)

    async def main():
        decorated = xt.config.override(default_dtype_bits=64)(note)
        await asyncio.gather(with_block(), decorated("wide", 50), note("narrow", 50))

    add_one = xt.jit(lambda x: x + 1)
    asyncio.run(main())
    assert set(seen) == {("wide", xt.float64, 64), ("narrow", xt.float32, 32)}
    assert xt.config.default_dtype_bits == 32


def test_closing_an_abandoned_task_leaves_the_settings_alone():
    def suspended():
        with xt.config.override(default_dtype_bits=64):
            yield

    task = suspended()
    contextvars.copy_context().run(next, task)
    assert xt.config.default_dtype_bits == 32
    with xt.config.override(default_dtype_bits=64, promotion="strict"):
        task.close()
        assert (xt.config.default_dtype_bits, xt.config.promotion) == (64, "strict")
    assert (xt.config.default_dtype_bits, xt.config.promotion) == (32, "standard")
