"""Brings a function into the form that is differentiated: first-order, with loops, and batched.

Batching comes before differentiation because the gradient of batched code is batched code.
"""

from __future__ import annotations

from functools import partial

from relayish.ops.differential import MARKS
from relayish.passes.batch import batch
from relayish.passes.hoist import hoist, hoist_from_recursion
from relayish.passes.manager import Pass, Passes
from relayish.passes.pipeline import INLINE, RESPELLING, SIMPLIFY, batching_items, looping, required
from relayish.passes.reassociate import reassociate
from relayish.passes.trees import batch_trees
from relayish.passes.write_rows import write_rows

# No matrix is packed yet: the backward code needs each one in the other layout too.
_HOIST = Pass("hoist", partial(hoist, pack=False))

PRIMITIVE: Passes = [*required(for_backend=True, keep=MARKS), SIMPLIFY]
LOOPED: Passes = [*PRIMITIVE, looping(closures=True)]
BATCHED: Passes = [
    Pass("write_rows", write_rows),
    *RESPELLING,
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
