"""`xt.config`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from lowering import fast_math
from xtensor import _pjrt
from xtensor._core import state as _state
from xtensor._core.settings import SETTINGS, parse_device_name, parse_setting, unknown_setting
from xtensor.errors import ArgumentError

_Function = TypeVar("_Function", bound=Callable[..., object])


def _parse(settings: Mapping[str, object]) -> dict[str, Any]:
    changes = {name: parse_setting(name, value) for name, value in settings.items()}
    if "cpu_devices" in changes:
        _pjrt.set_cpu_device_count(changes["cpu_devices"])
    if changes.get("device") is not None and changes["device"] != "cpu:0":
        _pjrt.clients.device_at(*parse_device_name(changes["device"]))  # a missing device raises now
    return changes


def _as_given(policy: fast_math.Policy) -> object:
    """Returns a fast-math policy as a user would write it."""
    as_bool = {fast_math.STRICT: False, fast_math.FAST: True}
    cpu = as_bool.get(policy.cpu, policy.cpu)
    cuda = as_bool.get(policy.cuda, policy.cuda)
    return cpu if cpu == cuda else {"cpu": cpu, "cuda": cuda}


@contextlib.contextmanager
def _overriding(changes: Mapping[str, object]) -> Iterator[None]:
    state = _state.local.state
    outer = state.overrides
    before = state.settings.values
    process = dict(_state.process_values)
    state.overrides = {**outer, **changes}
    token = _state.task_overrides.set(state.overrides)
    state.settings = state.settings.replace(**changes)
    try:
        yield
    finally:
        state = _state.local.state  # other tasks may have run meanwhile
        # An abandoned coroutine is closed from another task, whose overrides are not this scope's to reset.
        with contextlib.suppress(ValueError):
            _state.task_overrides.reset(token)
            # A setting that `update` changed meanwhile keeps its new value, unless an outer scope overrides it.
            updated = {
                name: value
                for name, value in _state.process_values.items()
                if value != process[name] and name not in outer
            }
            restored = {name: updated.get(name, before[name]) for name in changes}
            state.overrides = outer
            state.settings = state.settings.replace(**restored)


class Override:
    """Settings for a `with` block, or for each call of a function that it decorates."""

    def __init__(self, changes: Mapping[str, object]) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._scope = _overriding(self._changes)
        self._scope.__enter__()

    def __exit__(self, *_: object) -> None:
        self._scope.__exit__(None, None, None)

    def __call__(self, function: _Function) -> _Function:
        if not inspect.iscoroutinefunction(function):
            return _overriding(self._changes)(function)

        @functools.wraps(function)
        async def awaiting(*args: object, **kwargs: object) -> object:
            with _overriding(self._changes):
                return await function(*args, **kwargs)

        return cast(_Function, awaiting)


class Config:
    """Reads and changes the settings. Each is also an environment variable, such as `XT_PROMOTION`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in SETTINGS:
            raise AttributeError(unknown_setting(name))
        settings = _state.local.state.settings
        if name == "fast_math":
            return _as_given(settings.values[name])
        return getattr(settings, name) if name in ("device", "cache_dir") else settings.values[name]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"[config] Settings are not assigned. Call xt.config.update({name}={value!r}).")

    def __dir__(self) -> list[str]:
        return [*SETTINGS, "override", "parse_flags_with_absl", "update"]

    def __repr__(self) -> str:
        return f"xt.config({', '.join(f'{name}={getattr(self, name)!r}' for name in SETTINGS)})"

    def update(self, **settings: Any) -> None:
        """Changes settings for the whole process. An open `override` of the same setting still wins."""
        _state.update_process(_parse(settings))

    def override(self, **settings: Any) -> Override:
        """Changes settings for this thread or asyncio task, inside a `with` block or a decorated function."""
        if "cpu_devices" in settings:
            raise ArgumentError("[config] cpu_devices holds for the whole process. Use xt.config.update.")
        return Override(_parse(settings))

    def parse_flags_with_absl(self) -> None:
        """Defines an absl flag for each setting, such as `--xt_promotion`, and applies those in `sys.argv`."""
        from absl import flags

        config = self

        class SettingFlag(flags.Flag):
            def parse(self, argument: object) -> None:
                super().parse(argument)
                config.update(**{self.name.removeprefix("xt_"): argument})

        ours = flags.FlagValues()
        ours.set_gnu_getopt()
        for name, setting in SETTINGS.items():
            if f"xt_{name}" not in flags.FLAGS:
                boolean = isinstance(setting.default, bool) or name == "checks"
                parser = flags.BooleanParser() if boolean else flags.ArgumentParser()
                flag = SettingFlag(parser, flags.ArgumentSerializer(), f"xt_{name}", None, setting.help, None, boolean)
                flags.DEFINE_flag(flag, module_name="xtensor")
            ours[f"xt_{name}"] = flags.FLAGS[f"xt_{name}"]
        ours(sys.argv, known_only=True)


config = Config()
