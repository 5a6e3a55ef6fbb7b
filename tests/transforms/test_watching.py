"""A jitted call gives what the plain function would give now, and traces again only where it must."""

import collections
import concurrent.futures
import copy
import cProfile
import dataclasses
import gc
import importlib
import pstats
import queue
import sys
import textwrap
import threading
import types
import warnings
import weakref

import numpy as np
import pytest

import xtensor as xt
from xtensor._core.program import Program
from xtensor._transforms.jit import fused
from xtensor._transforms.jitted import Jitted

PRELUDE = """
import argparse, array, builtins, collections, concurrent.futures, contextlib, contextvars, copy, dataclasses, enum
import functools, importlib, inspect, io, itertools, logging, operator, sys, threading, types, weakref
import numpy as np
import xtensor as xt
from types import SimpleNamespace as Space
from xtensor import nn, optim
class Plain:
    def __init__(self, **attributes): vars(self).update(attributes)
args = ()
"""

# A program that defines `f(x, *args)`, and a statement after which `f` gives another result. " ; " starts a line.
CHANGES = {
    "a variable": ("k = 2 ; f = lambda x: x * k", "k = 3"),
    "a variable's type": ("k = 2 ; f = lambda x: x * (3 if type(k) is float else 2)", "k = 2.0"),
    "the sign of zero": ("k = 0.0 ; f = lambda x: x * (3 if str(k) == '-0.0' else 2)", "k = -0.0"),
    "a NumPy scalar": ("k = np.float32(2) ; f = lambda x: x * float(k)", "k = np.float32(3)"),
    "a helper's variable": ("k = 2 ; g = lambda: k ; f = lambda x: x * g()", "k = 3"),
    "a variable in a comprehension": ("k = 2 ; f = lambda x: x * [k for _ in 'a'][0]", "k = 3"),
    "a variable in a generator": ("k = 2 ; def g(): yield k ; f = lambda x: x * next(g())", "k = 3"),
    "a variable in a class body": ("k = 2 ; def f(x): ;  class A: v = k ;  return x * A.v", "k = 3"),
    "a variable after an exception": (
        "k = 2 ; def f(x): ;  try: raise KeyError ;  except KeyError: return x * k", "k = 3"),
    "a variable that was missing": (
        "def f(x): ;  try: return x * k ;  except NameError: return x * 2", "k = 3"),
    "a shadowed builtin": ("f = lambda x: x * abs(2)", "globals()['abs'] = lambda _: 3"),
    "globals()": ("globals()['v'] = 2 ; f = lambda x: x * globals()['v']", "globals()['v'] = 3"),
    "eval": ("globals()['v'] = 2 ; f = lambda x: x * eval('v')", "globals()['v'] = 3"),
    "locals()": ("c = Plain(k=2) ; def f(x): ;  d = c ;  return x * locals()['d'].k", "c.k = 3"),
    "a method of an argument": (
        "k = 2 ; class M(nn.Module): ;  def __call__(self, x): return x * k ; args = (M(),) ; f = lambda x, m: m(x)",
        "k = 3"),
    "a method of a nested argument": (
        "k = 2 ; class M(nn.Module): ;  def __call__(self, x): return x * k ; args = ({'m': nn.Sequential(M())},) ; "
        "f = lambda x, d: d['m'](x)", "k = 3"),
    "an argument's class attribute": (
        "class M(nn.Module): k = 2 ; args = (M(),) ; f = lambda x, m: x * m.k", "M.k = 3"),
    "an argument's method, rebound": (
        "class M(nn.Module): k = lambda self: 2 ; args = (M(),) ; f = lambda x, m: x * m.k()", "M.k = lambda self: 3"),
    "an argument's function attribute": (
        "k = 2 ; args = (nn.Sequential(lambda x: x * k),) ; f = lambda x, m: m(x)", "k = 3"),
    "a named tuple's property": (
        "k = 2 ; class P(collections.namedtuple('P', 'a')): v = property(lambda self: k) ; args = (P(1.0),) ; "
        "f = lambda x, p: x * p.v", "k = 3"),
    "a registered unflatten": (
        "c = Plain(k=2) ; class N: k = property(lambda self: self.v) ; "
        "def make(*_): ;  n = N() ;  n.v = c.k ;  return n ; xt.tree.register_node(N, lambda n: ((), None), make) ; "
        "args = (N(),) ; f = lambda x, n: x * xt.tree.map(abs, n).k if not hasattr(n, 'v') else x * n.k", "c.k = 3"),
    "a static argument's class": (
        "class S: k = 2 ; args = (S(),) ; static = 1 ; f = lambda x, s: x * s.k", "S.k = 3"),
    "a static argument's array": (
        "args = (Plain(a=np.full(1, 2)),) ; static = 1 ; f = lambda x, s: x * int(s.a[0])", "args[0].a[0] = 3"),
    "a static function": ("k = 2 ; args = (lambda: k,) ; static = 1 ; f = lambda x, g: x * g()", "k = 3"),
    "a static argument with its own equality": (
        "class S(Plain): __hash__ = lambda self: 0; __eq__ = lambda self, other: True ; args = (S(k=2),) ; "
        "static = 1 ; f = lambda x, s: x * s.k", "args[0].k = 3"),
    "a closure": ("def make(k): return lambda x: x * k ; f = make(2)", "f.__closure__[0].cell_contents = 3"),
    "a mutable default": ("f = lambda x, d={'k': 2}: x * d['k']", "f.__defaults__[0]['k'] = 3"),
    "the defaults": ("g = lambda k=2: k ; f = lambda x: x * g()", "g.__defaults__ = (3,)"),
    "a keyword's default": ("g = lambda *, k=2: k ; f = lambda x: x * g()", "g.__kwdefaults__['k'] = 3"),
    "a function's attribute": ("g = lambda: g.k ; g.k = 2 ; f = lambda x: x * g()", "g.k = 3"),
    "a function's code": ("g = lambda: 2 ; f = lambda x: x * g()", "g.__code__ = (lambda: 3).__code__"),
    "a function, rebound": ("g = lambda: 2 ; f = lambda x: x * g()", "g = lambda: 3"),
    "a method, rebound": ("class A: k = lambda self: 2 ; a = A() ; f = lambda x: x * a.k()", "A.k = lambda self: 3"),
    "a method, shadowed": ("class A: k = lambda self: 2 ; a = A() ; f = lambda x: x * a.k()", "a.k = lambda: 3"),
    "a method, overridden": (
        "class A: k = lambda self: 2 ; class B(A): pass ; b = B() ; f = lambda x: x * b.k()", "B.k = lambda self: 3"),
    "a bound method": ("class A(Plain): g = lambda self, x: x * self.k ; a = A(k=2) ; f = a.g", "a.k = 3"),
    "a callable object": ("class A(Plain): __call__ = lambda self, x: x * self.k ; f = A(k=2)", "f.k = 3"),
    "super()": (
        "class A(Plain): g = lambda self: self.k ; class B(A): ;  def g(self): return super().g() ; b = B(k=2) ; "
        "f = lambda x: x * b.g()", "b.k = 3"),
    "a method that super() finds, rebound": (
        "class A: g = lambda self: 2 ; class B(A): ;  def g(self): return super().g() ; b = B() ; "
        "f = lambda x: x * b.g()", "A.g = lambda self: 3"),
    "a sibling class that super() finds": (
        "class A(Plain): k = 0 ; class B(A): ;  def g(self): return super().k ; "
        "class C(A): k = property(lambda self: self.v) ; class D(B, C): pass ; d = D(v=2) ; f = lambda x: x * d.g()",
        "d.v = 3"),
    "super() in a class method": (
        "class A: g = classmethod(lambda c: c.k) ; class B(A): ;  k = 2 ;  @classmethod ; "
        " def g(c): return super().g() ; f = lambda x: x * B.g()", "B.k = 3"),
    "super() as a value": (
        "class A(Plain): g = lambda self: self.k ; class B(A): ;  def g(self): return [super()][0].g() ; b = B(k=2) ; "
        "f = lambda x: x * b.g()", "b.k = 3"),
    "super with arguments": (
        "class A(Plain): g = lambda self: self.k ; class B(A): g = lambda self: super(B, self).g() ; b = B(k=2) ; "
        "f = lambda x: x * b.g()", "b.k = 3"),
    "a class attribute": ("class A: k = 2 ; f = lambda x: x * A.k", "A.k = 3"),
    "a class attribute, through a new instance": ("class A: k = 2 ; f = lambda x: x * A().k", "A.k = 3"),
    "a class attribute, shadowed": ("class A: k = 2 ; a = A() ; f = lambda x: x * a.k", "a.k = 3"),
    "a class method": ("class A: k = 2; g = classmethod(lambda c: c.k) ; f = lambda x: x * A.g()", "A.k = 3"),
    "a static method": ("k = 2 ; class A: g = staticmethod(lambda: k) ; f = lambda x: x * A().g()", "k = 3"),
    "a metaclass": ("class T(type): k = 2 ; class A(metaclass=T): pass ; f = lambda x: x * A.k", "T.k = 3"),
    "an instance's class": ("class A: k = 2 ; class B: k = 3 ; a = A() ; f = lambda x: x * a.k", "a.__class__ = B"),
    "isinstance": (
        "class A(Plain): pass ; a = A() ; f = lambda x: x * (2 if isinstance(a, A) else 3)", "a.__class__ = Plain"),
    "isinstance with a check of its own": (
        "class T(type): __instancecheck__ = lambda _, a: a.on ; class A(metaclass=T): pass ; a = Plain(on=False) ; "
        "f = lambda x: x * (3 if isinstance(a, A) else 2)", "a.on = True"),
    "a class that a call has made": (
        "A = dataclasses.make_dataclass('A', []) ; A.k = 2 ; f = lambda x: x * A.k", "A.k = 3"),
    "a method's attribute": ("class A: g = lambda _: 0 ; A.g.k = 2 ; a = A() ; f = lambda x: x * a.g.k", "A.g.k = 3"),
    "a partial's attribute": ("g = functools.partial(abs) ; g.k = 2 ; f = lambda x: x * [g][0].k", "g.k = 3"),
    "a captured model's class": (
        "class M(nn.Module): k = 2 ; class N(nn.Module): k = 3 ; m = M() ; f = lambda x: x * [m][0].k",
        "m.__class__ = N"),
    "a duration's unit": (
        "k = np.timedelta64(2, 's') ; f = lambda x: x * int(k / np.timedelta64(1, 's'))", "k = np.timedelta64(2, 'm')"),
    "a class's bases": (
        "class A: k = 2 ; class B: k = 3 ; class C(A): pass ; c = C() ; f = lambda x: x * c.k", "C.__bases__ = (B,)"),
    "a class's name": ("class A: pass ; f = lambda x: x * len(A.__name__)", "A.__name__ = 'Abc'"),
    "a class's subclasses": (
        "class A: pass ; f = lambda x: x * (2 + len(A.__subclasses__()))", "kept = type('B', (A,), {})"),
    "a signature": (
        "g = lambda k=2: k ; f = lambda x: x * inspect.signature(g).parameters['k'].default", "g.__defaults__ = (3,)"),
    "a frame's globals": (
        "globals()['v'] = 2 ; f = lambda x: x * inspect.currentframe().f_globals['v']", "globals()['v'] = 3"),
    "locals() by another name": (
        "c = Plain(k=2) ; here = locals ; def f(x): ;  d = c ;  return x * here()['d'].k", "c.k = 3"),
    "an object in a variable that the function replaces": (
        "a, b = Plain(k=2), Plain(k=2) ; h = Plain(a=a, b=b) ; def f(x): ;  h.a, h.b = h.b, h.a ;  return x * h.a.k",
        "a.k = b.k = 3"),
    "an object in a container that the function extends": (
        "a = Plain(k=2) ; s = collections.deque([a]) ; f = lambda x: s.append(0) or x * s[0].k", "a.k = 3"),
    "an instance's dict": ("a = Plain(k=2) ; f = lambda x: x * a.k", "a.__dict__ = {'k': 3}"),
    "a property": ("class A(Plain): k = property(lambda s: s.v) ; a = A(v=2) ; f = lambda x: x * a.k", "a.v = 3"),
    "a new property": ("class A(Plain): pass ; a = A(k=2) ; f = lambda x: x * a.k", "A.k = property(lambda s: 3)"),
    "a cached property": (
        "class A: ;  @functools.cached_property ;  def k(self): return 2 ; a = A() ; f = lambda x: x * a.k", "a.k = 3"),
    "a descriptor": (
        "class D(Plain): __get__ = lambda s, *_: s.v ; d = D(v=2) ; class A: k = d ; a = A() ; f = lambda x: x * a.k",
        "d.v = 3"),
    "a slot": ("class A: __slots__ = 'k' ; a = A() ; a.k = 2 ; f = lambda x: x * a.k", "a.k = 3"),
    "a slot, by a computed name": (
        "class A: __slots__ = 'k' ; a = A() ; a.k = 2 ; f = lambda x: x * getattr(a, 'K'.lower())", "a.k = 3"),
    "getattr with a computed name": ("a = Plain(k1=2) ; f = lambda x: x * getattr(a, f'k{1}')", "a.k1 = 3"),
    "getattr with a default": ("a = Plain() ; f = lambda x: x * getattr(a, 'k', 2)", "a.k = 3"),
    "hasattr": ("a = Plain(k=0) ; f = lambda x: x * (2 if hasattr(a, 'k') else 3)", "del a.k"),
    "attrgetter": ("a = Plain(k=2) ; g = operator.attrgetter('k') ; f = lambda x: x * g(a)", "a.k = 3"),
    "__getattr__": (
        "class A(Plain): __getattr__ = lambda s, n: s.d[n] ; a = A(d={'k': 2}) ; f = lambda x: x * a.k",
        "a.d['k'] = 3"),
    "__getattribute__": (
        "d = {'k': 2} ; class A: __getattribute__ = lambda s, n: d[n] ; a = A() ; f = lambda x: x * a.k", "d['k'] = 3"),
    "__getitem__": ("class A(Plain): __getitem__ = lambda s, _: s.k ; a = A(k=2) ; f = lambda x: x * a[0]", "a.k = 3"),
    "an operator": ("class A(Plain): __rmul__ = lambda s, x: x * s.k ; a = A(k=2) ; f = lambda x: x * a", "a.k = 3"),
    "__bool__": (
        "class A(Plain): __bool__ = lambda s: s.on ; a = A(on=True) ; f = lambda x: x * (2 if a else 3)",
        "a.on = False"),
    "a context manager": (
        "k = 2 ; @contextlib.contextmanager ; def scope(): yield k ; def f(x): ;  with scope() as v: return x * v",
        "k = 3"),
    "a match statement": ("a = Plain(k=2) ; def f(x): ;  match a: ;   case Plain(k=k): return x * k", "a.k = 3"),
    "a format string": ("a = Plain(k=2) ; f = lambda x: x * int('{0.k}'.format(a))", "a.k = 3"),
    "an alias": ("a = Plain(b=Plain(k=2)) ; def f(x): ;  b = a.b ;  return (lambda: x * b.k)()", "a.b.k = 3"),
    "an alias from later in a loop": (
        "a = Plain(k=2) ; def f(x): ;  for n in (0, 1): ;   if n: c = b ;   b = a ;  return x * c.k", "a.k = 3"),
    "a reassigned parameter": (
        "a = Plain(b=Plain(k=2)) ; def g(c): ;  c = c.b ;  return c.k ; f = lambda x: x * g(a)", "a.b.k = 3"),
    "one of two objects": ("a = Plain(k=2) ; f = lambda x: x * (a if x.ndim else None).k", "a.k = 3"),
    "a keyword argument": ("a = Plain(k=2) ; g = lambda _, *, c: c.k ; f = lambda x: x * g(0, c=a)", "a.k = 3"),
    "starred arguments": ("a = Plain(k=2) ; g = lambda *c, **d: c[0].k ; f = lambda x: x * g(a)", "a.k = 3"),
    "a callee that is swapped and restored": (
        "a = Plain(k=2) ; h = Plain(g=lambda c: 0) ; def f(x): ;  old = h.g ;  h.g = lambda c: c.k ;  k = h.g(a) ; "
        " h.g = old ;  return x * k", "a.k = 3"),
    "vars as keywords": (
        "a = argparse.Namespace(k=2) ; g = lambda x, k: x * k ; f = lambda x: g(x, **vars(a))", "a.k = 3"),
    "a namespace": ("a = Space(b=Space(k=2)) ; f = lambda x: x * a.b.k", "a.b.k = 3"),
    "a dataclass": (
        "@dataclasses.dataclass ; class A: k: int ; a = A(2) ; f = lambda x: x * dataclasses.asdict(a)['k']",
        "a.k = 3"),
    "a copy": ("a = Plain(k=[2]) ; f = lambda x: x * copy.deepcopy(a).k[0]", "a.k[0] = 3"),
    "an enum's value": ("class E(enum.Enum): A = [2] ; f = lambda x: x * E.A.value[0]", "E.A.value[0] = 3"),
    "a dict's item": ("d = {'k': 2} ; f = lambda x: x * d['k']", "d['k'] = 3"),
    "a dict's item, beside an item write": (
        "d = {'k': 2} ; def f(x): ;  out = {} ;  out['y'] = x * d['k'] ;  return out['y']", "d['k'] = 3"),
    "a dict that also counts calls": (
        "d = {'k': 2, 'n': 0} ; def f(x): ;  d['n'] += 1 ;  return x * dict(d)['k']", "d['k'] = 3"),
    "a list that also counts calls": ("s = [2, 0] ; def f(x): ;  s[1] += 1 ;  return x * list(s)[0]", "s[0] = 3"),
    "a dict's get": ("d = {} ; f = lambda x: x * d.get('k', 2)", "d['k'] = 3"),
    "a dict's keys": ("d = {} ; f = lambda x: x * (3 if 'k' in d else 2)", "d['k'] = 0"),
    "a dict's order": ("d = {2: 0, 3: 0} ; f = lambda x: x * next(iter(d))", "d[2] = d.pop(2)"),
    "a computed key": ("d = {'k': 2} ; key = 'k' ; f = lambda x: x * d[key]", "d['k'] = 3"),
    "an OrderedDict's order": (
        "d = collections.OrderedDict({2: 0, 3: 0}) ; f = lambda x: x * next(iter(d))", "d.move_to_end(2)"),
    "a defaultdict": ("d = collections.defaultdict(lambda: 2) ; f = lambda x: x * d['k']", "d['k'] = 3"),
    "a ChainMap": ("d = {} ; c = collections.ChainMap(d, {'k': 2}) ; f = lambda x: x * c['k']", "d['k'] = 3"),
    "a mapping proxy": ("d = {'k': 2} ; p = types.MappingProxyType(d) ; f = lambda x: x * p['k']", "d['k'] = 3"),
    "a dict's view": ("d = {'k': 2} ; v = d.values() ; f = lambda x: x * sum(v)", "d['k'] = 3"),
    "a bound builtin": ("d = {'k': 2} ; g = d.get ; f = lambda x: x * g('K'.lower())", "d['k'] = 3"),
    "a list's last item": ("s = [2] ; f = lambda x: x * s[-1]", "s.append(3)"),
    "a list's length": ("s = [0, 0] ; f = lambda x: x * len(s)", "s.append(0)"),
    "a list's truth": ("s = [] ; f = lambda x: x * (3 if s else 2)", "s.append(0)"),
    "a long list": ("s = [0] * 12000 + [2] ; f = lambda x: x * sum(s)", "s[11000] = 1"),
    "a list in a tuple": ("t = ([2],) ; f = lambda x: x * t[0][0]", "t[0][0] = 3"),
    "a set": ("s = {2} ; f = lambda x: x * max(s)", "s.add(3)"),
    "a deque": ("s = collections.deque([2, 3]) ; f = lambda x: x * s[0]", "s.rotate()"),
    "a bytearray": ("b = bytearray([2]) ; f = lambda x: x * b[0]", "b[0] = 3"),
    "an array.array": ("b = array.array('i', [2]) ; f = lambda x: x * b[0]", "b[0] = 3"),
    "a StringIO": ("s = io.StringIO('2') ; f = lambda x: x * int(s.getvalue())", "s.write('3')"),
    "a weak reference": ("a = Plain(k=2) ; r = weakref.ref(a) ; f = lambda x: x * r().k", "a.k = 3"),
    "a weak proxy": ("a = Plain(k=2) ; r = weakref.proxy(a) ; f = lambda x: x * r.k", "a.k = 3"),
    "a partial's argument": ("d = {'k': 2} ; f = functools.partial(lambda d, x: x * d['k'], d)", "d['k'] = 3"),
    "a partial's keyword": ("f = functools.partial(lambda x, k: x * k, k=2)", "f.keywords['k'] = 3"),
    "an lru_cache": ("k = 2 ; g = functools.lru_cache(lambda: k) ; f = lambda x: x * g()", "k = 3; g.cache_clear()"),
    "a cached result": ("g = functools.cache(lambda: [2]) ; f = lambda x: x * g()[0]", "g()[0] = 3"),
    "singledispatch": (
        "g = functools.singledispatch(lambda _: 2) ; f = lambda x: x * g(0)", "g.register(int, lambda _: 3)"),
    "a module's attribute": ("import settings ; f = lambda x: x * settings.k", "settings.k = 3"),
    "a module's function": ("from settings import read ; f = lambda x: x * read()", "sys.modules['settings'].k = 3"),
    "a module, by a computed name": ("import settings ; f = lambda x: x * vars(settings)['k']", "settings.k = 3"),
    "an import in the function": (
        "def f(x): ;  import settings ;  return x * settings.k", "import settings; settings.k = 3"),
    "an import of a name": ("def f(x): ;  from settings import k ;  return x * k", "import settings; settings.k = 3"),
    "import_module": ("f = lambda x: x * importlib.import_module('settings').k", "import settings; settings.k = 3"),
    "sys.modules": ("import settings ; f = lambda x: x * sys.modules['settings'].k", "settings.k = 3"),
    "a small array": ("a = np.full(2, 2) ; f = lambda x: x * int(a[0])", "a[0] = 3"),
    "a large array": ("a = np.full(10**6, 2) ; f = lambda x: x * int(a[-1])", "a[-1] = 3"),
    "a strided view": ("a = np.full((4, 4), 2) ; v = a.T[::2] ; f = lambda x: x * int(v.max())", "a[1, 2] = 3"),
    "a bfloat16 array": ("a = np.full(2, 2, xt.bfloat16.dtype) ; f = lambda x: x * int(a[0])", "a[0] = 3"),
    "an array of objects": ("a = np.array([Plain(k=2)]) ; f = lambda x: x * a[0].k", "a[0].k = 3"),
    "an array's shape": ("a = np.zeros((2, 3)) ; f = lambda x: x * len(a.T.T)", "a.resize((3, 2), refcheck=False)"),
    "a tensor": ("w = xt.full(2, 2.0) ; f = lambda x: x * w", "w[0] = 3"),
    "a captured model": ("m = nn.RMSNorm(2) ; f = lambda x: m(x)", "m.scale = m.scale * 3"),
    "a buffer": ("b = nn.Buffer(xt.full(2, 2.0)) ; f = lambda x: x * b.value", "b.value = xt.full(2, 3.0)"),
    "a value that is copied into an attribute": (
        "own, c = Plain(), Plain(scale=2) ; def f(x): ;  own.scale = c.scale ;  return x * own.scale", "c.scale = 3"),
    "a method that shares its name": (
        "class S(Plain): ;  def update(self): self.rate = 3 ; s = S(rate=2) ; o = Plain(update=lambda x: x) ; "
        "f = lambda x: o.update(x * s.rate)", "s.update()"),
    "a dict, beside a print": (
        "p = {'w': 2} ; def f(x): ;  xt.debug.print('{}', x) ;  return x * p['w']", "p['w'] = 3"),
    "a context variable": ("v = contextvars.ContextVar('v', default=2) ; f = lambda x: x * v.get()", "v.set(3)"),
    "a thread's variable": ("t = threading.local() ; t.k = 2 ; f = lambda x: x * t.k", "t.k = 3"),
    "a thread's variables": ("t = threading.local() ; f = lambda x: x * vars(t).get('k', 2)", "t.k = 3"),
    "a read on another thread": (
        "k = 2 ; def f(x): ;  with concurrent.futures.ThreadPoolExecutor() as pool: ; "
        "  return x * pool.submit(lambda: k).result()", "k = 3"),
    "a generator that has begun": (
        "k = 2 ; def g(): ;  while True: yield k ; values = g() ; next(values) ; f = lambda x: x * next(values)",
        "k = 3"),
    "a nested jit": ("k = 2 ; g = xt.jit(lambda x: x * k) ; f = lambda x: g(x)", "k = 3"),
    "a nested jit's argument": (
        "k = 2 ; class M(nn.Module): g = xt.jit(lambda self, x: x * k) ; args = (M(),) ; f = lambda x, m: m.g(x)",
        "k = 3"),
    "a nested jit that raised": (
        "k = 2 ; @xt.jit ; def g(x): raise KeyError(k) ; def f(x): ;  try: g(x) ; "
        " except KeyError as error: return x * error.args[0]", "k = 3"),
    "a branch": ("k = 2 ; f = lambda x: xt.cond(x[0] > 0, lambda: x * k, lambda: x)", "k = 3"),
    "a loop's body": ("k = 2 ; body = lambda _, x: x * k ; f = lambda x: xt.fori_loop(0, 1, body, x)", "k = 3"),
    "a scan's body": (
        "k = 2 ; body = lambda x, _: (x * k, None) ; f = lambda x: xt.scan(body, x, length=1)[0]", "k = 3"),
    "a checkpoint": ("k = 2 ; f = xt.checkpoint(lambda x: x * k)", "k = 3"),
    "a vmap": ("k = 2 ; f = xt.vmap(lambda x: x * k)", "k = 3"),
    "a backward rule": (
        "k = 2 ; g = xt.custom_vjp(xt.sum) ; g.defvjp(lambda x: (x.sum(), x), lambda x, _: (x * k,)) ; f = xt.grad(g)",
        "k = 3"),
    "a rule, replaced": (
        "g = xt.custom_jvp(lambda x: x) ; g.defjvps(lambda t, *_: t * 2) ; f = lambda x: xt.jvp(g, (x,), (x,))[1]",
        "g.defjvps(lambda t, *_: t * 3)"),
    "a schedule": (
        "k = 2 ; o = optim.sgd(lambda _: k) ; f = lambda x: o.update(x, o.init(x))[0]", "k = 3"),
    "an iterator's item": ("a = Plain(k=2) ; i = itertools.repeat(a) ; f = lambda x: x * next(i).k", "a.k = 3"),
    "a generator's variable": (
        "def g(): ;  a = Plain(k=2) ;  while True: yield a ; i = g() ; b = next(i) ; f = lambda x: x * next(i).k",
        "b.k = 3"),
    "an iterator's position": ("i = iter([2, 3]) ; f = lambda x: x * next(copy.copy(i))", "next(i)"),
    "a logger's level": (
        "log = logging.getLogger('a') ; log.setLevel(30) ; f = lambda x: x * (3 if log.isEnabledFor(10) else 2)",
        "log.setLevel(10)"),
    "the level of a logger's parent": (
        "log = logging.getLogger('a.b') ; logging.getLogger('a').setLevel(2) ; "
        "f = lambda x: x * log.getEffectiveLevel()", "log.parent.setLevel(3)"),
    "a logger's new attribute": (
        "log = logging.Logger('a') ; f = lambda x: x * getattr([log][0], 'k', 2)", "log.k = 3"),
    "a handler's level": ("h = logging.Handler(2) ; f = lambda x: x * [h][0].level", "h.setLevel(3)"),
    "data under a special name": ("class A: __k__ = [2] ; f = lambda x: x * A().__k__[0]", "A.__k__[0] = 3"),
    "a module's data under a special name": (
        "import settings ; settings.__k__ = [2] ; f = lambda x: x * [settings][0].__k__[0]", "settings.__k__[0] = 3"),
    "a method's instance": (
        "class A(Plain): g = lambda _: 0 ; a = A(k=2) ; s = [a.g] ; f = lambda x: x * list(s)[0].__self__.k",
        "a.k = 3"),
    "a method's instance, which a helper reads": (
        "class A(Plain): g = lambda _: 0 ; a = A(k=2) ; s = [a.g] ; h = lambda m: getattr(m, '__self__').k ; "
        "f = lambda x: x * h(list(s)[0])", "a.k = 3"),
    "a partial's args": (
        "a = Plain(k=2) ; s = [functools.partial(lambda _: 0, a)] ; f = lambda x: x * list(s)[0].args[0].k", "a.k = 3"),
    "a function's cells": (
        "a = Plain(k=2) ; s = [(lambda c: lambda: c)(a)] ; f = lambda x: x * list(s)[0].__closure__[0].cell_contents.k",
        "a.k = 3"),
    "a function's first defaults": (
        "g = lambda k: k ; def f(x): ;  try: return x * g() ;  except TypeError: return x * 2",
        "g.__defaults__ = (3,)"),
    "a keyword's first default": (
        "g = lambda *, k: k ; f = lambda x: x * (3 if inspect.signature(g).parameters['k'].default == 3 else 2)",
        "g.__kwdefaults__ = {'k': 3}"),
    "a module that is named like a standard one": (
        "m = types.ModuleType('code') ; exec('k = 2; g = lambda: k', vars(m)) ; f = lambda x: x * m.g()", "m.k = 3"),
}  # fmt: skip

