"""Pytrees: nests of tuples, lists, dicts, None and registered classes, with anything else as a leaf."""

from __future__ import annotations

import builtins
import collections
import dataclasses
import numbers
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from xtensor._pjrt import PyTreeDef, PyTreeRegistry, native
from xtensor._pjrt.bindings import jax_containers
from xtensor.errors import ArgumentError

__all__ = [
    "flatten", "flatten_with_path", "keystr", "leaves", "map", "map_with_path", "register_dataclass", "register_node",
    "structure", "unflatten",
]  # fmt: skip

_Class = TypeVar("_Class", bound=type)
_IsLeaf = Callable[[Any], bool] | None
_Path = tuple[Any, ...]
_Flatten = Callable[[Any], tuple[Iterable[Any], Any]]
_Unflatten = Callable[[Any, Any], Any]

# Two structures are equal whatever the order of their dicts, except in the second, which keys the traces of `jit`.
# The second also tells apart equal numbers that trace differently, such as 1, 1.0 and True.
_registry, _ordered_registry = _registries = tuple([PyTreeRegistry(enable_dict=False) for _ in range(2)])
_DictKey: Any = type(PyTreeRegistry().flatten_with_path({0: 0}, None)[0][0][0][0])
_Named = collections.namedtuple("_Named", "field")
_AttributeKey: Any = type(_registry.flatten_with_path(_Named(0), None)[0][0][0][0])
_follows_jax = False  # `from_jax` sets this, and JAX's containers are ours from then on
_adopting = threading.Lock()


def flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves, with those of a dict sorted by key, and the structure, from which `unflatten` restores its order."""
    found = _registry.flatten(tree, is_leaf)
    return flatten(tree, is_leaf) if _adopt_from_jax(found[0]) else found


def flatten_with_path(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[tuple[_Path, Any]], PyTreeDef]:
    """Like `flatten`, with each leaf as `(path, leaf)`."""
    found = _registry.flatten_with_path(tree, None if is_leaf is None else lambda _, node: is_leaf(node))
    return flatten_with_path(tree, is_leaf) if _adopt_from_jax(leaf for _, leaf in found[0]) else found


def unflatten(treedef: PyTreeDef, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return treedef.unflatten(leaves)


def leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    """The leaves, in the order of `flatten`."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: _IsLeaf = None) -> PyTreeDef:
    """The tree without its leaves."""
    return flatten(tree, is_leaf)[1]


def keystr(path: _Path) -> str:
    """A path as it would be written in Python, such as `['layers'][0].weight`."""
    return "".join([str(key) for key in path])


def _step_of(key: object) -> str:
    """One step of a path, as the plain key, attribute name or index that it stands for."""
    return str(next((getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field)), key))


def _matching(treedef: PyTreeDef, others: Sequence[Any]) -> list[list[Any]]:
    try:
        return [treedef.flatten_up_to(other) for other in others]
    except ValueError as problem:
        cause = str(problem)[:300]
        raise ArgumentError(f"[tree.map] The trees must have the same structure. {cause}") from None


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """A tree of `f(leaf, *other_leaves)`, with the structure of `tree`.

    >>> xt.tree.map(lambda a, b: a + b, {"w": 1, "b": [2]}, {"b": [20], "w": 10})
    {'w': 11, 'b': [22]}
    """
    found, treedef = flatten(tree, is_leaf)
    return treedef.unflatten(list(builtins.map(f, found, *_matching(treedef, rest))))


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """Like `map`, calling `f(path, leaf, *other_leaves)`."""
    found, treedef = flatten_with_path(tree, is_leaf)
    return treedef.unflatten([f(*pair, *others) for pair, *others in zip(found, *_matching(treedef, rest))])


def register_node(
    cls: _Class,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Any], Any],
    flatten_with_keys: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]] | None = None,
) -> _Class:
    """Makes `cls` a container: `flatten(x)` gives `(children, static)`, and `unflatten(static, children)` an
    instance. `static` must be hashable, and `jit` traces again when it changes."""
    _check_new(cls)
    _registry.register_node(cls, flatten, unflatten, flatten_with_keys)
    _register_exactly(cls, flatten, unflatten, flatten_with_keys)
    return cls


def _register_own(
    cls: type, flatten: _Flatten, unflatten: _Unflatten, flatten_with_keys: _Flatten | None = None
) -> None:
    """For a container whose static data is already compared as `jit` needs, which spares each call that work."""
    _check_new(cls)
    for registry in _registries:
        registry.register_node(cls, flatten, unflatten, flatten_with_keys)


def _register_exactly(cls: type, flatten: _Flatten, unflatten: _Unflatten, flatten_with_keys: _Flatten | None) -> None:
    def with_exact_static(function: _Flatten) -> _Flatten:
        def flatten_exactly(node: Any) -> tuple[Iterable[Any], _Exact]:
            children, static = function(node)
            return children, _Exact((static,))

        return flatten_exactly

    with_keys = flatten_with_keys and with_exact_static(flatten_with_keys)
    _ordered_registry.register_node(
        cls, with_exact_static(flatten), lambda exact, children: unflatten(exact[0], children), with_keys
    )


