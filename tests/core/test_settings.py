import threading

import pytest
from support import run_python

import xtensor as xt
from xtensor._core.settings import from_environment


def test_override_is_scoped_nested_and_a_decorator():
    @xt.config.override(default_dtype_bits=64)
    def wide():
        with xt.config.override(default_dtype_bits=32):
            assert xt.float_ == xt.float32
        return xt.zeros(1).dtype, xt.int_

    assert wide() == wide() == (xt.float64, xt.int64)
    assert xt.config.default_dtype_bits == 32


def test_override_is_local_to_a_thread_and_update_is_not():
    seen = []

    def look():
        thread = threading.Thread(target=lambda: seen.append(xt.config.promotion))
        thread.start()
        thread.join()

    with xt.config.override(promotion="strict"):
        look()
    xt.config.update(promotion="safe")
    try:
        look()
    finally:
        xt.config.update(promotion="standard")
    assert seen == ["standard", "safe"]


def test_a_setting_reaches_a_function_that_was_already_compiled():
    f = xt.jit(lambda: xt.zeros(1))
    assert f().dtype == xt.float32
    with xt.config.override(default_dtype_bits=64):
        assert f().dtype == xt.float64


def test_override_inside_a_traced_function():
    @xt.jit
    def f(x):
        with xt.config.override(promotion="tensorflow"):
            return x * 1.5

    assert f(xt.ones(1, xt.int32)).dtype == xt.float64


def test_unknown_names_and_values_list_the_valid_ones():
    with pytest.raises(ValueError, match="promotion, x64"):
        xt.config.update(promotoin="safe")
    with pytest.raises(ValueError, match="'standard', 'strict'"):
        xt.config.override(promotion="lenient")
    with pytest.raises(ValueError, match="contract, reassoc"):
        xt.config.update(fast_math="quick")
    with pytest.raises(AttributeError, match=r"xt\.config\.update"):
        xt.config.x64 = False


@pytest.mark.long
def test_environment_variables_and_absl_flags():
    script = """
        import xtensor as xt
        xt.config.parse_flags_with_absl()
        print(xt.config.promotion, xt.config.x64, xt.config.cache_dir, xt.config.fast_math)
    """
    variables = {"XT_PROMOTION": "safe", "XT_CACHE_DIR": "", "XT_FAST_MATH": "cuda:tf32"}
    printed = run_python(script, "--noxt_x64", "--other", **variables).stdout
    assert printed == "safe False None {'cpu': False, 'cuda': FastMath(tf32=True)}\n"
    assert run_python(script, "--xt_promotion=strict", **variables).stdout.startswith("strict True")
    assert "XT_X64 cannot be 'maybe'" in run_python(script, check=False, XT_X64="maybe").stderr


def test_variables_are_read_as_they_are_meant(monkeypatch):
    given = {"CACHE_DIR": "None", "DEVICE": "CPU", "PROMOTION": "Strict", "FAST_MATH": "on", "CHECKS": "Deferred"}
    for name, text in given.items():
        monkeypatch.setenv(f"XT_{name}", text)
    found = from_environment()
    assert [str(found[name.lower()]) for name in given] == ["None", "cpu:0", "strict", "True", "deferred"]
    monkeypatch.setenv("XT_FASTMATH", "1")
    with pytest.raises(xt.errors.ArgumentError, match="XT_FAST_MATH"):
        from_environment()
