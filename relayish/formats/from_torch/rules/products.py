"""Matrix products in their many spellings, and attention."""

from __future__ import annotations

import math
from typing import Any

from relayish import ops
from relayish.formats.from_torch.aliases import count
from relayish.formats.from_torch.rules.call import Call, listed, rule
from relayish.formats.from_torch.rules.elementwise import scaled
from relayish.formats.from_torch.rules.shapes import repeat_interleave
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt


@rule("matmul mm bmm mv dot linalg_matmul")
def _matmul(c: Call, x: Traced, other: Any = None, *, mat2: Any = None) -> Any:
    return ops.matmul(*c.aligned(x, mat2 if other is None else other, skip=2))


@rule("linear")
def _linear(c: Call, x: Traced, weight: Traced, bias: Any = None) -> Any:
    if weight.rank == 2:
        return ops.dense(x, weight, bias)
    return x @ weight if bias is None else x @ weight + bias


@rule("addmm baddbmm addmv")
def _addmm(
    c: Call, x: Traced, left: Traced, right: Traced, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    product = c.b.value(scaled(c, left @ right, alpha))
    if not isinstance(beta, Traced) and beta == 0:
        return product
    return product + scaled(c, c.fitted(x, c.b.sizes(product)), beta)


rule("outer ger")(lambda c, x, vec2: ops.outer(c.cast(x), c.cast(vec2)))


@rule("bilinear")
def _bilinear(c: Call, x1: Traced, x2: Traced, weight: Traced, bias: Any = None) -> Any:
    y = _einsum(c, "...i,oij,...j->...o", x1, weight, x2)
    return y if bias is None else y + bias


@rule("tensordot")
def _tensordot(c: Call, x: Traced, y: Traced, dims_self: Any, dims_other: Any) -> Any:
    left, right = list(range(x.rank)), list(range(x.rank, x.rank + y.rank))
    for own, other in zip(dims_self, dims_other, strict=True):
        right[other] = left[own]
    return _contracted(c, x, left, y, right, set(left) ^ set(right))[0]


@rule("einsum", whole=True)
def _einsum(c: Call, equation: Any, *operands: Any, path: Any = None) -> Any:
    """Contracts from left to right, each pair as one matrix product."""
    if not isinstance(equation, str):
        raise c.refuse("with lists of axes", "write the equation as a string")
    tensors = listed(operands)
    terms, arrow, output = equation.replace(" ", "").partition("->")
    labelled = [_labels(term, x.rank) for term, x in zip(terms.split(","), tensors, strict=True)]
    if any(len(set(labels)) < len(labels) for labels in labelled):
        raise c.refuse("with a letter that one operand repeats")
    if not arrow:
        output = "..." + "".join(sorted(n for n in terms if n.isalpha() and terms.count(n) == 1))
    wanted = _labels(output, c.result.dim())
    x, labels = tensors[0], labelled[0]
    for i in range(1, len(tensors)):
        keep = {*wanted, *(label for later in labelled[i + 1 :] for label in later)}
        x, labels = _contracted(c, x, labels, tensors[i], labelled[i], keep)
    x, labels = _summed(c, x, labels, set(wanted))
    return _arranged(x, labels, wanted)


def _labels(term: str, rank: int) -> list[Any]:
    """A letter for each axis, or for those of an ellipsis a number, counted from its end."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank if dots else 0, 0), *after]


def _summed(c: Call, x: Traced, labels: list[Any], keep: set[Any]) -> tuple[Traced, list[Any]]:
    gone = tuple(axis for axis, label in enumerate(labels) if label not in keep)
    return c.b.value(ops.sum(x, gone)) if gone else x, [n for n in labels if n in keep]


def _arranged(x: Any, labels: list[Any], wanted: list[Any]) -> Any:
    return x if labels == wanted else ops.transpose(x, [labels.index(label) for label in wanted])


def _contracted(
    c: Call, x: Traced, left: list[Any], y: Traced, right: list[Any], keep: set[Any]
) -> tuple[Traced, list[Any]]:
    x, left = _summed(c, x, left, keep | set(right))
    y, right = _summed(c, y, right, keep | set(left))
    batch = [label for label in left if label in right and label in keep]
    inner = [label for label in left if label not in keep]
    rows, columns = [n for n in left if n not in right], [n for n in right if n not in left]
    of_x, of_y = (
        dict(zip(left, c.b.sizes(x), strict=True)),
        dict(zip(right, c.b.sizes(y), strict=True)),
    )

    def matrices(z: Traced, labels: list[Any], sizes: Any, first: Any, second: Any) -> Any:
        shape = [sizes[n] for n in batch] + [count([sizes[n] for n in g]) for g in (first, second)]
        return ops.reshape(_arranged(z, labels, batch + first + second), shape)

    product = c.b.value(
        matrices(x, left, of_x, rows, inner) @ matrices(y, right, of_y, inner, columns)
    )
    sizes = [*c.b.sizes(product)[:-2], *(of_x[n] for n in rows), *(of_y[n] for n in columns)]
    return c.b.value(ops.reshape(product, sizes)), batch + rows + columns


@rule("scaled_dot_product_attention")
def _attention(
    c: Call, query: Traced, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0,
    is_causal: bool = False, *, scale: Any = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    """A query that may look nowhere gives zeros, as in torch."""
    if c.fixed(dropout_p):
        raise c.refuse("with dropout", "pass dropout_p=0.0 unless self.training")
    if enable_gqa:
        groups = c.b.value(ops.floor_divide(c.size(query, -3), c.size(key, -3)))
        key, value = (repeat_interleave(c, x, groups, -3) for x in (key, value))
    else:
        query, key, value = c.aligned(query, key, value, skip=2)
    scale = 1 / ops.sqrt(c.cast(c.size(query, -1))) if scale is None else c.cast(scale)
    scores, mask = c.b.value(query @ ops.swapaxes(key, -1, -2) * scale), None
    if attn_mask is not None:
        mask = c.fitted(attn_mask, c.b.sizes(scores))
        if attn_mask.element != dt.BOOL:
            scores, mask = scores + c.cast(mask), mask != -math.inf
    if is_causal:
        earlier = ops.arange(c.size(key, -2)) <= ops.arange(c.size(query, -2))[:, None]
        mask = earlier if mask is None else mask & earlier
    return ops.softmax(scores, -1, mask) @ value