# The same, with a statement that must not cause a trace, however often it runs.
HARMLESS = {
    "another item": ("run = {'rate': 2, 'losses': []} ; f = lambda x: x * run['rate']", "run['losses'].append(0)"),
    "a new item": ("d = {'k': 2} ; f = lambda x: x * d.get('k') if 'k' in d else x", "d[len(d)] = 0"),
    "an attribute that is named like a key": (
        "class T(Plain): step = lambda self, x: {'loss': x * self.k}['loss'] ; t = T(k=2, loss=0) ; f = t.step",
        "t.loss += 1"),
    "an attribute that no helper reads": (
        "class T(Plain): ;  def rate(self): return g(self.c) ;  def log(self): print(self.n, self.c.n) ; "
        "g = lambda c: c.k ; t = T(n=0, c=Plain(k=2, n=0)) ; f = lambda x: x * t.rate()", "t.n += 1; t.c.n += 1"),
    "an attribute, under grad": (
        "class T(Plain): ;  def loss(self, x): return (x * self.k).sum() ; "
        " def step(self, x): return xt.grad(self.loss)(x) ; t = T(k=2, n=0) ; f = t.step", "t.n += 1"),
    "an attribute, beside an alias": (
        "a = Plain(b=Plain(k=2, n=0)) ; def f(x): ;  b = a.b ;  return x * getattr(b, 'k') if b is not None else x",
        "a.b.n += 1"),
    "an attribute, beside super()": (
        "class A(Plain): g = lambda self: self.k ; class B(A): ;  def g(self): return super().g() ; "
        "b = B(k=2, n=0) ; f = lambda x: x * b.g()", "b.n += 1"),
    "a variable of code that did not run": (
        "n = 0 ; class M(nn.Module): ;  def __call__(self, x): return x * 2 ;  def log(self): print(n) ; "
        "args = (M(),) ; f = lambda x, m: m(x)", "n += 1"),
    "a module's other attribute": ("import settings ; f = lambda x: x * settings.read()", "settings.n = object()"),
    "an equal number": ("k = 2.0 ; f = lambda x: x * k", "k = float('2')"),
    "an equal NumPy scalar": ("k = np.int64(2) ; f = lambda x: x * int(k)", "k = np.int64(2)"),
    "an equal NaN": ("k = np.nan ; f = lambda x: x * (k != k)", "k = float('nan')"),
    "an equal tuple": ("k = (2, 'a') ; f = lambda x: x * k[0]", "k = tuple([2, 'a'])"),
    "equal data": ("a = np.full(2, 2) ; f = lambda x: x * int(a[0])", "a[0] = 2"),
    "the images of a list": ("s = [np.zeros(9) for _ in range(2000)] ; f = lambda x: x / len(s)", "s[0] += 1"),
    "an array whose shape is read": ("a = np.zeros(2) ; f = lambda x: x * a.shape[0]", "a += 1"),
    "a count of calls": ("c = Plain(n=0) ; def f(x): ;  c.n += 1 ;  return x * 2", "f(1)"),
    "a count in a dict": ("c = {'n': 0} ; def f(x): ;  c['n'] += 1 ;  return x * 2", "f(1); c['n'] = 0"),
    "a count in a helper": (
        "c = Plain(n=0) ; bump = lambda c: setattr(c, 'n', c.n + 1) ; f = lambda x: bump(c) or x * 2", "f(1)"),
    "a count in a nested jit": (
        "c = Plain(n=0) ; @xt.jit ; def g(x): ;  c.n += 1 ;  return x * 2 ; f = lambda x: g(x) if c else x",
        "c.n += 1"),
    "a log of calls": ("log = [] ; f = lambda x: log.append(len(log)) or x * 2", "f(1); log.clear()"),
    "a logger": (
        "log = logging.getLogger('watched') ; f = lambda x: log.debug('traced') or x * 2",
        "log.info(''); logging.getLogger(str(object()))"),
    "a logger's handler": (
        "log = logging.Logger('a') ; log.addHandler(logging.StreamHandler(io.StringIO())) ; "
        "f = lambda x: [log][0].info('traced') or x * 2", "log.info('called')"),
    "an iterator that the function advances": ("i = iter(range(99)) ; f = lambda x: x * (2 + 0 * next(i))", "next(i)"),
    "a method from a list that is only called": (
        "class T(Plain): g = lambda self: self.k ; t = T(k=2, n=0) ; s = [t.g] ; f = lambda x: x * list(s)[0]()",
        "t.n += 1"),
    "a callback's log": (
        "log = [] ; f = lambda x: xt.pure_callback(lambda v: log.append(len(log)) or v, x, x)", "log.append(0)"),
    "a callback's count": (
        "c = [0] ; def host(v): ;  c[0] += 1 ;  return v ; f = lambda x: xt.pure_callback(host, x, x)", "c[0] += 1"),
    "a cache that grows": ("g = functools.lru_cache(lambda n: 2) ; f = lambda x: x * g(0)", "g(object())"),
    "a random generator": ("r = np.random.default_rng(0) ; f = lambda x: x * (2 + int(r.random()))", "r.random()"),
    "a copy of the model": (
        "class M(nn.Module): __call__ = lambda self, x: x * 2 ; args = (M(),) ; f = lambda x, m: m(x)",
        "copy.deepcopy(args[0])"),
    "flattening a captured model": ("m = nn.RMSNorm(2) ; f = lambda x: m(x)", "m.eps = m.eps; xt.tree.leaves(m)"),
    "a setting that is set and restored": (
        "c = Plain(k=1) ; g = xt.jit(lambda x: x * c.k) ; def f(x): ;  c.k = 2 ;  y = g(x) ;  c.k = 1 ;  return y",
        "0"),
    "a loop's variable in a nested jit": (
        "def f(x): ;  for k in (1, 2): x = xt.jit(lambda x: x * k)(x) ;  return x", "0"),
}  # fmt: skip


