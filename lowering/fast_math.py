"""Fast-math permissions, and the compile options that they mean on each backend."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping

BACKENDS = ("cpu", "cuda")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FastMath:
    """What the compiler may do to floating-point results. Each permission stands alone."""

    contract: bool = False
    reassoc: bool = False
    reciprocal: bool = False
    simplify: bool = False
    approx: bool = False
    no_signed_zeros: bool = False
    flush_subnormals: bool = False
    excess_precision: bool = False
    tf32: bool = False
    nondeterministic: bool = False
    no_nans: bool = False
    no_infs: bool = False
    fast_convolution: bool = False

    def __post_init__(self) -> None:
        for name in PERMISSIONS:
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"[FastMath] {name} must be True or False, not {getattr(self, name)!r}.")

    def __getstate__(self) -> list[bool]:
        return [getattr(self, name) for name in PERMISSIONS]

    def __setstate__(self, state: list[bool]) -> None:
        """A pickle lists the permissions in order, so a new one goes last. Those that a pickle lacks are off."""
        self.__dict__.update(zip(PERMISSIONS, state))

    @property
    def granted(self) -> tuple[str, ...]:
        """The names of the permissions that are on."""
        return tuple(name for name in PERMISSIONS if getattr(self, name))

    def __bool__(self) -> bool:
        return bool(self.granted)

    def __repr__(self) -> str:
        return f"FastMath({', '.join(f'{name}=True' for name in self.granted)})"


PERMISSIONS = tuple(field.name for field in dataclasses.fields(FastMath))


def granting(names: Iterable[str]) -> FastMath:
    return FastMath(**dict.fromkeys(names, True))


STRICT = FastMath()
FAST = granting(name for name in PERMISSIONS if name not in ("no_nans", "no_infs"))


class Policy:
    """The permissions on each backend, interned by `policy_for`. A `reproducible` policy grants none."""

    __slots__ = ("cpu", "cuda", "reproducible")

    def __init__(self, cpu: FastMath, cuda: FastMath, reproducible: bool = False) -> None:
        self.cpu = cpu
        self.cuda = cuda
        self.reproducible = reproducible

    def on(self, backend: str) -> FastMath:
        return self.cpu if backend == "cpu" else self.cuda

    def __repr__(self) -> str:
        if self.cpu == self.cuda:
            return "True" if self.cpu == FAST else ",".join(self.cpu.granted)
        return ",".join(f"{backend}:{name}" for backend in BACKENDS for name in self.on(backend).granted)


@functools.cache
def policy_for(cpu: FastMath, cuda: FastMath) -> Policy:
    return Policy(cpu, cuda)


STRICT_POLICY = policy_for(STRICT, STRICT)
REPRODUCIBLE_POLICY = Policy(STRICT, STRICT, reproducible=True)


def parse_policy(setting: object) -> Policy:
    """Reads a bool, a `FastMath`, a dict of those by backend, or text such as `contract,cuda:tf32`."""
    if isinstance(setting, str):
        return _parse_names(setting)
    if not isinstance(setting, Mapping):
        setting = dict.fromkeys(BACKENDS, setting)
    for backend in setting:
        _check_backend(backend)
    return policy_for(*(_permissions(setting.get(backend, False)) for backend in BACKENDS))


def _permissions(setting: object) -> FastMath:
    if isinstance(setting, bool):
        return FAST if setting else STRICT
    if isinstance(setting, FastMath):
        return setting
    raise ValueError(f"expected True, False, an xt.FastMath or a dict of those by backend, not {setting!r}")


def _check_backend(backend: object) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; the backends are {', '.join(BACKENDS)}")


_ALL = {"true", "1", "yes", "on"}
_NONE = {"false", "0", "no", "off", "none"}


def _parse_names(text: str) -> Policy:
    granted: dict[str, set[str]] = {backend: set() for backend in BACKENDS}
    for item in filter(None, (part.strip().lower() for part in text.split(","))):
        prefix, _, name = item.rpartition(":")
        if name not in (*PERMISSIONS, *_ALL, *_NONE):
            raise ValueError(f"unknown permission {name!r}; use true, false or {', '.join(PERMISSIONS)}")
        for backend in [prefix] if prefix else BACKENDS:
            _check_backend(backend)
            granted[backend].update(FAST.granted if name in _ALL else {name} - _NONE)
    return policy_for(*(granting(granted[backend]) for backend in BACKENDS))


@functools.lru_cache(maxsize=256)
def strictest(policies: frozenset[Policy], backend: str) -> FastMath:
    """The permissions that every one of `policies` grants."""
    return granting(name for name in PERMISSIONS if all(getattr(p.on(backend), name) for p in policies))


def compile_options(allowed: FastMath, backend: str) -> dict[str, object]:
    """XLA's whole-executable options. Each is spelled out, so that `XLA_FLAGS` cannot weaken it."""
    options: dict[str, object] = {
        "xla_allow_excess_precision": allowed.excess_precision,
        "xla_disable_hlo_passes": "" if allowed.simplify else "algsimp,gpu-algebraic-simplifier",
    }
    ignores_nan_order = allowed.no_nans and allowed.no_signed_zeros
    if backend == "cpu":
        # LLVM's own fast math is one switch for several permissions, and it breaks `isnan`.
        options["xla_cpu_enable_fast_math"] = False
        options["xla_cpu_enable_fast_min_max"] = ignores_nan_order
        options["xla_cpu_ftz"] = allowed.flush_subnormals
        options["keep_nan_in_reductions"] = not allowed.no_nans
        if not allowed.simplify:
            # This pass adds transposes that only the simplifier cancels. Thousands of them can overflow XLA's stack.
            options = without_xla_pass(options, "reshape-mover")
    else:
        options["xla_gpu_enable_fast_min_max"] = ignores_nan_order
        options["xla_gpu_ftz"] = allowed.flush_subnormals
        options["xla_gpu_deterministic_ops"] = not allowed.nondeterministic
        options["xla_gpu_exclude_nondeterministic_ops"] = not allowed.nondeterministic
        options["xla_gpu_enable_triton_gemm"] = allowed.nondeterministic  # its kernels depend on autotuning
    return options


def without_xla_pass(options: Mapping[str, object], name: str) -> dict[str, object]:
    """The compile options, with one more of XLA's passes turned off."""
    disabled = f"{options.get('xla_disable_hlo_passes', '')},{name}"
    return {**options, "xla_disable_hlo_passes": disabled.lstrip(",")}
