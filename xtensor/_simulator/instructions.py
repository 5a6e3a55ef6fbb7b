"""The meaning of each PTX instruction, in the operations of native/ptx.cc."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from xtensor._simulator.assembler import TYPES, Assembler, Flag, PtxOperand
from xtensor._simulator.ptx_text import number
from xtensor.errors import SimulationError

_PAIRS = {"f16x2": "f16", "bf16x2": "bf16", "f32x2": "f32", "s16x2": "s16", "u16x2": "u16"}
ROUNDINGS = ("rn", "rz", "rm", "rp")
_ORDERED = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6}  # the bits 1, 2 and 4 mean less, equal and greater
# The bit 8 means unordered.
_ORDERS = {**_ORDERED, **{f"{name}u": bits | 8 for name, bits in _ORDERED.items()}, "num": 7, "nan": 8}
_ORDERS |= {"lo": 1, "ls": 3, "hi": 4, "hs": 6}
_LOGIC = {"and": "bit_and", "or": "bit_or", "xor": "bit_xor"}
_ONES = {"f16": "0x3C00", "bf16": "0x3F80", "f32": "0f3F800000", "f64": "0d3FF0000000000000"}
_FLUSH = Flag.FLUSH_SOURCE | Flag.FLUSH_RESULT
_TWO_TYPES = ("cvt", "add", "sub", "fma")
_FLOAT = "rn rz rm rp ftz sat"
# Threads run one at a time, so ordering and caching change nothing.
_ACCESS = (
    "global shared shared::cta local const param param::entry param::func v2 v4 v8 nc weak volatile relaxed acquire "
    "release acq_rel cta gpu sys ca cg cs L1::evict_first L1::evict_last L1::no_allocate"
)


class Mnemonic(NamedTuple):
    """A mnemonic such as `cvt.rn.f32.s32`, taken apart."""

    name: str
    modifiers: frozenset[str]
    types: tuple[str, ...]

    @property
    def type(self) -> str:
        return self.types[-1]

    @property
    def bits(self) -> int:
        return TYPES[self.type][1]

    @property
    def is_float(self) -> bool:
        return "f" in self.type

    @property
    def rounding(self) -> int:
        return next((n for n, name in enumerate(ROUNDINGS) if self.modifiers & {name, f"{name}i"}), 0)

    @property
    def flags(self) -> int:
        known = {"ftz": _FLUSH, "sat": Flag.SATURATE, "NaN": Flag.KEEP_NAN}
        flags = sum(flag for name, flag in known.items() if name in self.modifiers)
        if "ftz" in self.modifiers and self._flushes_before_rounding:
            flags |= Flag.FLUSH_EXACT
        return flags

    @property
    def _flushes_before_rounding(self) -> bool:
        """NVIDIA does not say whether a result that would round up to the smallest normal number is flushed.

        On a card, a float32 quotient is, and so is a product that rounds to nearest.
        """
        if self.type != "f32":
            return False
        return self.name in ("div", "rcp") or (self.name == "mul" and self.rounding == 0)

    @property
    def combiner(self) -> str | None:
        """The operation by which an atomic or a reduction joins two values."""
        op = self.among(("add", "min", "max", *_LOGIC))
        if op is None:
            return None
        return f"float_{op}" if self.is_float else _LOGIC.get(op, op)

    def among(self, names: Collection[str]) -> str | None:
        """Returns the modifier that is one of `names`, if there is one."""
        return next(iter(self.modifiers.intersection(names)), None)


Meaning = Callable[..., object]
# By name and by whether the type is a float: the meaning, and the modifiers that it takes into account.
_MEANINGS: dict[tuple[str, bool], tuple[Meaning, frozenset[str]]] = {}


def _means(names: str, modifiers: str = "", floats: bool | None = None) -> Callable[[Meaning], Meaning]:
    """Registers the meaning of the instructions in `names`: for floats, for other types, or by default for both."""

    def register(meaning: Meaning) -> Meaning:
        for name in names.split():
            for is_float in (False, True) if floats is None else (floats,):
                _MEANINGS[name, is_float] = meaning, frozenset(modifiers.split())
        return meaning

    return register


@functools.cache
def parse_mnemonic(mnemonic: str) -> Mnemonic:
    name, *parts = mnemonic.split(".")
    types = tuple(part for part in parts if part in TYPES or part in _PAIRS)
    return Mnemonic(name, frozenset(parts) - set(types), types or ("b32",))


def _unknown(asm: Assembler) -> SimulationError:
    return SimulationError(f"The simulator does not know the instruction `{asm.statement}`.")


def assemble(asm: Assembler) -> None:
    """Appends the current statement."""
    form = parse_mnemonic(asm.statement.mnemonic)
    if (form.name, form.is_float) not in _MEANINGS:
        raise _unknown(asm)
    meaning, known_modifiers = _MEANINGS[form.name, form.is_float]
    has_extra_types = len(form.types) > 1 and form.name not in _TWO_TYPES
    if has_extra_types or not form.modifiers <= known_modifiers:
        raise _unknown(asm)
    if "+" in asm.statement.operands:  # arithmetic in an operand, outside an address
        raise _unknown(asm)
    if form.types[0] in _PAIRS:
        _on_each_half(asm, meaning, form, *asm.statement.operands)
    else:
        meaning(asm, form, *asm.statement.operands)


def _on_each_half(asm: Assembler, meaning: Meaning, form: Mnemonic, d: str, *operands: str) -> None:
    """Assembles an instruction on packed pairs, such as `add.f16x2`, as one instruction for each half."""
    half = form._replace(types=tuple(_PAIRS.get(name, name) for name in form.types))
    bits = TYPES[half.types[0]][1]
    if form.name in ("atom", "red"):
        raise _unknown(asm)
    results = d.split("|") if form.name == "setp" else [asm.temporary(), asm.temporary()]
    for n, result in enumerate(results):
        if form.name == "cvt":
            meaning(asm, half, result, operands[1 - n])
        else:
            halves = [asm.emit("shr", "u64", None, x, str(n * bits)) for x in operands]
            meaning(asm, half, result, *halves)
    if form.name != "setp":
        _pack(asm, d, results, bits)


def _items(vector: str) -> list[str]:
    return vector.strip("{} ").replace(",", " ").split()


def _pack(asm: Assembler, d: PtxOperand | None, parts: Collection[PtxOperand], bits: int) -> int:
    """Joins `parts` of `bits` bits each into one register, with the first part lowest."""
    shifted = []
    for n, part in enumerate(parts):
        shifted.append(asm.emit("shl", "u64", None, part, str(n * bits), source=f"u{bits}"))
    packed, *others = shifted
    for other in others:
        packed = asm.emit("bit_or", "u64", None, packed, other)
    return asm.emit("move", "u64", d, packed)


def _test(asm: Assembler, order: str, type_: str, a: PtxOperand, b: PtxOperand) -> int:
    return asm.emit("compare", "pred", None, a, b, source=type_, mode=_ORDERS[order])


@_means("mov cvta", "to global shared local const param")
def _move(asm: Assembler, form: Mnemonic, d: str, a: str) -> None:
    if a[0] == "{":
        _pack(asm, d, _items(a), form.bits // len(_items(a)))
    elif d[0] == "{":
        bits = form.bits // len(_items(d))
        for n, part in enumerate(_items(d)):
            asm.emit("shr", f"u{bits}", part, a, str(n * bits), source="u64")
    else:
        asm.emit("move", form.type, d, a)


@_means("and or xor shl shr div rem prmt", floats=False)
@_means("selp")
def _direct(asm: Assembler, form: Mnemonic, d: str, *operands: str) -> None:
    asm.emit({**_LOGIC, "selp": "select"}.get(form.name, form.name), form.type, d, *operands)


@_means("popc clz", floats=False)
def _count(asm: Assembler, form: Mnemonic, d: str, a: str) -> None:
    asm.emit(form.name, "u32", d, a, source=form.type)


@_means("not", floats=False)
def _not(asm: Assembler, form: Mnemonic, d: str, a: str) -> None:
    asm.emit("bit_xor", form.type, d, a, "-1")


@_means("neg abs", floats=False)
def _integer_sign(asm: Assembler, form: Mnemonic, d: PtxOperand, a: PtxOperand) -> None:
    negated = asm.emit("sub", form.type, None, "0", a)
    asm.emit("max", form.type, d, negated, a if form.name == "abs" else negated)


@_means("min max", "relu", floats=False)
def _integer_extremum(asm: Assembler, form: Mnemonic, d: PtxOperand, a: PtxOperand, b: PtxOperand) -> None:
    asm.emit(form.name, form.type, d, a, b)
    if "relu" in form.modifiers:
        asm.emit("max", form.type, d, d, "0")


@_means("add sub addc subc", "cc", floats=False)
def _integer_sum(asm: Assembler, form: Mnemonic, d: PtxOperand, a: PtxOperand, b: PtxOperand) -> None:
    op = "sub" if form.name.startswith("sub") else "add"
    takes_carry = form.name.endswith("c")
    if not takes_carry and "cc" not in form.modifiers:
        asm.emit(op, form.type, d, a, b)
        return
    if form.bits != 32:
        raise _unknown(asm)
    # A card subtracts by adding the complement and 1, so its flag is set where nothing was borrowed.
    carry = asm.register("carry")
    usual_carry = "1" if op == "sub" else "0"
    carry_in: PtxOperand = carry if takes_carry else usual_carry
    if op == "sub":
        b = asm.emit("bit_xor", "u32", None, b, "-1")
    total = asm.emit("add", "u64", None, a, b, source="u32")
    asm.emit("add", "u64", total, total, carry_in)
    asm.emit("move", "u32", d, total)
    if "cc" in form.modifiers:
        asm.emit("shr", "pred", carry, total, "32", source="u64")


@_means("mul mad madc", "lo hi wide cc", floats=False)
def _integer_product(asm: Assembler, form: Mnemonic, d: str, a: str, b: str, c: str | None = None) -> None:
    result = f"{form.type[0]}{2 * form.bits}" if "wide" in form.modifiers else form.type
    op = "mul_high" if "hi" in form.modifiers else "mul"
    product = asm.emit(op, result, None if c else d, a, b, source=form.type)
    if c:
        _integer_sum(asm, form._replace(types=(result,)), d, product, c)


@_means("shf", "l r wrap clamp", floats=False)
def _funnel_shift(asm: Assembler, form: Mnemonic, d: str, low: str, high: str, count: str) -> None:
    op, limit = ("bit_and", "31") if "wrap" in form.modifiers else ("min", "32")
    amount = asm.emit(op, "u32", None, count, limit)
    if "l" in form.modifiers:
        asm.emit("sub", "u32", amount, "32", amount)
    asm.emit("shr", "u32", d, _pack(asm, None, [low, high], 32), amount, source="u64")


def _field_bounds(asm: Assembler, form: Mnemonic, bounds: Sequence[str]) -> list[PtxOperand]:
    """Returns a bit field's start and length. A card takes their low 8 bits, or all 32 for a 64-bit value."""
    return [x if form.bits == 64 else asm.emit("bit_and", "u32", None, x, "255") for x in bounds]


