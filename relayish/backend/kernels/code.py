"""Structured LLVM code: loops, branches, variables and memory, for writing a kernel's body."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from llvmlite import ir as ll

from relayish.backend.kernels.vectors import WORD, Value, call, constant, llvm_type, suffix
from relayish.ir import dtypes as dt
from relayish.runtime import debug
from relayish.runtime.abi import DEBUG

if TYPE_CHECKING:
    from relayish.backend.kernels.kernel import Kernel
    from relayish.backend.target import Target

Int = Value | int
_BYTE, _ALIGNED = ll.IntType(8), ll.IntType(32)(1)


class Variable:
    def __init__(self, code: Code, first: Value) -> None:
        self._builder, self._like = code.builder, first
        with code.builder.goto_entry_block():
            self._slot = code.builder.alloca(first.raw.type)
        self.set(first)

    def get(self) -> Value:
        return self._like.like(self._builder.load(self._slot))

    def set(self, value: Any) -> None:
        self._builder.store(self._like.of(value).raw, self._slot)


class Code:
    """Addresses are int64 values, and offsets from them count elements."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self.faults: list[Value] = []
        self.part: Int = 0
        self.parts: Int = 1
        """Where threads share a kernel: which part of the work this is, and of how many."""
        self.checked = DEBUG
        self._ends: list[Any] = []

    @property
    def target(self) -> Target:
        found: Target = self.builder.module.target
        return found

    def number(self, value: Any, dtype: str = dt.INT64, lanes: int = 0) -> Value:
        if isinstance(value, Value):
            return value
        raw = constant(
            llvm_type(dtype, lanes), float(value) if dt.of(dtype).is_float else int(value)
        )
        return Value(self.builder, raw, dtype, lanes, self.faults)

    def word(self, raw: Any) -> Value:
        return Value(self.builder, raw, dt.INT64, 0, self.faults)

    def variable(self, first: Int) -> Variable:
        return Variable(self, self.number(first))

    def counting(self, lanes: int, dtype: str = dt.INT64) -> Value:
        return Value(
            self.builder, ll.Constant(llvm_type(dtype, lanes), list(range(lanes))), dtype, lanes
        )

    def first(self, count: Int, lanes: int) -> Value:
        """The mask of the first `count` lanes, where `count` is small."""
        return self.counting(lanes, dt.INT32) < self.number(count).astype(dt.INT32)

    @contextlib.contextmanager
    def forever(self) -> Iterator[None]:
        b = self.builder
        top, end = b.append_basic_block(), b.append_basic_block()
        b.branch(top)
        b.position_at_end(top)
        self._ends.append(end)
        yield
        self._ends.pop()
        b.branch(top)
        b.position_at_end(end)

    def leave_if(self, condition: Value) -> None:
        """Out of the innermost loop."""
        onward = self.builder.append_basic_block()
        self.builder.cbranch(condition.raw, self._ends[-1], onward)
        self.builder.position_at_end(onward)

    @contextlib.contextmanager
    def loop(self, stop: Int, start: Int = 0, step: Int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.forever():
            self.leave_if((index := counter.get()) >= stop)
            yield index
            counter.set(index + step)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.raw, likely)

    def either(self, condition: Value) -> Any:
        return self.builder.if_else(condition.raw)

    def chunks(
        self, count: Int, lanes: int, start: Int = 0
    ) -> Iterator[tuple[Value, Value | None]]:
        """Yields twice, for the body of a loop over whole vectors and for the masked rest."""
        count = self.number(count)
        whole = count - (count - start & lanes - 1)
        with self.loop(whole, start, lanes) as index:
            yield index, None
        with self.when(whole < count):
            yield whole, self.first(count - whole, lanes)

    def portion(self, total: Int, unit: int = 1) -> tuple[Value, Value]:
        """Where this thread's part of `total` starts and stops, in whole units."""
        total = self.number(total)
        if isinstance(self.parts, int):
            return self.number(0), total
        units = (total + (unit - 1)) / unit
        low, high = (units * (self.part + end) / self.parts * unit for end in (0, 1))
        return low.minimum(total), high.minimum(total)

    def portions(self, sizes: Sequence[Int]) -> list[tuple[Int, Int]]:
        """This thread's bounds for nested loops, of which one is parted.

        It is the outermost, passing over open sizes that part badly, such as a batch of 1.
        """
        bounds: list[tuple[Int, Int]] = [(0, size) for size in sizes]
        if isinstance(parts := self.parts, int):
            return bounds
        waiting = self.number(1, dt.BOOL)
        for axis, size in enumerate(sizes):
            last, whole = isinstance(size, int) or axis == len(sizes) - 1, self.number(size)
            evenly = (whole >= parts * 4) | (whole.truncated_remainder(parts) == 0)
            here, (low, high) = waiting if last else waiting & evenly, self.portion(size)
            bounds[axis], waiting = (here.select(low, 0), here.select(high, whole)), waiting & ~here
            if last:
                break
        return bounds

    def watch(self, address: Int, offset: int) -> Value:
        """A word that another thread writes."""
        return self.word(self.builder.load_atomic(self._word(address, offset), "seq_cst", 8))

    def swap(self, address: Int, offset: int, value: Int) -> Value:
        """Writes a word that another thread reads, and gives what it held."""
        pointer, raw = self._word(address, offset), self.number(value).raw
        return self.word(self.builder.atomic_rmw("xchg", pointer, raw, "seq_cst"))

    def publish(self, address: Int, offset: int, value: Int) -> None:
        """Writes a word after all that came before it, as other threads see things."""
        self.builder.store_atomic(self.number(value).raw, self._word(address, offset), "release", 8)

    def count(self, address: Int, offset: Int) -> Value:
        """Adds 1 to a word that other threads add to, and gives what it held."""
        return self.word(
            self.builder.atomic_rmw("add", self._word(address, offset), WORD(1), "seq_cst")
        )

    def change(self, address: Int, offset: int, old: int, new: int) -> Value:
        """Writes `new` only in place of `old`, as one step, and gives whether it did."""
        pair = self.builder.cmpxchg(self._word(address, offset), WORD(old), WORD(new), "seq_cst")
        return Value(self.builder, self.builder.extract_value(pair, 1), dt.BOOL)

    def _word(self, address: Int, offset: Int) -> Any:
        return self.builder.inttoptr((self.number(address) + 8 * offset).raw, WORD.as_pointer())

    def give(self, result: Int = 0) -> None:
        self.builder.ret(self.number(result).raw)

    def call(self, target: Kernel | str, *args: Int) -> Value:
        name = target if isinstance(target, str) else target.symbol
        return self.word(call(self.builder, name, WORD, [self.number(arg).raw for arg in args]))

    def call_address(self, address: Value, *args: Int) -> Value:
        type_ = ll.FunctionType(WORD, [WORD] * len(args)).as_pointer()
        words = [self.number(arg).raw for arg in args]
        return self.word(self.builder.call(self.builder.inttoptr(address.raw, type_), words))

    def address_of(self, target: Kernel | str) -> Value:
        """Of a kernel, or of a function that `function` made."""
        module, name = self.builder.module, target if isinstance(target, str) else target.symbol
        if not isinstance(target, str) and name not in module.globals:
            ll.Function(module, ll.FunctionType(WORD, [WORD] * target.arity), name)
        return self.word(self.builder.ptrtoint(module.globals[name], WORD))

    def stack(self, size: int) -> Value:
        """The address of so many bytes, which last as long as this call."""
        with self.builder.goto_entry_block():
            room = self.builder.alloca(ll.ArrayType(_BYTE, size))
            room.align = 64
        address = self.word(self.builder.ptrtoint(room, WORD))
        if self.checked:
            self.call(shadow().mark, address, size, debug.WRITE)
        return address

    def function(self, name: str, count: int) -> tuple[Code, list[Value]]:
        """Another function in this kernel, kept out of line."""
        function = ll.Function(self.builder.module, ll.FunctionType(WORD, [WORD] * count), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        return start(function)

    def _pointer(self, address: Int, offset: Int, dtype: str, lanes: int = 0) -> Any:
        element = _BYTE if dtype == dt.BOOL else llvm_type(dtype)
        base = self.builder.inttoptr(self.number(address).raw, element.as_pointer())
        pointer = self.builder.gep(base, [self.number(offset).raw])
        return (
            self.builder.bitcast(pointer, ll.VectorType(element, lanes).as_pointer())
            if lanes
            else pointer
        )

    def _spread(self, address: Int, offset: Int, dtype: str, lanes: int, stride: Int) -> Any:
        size = dt.of(dtype).itemsize
        places = self.counting(lanes) * (self.number(stride) * size) + (
            self.number(offset) * size + address
        )
        element = _BYTE if dtype == dt.BOOL else llvm_type(dtype)
        return self.builder.inttoptr(places.raw, ll.VectorType(element.as_pointer(), lanes))

    def load(
        self,
        address: Int,
        offset: Int = 0,
        dtype: str = dt.INT64,
        lanes: int = 0,
        mask: Value | None = None,
        stride: Int = 1,
        gathers: bool = False,
    ) -> Value:
        """Lanes outside `mask` are 0, and their memory is not touched."""
        b, fixed = self.builder, stride if isinstance(stride, int) else None
        if lanes and fixed == 0:
            return self.load(address, offset, dtype).splat(lanes)
        if lanes and fixed == 2 and mask is None and not self.checked:
            # The second vector ends at the last element that is wanted.
            low, high = (self.load(address, offset + at, dtype, lanes) for at in (0, lanes - 1))
            return low.picked(high, [2 * i + (2 * i >= lanes) for i in range(lanes)])
        if lanes and fixed is None and not gathers:
            # A size that may have been stretched seldom is.
            loaded = self.variable(self.number(0, dtype, lanes))
            with self.either(self.number(stride) == 1) as (dense, apart):
                with dense:
                    loaded.set(self.load(address, offset, dtype, lanes, mask))
                with apart:
                    loaded.set(self.load(address, offset, dtype, lanes, mask, stride, True))
            return loaded.get()
        if self.checked:
            shadow().check(self, debug.READ, address, offset, dtype, lanes, mask, stride)
        pointer = self._pointer(address, offset, dtype, lanes)
        if not lanes or (mask is None and fixed == 1):
            raw = b.load(pointer, align=1)
        else:
            type_ = pointer.type.pointee
            name = f"llvm.masked.load.{_suffix(dtype, lanes)}.p0"
            if fixed != 1:
                name = f"llvm.masked.gather.{_suffix(dtype, lanes)}.v{lanes}p0"
                pointer = self._spread(address, offset, dtype, lanes, stride)
            keep = self.number(1, dt.BOOL, lanes) if mask is None else mask
            raw = call(b, name, type_, [pointer, _ALIGNED, keep.raw, ll.Constant(type_, None)])
        if dtype == dt.BOOL:
            raw = b.icmp_unsigned("!=", raw, ll.Constant(raw.type, None))
        return Value(b, raw, dtype, lanes, self.faults)

    def store(
        self, address: Int, offset: Int, value: Int, mask: Value | None = None, stride: Int = 1
    ) -> None:
        b, value = self.builder, self.number(value)
        dtype, lanes, dense = value.dtype, value.lanes, isinstance(stride, int) and stride == 1
        if lanes and isinstance(stride, int) and stride == 2 and mask is None:
            for start in (0, lanes // 2):
                even = self.counting(lanes, dt.INT32) & 1 == 0
                self.store(address, offset + 2 * start, value.interleaved(value, start), even)
            return
        if self.checked:
            shadow().check(self, debug.WRITE, address, offset, dtype, lanes, mask, stride)
        pointer = self._pointer(address, offset, dtype, lanes)
        raw = b.zext(value.raw, pointer.type.pointee) if dtype == dt.BOOL else value.raw
        if not lanes or (mask is None and dense):
            b.store(raw, pointer, align=1)
            return
        name = f"llvm.masked.store.{_suffix(dtype, lanes)}.p0"
        if not dense:
            name = f"llvm.masked.scatter.{_suffix(dtype, lanes)}.v{lanes}p0"
            pointer = self._spread(address, offset, dtype, lanes, stride)
        keep = self.number(1, dt.BOOL, lanes) if mask is None else mask
        call(b, name, ll.VoidType(), [raw, pointer, _ALIGNED, keep.raw])

    def prefetch(self, address: Int, offset: Int, dtype: str) -> None:
        flags = [ll.IntType(32)(flag) for flag in (0, 3, 1)]  # read, keep in every cache, data
        pointer = self.builder.bitcast(self._pointer(address, offset, dtype), _BYTE.as_pointer())
        call(self.builder, "llvm.prefetch.p0", ll.VoidType(), [pointer, *flags])

    def copy(self, target: Int, source: Int, size: Int) -> None:
        """`size` bytes."""
        if self.checked:
            shadow().check_bytes(self, source, size, debug.READ)
            shadow().check_bytes(self, target, size, debug.WRITE)
        places = [self._pointer(address, 0, dt.BOOL) for address in (target, source)]
        args = [*places, self.number(size).raw, ll.IntType(1)(0)]
        call(self.builder, "llvm.memcpy.p0.p0.i64", ll.VoidType(), args)

    def clear(self, target: Int, size: Int) -> None:
        args = [
            self._pointer(target, 0, dt.BOOL),
            _BYTE(0),
            self.number(size).raw,
            ll.IntType(1)(0),
        ]
        call(self.builder, "llvm.memset.p0.i64", ll.VoidType(), args)

    @contextlib.contextmanager
    def ranges(self, bounds: Sequence[tuple[Int, Int]]) -> Iterator[list[Value]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.loop(stop, start)) for start, stop in bounds]

    def nest(self, sizes: Sequence[Int], shared: bool = False) -> Any:
        return self.ranges(self.portions(sizes) if shared else [(0, size) for size in sizes])


def shadow() -> Any:
    """The debug mode's module, which is itself written in `Code`."""
    return importlib.import_module("relayish.backend.kernels.shadow")


def start(function: Any) -> tuple[Code, list[Value]]:
    function.attributes.add("nounwind")
    entry, body = function.append_basic_block(), function.append_basic_block()
    ll.IRBuilder(entry).branch(body)
    code = Code(ll.IRBuilder(body))
    return code, [code.word(arg) for arg in function.args]


def _suffix(dtype: str, lanes: int) -> str:
    return f"v{lanes}{'i8' if dtype == dt.BOOL else suffix(dtype)}"
