"""The settings: their names, how each is checked, and the immutable snapshots that ops read."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lowering import fast_math
from lowering.ir.promotion import LIBRARY, MODES, promotion_for
from xtensor import _pjrt
from xtensor.errors import ArgumentError, XtensorError

USER_CACHE_FOLDER = "<the user's cache folder>"
_WORDS = {True: ("1", "true", "yes", "on"), False: ("0", "false", "no", "off")}


class Setting(NamedTuple):
    default: object
    parse: Callable[[Any], object]  # takes a value or its text, and raises a ValueError that lists the valid values
    help: str


def _word(value: object) -> str:
    return str(value).strip().lower()


def _one_of(*choices: object) -> Callable[[object], object]:
    by_text = {}
    for choice in choices:
        words = _WORDS[choice] if isinstance(choice, bool) else (str(choice),)
        for word in words:
            by_text[word] = choice

    def parse(value: object) -> object:
        if _word(value) not in by_text:
            raise ValueError(f"the valid values are {', '.join(map(repr, choices))}")
        return by_text[_word(value)]

    return parse


_boolean = _one_of(True, False)
_checks = _one_of("deferred", True, False)


def _count(value: int | str) -> int:
    if not str(value).strip().isdecimal() or int(value) < 1:
        raise ValueError("it must be a whole number, at least 1")
    return int(value)


def _folder(value: object) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError("it must be a path, or None for no cache")
    if not value or _word(value) in ("none", *_WORDS[False]):
        return None
    return os.path.abspath(os.path.expanduser(value))


def parse_device_name(value: object) -> tuple[str, int]:
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", _word(value))
    if str(value).startswith("cuda-sim"):
        raise ValueError("the simulator holds no tensors. It is only a side of compare, record and conformance")
    if match is None:
        raise ValueError('a device is one of xt.devices(), "cpu", "cuda", or a name such as "cuda:1"')
    return match[1], int(match[2] or 0)


def _device(value: object) -> str | None:
    if _word(value) in ("none", ""):
        return None
    kind, index = parse_device_name(value)
    return f"{kind}:{index}"


SETTINGS = {
    "promotion": Setting("standard", _one_of(*MODES), "The promotion mode: " + ", ".join(MODES)),
    "x64": Setting(True, _boolean, "If false, every 64-bit dtype is narrowed to 32 bits"),
    "default_dtype_bits": Setting(32, _one_of(32, 64), "Width of the default int, float and complex dtypes"),
    "fast_math": Setting(fast_math.STRICT_POLICY, fast_math.parse_policy, "Fast-math permissions, by commas"),
    "reproducible": Setting(False, _boolean, "The same bits on every device; fast_math is then ignored"),
    "device": Setting(None, _device, "Where new tensors go"),
    "debug_nans": Setting(False, _boolean, "Raise when an op or a jit call returns a NaN"),
    "debug_infs": Setting(False, _boolean, "Raise when an op or a jit call returns an infinity"),
    "checks": Setting("deferred", _checks, "When a failed check raises: at a read, at the call (true), or never"),
    "cache_dir": Setting(USER_CACHE_FOLDER, _folder, "Folder of the executable cache; empty turns it off"),
    "cpu_devices": Setting(1, _count, "Number of virtual CPU devices"),
}


def unknown_setting(name: str) -> str:
    return f"[config] There is no setting {name!r}. The settings are {', '.join(SETTINGS)}."


def parse_setting(name: str, value: object, origin: str | None = None) -> Any:
    """Returns the checked value of a setting. An error names `origin`, if given, in place of the setting."""
    if name not in SETTINGS:
        raise ArgumentError(unknown_setting(name))
    try:
        return SETTINGS[name].parse(value)
    except XtensorError:
        raise
    except ValueError as problem:
        raise ArgumentError(f"[config] {origin or name} cannot be {value!r}: {problem}.") from None


def _refuse_near_misses() -> None:
    """Raises for an environment variable that looks like a misspelled setting."""
    names = [name.upper() for name in SETTINGS]
    for variable in os.environ:
        if variable.upper().startswith("XT_") and variable.removeprefix("XT_") not in names:
            import difflib

            close = difflib.get_close_matches(variable.upper().removeprefix("XT_"), names, n=1, cutoff=0.8)
            if close:
                raise ArgumentError(f"[config] {variable} is set, but is no setting. Did you mean XT_{close[0]}?")


def from_environment() -> dict[str, Any]:
    _refuse_near_misses()
    values = {name: setting.default for name, setting in SETTINGS.items()}
    for name in SETTINGS:
        variable = f"XT_{name.upper()}"
        text = os.environ.get(variable)
        if text or (text == "" and name == "cache_dir"):  # an empty XT_CACHE_DIR turns the cache off
            values[name] = parse_setting(name, text, variable)
    return values


class Settings:
    """One value for every setting. Equal snapshots are one object, so caches key on its identity."""

    def __init__(self, values: Mapping[str, Any], internal: bool) -> None:
        self.values = values
        self.internal = internal  # library code is running, not the user's
        promotion = promotion_for(values["promotion"], values["x64"], values["default_dtype_bits"])
        self.promotion = promotion_for(LIBRARY, True, promotion.default_bits) if internal else promotion
        self.reproducible: bool = values["reproducible"]
        self.policy: fast_math.Policy = fast_math.REPRODUCIBLE_POLICY if self.reproducible else values["fast_math"]
        self.debug_nans: bool = values["debug_nans"]
        self.debug_infs: bool = values["debug_infs"]
        self.checks: bool | str = values["checks"]

    def replace(self, **changes: object) -> Settings:
        return snapshot({**self.values, **changes}, self.internal)

    def under(self, policy: fast_math.Policy) -> Settings:
        """Returns these settings with the numerics of `policy`."""
        if policy.reproducible:
            return self.replace(reproducible=True)
        return self.replace(fast_math=policy, reproducible=False)

    @functools.cached_property
    def for_library(self) -> Settings:
        """These settings as derivative rules and library functions see them, whatever the promotion mode."""
        return snapshot(self.values, internal=True)

    @functools.cached_property
    def for_user(self) -> Settings:
        return snapshot(self.values, internal=False)

    @functools.cached_property
    def unchecked(self) -> Settings:
        return self.replace(checks=False)

    @functools.cached_property
    def device(self) -> _pjrt.Device:
        name = self.values["device"]
        return _pjrt.best_device() if name is None else _pjrt.clients.device_at(*parse_device_name(name))

    @functools.cached_property
    def cache_dir(self) -> Path | None:
        folder = self.values["cache_dir"]
        if folder == USER_CACHE_FOLDER:
            import platformdirs  # only a compilation pays for the import

            return platformdirs.user_cache_path("xtensor")
        return None if folder is None else Path(folder)


@functools.lru_cache(maxsize=1024)
def _interned(items: tuple[tuple[str, object], ...], internal: bool) -> Settings:
    return Settings(dict(items), internal)


def snapshot(values: Mapping[str, object], internal: bool = False) -> Settings:
    return _interned(tuple(values.items()), internal)