@_means("bfe", floats=False)
def _extract_bits(asm: Assembler, form: Mnemonic, d: str, a: str, *bounds: str) -> None:
    asm.emit("bfe", form.type, d, a, *_field_bounds(asm, form, bounds))


@_means("bfi", floats=False)
def _insert_bits(asm: Assembler, form: Mnemonic, d: str, field: str, base: str, *bounds: str) -> None:
    start, length = _field_bounds(asm, form, bounds)
    emit = functools.partial(asm.emit, source=form.type)
    ones = emit("bfe", form.type, None, "-1", "0", length)
    mask = emit("shl", form.type, None, ones, start)
    shifted = emit("shl", form.type, None, field, start)
    changed = emit("bit_xor", form.type, None, shifted, base)
    changed_in_field = emit("bit_and", form.type, None, changed, mask)
    emit("bit_xor", form.type, d, changed_in_field, base)


@_means("setp", f"{' '.join(_ORDERS)} and or xor ftz")
def _compare(asm: Assembler, form: Mnemonic, d: str, a: PtxOperand, b: PtxOperand, c: PtxOperand | None = None) -> None:
    op = "float_compare" if form.is_float else "compare"
    order = _ORDERS[str(form.among(_ORDERS))]
    if c is None and "|" not in d:
        asm.emit(op, "pred", d, a, b, source=form.type, mode=order, flags=form.flags)
        return
    if isinstance(c, str) and c[0] == "!":
        c = asm.emit("bit_xor", "pred", None, c[1:], "1")
    other = asm.emit("move", "pred", None, "1" if c is None else c)
    holds = asm.emit(op, "pred", None, a, b, source=form.type, mode=order, flags=form.flags)
    for n, result in enumerate(d.split("|")):
        outcome = asm.emit("bit_xor", "pred", None, holds, str(n))  # the second result is negated
        asm.emit(_LOGIC[form.among(_LOGIC) or "and"], "pred", result, outcome, other)


