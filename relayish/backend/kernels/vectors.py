"""A scalar or a vector in LLVM, with NumPy's arithmetic. An operator's `lanes` is written on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir as ll

from relayish.backend.kernels import activations, halves
from relayish.ir import dtypes as dt

WORD = ll.IntType(64)
_TYPES: dict[str, Any] = {
    dt.FLOAT32: ll.FloatType(), dt.FLOAT64: ll.DoubleType(),
    **{name: ll.IntType(one.bits) for name, one in dt.RECORDS.items() if not one.is_float},
    dt.FLOAT16: ll.IntType(16), dt.BFLOAT16: ll.IntType(16),
}  # fmt: skip
_HALVES = (dt.FLOAT16, dt.BFLOAT16)


def suffix(dtype: str) -> str:
    """As in the names of LLVM's intrinsics."""
    return f"{'f' if dt.of(dtype).is_float and dtype not in _HALVES else 'i'}{dt.of(dtype).bits}"


def llvm_type(dtype: str, lanes: int = 0) -> Any:
    return ll.VectorType(_TYPES[dtype], lanes) if lanes else _TYPES[dtype]


def constant(type_: Any, number: Any) -> Any:
    if isinstance(type_, ll.VectorType):
        return ll.Constant(type_, [ll.Constant(type_.element, number)] * type_.count)
    return ll.Constant(type_, number)


def call(builder: Any, name: str, result: Any, args: Sequence[Any]) -> Any:
    declared = builder.module.globals.get(name)
    if declared is None:
        declared = ll.Function(
            builder.module, ll.FunctionType(result, [a.type for a in args]), name
        )
    return builder.call(declared, args)


def _arithmetic(whole: str, real: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        instruction = getattr(self.builder, real if self.is_float else whole)
        return self.like(instruction(self.raw, self.of(other).raw))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Any]:
    def apply(self: Value, other: Any) -> Value:
        b = self.builder
        compare = b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered
        compare = compare if self.is_float else b.icmp_signed
        return self.like(compare(symbol, self.raw, self.of(other).raw), dt.BOOL)

    return apply


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda self, *others: self.intrinsic(name, *others)


def _function(name: str) -> Callable[[Value], Value]:
    """Ours for float32, and the C library's for float64."""
    ours = getattr(activations, name)
    return lambda self: ours(self) if self.dtype == dt.FLOAT32 else self.libm(name)