@pytest.fixture(autouse=True)
def settings_module(tmp_path, monkeypatch):
    (tmp_path / "settings.py").write_text("k = 2\ndef read():\n    return k\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("settings", None)


@pytest.fixture
def traces(monkeypatch):
    """The jitted functions that are traced, other than the library's."""
    traced = []

    # This takes no variable from its scope, since the watcher would search the whole heap for such a closure.
    def counted(jitted, arguments, traced=traced, trace=Jitted._trace_anew):
        if not jitted._is_op:
            traced.append(jitted)
        return trace(jitted, arguments)

    monkeypatch.setattr(Jitted, "_trace_anew", counted)
    return traced


def load(program, change, scope):
    """Runs the program with its variables as globals or in cells. Gives `f`, its jitted form, `args` and the change."""
    sys.modules.pop("settings", None)
    program = program.replace(" ; ", "\n")
    namespace = {"__name__": "script"}
    exec(PRELUDE, namespace)
    if scope == "globals":
        exec(program, namespace)
        variables, apply = namespace, lambda: exec(change, namespace)
    else:
        body = f"{program}\nyield locals()\nwhile True:\n {change}\n yield"
        exec(f"def run():\n{textwrap.indent(body, ' ')}", namespace)
        steps = namespace["run"]()
        variables, apply = next(steps), lambda: next(steps)
    f = variables["f"]
    return f, xt.jit(f, static_argnums=variables.get("static")), variables.get("args", ()), apply


@pytest.mark.filterwarnings("ignore:.*at each call")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name, traces):
    x = xt.ones(2)
    # The plain function goes first once, which fills the caches that it uses.
    for scope, warmed in (("globals", False), ("cells", True)):
        f, jitted, args, change = load(*CHANGES[name], scope)
        if warmed:
            f(x, *args)
        before = [jitted(x, *args).tolist() for _ in range(3)]
        assert traces.count(jitted) == 1
        assert before == [f(x, *args).tolist()] * 3
        change()
        after = [jitted(x, *args).tolist() for _ in range(2)]
        assert after == [f(x, *args).tolist()] * 2 and after[0] != before[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_causes_no_trace(name, traces):
    x = xt.ones(2)
    for scope in ("globals", "cells"):
        f, jitted, args, change = load(*HARMLESS[name], scope)
        for _ in range(3):
            assert jitted(x, *args).tolist() == f(x, *args).tolist()
            change()
        assert traces.count(jitted) == 1


class Named:
    def __init__(self, k):
        self.k = k

    def __hash__(self):
        return 0

    def __eq__(self, other):
        return type(other) is Named


@dataclasses.dataclass(frozen=True)
class Uncompared:
    k: int = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Derived:
    given: dataclasses.InitVar[int]

    def __post_init__(self, given):
        object.__setattr__(self, "k", given)


@pytest.mark.parametrize("make", [Named, Uncompared, Derived, lambda k: Named(np.array(k))])
def test_equal_static_arguments_share_a_trace_only_if_their_attributes_are_the_same(make, traces):
    f = xt.jit(lambda x, settings: x * int(settings[0].k), static_argnums=1)
    assert make(2) == make(3)
    for k in (2, 3, 2):
        assert f(1.0, (make(k),)).item() == k
    assert len(traces) == 2


def scaled_gradient(settings, kind):
    """The identity, with `settings.k` as its derivative."""
    if kind == "vjp":
        g = xt.custom_vjp(lambda x: x)
        g.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * settings.k,))
    else:
        g = xt.custom_jvp(lambda x: x)
        g.defjvps(lambda tangent, *_: tangent * settings.k)
    return g


