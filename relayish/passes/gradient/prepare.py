"""Brings a function into the form that is differentiated: first-order, with loops, and batched.

Batching comes before differentiation because the gradient of batched code is batched code.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.differential import MARKS
from relayish.passes import traits
from relayish.passes.batch import batch
from relayish.passes.emit import Emitter
from relayish.passes.hoist import hoist, hoist_from_recursion
from relayish.passes.manager import Pass, Passes
from relayish.passes.pipeline import INLINE, SIMPLIFY, batching_items, looping, required
from relayish.passes.reassociate import reassociate
from relayish.passes.trees import batch_trees
from relayish.passes.write_rows import write_rows

_UPDATES = ("scatter", "put_along_axis")
# No matrix is packed yet: the backward code needs each one in the other layout too.
_HOIST = Pass("hoist", partial(hoist, pack=False))

PRIMITIVE: Passes = [*required(for_backend=True, keep=MARKS), SIMPLIFY]
LOOPED: Passes = [*PRIMITIVE, looping(closures=True)]
BATCHED: Passes = [
    Pass("write_rows", write_rows),
    *batching_items(whole=True),
    _HOIST,
    Pass("reassociate", reassociate),
    SIMPLIFY,
    _HOIST,
    Pass("batch", partial(batch, whole=True)),
    Pass("batch_trees", partial(batch_trees, adding=True)),
    Pass("hoist_from_recursion", hoist_from_recursion),
    SIMPLIFY,
    INLINE,
    _HOIST,
    SIMPLIFY,
]


def copy_rows(function: ir.Function) -> ir.Function:
    """Has rows of a tensor that is being updated read as copies. As a residual, a view would keep
    that whole version of the tensor, and stop the next update from happening in place."""
    updates = (x for x in walk.all_lets(function.body) if traits.is_op(x.expr, *_UPDATES))
    tables = {table for let in updates for table in (let.expr.args[0], *let.targets)}

    def block(body: ir.Block) -> ir.Block:
        out = Emitter(body.exit.span)
        for let in body.lets:
            if _is_view(let) and let.expr.args[0] in tables:
                out.span, type_ = let.span, ir.tensor_of(let.targets[0])
                args = (out.let(let.expr, type_), ir.Const(np.dtype(type_.element).type(1)))
                op = "logical_and" if type_.dtype == ty.bool_ else "multiply"
                let = replace(let, expr=ir.Prim(args, op))
            out.lets.append(walk.map_blocks(let, block))
        return ir.Block(tuple(out.lets), body.exit)

    return replace(function, body=block(function.body)) if tables else function


def _is_view(let: ir.Let) -> bool:
    picks = traits.is_op(let.expr, "take") and not ir.tensor_of(let.expr.args[1]).rank
    if not picks and not traits.is_op(let.expr, "getitem"):
        return False
    return isinstance(type_ := let.targets[0].type, ty.TensorType) and type_.rank > 0