class Value:
    """`lanes` is 0 for a scalar. `faults` collects, for one kernel, the lanes that must fail."""

    def __init__(
        self, builder: Any, raw: Any, dtype: str, lanes: int = 0, faults: list[Value] | None = None
    ) -> None:
        self.builder, self.raw, self.dtype, self.lanes = builder, raw, dtype, lanes
        self.faults = [] if faults is None else faults

    @property
    def is_float(self) -> bool:
        return dt.of(self.dtype).is_float

    def like(self, raw: Any, dtype: str | None = None) -> Value:
        return Value(self.builder, raw, dtype or self.dtype, self.lanes, self.faults)

    def of(self, other: Any) -> Value:
        """A number, or a scalar, in this value's dtype and lanes."""
        if isinstance(other, Value):
            return other.splat(self.lanes) if self.lanes and not other.lanes else other
        return self.like(constant(self.raw.type, float(other) if self.is_float else int(other)))

    def splat(self, lanes: int) -> Value:
        if not lanes:
            return self
        empty = ll.Constant(llvm_type(self.dtype, lanes), ll.Undefined)
        first = self.builder.insert_element(empty, self.raw, ll.IntType(32)(0))
        raw = self.builder.shuffle_vector(
            first, empty, ll.Constant(llvm_type(dt.INT32, lanes), None)
        )
        return Value(self.builder, raw, self.dtype, lanes, self.faults)

    def lane(self, index: int) -> Value:
        return Value(
            self.builder, self.builder.extract_element(self.raw, ll.IntType(32)(index)), self.dtype
        )

    def picked(self, other: Value, lanes: Sequence[int]) -> Value:
        """Of this one's lanes followed by the other's."""
        order = ll.Constant(ll.VectorType(ll.IntType(32), len(lanes)), list(lanes))
        return self.like(self.builder.shuffle_vector(self.raw, other.raw, order))

    def interleaved(self, other: Value, start: int) -> Value:
        """Half the lanes of each, from `start` on, in turn."""
        picks = [start + i // 2 + i % 2 * self.lanes for i in range(self.lanes)]
        return self.picked(other, picks)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes pairwise into one scalar."""
        value = self
        while value.lanes > 1:
            half = value.lanes // 2
            picks = (
                ll.Constant(llvm_type(dt.INT32, half), list(range(s, s + half))) for s in (0, half)
            )
            parts = (self.builder.shuffle_vector(value.raw, value.raw, pick) for pick in picks)
            value = combine(*(Value(self.builder, part, self.dtype, half) for part in parts))
        return value.lane(0) if value.lanes else value

    def any(self) -> Value:
        if not self.lanes:
            return self
        packed = self.builder.bitcast(self.raw, ll.IntType(self.lanes))
        return Value(
            self.builder, self.builder.icmp_unsigned("!=", packed, packed.type(0)), dt.BOOL
        )

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __truediv__ = _arithmetic("sub", "fsub"), _arithmetic("sdiv", "fdiv")
    __and__, __or__, __xor__ = (_arithmetic(name, name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _arithmetic("shl", ""), _arithmetic("ashr", "")
    truncated_remainder = _arithmetic("srem", "frem")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    sqrt = _intrinsic("sqrt")
    floor, ceil, rint, copysign = map(_intrinsic, ("floor", "ceil", "rint", "copysign"))
    exp, expm1, log, log1p = map(_function, ("exp", "expm1", "log", "log1p"))
    erf, sin, cos, tanh = map(_function, ("erf", "sin", "cos", "tanh"))

    def __rsub__(self, other: Any) -> Value:
        return self.of(other) - self

    def __rtruediv__(self, other: Any) -> Value:
        return self.of(other) / self

    def __neg__(self) -> Value:
        return self.like(self.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == dt.BOOL else -1)

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def select(self, yes: Value, no: Any) -> Value:
        return yes.like(self.builder.select(self.raw, yes.raw, yes.of(no).raw))

    def maximum(self, other: Any) -> Value:
        """NaN on either side gives NaN."""
        if self.dtype == dt.BOOL:
            return self | other
        return ((self > other) | (self != self)).select(self, other)

    def minimum(self, other: Any) -> Value:
        if self.dtype == dt.BOOL:
            return self & other
        return ((self < other) | (self != self)).select(self, other)

    def clamp(self, low: Any, high: Any) -> Value:
        """Keeps NaN, in the form that is one instruction for each bound."""
        capped = (self > high).select(self.of(high), self)
        return capped if low is None else (capped < low).select(self.of(low), capped)

    def fma(self, factor: Any, addend: Any) -> Value:
        return (
            self.intrinsic("fmuladd", factor, addend) if self.is_float else self * factor + addend
        )

    def high_product(self, other: Value) -> Value:
        """Of int32s, over 2^31 and rounded. Even and odd lanes are widened where they lie."""
        if self.lanes < 2:
            wide = self.astype(dt.INT64) * other.astype(dt.INT64)
            return (wide + 2**30 >> 31).astype(dt.INT32)
        b, pairs = self.builder, llvm_type(dt.INT64, self.lanes // 2)
        x, y = (Value(b, b.bitcast(v.raw, pairs), dt.INT64, pairs.count) for v in (self, other))
        even, odd = (x << 32 >> 32) * (y << 32 >> 32), (x >> 32) * (y >> 32)
        low, high = (
            b.bitcast(v.raw, self.raw.type) for v in (even + 2**30 >> 31, odd + 2**30 << 1)
        )
        picks = [lane + lane % 2 * self.lanes for lane in range(self.lanes)]
        return self.like(b.shuffle_vector(low, high, ll.Constant(self.raw.type, picks)))

    def _divided(self, other: Value) -> tuple[Value, Value]:
        """Quotient and remainder, rounded down as in Python."""
        if self.is_float:
            rest = self.truncated_remainder(other)
            quotient = (self - rest) / other
        else:
            self.faults.append(other == 0)
            # The processor traps on these two divisors; dividing by -1 is negation.
            divisor = ((other == 0) | (other == -1)).select(self.of(1), other)
            rest = self.truncated_remainder(divisor)
            quotient = (other == -1).select(-self, self / divisor)
        over = (rest != 0) & ((rest < 0) ^ (other < 0))
        return over.select(quotient - 1, quotient), over.select(rest + other, rest)

    def __floordiv__(self, other: Any) -> Value:
        other = self.of(other)
        quotient = self._divided(other)[0]
        return (other == 0).select(self / other, quotient.rint()) if self.is_float else quotient

    def __mod__(self, other: Any) -> Value:
        return self._divided(self.of(other))[1]

    def __pow__(self, other: Value) -> Value:
        if self.is_float:
            return self.intrinsic("pow", other)
        self.faults.append(other < 0)
        result, base = self.of(1), self
        for bit in range(8 * dt.of(self.dtype).itemsize - 1):
            result = ((other >> bit & 1) != 0).select(result * base, result)
            base = base * base
        return result

    def unless(self, rare: Value, otherwise: Callable[[], Value]) -> Value:
        """In the lanes of `rare`, a value that is computed only if there are any."""
        usual = self.builder.block
        with self.builder.if_then(rare.any().raw, False):
            mended, side = rare.select(otherwise(), self), self.builder.block
        either = self.builder.phi(self.raw.type)
        either.add_incoming(self.raw, usual)
        either.add_incoming(mended.raw, side)
        return self.like(either)

    def scaled(self, power: Value) -> Value:
        """Times 2 to a whole `power`, for 16 float32 lanes with AVX-512."""
        every, current_rounding = ll.IntType(16)(-1), ll.IntType(32)(4)
        args = [self.raw, power.raw, self.raw, every, current_rounding]
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return self.like(call(self.builder, name, self.raw.type, args))

    def sigmoid(self) -> Value:
        return activations.sigmoid(self) if self.dtype == dt.FLOAT32 else 1 / (1 + (-self).exp())

    def suffix(self, dtype: str | None = None) -> str:
        return (f"v{self.lanes}" if self.lanes else "") + suffix(dtype or self.dtype)

    def intrinsic(self, name: str, *others: Any) -> Value:
        args = [self.raw, *(self.of(other).raw for other in others)]
        return self.like(call(self.builder, f"llvm.{name}.{self.suffix()}", self.raw.type, args))

    def libm(self, name: str) -> Value:
        if not self.lanes:
            return self.like(
                call(
                    self.builder, name + "f" * (self.dtype == dt.FLOAT32), self.raw.type, [self.raw]
                )
            )
        raw = self.raw
        for index in range(self.lanes):
            raw = self.builder.insert_element(
                raw, self.lane(index).libm(name).raw, ll.IntType(32)(index)
            )
        return self.like(raw)

    def view(self, dtype: str) -> Value:
        return self.like(self.builder.bitcast(self.raw, llvm_type(dtype, self.lanes)), dtype)

    def astype(self, dtype: str) -> Value:
        b, type_ = self.builder, llvm_type(dtype, self.lanes)
        to_float, wider = dt.of(dtype).is_float, dt.of(dtype).itemsize > dt.of(self.dtype).itemsize
        if dtype == self.dtype:
            return self
        if self.dtype in _HALVES:
            return halves.widened(self).astype(dtype)
        if dtype in _HALVES:
            return halves.narrowed(self.astype(dt.FLOAT32), dtype)
        if dtype == dt.BOOL:
            return self != 0
        if self.is_float and not to_float and self.lanes:
            # LLVM would do its saturating cast one lane at a time.
            low, high = dt.of(dtype).limits
            inside = self.like(b.fptosi((self > low).select(self, low).raw, type_), dtype)
            beyond = (self == self).select(inside.of(high), 0)
            return (self < high + 1).select(inside, beyond)
        if self.is_float and not to_float:
            name = f"llvm.fptosi.sat.{self.suffix(dtype)}.{self.suffix()}"
            return self.like(call(b, name, type_, [self.raw]), dtype)
        if not dt.of(self.dtype).signed:
            convert = b.uitofp if to_float else b.zext
        elif to_float:
            convert = b.sitofp if not self.is_float else b.fpext if wider else b.fptrunc
        else:
            convert = b.sext if wider else b.trunc
        return self.like(convert(self.raw, type_), dtype)

    def whole(self) -> Value:
        """As int32. Any float that does not fit gives some number."""
        cast = self.builder.fptosi(self.raw, llvm_type(dt.INT32, self.lanes))
        frozen = ll.instructions.Instruction(self.builder.block, cast.type, "freeze", [cast])
        self.builder._insert(frozen)
        return self.like(frozen, dt.INT32)

    def to_word(self) -> Value:
        """Control code holds each scalar as one int64: a float as its bits."""
        if self.dtype in _HALVES:
            return self.astype(dt.FLOAT32).to_word()
        bits = self.view(self.dtype.replace("float", "int")) if self.is_float else self
        return bits.astype(dt.INT64)

    def from_word(self, dtype: str) -> Value:
        return self.astype(dtype.replace("float", "int")).view(dtype)