@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_a_rule_that_runs_after_its_function_was_traced_is_watched(kind, traces):
    settings = types.SimpleNamespace(k=2.0)
    g = scaled_gradient(settings, kind)
    inner = xt.jit(g)
    looped = xt.jit(lambda x: xt.scan(lambda x, _: (xt.checkpoint(inner)(x), None), x, length=1)[0])
    forms = [xt.grad(inner), xt.jit(xt.grad(inner)), xt.grad(looped), lambda x: xt.jvp(inner, (x,), (x,))[1]]
    for settings.k in (2.0, 3.0):
        assert [form(xt.ones(())).item() for form in forms * 2] == [settings.k] * 8
    assert traces.count(inner) == 1


def test_a_rule_takes_a_traced_tensor_that_it_reaches_by_a_computed_name():
    def loss(w):
        holder = types.ModuleType("holder")
        holder.w1 = w
        g = xt.custom_vjp(lambda x: x)
        g.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * getattr(holder, f"w{1}"),))
        return g(w)

    assert xt.grad(xt.jit(loss))(3.0).item() == 3


def test_a_rule_takes_a_traced_tensor_that_came_into_its_reach_after_an_earlier_call():
    holder = types.SimpleNamespace(w=2.0)
    g = xt.custom_vjp(lambda x: x)
    g.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * holder.w,))

    def loss(w):
        holder.w = w
        return g(w)

    assert xt.grad(g)(3.0).item() == xt.grad(copy.deepcopy(g))(3.0).item() == 2
    assert xt.grad(xt.jit(loss))(3.0).item() == 3