@_means("add sub mul fma mad", _FLOAT, floats=True)
def _float_arithmetic(asm: Assembler, form: Mnemonic, d: PtxOperand, *operands: PtxOperand) -> None:
    op = "float_fma" if form.name == "mad" else f"float_{form.name}"
    if len(form.types) > 1:  # all but the last operand are narrower than the result
        widened = [asm.emit("float_convert", form.types[0], None, x, source=form.type) for x in operands[:-1]]
        operands = (*widened, operands[-1])
    asm.emit(op, form.types[0], d, *operands, mode=form.rounding, flags=form.flags)


@_means("min max", "ftz NaN", floats=True)
def _float_extremum(asm: Assembler, form: Mnemonic, d: PtxOperand, a: PtxOperand, *others: PtxOperand) -> None:
    for n, other in enumerate(others, 1):
        a = asm.emit(f"float_{form.name}", form.type, d if n == len(others) else None, a, other, flags=form.flags)


@_means("neg abs copysign", "ftz", floats=True)
def _float_sign(asm: Assembler, form: Mnemonic, d: PtxOperand, a: PtxOperand, size: PtxOperand | None = None) -> None:
    sign = 1 << (form.bits - 1)
    bits = f"u{form.bits}"
    if form.flags:
        a = asm.emit("float_convert", form.type, None, a, flags=form.flags)
    if size is not None:
        sign_bit = asm.emit("bit_and", bits, None, a, str(sign))
        magnitude = asm.emit("bit_and", bits, None, size, str(sign - 1))
        asm.emit("bit_or", bits, d, sign_bit, magnitude)
    elif form.name == "neg":
        asm.emit("bit_xor", bits, d, a, str(sign))
    else:
        asm.emit("bit_and", bits, d, a, str(sign - 1))


