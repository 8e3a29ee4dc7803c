"""`NAME_create`, `NAME_run`, `NAME_error` and `NAME_destroy`.

A model is one block: a few words, the text of its last report, and a workspace. Its outputs take
turns in the two halves of another. Both the heap and those halves grow only in a call that needs
more than any before it, and that call leaves each as one piece.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir as ll

from relayish.backend import codegen
from relayish.backend.kernels import heap, lists, system
from relayish.backend.kernels.code import Code, Int, start
from relayish.backend.kernels.vectors import WORD, Value
from relayish.backend.standalone import processor, reports, tensors
from relayish.backend.standalone.inputs import Reader
from relayish.backend.standalone.outputs import Writer
from relayish.backend.target import Target
from relayish.boundary import flat
from relayish.diagnostics import Span
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.runtime import abi

CONSTANTS = "relayish_constants"
EXPORTS = ("create", "run", "error", "destroy")
KERNELS = (
    heap.allocate, heap.release, heap.begin, heap.grow, heap.discard, reports.report,
    lists.start_run, lists.length, lists.stackable, lists.stack, lists.first_word,
)  # fmt: skip
_WS, _OUTPUTS, _HALF, _TURN, _KEPT, _NEEDED = range(6)
_TEXT = 64


class Call(NamedTuple):
    """What the C interface takes and gives. `equations` relate the inputs' named sizes."""

    params: Sequence[tuple[str, ty.Type, Span]]
    equations: Sequence[tuple[Dim, Dim]]
    result: ty.Type
    span: Span


class Memory(NamedTuple):
    """In bytes. What is `spare` is set aside but not touched, so it costs nothing until used."""

    planned: int
    registers: int
    heap: int
    outputs: int
    spare: int
    limit: int | None