def test_an_eager_optimizer_follows_its_schedule():
    rate = 1.0
    optimizer, x = xt.optim.sgd(lambda _: rate), xt.ones(2)
    for rate in (1.0, 1.0, 3.0):
        assert optimizer.update(x, optimizer.init(x))[0].tolist() == [-rate] * 2


def test_a_program_that_was_compiled_ahead_follows_a_change():
    k = 2
    compiled = xt.jit(lambda x: x * k).lower(xt.ones(2)).compile()
    for k in (2, 3):
        assert compiled(xt.ones(2)).tolist() == [k, k]


def test_functions_and_shapes_that_share_what_they_write_do_not_evict_each_other(traces):
    state = types.SimpleNamespace(shape=(), calls=0)

    def count():
        state.calls += len(state.shape)

    def f(x):
        state.shape = x.shape
        count()
        return x

    functions = [xt.jit(f), xt.jit(f)]
    for _ in range(3):
        [function(xt.ones(n)) for function in functions for n in (1, 2)]
    assert len(traces) == 4


def test_a_function_of_an_installed_package_watches_that_package_alone(tmp_path, monkeypatch, traces):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "helper.py").write_text("calls = 0\ndef read(c):\n    return c.k + 0 * calls\n")
    (folder / "app.py").write_text("import helper\nk = 1\ndef f(x):\n    return x * k * helper.read(c)\n")
    monkeypatch.syspath_prepend(folder)
    app = importlib.import_module("app")
    app.c = types.SimpleNamespace(k=1)
    f = xt.jit(app.f)
    try:
        for app.k, app.c.k, app.helper.calls in ((1, 1, 0), (1, 1, 1), (2, 1, 1), (2, 3, 1)):
            assert f(1.0).item() == app.k * app.c.k
    finally:
        del sys.modules["app"], sys.modules["helper"]
    assert len(traces) == 3


