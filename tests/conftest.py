import functools
import gc
import importlib.util
import inspect
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from support import CUDA_SIDES, JitOn

import xtensor as xt
from lowering.pipeline import inspecting
from xtensor import _pjrt
from xtensor._core.cache import program_caches

# The suite keeps its executables apart from the user's.
os.environ.setdefault("XT_CACHE_DIR", str(Path(__file__).parents[1] / ".cache" / "executables"))
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# A suite started in the background ignores Ctrl-C, and the processes that it starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# At Python's own threshold, collecting among pytest's objects would take a twentieth of the time.
gc.set_threshold(50_000)
xt.config.update(cpu_devices=4, cache_dir=os.environ["XT_CACHE_DIR"])

# A test with one of these marks is left out unless its package is installed. CI installs each, and names the marks
# in REQUIRE_MARKS so that a missing package fails the run. The `gpu` mark needs CUDA to be the default device.
NEEDS = {
    "cuda_compile": "jax_cuda13_plugin",
    "jax": "jax",
    "jax_libraries": "diffrax",
    "torch": "torch",
    "types": "pyright",
}


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="run every Nth test, from the Kth on, given as K/N")
    parser.addoption("--name-failures", action="store_true", help="print each failure when it happens")


def pytest_configure(config):
    if config.getoption("name_failures") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailureNamer(config))


class FailureNamer:
    """pytest names failures at its end, which a run that is cut off never reaches."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.config.get_terminal_writer().line(f"\nFAILED {report.nodeid}\n{report.longreprtext[-3000:]}")


def pytest_itemcollected(item):
    quick = item.get_closest_marker("quick_for")
    if quick and any(item.callspec.params[name] != value for name, value in quick.kwargs.items()):
        item.add_marker("long")


def pytest_collection_modifyitems(config, items):
    missing = {mark for mark, package in NEEDS.items() if importlib.util.find_spec(package) is None}
    if xt.config.device.kind != "cuda":
        missing.add("gpu")
    if required := missing.intersection(os.environ.get("REQUIRE_MARKS", "").split(",")):
        raise pytest.UsageError(f"REQUIRE_MARKS names {sorted(required)}, whose packages or devices are not there.")
    left_out = {item for item in items if any(item.get_closest_marker(mark) for mark in missing)}
    part, parts = map(int, config.getoption("part").split("/"))
    left_out.update(item for n, item in enumerate(items) if n % parts != part - 1)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def verified_passes():
    with inspecting(verifies=True):
        yield


# These test rules, structure and plumbing, and nearly all of their time would go into LLVM's optimizer.
UNOPTIMIZED = (
    *("checkpoints/", "core/test_promotion", "core/test_lost_writes", "core/test_tensor", "core/test_float0", "debug/"),
    "from_jax/",
    *(
        "linalg/test_derivatives",
        "loop/",
        "nn/test_modules",
        "nn/test_long_attention",
        "optim/",
        "transforms/",
        "varying/",
    ),
)


@pytest.fixture(scope="module", autouse=True)
def compile_effort(request):
    unoptimized = request.node.nodeid.removeprefix("tests/").startswith(UNOPTIMIZED)
    with inspecting(optimized=not unoptimized):
        yield
    for cache in program_caches() if unoptimized else ():  # or a test of numerics would reuse these eager ops
        cache.clear()


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    """Wraps a function to run eagerly, or under `jit`."""
    return xt.jit if request.param == "jit" else lambda function, **_: function


@pytest.fixture(params=CUDA_SIDES)
def cuda_jit(request):
    """A `jit` for CUDA's code: on the simulator, and on a GPU where that is the default device."""
    return functools.partial(JitOn, request.param)


@pytest.fixture
def line_of():
    """The number of the line of a function that holds some text."""

    def find(function, text):
        lines, first = inspect.getsourcelines(function)
        return first + next(n for n, line in enumerate(lines) if text in line)

    return find


@pytest.fixture
def lowered():
    """Has an item for each program that is lowered, eager ops included."""
    programs = []
    with inspecting(after=lambda name, graph: programs.append(graph) if name == "expand" else None):
        yield programs


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[*_pjrt.matmul_kernels(), None])
def matmul_kernel(request):
    """Each native kernel that this CPU can run, and None for XLA's own."""
    with inspecting(matmul_kernel=request.param):
        yield request.param