@_means("div rcp sqrt rsqrt ex2 lg2 sin cos tanh", f"{_FLOAT} approx full", floats=True)
def _float_function(asm: Assembler, form: Mnemonic, d: PtxOperand, *operands: PtxOperand) -> None:
    """An approximation is modelled by the exact function, rounded, or else by the formula that NVIDIA gives."""
    if kind := form.among(("approx", "full")):
        asm.modelled.add(f"{form.name}.{kind}")
    op = {"div": "float_div", "rcp": "float_div", "sqrt": "float_sqrt"}.get(form.name, form.name)
    if kind and form.name == "div":
        _divide_by_reciprocal(asm, form, d, *operands)
        return
    upper_half_only = kind is not None and form.type == "f64" and form.flags != 0
    if upper_half_only:
        operands = (asm.emit("bit_and", "u64", None, operands[0], "0xFFFFFFFF00000000"),)
    if form.name == "rcp":
        operands = (_ONES[form.type], *operands)
    asm.emit(op, form.type, d, *operands, mode=form.rounding, flags=form.flags)
    if upper_half_only:
        asm.emit("bit_and", "u64", d, d, "0xFFFFFFFF00000000")


def _divide_by_reciprocal(asm: Assembler, form: Mnemonic, d: PtxOperand, a: PtxOperand, b: PtxOperand) -> None:
    """Computes `a * (1 / b)`. Both forms scale up a tiny divisor. Only div.full scales down a huge divisor."""
    size = asm.emit("bit_and", "u32", None, b, "0x7FFFFFFF")
    scale = asm.emit("move", "f32", None, _ONES["f32"])
    edges = [("lt", "0f00800000", "0f4B800000")]  # below 2**-126, by 2**24
    if "full" in form.modifiers:
        edges.append(("gt", "0f7E800000", "0f3E800000"))  # above 2**126, by 1/4
    for order, edge, factor in edges:
        beyond = _test(asm, order, "u32", size, edge)
        asm.emit("select", "f32", scale, factor, scale, beyond)
    a, b = (asm.emit("float_mul", "f32", None, x, scale, flags=form.flags) for x in (a, b))
    inverse = asm.emit("float_div", "f32", None, _ONES["f32"], b, flags=Flag.FLUSH_RESULT)
    asm.emit("float_mul", "f32", d, a, inverse, flags=form.flags)