def test_what_a_package_records_on_a_subclass_is_not_watched(tmp_path, monkeypatch, traces):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "schemas.py").write_text("class Base:\n    __instances__ = []\n")
    monkeypatch.syspath_prepend(folder)
    base = importlib.import_module("schemas").Base
    settings = type("Settings", (base,), {"__module__": __name__, "__instances__": [], "k": 2})
    f = xt.jit(lambda x: x * settings().k)
    try:
        for n in range(3):
            assert f(1.0).item() == 2
            settings.__instances__.append(n)
    finally:
        del sys.modules["schemas"]
    assert len(traces) == 1


def test_the_user_s_code_is_observed_inside_a_library_function():
    library_function = fused()(lambda x, scale: x * scale())
    read = lambda: k
    f = xt.jit(lambda x: library_function(x, read))
    for k in (2, 3):
        assert f(1.0).item() == k


def test_a_huge_array_is_watched_by_its_digest(monkeypatch):
    monkeypatch.setattr("xtensor._transforms.watching.contents._LARGEST_COPY", 64)
    array = np.zeros((4, 4))
    f = xt.jit(lambda x: x * int(array.sum()))
    for array[3, 3] in (2, 3):
        assert f(xt.ones(2)).tolist() == [array[3, 3]] * 2


@pytest.mark.torch
def test_a_torch_tensor_is_watched():
    import torch

    weights = torch.ones(2)
    f = xt.jit(lambda x: x * weights)
    for weights.numpy()[0] in (2, 3):
        assert f(xt.ones(2)).tolist() == weights.tolist()


