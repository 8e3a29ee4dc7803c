"""Quantized weights in TFLite: the hybrid operators, which take floats and multiply integers."""

from __future__ import annotations

from relayish.formats.exporting.graph import Node, Spec, Tensor
from relayish.formats.exporting.quantized import rounds
from relayish.formats.exporting.tensors import Tensors
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ir.quantized import Quantized, symmetric
from relayish.passes import traits

_MATRICES = {
    "CONV_2D": [1],
    "FULLY_CONNECTED": [1],
    "UNIDIRECTIONAL_SEQUENCE_LSTM": [*range(1, 12), 16],
    "UNIDIRECTIONAL_SEQUENCE_RNN": [1, 2],
}
"""The operands that must all be int8."""
COARSER = (
    "a fused int8 layer has one scale for each gate, so its weights were rounded again; "
    'the scheme "int8-weights" keeps them as they are'
)


def refuse_fixed_point(g: Tensors, program: ir.Program) -> None:
    for let in (let for f in program.functions.values() for let in walk.all_lets(f.body)):
        if traits.is_op(let.expr, "rescale"):
            g.span = let.span
            what = "the 64-bit arithmetic of a fully integer model with its float operators"
            raise g.refuse(what, "keep the original file, or write .onnx or .rly")


def _codes(stored: Quantized, name: str) -> Tensor:
    return Tensor(stored.stored, stored.shape, stored.codes, name, stored=stored)


def widen(g: Tensors, stored: Quantized, name: str) -> Tensor:
    if len(stored.channels) > 1:
        codes = g.node(
            "CAST", [g.constant(stored.codes, name=name)], Spec(dt.FLOAT32, stored.shape)
        )
        moved = g.each("subtract", codes, stored.zero) if stored.zero is not None else codes
        return g.each("multiply", moved, stored.scale)
    op = "DEQUANTIZE" if stored.scale is not None or stored.stored == dt.FLOAT16 else "CAST"
    return g.node(op, [_codes(stored, name)], Spec(stored.dtype.name, stored.shape))


def on_integers(notes: list[str], g: Tensors, node: Node) -> None:
    given = {at: x for at in _MATRICES.get(node.op, ()) if (x := node.inputs[at])}
    found = {at: stored for at, x in given.items() if (stored := rounds(x, 0))}
    signed = all(x.stored == dt.INT8 and x.zero is None for x in found.values())
    if not found or len(found) < len(given) or not signed:
        return
    if node.op != "CONV_2D":
        node.attrs["asymmetricQuantizeInputs"] = True
    elif node.inputs[0] and node.inputs[0].shape[3] != found[1].shape[3]:
        return
    seen = g.main.seen.setdefault("integers", {})
    for at, stored in found.items():
        if stored.channels and len(given) > 1:
            stored = symmetric(stored.widened(), (0, 1))
            notes.append(COARSER)
        node.inputs[at] = seen.setdefault((given[at], node.op), _codes(stored, given[at].name))