@_means("cvt", f"{_FLOAT} rni rzi rmi rpi")
def _convert(asm: Assembler, form: Mnemonic, d: PtxOperand, a: PtxOperand) -> None:
    result, source = form.types
    if "f" not in result + source:
        if "sat" in form.modifiers:
            raise _unknown(asm)
        op = "move"
    elif "f" in result and "f" in source:
        op = "float_integral" if form.among(("rni", "rzi", "rmi", "rpi")) else "float_convert"
    else:
        op = "from_integer" if "f" in result else "to_integer"
    # Only float32 is flushed, and a card does not flush it on its way to float16.
    flags = form.flags
    if source != "f32" or result == "f16":
        flags &= ~Flag.FLUSH_SOURCE
    if result != "f32":
        flags &= ~Flag.FLUSH_RESULT
    asm.emit(op, result, d, a, source=source, mode=form.rounding, flags=flags)


def _address(asm: Assembler, text: str) -> tuple[int, int]:
    base, _, offset = re.sub(r"[\[\]\s]", "", text).partition("+")
    return asm.resolve(base), number(offset or "0")


def _access(
    asm: Assembler, form: Mnemonic, op: str, value: PtxOperand | None, base: int, offset: int, count: int = 1
) -> int:
    """Emits a load or a store. An access that starts a vector of `count` elements must be aligned for the vector."""
    source = "u32" if form.among(("shared", "shared::cta")) else "u64"  # the type of the address
    d, stored = (value, "0") if op == "load" else ("_", value or "0")
    alignment = count * form.bits // 8
    return asm.emit(op, form.type, d, base, asm.constant(offset), stored, source=source, mode=alignment)


@_means("ld st", _ACCESS)
def _load_or_store(asm: Assembler, form: Mnemonic, first: str, second: str) -> None:
    if form.name == "ld":
        op = "load"
        values = _items(first)
        address = second
    else:
        op = "store"
        values = _items(second)
        address = first
    base, offset = _address(asm, address)
    if len(values) > 1:  # a load may overwrite its own address
        base = asm.emit("move", "u64", None, base)
    used = asm.used_bytes
    asm.used_bytes = None
    size = form.bits // 8
    for n, value in enumerate(values):
        if used is None:
            _access(asm, form, op, asm.resolve(value), base, offset + n * size, 1 if n else len(values))
            continue
        # Only the bytes that are used are read, since the others may lie past the end of the buffer.
        load_byte = functools.partial(_access, asm, form._replace(types=("u8",)), "load", None, base)
        parts = []
        for at in range(n * size, (n + 1) * size):
            is_used = used & (1 << at)
            parts.append(load_byte(offset + at) if is_used else asm.constant(0))
        asm.emit("move", form.type, value, _pack(asm, None, parts, 8))


@_means("atom red", f"{_ACCESS} add min max and or xor cas exch noftz")
def _atomic(asm: Assembler, form: Mnemonic, *operands: str) -> None:
    asm.has_atomics = True
    olds, address, updates, *swapped = operands if form.name == "atom" else ("", *operands)
    base, offset = _address(asm, address)
    base = asm.emit("move", "u64", None, base)
    # Global memory's float32 sum flushes subnormals, whatever the kernel asks for.
    flushes = form.type == "f32" and not form.among(("noftz", "shared", "shared::cta"))
    for n, update in enumerate(_items(updates)):
        at = offset + n * form.bits // 8
        old = _access(asm, form, "load", None, base, at)
        if form.combiner:
            new = asm.emit(form.combiner, form.type, None, old, update, flags=_FLUSH if flushes else 0)
        elif swapped:
            same = _test(asm, "eq", form.type, old, update)
            new = asm.emit("select", form.type, None, swapped[0], old, same)
        else:
            new = asm.resolve(update)
        _access(asm, form, "store", new, base, at)
        asm.emit("move", form.type, _items(olds)[n] if olds else "_", old)


@_means("griddepcontrol membar fence", "wait launch_dependents cta gl gpu sys sc acq_rel")
def _order_only(asm: Assembler, form: Mnemonic) -> None:
    """Kernels and threads run one at a time."""


