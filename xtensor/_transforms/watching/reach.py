"""Follows what code does with its variables, through the objects that those hold and into the functions it calls."""

from __future__ import annotations

import abc
import builtins
import collections
import functools
import importlib
import importlib.util
import inspect
import queue
import sys
import types
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from xtensor._transforms.watching.bytecode import (
    OWN_CLASS,
    SUPER,
    AccessPath,
    CallAccess,
    How,
    KnownConstant,
    Root,
    StackOperand,
    nested_code,
    summarize,
)
from xtensor._transforms.watching.contents import IMMUTABLE_TYPE
from xtensor._transforms.watching.guards import ATTRIBUTE, ENTRIES, ITEM, MISSING, Place
from xtensor._transforms.watching.notes import Found, Notes, named
from xtensor._transforms.watching.owners import Owner, is_misplaced, namespace_of, owner_of, package_of
from xtensor._transforms.watching.paths import Paths, of_package
from xtensor._transforms.watching.whole import ATOMS, Whole, item_suffix

_Arguments = Sequence[Found | None]
_Keywords = Mapping[str, Found | None]
# These read the variables of their caller, though it passes them none.
_READERS_OF_LOCALS = (locals, eval, exec)
_READERS_OF_FRAME = (sys._getframe, inspect.currentframe)


class _Scope(NamedTuple):
    """One way in which a piece of code may run."""

    code: types.CodeType
    globals: dict[str, Any]
    values: dict[str, Found]  # the local variables whose objects are known
    cells: dict[str, types.CellType]
    function: Found | None = None