def test_a_costly_comparison_warns_once_and_names_the_variable():
    run = {"table": np.zeros(10**6)}
    f = xt.jit(lambda x: x * int(run["table"][0]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f(1.0)
        assert not caught
        f(1.0)
        f(1.0)
    (warning,) = caught
    assert "run['table']" in str(warning.message) and "xt.asarray" in str(warning.message)


def test_a_value_that_keeps_changing_warns_once_by_name_and_reuses_its_executable(monkeypatch):
    run = types.SimpleNamespace(w=xt.ones(2))
    f = xt.jit(lambda: run.w + 1)
    f()
    monkeypatch.setattr("xtensor._pjrt.compile_program", None)
    with pytest.warns(xt.RecompileWarning, match=r"run\.w") as caught:
        for n in range(12):
            run.w = f()
            assert run.w.tolist() == [n + 2] * 2
    assert len(caught) == 1


def test_a_watched_call_runs_no_python(monkeypatch):
    settings, x, entered = types.SimpleNamespace(k=2, a=np.ones(2, np.float32), w=xt.ones(2)), xt.ones(2), []
    f = xt.jit(lambda x: xt.sin(x) * settings.k * settings.a * settings.w)
    f(x)
    monkeypatch.setattr(Program, "run", None)
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_name) if event == "call" else None)
    try:
        f(x)
    finally:
        sys.setprofile(None)
    assert entered == []


