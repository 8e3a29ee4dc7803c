"""Joins the control code, the kernels, the C interface and the weights in one object file."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable

from relayish import limits
from relayish.backend import codegen
from relayish.backend.lowered import Lowered
from relayish.backend.standalone import entry, processor, tensors
from relayish.backend.standalone.reports import Reports
from relayish.boundary import flat
from relayish.diagnostics import error
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.runtime import abi

_MOST_CONSTANTS = 2**31 - 2**27  # code reaches them by 32-bit offsets
_MOST_RANK = 64  # the sizes of a list's items pass through the registers
_LEAST_HEAP, _LEAST_SPARE, _MOST_TOUCHED = 1 << 18, 32 << 20, 8 << 20


def symbols(name: str) -> list[str]:
    return [f"{name}_{export}" for export in entry.EXPORTS]


def object_file(
    lowered: Lowered, name: str, call: entry.Call, spare: int, report: Callable[[str], None]
) -> bytearray:
    """`spare` is for calls whose sizes are fixed: see `spare_bytes`."""
    unit, target = lowered.unit, lowered.unit.target
    if unit.constant_bytes > _MOST_CONSTANTS:
        message = f"a built model can hold {_MOST_CONSTANTS:,} bytes of weights"
        raise error("limit", f"{message}, not {unit.constant_bytes:,}", hint="try ry.quantize")
    memory, sites = _memory(lowered, call, spare), Reports(list(unit.sites))
    made = entry.Entry(name, target, call, memory, sites, unit.constant_bytes)
    modules = [made.module, *(job.make() for job in lowered.jobs(entry.KERNELS, report))]
    # LLVM would take far longer over the weights as text, so it only leaves room for them.
    size, mark = unit.constant_bytes + len(made.table), hashlib.sha256(made.table).digest()
    parts = f"[{len(mark)} x i8]", f"[{size} x i8]"
    spelt = "".join(f"\\{byte:02x}" for byte in mark)
    texts = [
        f"@{entry.CONSTANTS} = constant <{{{parts[0]}, {parts[1]}}}> "
        f'<{{{parts[0]} c"{spelt}", {parts[1]} zeroinitializer}}>, align {abi.HEADER}',
        *[processor.CPUID_MODULE] * target.triple.startswith("x86_64"),
    ]
    report("one object file")
    file = bytearray(codegen.joined(modules, texts, symbols(name), target))
    at = file.index(mark)
    file[at : at + len(mark)] = bytes(len(mark))
    unit.write_constants(memoryview(file)[at : at + unit.constant_bytes])
    file[at + unit.constant_bytes : at + size] = made.table
    return file


def _bytes(type_: ty.Type) -> int:
    """Of its tensors whose sizes are all fixed."""
    shapes = (part for part in ty.parts(type_) if isinstance(part, ty.TensorType))
    return sum(math.prod(n.value or 0 for n in x.shape) * dt.of(x.element).itemsize for x in shapes)


def spare_bytes(core: ir.Program) -> int:
    """Ample room for what a call keeps in lists and trees, which no type tells."""
    lets = (let for f in core.functions.values() for let in walk.all_lets(f.body))
    values = (*core.main.params, *(target for let in lets for target in let.targets))
    largest = sorted(_bytes(ir.type_of(value)) for value in values)[-16:]
    return _LEAST_SPARE + 4 * sum(largest)


def _memory(lowered: Lowered, call: entry.Call, spare: int) -> entry.Memory:
    unit, blocks = lowered.unit, lowered.unit.block_bytes
    outputs = _bytes(call.result) + flat.count(call.result) * (tensors.BYTES + 2 * abi.HEADER)
    chosen = os.environ.get(limits.MEMORY.variable) and limits.MEMORY.value
    return entry.Memory(
        planned=unit.workspace_bytes,
        registers=unit.registers + _MOST_RANK,
        heap=min(_LEAST_HEAP + 2 * blocks, _MOST_TOUCHED),
        outputs=min(outputs, _MOST_TOUCHED),
        spare=spare and spare + 2 * blocks + 4 * outputs,
        limit=min(chosen, unit.target.most_bytes) if chosen else None,
    )
