"""Which operand of a product is its weight, and which of that weight's axes the product sums."""

from __future__ import annotations

from collections.abc import Sequence

from relayish.ir import nodes as ir
from relayish.passes.quantization.flow import Known, View

CONVOLUTIONS = ("conv", "conv_transpose")
MATRIX_PRODUCTS = ("matmul", "matmul_add", "dot", "dense")


def weight_side(expr: ir.Prim, args: Sequence[Known]) -> int | None:
    if expr.op in (*MATRIX_PRODUCTS, *CONVOLUTIONS) and len(args) > 1 and args[1].views:
        return 1
    return 0 if expr.op in ("matmul", "dot") and args[0].views else None


def summed(op: str, side: int, view: View) -> frozenset[int]:
    """Along these, a scale must not vary if it is to be applied after the sum."""
    if op in CONVOLUTIONS:
        axes = view.axes[1:] if op == "conv" else view.axes[:1] + view.axes[2:]
    else:
        axes = view.axes[-1:] if op == "dense" or not side else view.axes[-2:][:1]
    return frozenset[int]().union(*axes)
