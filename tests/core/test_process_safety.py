"""Forks, signals, threads and exits, each in a process of its own."""

import sys
import threading

import pytest
from support import run_python

import xtensor as xt

pytestmark = pytest.mark.long


def test_a_forked_child_names_spawn():
    script = """
        import multiprocessing, numpy as np, xtensor as xt
        x, double = xt.ones(2**20).block_until_ready(), xt.jit(lambda x: x * 2)
        for _ in range(2):
            double(x), x + x
        jobs = [lambda: x + x, lambda: double(x), lambda: xt.asarray(np.ones(9)), lambda: np.asarray(x)]
        def work(n):
            try:
                return float(jobs[n]()[0])
            except xt.DeviceError as error:
                return "spawn" in str(error)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(work, range(4)), double(x)[0].item())
    """
    assert run_python(script, timeout=60, XT_DEVICE="cpu").stdout == "[True, True, True, 1.0] 2.0\n"


def test_ctrl_c_leaves_the_state_after_a_whole_step():
    script = """
        import os, signal, threading, numpy as np, xtensor as xt
        step = xt.jit(lambda s, x: {"a": s["a"] + x, "b": s["b"] + x}, donate_argnums=0)
        state = {"a": xt.zeros(2**18), "b": xt.zeros(2**18)}
        for turn, x in enumerate([1.0, np.ones(1, "f")] * 10):
            state = step(state, x)
            try:
                threading.Timer(0.003 * turn, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    state = step(state, x)
            except KeyboardInterrupt:
                assert (state["a"] == state["b"]).all()
    """
    run_python(script, timeout=120)


@pytest.mark.parametrize(
    "loop",
    ["xt.while_loop(lambda x: x > 0, lambda x: x + 1, 1.0)", "xt.fori_loop(0, 2**31 - 1, lambda i, x: xt.sin(x), 1.0)"],
)
def test_ctrl_c_ends_an_endless_loop(loop):
    script = f"""
        import signal, xtensor as xt
        f = xt.jit(lambda: {loop})
        f.lower().compile()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        f().item()
    """
    assert run_python(script, check=False, timeout=15).returncode == -2


@pytest.mark.parametrize("size", [4, 512])
def test_exit_while_a_daemon_thread_computes(size):
    script = f"""
        import threading, xtensor as xt
        x, started = xt.ones(({size}, {size})), threading.Semaphore(0)
        def work():
            while True:
                (x @ x).sum().item()
                started.release()
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(9):
            started.acquire()
    """
    assert run_python(script, timeout=60).stderr == ""


def test_vjp_in_one_thread_while_another_donates():
    done, x, step = threading.Event(), xt.ones(2), xt.jit(lambda x: x + 1, donate_argnums=0)

    def differentiate():
        kept = []
        while not done.is_set():
            kept = [*kept[-50:], xt.vjp(lambda x: x, x)]

    thread, interval, state = threading.Thread(target=differentiate), sys.getswitchinterval(), xt.zeros(2)
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        for _ in range(500):
            state = step(state)
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()
    assert state.tolist() == [500, 500]


def test_programs_are_freed_before_the_memory_maps_run_out():
    script = """
        import xtensor as xt
        from xtensor import _pjrt
        from xtensor._core import executables
        f = xt.jit(lambda x: xt.sort(xt.nn.softmax(x)).sum() + xt.cumsum(x)[-1])
        f(xt.ones(2))
        share, executables._TEXT_BETWEEN_COUNTS = _pjrt.share_of_maps_in_use, 0
        start = share()
        for n in range(3, 7):
            f(xt.ones(n)).item()
        four = share() - start
        f.clear_cache()
        assert share() - start < four / 2
        _pjrt.share_of_maps_in_use = lambda: 0.5 + share() - start - four
        for n in range(7, 31):
            assert f(xt.ones(n)).item() > n and share() - start < 2 * four
    """
    run_python(script, XT_DEVICE="cpu")


def test_a_file_that_hides_the_lowering_is_named(tmp_path):
    (tmp_path / "lowering.py").write_text("raise SystemExit('it ran')")
    (tmp_path / "main.py").write_text("import xtensor")
    assert f"{tmp_path / 'lowering.py'} hides" in run_python(tmp_path / "main.py", check=False).stderr