class Reach:
    """A search for all that some roots can reach. With `wait`, it enters a function only once `has_run` names its code.

    The globals of installed packages are not watched, except for those of the package `home`.
    """

    def __init__(self, notes: Notes, home: str | None = None, wait: bool = False) -> None:
        self.notes = notes
        self.whole = Whole(notes, self)
        self._paths = Paths(notes, self.whole, self)
        self._home = home
        self._waits = wait
        self._ran: set[int] = set()
        self._waiting: collections.defaultdict[int, list[_Scope]] = collections.defaultdict(list)
        self._ready: list[_Scope] = []
        self._escaped: list[Found] = []
        self._entered: dict[Hashable, _Scope] = {}

    def watches(self, namespace: Mapping[str, object]) -> bool:
        owner = owner_of(namespace)
        return owner is Owner.USER or (owner is Owner.PACKAGE and package_of(namespace.get("__name__")) == self._home)

    def watches_class(self, kind: type) -> bool:
        if kind.__flags__ & IMMUTABLE_TYPE:
            return False
        return self.watches(namespace_of(kind)) or is_misplaced(kind)

    def expects(self, code: types.CodeType) -> bool:
        """Whether the search has come to a function with this code, and waits for it to run."""
        return id(code) in self._waiting or not self._waits

    def has_run(self, code: types.CodeType) -> None:
        self._ran.add(id(code))
        self._ready += self._waiting.pop(id(code), [])

    def stop_waiting(self) -> None:
        """From now on, every function that is reached is taken to run."""
        self._waits = False
        while self._waiting:
            _, scopes = self._waiting.popitem()
            self._ready += scopes

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._enter(_Scope(code, namespace, {}, {}))

    def escape(self, *objects: Found | None) -> None:
        """Notes that these objects go where the search cannot follow them, so they must be watched whole."""
        self._escaped += [found for found in objects if found is not None and type(found.value) not in ATOMS]

    def finish(self) -> None:
        """Follows all that can be followed by now."""
        while self._ready or self._escaped:
            if self._ready:
                self._follow(self._ready.pop())
            else:
                self.whole.watch(self._escaped.pop())

    def may_call(self, callee: Found) -> None:
        """Notes that code out of sight has this function, and may call it with anything."""
        self.call(callee._replace(is_certain=True), [])

    def call(self, callee: Found | None, args: _Arguments, kwargs: _Keywords = types.MappingProxyType({})) -> None:
        """Follows a call. An argument is None if nothing of it needs watching."""
        if callee is None or not callee.is_certain:
            self.escape(callee, *args, *kwargs.values())
            return
        function: Any = callee.value
        kind = type(function)
        if kind is types.MethodType:
            name = callee.name.rpartition(".")[0] or callee.name
            self.call(callee._replace(value=function.__func__), [named(function.__self__, name), *args], kwargs)
        elif kind is functools.partial:
            self._call_partial(callee, function, args, kwargs)
        elif kind is types.FunctionType and owner_of(function.__globals__) is Owner.XTENSOR:
            self.escape(*args, *kwargs.values())
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
                self.escape(named(Place(ATTRIBUTE, cell, "cell_contents").read(), name))
        elif kind is types.FunctionType:
            self._call_function(callee, function, args, kwargs)
        elif kind not in ATOMS and (method := self._paths.callable_of(callee)) is not None:
            self.call(method._replace(name=f"{callee.name}.__call__"), args, kwargs)
        else:
            self.escape(callee, *args, *kwargs.values())

    def _call_partial(
        self, callee: Found, partial: functools.partial[object], args: _Arguments, kwargs: _Keywords
    ) -> None:
        self.notes.watch(Place(ENTRIES, partial.keywords), callee)
        leading = [named(value, f"{callee.name}.args[{n}]") for n, value in enumerate(partial.args)]
        fixed = {name: named(value, name, is_certain=False) for name, value in partial.keywords.items()}
        self.call(callee._replace(value=partial.func), [*leading, *args], {**fixed, **kwargs})

    def _call_function(self, callee: Found, function: types.FunctionType, args: _Arguments, kwargs: _Keywords) -> None:
        code = function.__code__
        positional = code.co_varnames[: code.co_argcount]
        given = dict(zip(positional, args))
        self.escape(*args[code.co_argcount :])
        by_name = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
        for name, argument in kwargs.items():
            if name in by_name:
                given[name] = argument
            else:
                self.escape(argument)
        if self.watches(function.__globals__):
            self._watch_defaults(callee, function, given)
        # A default is never certain, since a caller that is out of sight may pass another value.
        defaults = list(zip(reversed(positional), reversed(function.__defaults__ or ())))
        defaults += (function.__kwdefaults__ or {}).items()
        for name, default in defaults:
            given.setdefault(name, named(default, name, is_certain=False))
        values = {name: x for name, x in given.items() if x is not None and type(x.value) not in ATOMS}
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if values or cells or self.watches(function.__globals__):
            self._enter(_Scope(code, function.__globals__, values, cells, callee))

    def _watch_defaults(self, callee: Found, function: types.FunctionType, given: Collection[str]) -> None:
        """Watches which objects the defaults are, or that there are none, unless the call has no need of them."""
        code = function.__code__
        positional = code.co_varnames[: code.co_argcount]
        keyword_only = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        if any(name not in given for name in positional):
            self.notes.watch(Place(ATTRIBUTE, function, "__defaults__"), callee)
        if any(name not in given for name in keyword_only):
            self.notes.watch(Place(ATTRIBUTE, function, "__kwdefaults__"), callee)
            if function.__kwdefaults__ is not None:
                self.notes.watch(Place(ENTRIES, function.__kwdefaults__), callee)

    def _enter(self, scope: _Scope) -> None:
        """Queues a scope to be followed, unless the same code has been entered with the same objects."""
        values = tuple([(name, id(found.value), found.is_certain) for name, found in scope.values.items()])
        function = None if scope.function is None else id(scope.function.value)
        cells = tuple(map(id, scope.cells.values()))
        key = (id(scope.code), id(scope.globals), function, values, cells)
        if key in self._entered:
            return
        self._entered[key] = scope
        if self._waits and id(scope.code) not in self._ran:
            self._waiting[id(scope.code)].append(scope)
        else:
            self._ready.append(scope)

    def _follow(self, scope: _Scope) -> None:
        if scope.function is not None and self.watches(scope.globals):
            self.notes.watch(Place(ATTRIBUTE, scope.function.value, "__code__"), scope.function)
        summary = summarize(scope.code)
        if self.watches(scope.globals):
            self.escape(*self.whole.look_inside_functions(summary.attributes))
        self.escape(*[found for name, found in scope.values.items() if name in summary.reassigned])
        values = {name: found for name, found in scope.values.items() if name not in summary.reassigned}
        scope = scope._replace(values=values)
        for name, path in summary.aliases.items():
            if (found := self._resolve(scope, path)) is not None:
                values[name] = found
        for use in summary.uses:
            if isinstance(use, CallAccess):
                self._follow_call(scope, use)
            elif use.how is How.ASSIGNED:
                self._follow_assignment(scope, use.path)
            elif (found := self._resolve(scope, use.path)) is None:
                continue
            elif use.how is How.WHOLE:
                self.escape(found)
            elif use.how is How.TRUTH:
                self._paths.truth(found)
            elif use.how is How.ITEM_ASSIGNED:
                self._paths.assign_item(found)
        for code in nested_code(scope.code):
            shared = {name: values[name] for name in code.co_freevars if name in values}
            cells = {name: scope.cells[name] for name in code.co_freevars if name in scope.cells}
            self._enter(_Scope(code, scope.globals, shared, cells))

    def _resolve(self, scope: _Scope, operand: StackOperand) -> Found | None:
        """Returns the object that an operand stands for, or None if nothing more of it needs watching."""
        if not isinstance(operand, AccessPath):
            return None
        found = self._variable(scope, operand)
        for is_attribute, key in operand.steps:
            if found is None or type(found.value) in ATOMS:
                return None
            found = self._paths.attribute(found, key) if is_attribute else self._paths.item(found, key)
        return None if found is None or type(found.value) in ATOMS else found

    def _variable(self, scope: _Scope, path: AccessPath) -> Found | None:
        name = path.name
        if path.root is Root.LOCAL:
            if name in scope.cells:
                return self._paths.read(Place(ATTRIBUTE, scope.cells[name], "cell_contents"), name)
            return scope.values.get(name)
        if path.root is Root.SUPER:
            return self._super(scope, scope.values.get(name))
        if not self.watches(scope.globals):
            value = scope.globals.get(name, vars(builtins).get(name))
            imports = _is_among(value, (importlib, sys, importlib.import_module, __import__))
            if path.root is Root.GLOBAL and not imports:
                return of_package(value, name)
            return None
        if path.root is Root.MODULE:
            return self._module(name, scope)
        found = self._paths.read(Place(ITEM, scope.globals, name), name)
        if found.value is MISSING:
            return self._paths.read(Place(ITEM, vars(builtins), name), name)
        return found

    def _super(self, scope: _Scope, instance: Found | None) -> Found | None:
        function = self._variable(scope, SUPER)
        own_class = self._variable(scope, OWN_CLASS)
        if function and function.value is super and own_class and instance:
            kind: Any = own_class.value
            if _is_among(kind, type(instance.value).__mro__):
                return instance._replace(value=super(kind, instance.value))
        self.escape(function, own_class, instance)
        return None

    def _module(self, name: str, scope: _Scope) -> Found | None:
        try:
            name = importlib.util.resolve_name(name, scope.globals.get("__package__"))
        except ImportError:  # the code would raise this too, if it came here
            return None
        self.notes.allow_writes(sys.modules)
        return self._paths.read(Place(ITEM, sys.modules, name), name)

    def _follow_assignment(self, scope: _Scope, path: AccessPath) -> None:
        if path.steps:
            if (holder := self._resolve(scope, path._replace(steps=path.steps[:-1]))) is not None:
                self._paths.assign_attribute(holder, path.steps[-1].key)
        elif path.root is Root.GLOBAL:
            self.notes.allow_write(Place(ITEM, scope.globals, path.name))
        elif path.name in scope.cells:
            self.notes.allow_write(Place(ATTRIBUTE, scope.cells[path.name], "cell_contents"))

    def _follow_call(self, scope: _Scope, call: CallAccess) -> None:
        callee = self._resolve(scope, call.callee)
        args = [self._resolve(scope, operand) for operand in call.args]
        kwargs = {name: self._resolve(scope, operand) for name, operand in call.kwargs}
        if callee is not None:
            self.escape(*self._implicit_arguments(scope, callee.value, bool(args)))
        if callee is not None and callee.is_certain and not kwargs:
            constants = [operand.value if isinstance(operand, KnownConstant) else MISSING for operand in call.args]
            if self._follow_builtin(scope, callee, args, constants):
                return
        self.call(callee, args, kwargs)

    def _implicit_arguments(self, scope: _Scope, function: object, has_arguments: bool) -> Iterator[Found | None]:
        """Yields the caller's variables that a builtin such as `locals` or `super` takes by itself."""
        reads_frame = _is_among(function, _READERS_OF_FRAME)
        if reads_frame or _is_among(function, _READERS_OF_LOCALS) or (function is vars and not has_arguments):
            for name in (*scope.values, *scope.cells):
                yield self._variable(scope, AccessPath(Root.LOCAL, name))
        if (reads_frame or function is globals) and self.watches(scope.globals):
            yield named(scope.globals, "globals()")
        if function is super and not has_arguments and scope.code.co_argcount:
            yield scope.values.get(scope.code.co_varnames[0])

    def _follow_builtin(self, scope: _Scope, callee: Found, args: _Arguments, constants: Sequence[object]) -> bool:
        """Follows a call of one of the builtins that read a known part of an object, and says whether it was one."""
        function: Any = callee.value
        first = args[0] if args else None
        if function is importlib.import_module and len(args) == 1 and type(constants[0]) is str:
            self.escape(self._module(constants[0], scope))
        elif _is_lookup(function) and args and constants[0] is not MISSING:
            name = callee.name.rpartition(".")[0] + item_suffix(constants[0])
            found = self._paths.read(Place(ITEM, function.__self__, constants[0]), name)
            self.escape(found if function.__name__ == "get" else None, *args[1:])
        elif type(function) is types.BuiltinFunctionType and type(function.__self__) is queue.SimpleQueue:
            self.stop_waiting()  # it may hand work to another thread, whose code is not reported
            return False
        elif first is None:
            return False
        elif function is len:
            self._paths.length(first)
        elif function is isinstance and _is_ordinary_class(args[-1]):
            self._paths.attribute(first, "__class__")
            self.escape(*args[1:])
        elif (function is getattr or function is hasattr) and len(args) > 1 and type(constants[1]) is str:
            attribute = self._paths.attribute(first, constants[1])
            self.escape(attribute if function is getattr else None, *args[2:])
        else:
            return False
        return True


def _is_among(value: object, objects: Iterable[object]) -> bool:
    """Like `in`, without running an `__eq__`."""
    return any(value is other for other in objects)


def _is_ordinary_class(found: Found | None) -> bool:
    """Whether an `isinstance` test against this class reads nothing but an object's class."""
    return found is not None and type(found.value) in (type, abc.ABCMeta)


def _is_lookup(function: object) -> bool:
    """Whether `function` is the `get` or the `__contains__` of a dict."""
    if type(function) is not types.BuiltinFunctionType or function.__name__ not in ("get", "__contains__"):
        return False
    return issubclass(type(function.__self__), dict)