class _Exact(tuple[Any, ...]):
    """Equal to another only if the numbers inside have the same types, and zeros the same signs."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Exact) and tuple.__eq__(self, other) and all(builtins.map(_are_alike, self, other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def _are_alike(first: Any, second: Any) -> bool:
    """For two values that are equal."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, numbers.Number):
        return repr(first) == repr(second)
    if isinstance(first, dict):
        return _are_alike(list(first.items()), list(second.items()))
    if dataclasses.is_dataclass(first):
        names = [field.name for field in dataclasses.fields(first) if field.compare]
        return all(_are_alike(getattr(first, name), getattr(second, name)) for name in names)
    if isinstance(first, set | frozenset):
        return sorted(builtins.map(repr, first)) == sorted(builtins.map(repr, second))
    return not isinstance(first, tuple | list) or all(builtins.map(_are_alike, first, second))


def register_dataclass(
    cls: _Class, data_fields: Sequence[str] | None = None, meta_fields: Sequence[str] | None = None
) -> _Class:
    """Makes a dataclass a container. Fields are children, except those in `meta_fields`, which by default are
    the ones declared with `metadata={"static": True}`."""
    if not dataclasses.is_dataclass(cls):
        raise ArgumentError(f"[tree.register_dataclass] {cls!r} is not a dataclass. Use tree.register_node.")
    _check_new(cls)
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    if meta_fields is None and data_fields is None:
        meta_fields = [name for name, field in fields.items() if field.metadata.get("static")]
    if meta_fields is None:
        meta_fields = [name for name in fields if name not in (data_fields or ())]
    if data_fields is None:
        data_fields = [name for name in fields if name not in meta_fields]
    if sorted([*data_fields, *meta_fields]) != sorted(fields):
        raise ArgumentError(
            f"[tree.register_dataclass] data_fields and meta_fields must name each of {list(fields)} once."
        )
    _registry.register_dataclass_node(cls, list(data_fields), list(meta_fields))
    if meta_fields:
        _register_fields_exactly(cls, tuple(data_fields), tuple(meta_fields))
    else:
        _ordered_registry.register_dataclass_node(cls, list(data_fields), [])
    return cls


def _register_fields_exactly(cls: type, data_fields: tuple[str, ...], meta_fields: tuple[str, ...]) -> None:
    def flatten_fields(node: Any) -> tuple[list[Any], _Exact]:
        return [getattr(node, name) for name in data_fields], _Exact([getattr(node, name) for name in meta_fields])

    def with_keys(node: Any) -> tuple[list[tuple[Any, Any]], _Exact]:
        children, static = flatten_fields(node)
        return list(zip(builtins.map(_AttributeKey, data_fields), children)), static

    def from_fields(static: _Exact, children: Sequence[Any]) -> Any:
        return cls(**dict(zip(data_fields, children)), **dict(zip(meta_fields, static)))

    _ordered_registry.register_node(cls, flatten_fields, from_fields, with_keys)


def _check_new(cls: type) -> None:
    if _registry.is_node(cls):
        raise ArgumentError(f"[tree] {cls.__name__} is already registered as a container.")


def _adopt_from_jax(found: Iterable[Any]) -> bool:
    """Registers the classes of those leaves that JAX takes for containers. If there are any, flatten again."""
    if not _follows_jax:
        return False
    kinds = [kind for kind in set(builtins.map(type, found)) if jax_containers.is_node(kind)]
    unknown = [kind for kind in kinds if not _registry.is_node(kind)]
    for kind in unknown:
        with _adopting:
            if not _registry.is_node(kind):
                _register_own(kind, _flatten_as_jax, unflatten, _flatten_with_keys_as_jax)
    return bool(unknown)


def _flatten_as_jax(node: Any) -> tuple[list[Any], PyTreeDef]:
    return jax_containers.flatten(node, lambda other: other is not node)


def _flatten_with_keys_as_jax(node: Any) -> tuple[list[tuple[Any, Any]], PyTreeDef]:
    children, treedef = jax_containers.flatten_with_path(node, lambda _, other: other is not node)
    return [(path[0], child) for path, child in children], treedef


class _Keys(tuple[Any, ...]):
    """A dict's keys in its own order, which comparisons ignore."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keys) and set(self) == set(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(frozenset(self))


def _register_dict(registry: Any, cls: type, flatten_dict: Any, unflatten_dict: Any) -> None:
    def with_keys(mapping: Any) -> tuple[Any, Any]:
        children, static = flatten_dict(mapping)
        return list(zip(builtins.map(_DictKey, sorted(mapping)), children)), static

    registry.register_node(cls, flatten_dict, unflatten_dict, with_keys)


_flatten_dict = types.MethodType(native.flatten_dict, _Exact)


def _flatten_unordered(mapping: Any) -> tuple[Any, Any]:
    return _flatten_dict(mapping)[0], _Keys(mapping)


for _each, _keys in ((_registry, _Keys), (_ordered_registry, _Exact)):
    _register_dict(_each, dict, _flatten_dict if _keys is _Exact else _flatten_unordered, native.unflatten_dict)
    _register_dict(
        _each,
        collections.defaultdict,
        lambda mapping, keys=_keys: (_flatten_dict(mapping)[0], (keys(mapping), mapping.default_factory)),
        lambda static, children: collections.defaultdict(static[1], native.unflatten_dict(static[0], children)),
    )
register_node(
    collections.OrderedDict,
    lambda mapping: (list(mapping.values()), tuple(mapping)),
    lambda keys, children: collections.OrderedDict(zip(keys, children)),
    lambda mapping: ([(_DictKey(key), child) for key, child in mapping.items()], tuple(mapping)),
)