class Entry:
    """`table` is the reports', which belongs at `table_at` among the constants."""

    def __init__(
        self, name: str, target: Target, call: Call, memory: Memory, sites: reports.Reports,
        table_at: int,
    ) -> None:  # fmt: skip
        self.name, self.target, self.memory = name, target, memory
        self.module = codegen.Module("entry", target)
        self.constants = ll.GlobalVariable(self.module, ll.IntType(8), CONSTANTS)
        self.refusal = ll.GlobalVariable(self.module, WORD, "relayish_refusal")
        self.refusal.initializer, self.refusal.linkage = WORD(0), "internal"
        k, (ws, inputs) = self.inner("read", 2)
        (reader := Reader(k, ws, sites, call.span)).arguments(call.params, call.equations, inputs)
        slots = dict(zip(reader.named, itertools.count(abi.REGISTERS + memory.registers)))
        self.words = abi.REGISTERS + memory.registers + len(slots)
        for size, slot in slots.items():
            k.store(ws, slot, reader.named[size].get())
        k.give()
        k, (m, room, capacity) = self.inner("write", 3)
        writer = Writer(k, k.load(m, _WS), sites, call.span, room, capacity)
        writer.named = {size: k.variable(k.load(writer.ws, slot)) for size, slot in slots.items()}
        k.store(m, _NEEDED, writer.result(call.result))
        k.give()
        self.no_memory = sites.site("limit", abi.NO_MEMORY, call.span)
        self.no_outputs = sites.site("bad-argument", "`outputs` is NULL", call.span)
        (self.table, self.longest), self.table_at = sites.table(), table_at
        self.attempt(flat.count(call.result))
        self.run()
        self.create()
        self.error()
        self.destroy()

    def inner(self, name: str, count: int) -> tuple[Code, list[Value]]:
        function = ll.Function(self.module, ll.FunctionType(WORD, [WORD] * count), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        return start(function)

    def exported(self, name: str, count: int, result: Any = None) -> tuple[Code, list[Value]]:
        """It takes pointers, and by default gives one."""
        pointer = ll.IntType(8 * self.target.pointer_bytes)
        type_ = ll.FunctionType(result or pointer, [pointer] * count)
        k, args = start(ll.Function(self.module, type_, f"{self.name}_{name}"))
        if "windows" in self.target.triple:
            k.builder.function.linkage = "dllexport"
        processor.for_any_processor(k)
        return k, [k.word(k.builder.zext(arg.raw, WORD)) for arg in args]

    def leave(self, k: Code, result: Int) -> None:
        k.builder.ret(k.builder.trunc(k.number(result).raw, k.builder.function.ftype.return_type))

    def address(self, k: Code, variable: Any) -> Value:
        return k.word(k.builder.ptrtoint(variable, WORD))

    def text(self, k: Code, words: str) -> Value:
        data = bytearray(words.encode() + b"\0")
        type_ = ll.ArrayType(ll.IntType(8), len(data))
        variable = ll.GlobalVariable(self.module, type_, self.module.get_unique_name("text"))
        variable.initializer, variable.linkage, variable.global_constant = (
            type_(data),
            "private",
            True,
        )
        return self.address(k, variable)

    def halves(self, k: Code, half: Int) -> Value:
        return system.allocate(k, 2 * k.number(half) + abi.HEADER)

    def attempt(self, count: int) -> None:
        """The old outputs stay whole until the new ones are written, and after a failure."""
        k, (m, inputs, outputs) = self.inner("attempt", 3)
        ws = k.load(m, _WS)

        def fail(condition: Value, site: int | None = None) -> None:
            with k.when(condition, False):
                if site is not None:
                    k.store(ws, abi.FAULT, site)
                k.give(1)

        fail((outputs == 0) & (count > 0), self.no_outputs)
        k.call(heap.begin, ws)
        fail(k.call("read", ws, inputs) != 0)
        k.store(ws, abi.BEGUN, 1)
        fail(k.call("relayish_main", ws, 0) != 0)
        half, turn = k.load(m, _HALF), 1 - k.load(m, _TURN)
        room = k.variable(_aligned(k.load(m, _OUTPUTS)) + turn * half)
        fail(k.call("write", m, room.get(), half) != 0)
        with k.when((needed := k.load(m, _NEEDED)) > half, False):
            larger = _aligned(needed + (needed >> 1))
            fail((block := self.halves(k, larger)) == 0, self.no_memory)
            room.set(_aligned(block) + turn * larger)
            with k.when(k.call("write", m, room.get(), larger) != 0):
                system.free(k, block)
                k.give(1)
            k.clear(_aligned(block) + (1 - turn) * larger, needed)
            system.free(k, k.load(m, _OUTPUTS))
            k.store(m, _OUTPUTS, block)
            k.store(m, _HALF, larger)
        k.store(m, _TURN, turn)
        k.copy(outputs, room.get(), tensors.BYTES * count)
        k.give()

    def renew(self, k: Code, ws: Value, size: Int, touched: Int) -> Value:
        """A heap of one chunk. Gives 0 if there is no memory for it."""
        k.call(heap.discard, ws)
        k.store(ws, abi.WANTED, size)
        with k.when((grown := k.call(heap.grow, ws, 0)) != 0):
            first = k.load(ws, abi.BUMP)
            k.clear(first, (k.load(ws, abi.END) - first).minimum(touched))
        k.store(ws, abi.WANTED, 0)
        return grown

    def run(self) -> None:
        k, (m, inputs, outputs) = self.exported("run", 3, ll.IntType(32))
        with k.when(m == 0, False):
            self.leave(k, reports.NUMBERS["bad-argument"])
        ws, status = k.load(m, _WS), k.variable(0)
        with k.when(k.call("attempt", m, inputs, outputs) != 0, False):
            table = self.address(k, self.constants) + self.table_at
            status.set(k.call(reports.report, ws, table, m + _TEXT))
        with k.when((total := k.load(ws, abi.TOTAL)) != k.load(m, _KEPT), False):
            size = (status.get() == 0).select(total + (total >> 1), k.load(m, _KEPT))
            with k.when(self.renew(k, ws, size, (status.get() == 0).select(total, 0)) == 0):
                self.renew(k, ws, k.load(m, _KEPT), 0)
            k.store(m, _KEPT, k.load(ws, abi.TOTAL))
        self.leave(k, status.get())

    def create(self) -> None:
        memory, name = self.memory, self.name
        k, _ = self.inner("make", 0)
        below = -(-(_TEXT + self.longest + 8) // abi.HEADER) * abi.HEADER + memory.planned
        size = abi.HEADER + below + 8 * self.words
        with k.when((m := system.allocate(k, size)) == 0):
            k.give(0)
        k.clear(m, size)
        k.store(m, _WS, ws := _aligned(m) + below)
        k.store(ws, abi.CONSTANTS, self.address(k, self.constants))
        k.store(ws, abi.LIMIT, system.half_of_memory(k) if memory.limit is None else memory.limit)
        for spare in dict.fromkeys((memory.spare, 0)):
            half = _aligned(memory.outputs + spare // 4)
            with k.when((block := self.halves(k, half)) != 0):
                with k.when(self.renew(k, ws, memory.heap + spare, memory.heap) != 0):
                    for turn in range(2):
                        k.clear(_aligned(block) + turn * half, memory.outputs)
                    for slot, word in ((_OUTPUTS, block), (_HALF, half)):
                        k.store(m, slot, word)
                    k.store(m, _KEPT, k.load(ws, abi.TOTAL))
                    k.give(m)
                system.free(k, block)
        system.free(k, m)
        k.give(0)

        k, _ = self.exported("create", 0)
        refusal, needs = self.address(k, self.refusal), self.target.title
        with k.when(~processor.suits(k)):
            message = f"this processor lacks instructions that {name} was built for: {needs}"
            k.publish(refusal, 0, self.text(k, f"error[limit]: {message}"))
            self.leave(k, 0)
        m, message = k.call("make"), f"error[limit]: there is not enough memory to create {name}"
        k.publish(refusal, 0, (m == 0).select(self.text(k, message), 0))
        self.leave(k, m)

    def error(self) -> None:
        k, (m,) = self.exported("error", 1)
        refusal = k.watch(self.address(k, self.refusal), 0)
        self.leave(k, (m != 0).select(m + _TEXT, (refusal != 0).select(refusal, self.text(k, ""))))

    def destroy(self) -> None:
        k, (m,) = self.exported("destroy", 1, ll.VoidType())
        with k.when(m != 0):
            k.call(heap.discard, k.load(m, _WS))
            system.free(k, k.load(m, _OUTPUTS))
            system.free(k, m)
        k.builder.ret_void()


def _aligned(address: Any) -> Any:
    return address + (abi.HEADER - 1) & -abi.HEADER
