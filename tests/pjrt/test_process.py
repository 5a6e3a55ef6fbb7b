"""What using the PJRT layer does to the process around it."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT, run_python

from lowering.stablehlo.subnormals import handler_on_one_device
from xtensor._pjrt.bindings import TESTED_JAXLIBS

SIZE = 1 << 20
PROGRAM = f"""func.func @main(%a: tensor<{SIZE}xf32>) -> tensor<{SIZE}xf32> {{
  {" ".join(handler_on_one_device())}
  %r = stablehlo.add %a, %a : tensor<{SIZE}xf32>
  return %r : tensor<{SIZE}xf32>
}}"""
USE_XTENSOR = f"""
cpu = _pjrt.devices("cpu")[0]
tiny = np.full({SIZE}, 1e-42, "f")
double = _pjrt.compile_program({PROGRAM!r}, {{"xla_cpu_ftz": False}}, cpu, [(tiny.shape, tiny.dtype)])
[result] = double.execute([_pjrt.upload(tiny, cpu)]).consume_with_handlers(double.handlers)
assert (_pjrt.download(_pjrt.copy_to(result, cpu)) == 2 * tiny).all() and (2 * tiny).all()
"""


def test_start_up_is_silent_and_light(fresh_python):
    checks = """
import ml_dtypes, os
_pjrt.download(_pjrt.upload(np.ones(3, ml_dtypes.bfloat16), cpu))
assert not {"jax", "jaxlib.mlir", "scipy"} & set(attempted), attempted
assert "TF_CPP_MIN_LOG_LEVEL" not in os.environ
"""
    # Sees the attempt even where jax is not installed.
    watch = "attempted = []; sys.addaudithook(lambda event, a: event == 'import' and attempted.append(a[0]))"
    result = fresh_python(USE_XTENSOR + checks, first=watch)
    assert result.stdout + result.stderr == ""


def test_xla_flags_do_not_weaken_the_options(fresh_python):
    text = """func.func @main(%a: tensor<4xf32>) -> tensor<4xf32> {
      %e = stablehlo.exponential %a : tensor<4xf32>
      %l = stablehlo.log %e : tensor<4xf32>
      %r = stablehlo.subtract %l, %l : tensor<4xf32>
      return %r : tensor<4xf32>
    }"""
    checks = f"""
program = _pjrt.compile_program({text!r}, {{"xla_disable_hlo_passes": "algsimp"}}, cpu, [((4,), "f")])
infinities = _pjrt.upload(np.full(4, np.inf, "f"), cpu)
[result] = program.execute([infinities]).consume_with_handlers(program.handlers)
assert " log(" in program.hlo() and np.isnan(_pjrt.download(result)).all()
"""
    flags = "--xla_cpu_enable_fast_math=true --xla_cpu_ftz=true --xla_disable_hlo_passes=cse"
    fresh_python(USE_XTENSOR + checks, XLA_FLAGS=flags)


@pytest.mark.jax
@pytest.mark.parametrize("first", ["", "import jax; jax.numpy.ones(1)"], ids=["after", "before"])
def test_jax_is_left_as_it_was(fresh_python, first):
    use_jax = """
import jax
assert jax.grad(lambda x: x * x)(3.0) == 6
assert not np.asarray(jax.jit(lambda x: x + x)(tiny)).any()
assert jax.numpy.from_dlpack(np.ones(2, "f")).sum() == 2
"""
    fresh_python(USE_XTENSOR + use_jax + USE_XTENSOR, first=first, JAX_PLATFORMS="cpu")


@pytest.mark.parametrize("version", ["0.11.0", "0.11.1", "0.12.0", "0.12.3"])
def test_a_jaxlib_that_ci_does_not_run_is_refused(version):
    script = f"import jaxlib.version; jaxlib.version.__version__ = {version!r}; import xtensor"
    assert f"cannot vouch for its results on jaxlib {version}" in run_python(script, check=False).stderr


def test_the_package_allows_what_ci_runs():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    released = ["0.10.1", "0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0", "0.12.1", "0.12.2", "0.12.3", "0.13.0"]
    for requirements in (settings["project"]["dependencies"], settings["build-system"]["requires"]):
        [jaxlib] = [Requirement(text) for text in requirements if text.startswith("jaxlib")]
        assert tuple(jaxlib.specifier.filter(released)) == TESTED_JAXLIBS
    assert set(re.findall(r"\b0\.\d+\.\d+", (ROOT / "ci" / "run.sh").read_text())) == set(TESTED_JAXLIBS)


def test_a_first_program_that_flushes_subnormals_finds_its_kernels():
    script = "import numpy as np, xtensor as xt; print(xt.sort(np.float32([2, 1]))[0].item())"
    assert run_python(script, XT_FAST_MATH="true").stdout == "1.0\n"