@_means("bar barrier", "sync cta aligned warp")
def _barrier(asm: Assembler, form: Mnemonic, which: str, *count: str) -> None:
    if "warp" in form.modifiers:
        _require_whole_warp(asm, which)
    elif count or which != "0":
        raise _unknown(asm)
    asm.wait("warp_sync" if "warp" in form.modifiers else "block_sync")


def _require_whole_warp(asm: Assembler, members: str) -> None:
    if members.lower() not in ("-1", "0xffffffff"):
        raise _unknown(asm)


def _from_lanes(asm: Assembler, value: PtxOperand, lanes: Collection[PtxOperand]) -> list[int]:
    """Reads `value` from each of `lanes` of the warp."""
    offered = asm.emit("move", "u64", None, value)
    asm.wait("warp_sync")
    taken = [asm.emit("read_lane", "u64", None, offered, lane) for lane in lanes]
    asm.wait("warp_sync")
    return taken


@_means("shfl", "sync up down bfly idx", floats=False)
def _shuffle(asm: Assembler, form: Mnemonic, d: str, a: str, b: str, c: str, members: str) -> None:
    _require_whole_warp(asm, members)

    def emit(op: str, *operands: PtxOperand) -> int:
        return asm.emit(op, "s32", None, *operands)

    mode = str(form.among(("up", "down", "bfly", "idx")))
    step = emit("bit_and", b, "31")
    segment = emit("bit_and", emit("shr", c, "8"), "31")
    first = emit("bit_and", "%laneid", segment)
    within = emit("bit_xor", segment, "31")
    limit = emit("bit_or", first, emit("bit_and", c, within))
    if mode == "idx":
        lane = emit("bit_or", first, emit("bit_and", step, within))
    else:
        lane = emit({"up": "sub", "down": "add", "bfly": "bit_xor"}[mode], "%laneid", step)
    valid = _test(asm, "ge" if mode == "up" else "le", "s32", lane, limit)
    source_lane = emit("select", lane, "%laneid", valid)
    (shuffled,) = _from_lanes(asm, a, [source_lane])
    for result, value in zip(d.split("|"), [shuffled, valid]):
        asm.emit("move", "b32", result, value)


@_means("redux", "sync add min max and or xor NaN")
def _warp_reduction(asm: Assembler, form: Mnemonic, d: str, a: PtxOperand, members: str) -> None:
    others = asm.emit("bit_xor", "u32", None, members, asm.emit("shl", "u32", None, "1", "%laneid"))
    total = asm.emit("move", form.type, None, a)
    for lane, value in enumerate(_from_lanes(asm, a, list(map(str, range(32))))):
        counts = asm.emit("shr", "pred", None, others, str(lane), source="u32")
        joined = asm.emit(str(form.combiner), form.type, None, total, value, flags=form.flags)
        asm.emit("select", form.type, total, joined, total, counts)
    asm.emit("move", form.type, d, total)


@_means("ldmatrix stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta", floats=False)
def _matrix_access(asm: Assembler, form: Mnemonic, first: str, second: str) -> None:
    """Lane 8m + r has the address of row r of matrix m. Lane 4r + c holds its elements 2c and 2c + 1."""
    op, values, address = ("load", first, second) if form.name == "ldmatrix" else ("store", second, first)

    def emit(op: str, *operands: PtxOperand) -> int:
        return asm.emit(op, "u32", None, *operands)

    base, offset = _address(asm, address)
    row = emit("shr", "%laneid", "2")
    column = emit("shl", emit("bit_and", "%laneid", "3"), "1")
    places = [(row, column), (row, emit("add", column, "1"))]
    if "trans" in form.modifiers:
        places = [(c, r) for r, c in places]
    lanes = [emit("add", r, str(8 * m)) for m in range(len(_items(values))) for r, _ in places]
    starts = iter(_from_lanes(asm, base, lanes))
    for value in _items(values):
        halves = []
        for n, (_, c) in enumerate(places):
            at = asm.emit("add", "u64", None, next(starts), emit("shl", c, "1"))
            stored = None if op == "load" else emit("shr", value, str(16 * n))
            halves.append(_access(asm, form, op, stored, at, offset))
        if op == "load":
            _pack(asm, value, halves, 16)
    asm.wait("warp_sync")