def test_a_stale_trace_lets_go_of_what_it_read():
    holder = types.SimpleNamespace(w=xt.ones(2) + 1)
    f, old = xt.jit(lambda x: x * holder.w), weakref.ref(holder.w)
    f(1.0), f(1)
    holder.w = xt.ones(2)
    f(1.0)
    gc.collect()
    assert old() is None


def test_a_change_by_another_thread_during_the_trace_is_seen():
    settings, has_read, has_changed = types.SimpleNamespace(k=2), threading.Lock(), threading.Lock()
    has_read.acquire(), has_changed.acquire()

    def change():
        with has_read:
            settings.k = 3
        has_changed.release()

    @xt.jit
    def f(x):
        k = settings.k
        if k == 2:
            has_read.release()
            has_changed.acquire()
        return x * k

    threading.Thread(target=change).start()
    assert [f(xt.ones(2)).tolist() for _ in range(2)] == [[2, 2], [3, 3]]


@pytest.mark.parametrize("channel", [queue.Queue, queue.SimpleQueue])
def test_a_read_by_a_thread_that_was_already_running_is_watched(channel):
    jobs = channel()
    results = channel()

    def work():
        while job := jobs.get():
            results.put(job())

    @xt.jit
    def f(x):
        jobs.put(lambda: k)
        return x * results.get()

    threading.Thread(target=work).start()
    try:
        for k in (2, 3):
            assert f(xt.ones(2)).tolist() == [k, k]
    finally:
        jobs.put(None)


@pytest.mark.filterwarnings("ignore::xtensor.errors.RecompileWarning")
def test_each_thread_gets_the_result_for_its_own_variables():
    own, start = threading.local(), threading.Barrier(4)
    f, x = xt.jit(lambda x: x * own.k), xt.ones(2)

    def work(k):
        own.k = k
        start.wait()
        return {f(x)[0].item() for _ in range(20)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, (2, 3, 2, 3))) == [{2}, {3}] * 2


def follows_a_change_and_no_other():
    """Whether `jit` learned which code ran. If it had not, `unused` would cause a trace too."""
    runs, k, unused = [], 2, 0

    class Model(xt.nn.Module):
        def __call__(self, x):
            runs.append(k)
            return x * k

        def report(self):
            return unused

    f = xt.jit(lambda model, x: model(x))
    for k, unused in ((2, 0), (2, 1), (3, 1)):  # noqa: B007
        assert f(Model(), xt.ones(2)).tolist() == [k, k]
    return runs == [2, 3]


def calls_of_the_model(profile):
    rows = pstats.Stats(profile).stats.items()
    return [row[0] for (file, _, name), row in rows if (file, name) == (__file__, "__call__")]


def test_cprofile_sees_every_call_and_stays_installed():
    with cProfile.Profile() as profile:
        installed = sys.getprofile()
        assert follows_a_change_and_no_other()
        assert sys.getprofile() is installed
    assert calls_of_the_model(profile) == [2]


@pytest.mark.parametrize(("install", "installed"), [(sys.setprofile, sys.getprofile), (sys.settrace, sys.gettrace)])
def test_a_hook_gets_its_events_and_stays_installed(install, installed):
    events, earlier = [], installed()

    def hook(frame, event, _):
        if frame.f_code.co_qualname.endswith("Model.__call__") and not event.startswith("c_"):
            events.append((event, installed()))
            return hook

    install(hook)
    try:
        assert follows_a_change_and_no_other()
        assert installed() is hook
    finally:
        install(earlier)
    lines = ["line", "line"] if install is sys.settrace else []
    assert events == [(event, hook) for event in ("call", *lines, "return") * 2]


def test_a_change_is_seen_at_a_debugger_s_prompt_and_when_the_function_starts_a_profiler():
    outcomes, earlier = [], sys.gettrace()
    sys.settrace(lambda *_: outcomes.append(follows_a_change_and_no_other()))  # Python reports nothing from in here
    try:
        (lambda: None)()
    finally:
        sys.settrace(earlier)
    assert len(outcomes) == 1

    k, profile = 2, cProfile.Profile()
    read = lambda: k
    f = xt.jit(lambda x: profile.enable() or x * read())
    for k in (2, 3):
        result = f(xt.ones(2))
        profile.disable()
        assert result.tolist() == [k, k]


def test_no_hook_is_left_behind_by_a_trace_that_raises():
    with pytest.raises(ZeroDivisionError):
        xt.jit(lambda: 1 / 0)()
    assert sys.getprofile() is None
    if sys.version_info >= (3, 12):
        assert "xtensor" not in map(sys.monitoring.get_tool, range(6))


@xt.tree.register_dataclass
@dataclasses.dataclass
class Scaled:
    x: object
    factor: object = dataclasses.field(metadata={"static": True})


class Boxed:
    def __init__(self, x, factor):
        self.x = x
        self.factor = factor


xt.tree.register_node(Boxed, lambda box: ([box.x], ("factor", box.factor)), lambda static, xs: Boxed(*xs, static[1]))


@pytest.mark.parametrize(
    ("pack", "number_in"),
    [
        (Scaled, lambda node: node.factor),
        (Boxed, lambda node: node.factor),
        (lambda x, number: Scaled(x, Scaled(None, [number])), lambda node: node.factor.factor[0]),
        (lambda x, number: {number: x}, lambda node: next(iter(node))),
        (lambda x, number: {("a", number): x}, lambda node: next(iter(node))[1]),
        (lambda x, number: collections.OrderedDict({number: x}), lambda node: next(iter(node))),
        (lambda x, number: collections.defaultdict(int, {number: x}), lambda node: next(iter(node))),
    ],
)
def test_equal_numbers_in_a_structure_do_not_share_a_trace(pack, number_in):
    traced = []
    same = xt.jit(lambda node: traced.append(repr(number_in(node))) or node)
    numbers = [1, 1.0, True, 0.0, -0.0, np.float32(1)]
    for number in numbers * 2:
        assert repr(number_in(same(pack(xt.ones(()), copy.copy(number))))) == repr(number)
    assert traced == list(map(repr, numbers))
