"""The loop form as control code and kernels for one target, and the artefact that is made of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from relayish.backend import codegen, intrinsics, linker
from relayish.backend.kernels import entry, heap, kernel, lists, narrow, pool
from relayish.backend.lower import lower
from relayish.backend.target import Target
from relayish.backend.unit import Unit
from relayish.boundary import ports
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.runtime import calling
from relayish.runtime.artefact import Artefact, Interface

_SUPPORT = (heap.discard, heap.take, pool.rest, lists.stackable, lists.stack, lists.tail)
"""The routines that the runtime calls, by their titles."""


def _like(type_: ty.Type, outer: ty.Type) -> ty.Type:
    if isinstance(type_, ty.TupleType) and isinstance(outer, ty.TupleType):
        return ty.TupleType(tuple(map(_like, type_.fields, outer.fields)), type_.names)
    return ports.narrowed(type_, ports.narrow_dtype(outer))


class Lowered:
    """`notes` say what the passes did to make `program`."""

    def __init__(
        self, program: ir.Program, interface: Interface, notes: str, target: Target, threads: int
    ) -> None:
        self.program, self.interface, self.unit = program, interface, Unit(target, threads)
        main, outer = program.main, interface.signature.result
        params = itertools.zip_longest(map(ir.type_of, main.params), interface.dtypes)
        self.outer = ty.FuncType(
            tuple(ports.narrowed(*pair) for pair in params), _like(main.result or ty.NEVER, outer)
        )
        """The entry's type, with the dtypes that Python gives and gets."""
        matrices = (weight.quantized for weight in walk.weights(program))
        self.unit.zero_points = any(map(narrow.has_zeros, filter(None, matrices)))
        functions, unit = lower(program, self.unit, self.outer), self.unit
        kernels = [f'{name} = kernel("{k.symbol}", {k.arity})' for k, name in unit.kernels.items()]
        helpers = [f"{name} = {definition}" for name, definition in unit.helpers.items()]
        opening = [
            "# Made by relayish. `native` has numba compile a function on int64 words.",
            f"from {intrinsics.__name__} import *",
            "",
        ]
        self.source = "\n".join([*opening, *kernels, *helpers, *functions]) + "\n"
        summary = (
            f"{8 * unit.vectors.bytes}-bit vectors, "
            f"{unit.instructions and f'integer products by {unit.instructions}, '}"
            f"{'one thread' if threads == 1 else f'up to {threads} threads'}, "
            f"{len(unit.kernels)} kernels, {unit.constant_bytes:,} bytes of constants"
        )
        self.explanation = "\n".join(filter(None, [notes, summary]))

    def jobs(
        self, others: Sequence[kernel.Kernel], report: Callable[[str], None]
    ) -> Iterator[codegen.Job]:
        """Its kernels, those `others`, and its control code."""
        needed = kernel.closure([*others, *self.unit.kernels])
        for number, one in enumerate(needed, 1):
            report(f"kernel {number} of {len(needed)}")
            yield one.job(self.unit.target)
        report("control code")
        from relayish.backend import jit  # LLVM has work to do while numba loads

        yield jit.job(self.source, "relayish", self.unit.target)

    def artefact(self, report: Callable[[str], None] = lambda step: None) -> Artefact:
        """`report` is told of each step."""
        unit, params, result = self.unit, self.outer.params, self.outer.result
        exported: list[kernel.Kernel] = [*_SUPPORT, *kernel.implied()]
        if described := calling.describe(params, result):
            exported.append(entry.Entry(*described))
        files = codegen.object_files(self.jobs(exported, report), unit.target)
        exports = {one.title: one.symbol for one in exported} | {"main": "relayish_main"}
        exports |= {f"task_{i}": f"relayish_{name}" for i, name in enumerate(unit.tasks.values())}
        report("weights")
        large = unit.large_constants()
        return Artefact(
            self.interface, self.explanation, linker.link(files, exports), params, result,
            unit.registers, unit.workspace_bytes, len(unit.tasks), tuple(unit.sites),
            *unit.small_constants(), tuple(large), tuple(large.values()),
        )  # fmt: skip
