"""`einsum`, as the transposes, reshapes and matrix products that one would write by hand."""

from __future__ import annotations

import functools
import operator
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.graph import prim
from relayish.ops import reduction
from relayish.ops.arranging import diagonal
from relayish.ops.complex_numbers import is_complex
from relayish.ops.elementwise import astype_like
from relayish.ops.record import Context, is_text, macro, public
from relayish.ops.view import reshape, squeeze, transpose

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
_GUESSED_SIZE = 64


class _Term(NamedTuple):
    x: Any
    labels: str

    def ordered(self, labels: Sequence[str]) -> Any:
        order = [self.labels.index(label) for label in labels]
        return self.x if order == sorted(order) else transpose(self.x, order)

    def size(self, labels: Sequence[str]) -> Any:
        sizes = [self.x.shape[self.labels.index(label)] for label in labels]
        return functools.reduce(operator.mul, sizes) if sizes else 1

    def grouped(self, *groups: Sequence[str]) -> Any:
        """With one axis for each group of labels."""
        x = self.ordered([label for group in groups for label in group])
        if all(len(group) <= 1 for group in groups):
            key = tuple(slice(None) if group else None for group in groups)
            return x if all(groups) else x[key]
        return reshape(x, [self.size(group) for group in groups])

    def summed(self, wanted: str) -> _Term:
        axes = tuple(i for i, label in enumerate(self.labels) if label not in wanted)
        if not axes:
            return self
        kept = "".join(label for label in self.labels if label in wanted)
        return _Term(astype_like(reduction.sum(self.x, axes), self.x), kept)


def _parsed(c: Context, subscripts: str) -> tuple[list[str], str]:
    """A letter for every axis of each operand, and of the result."""
    text = subscripts.replace(" ", "")
    if not re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        c.fail("bad-attribute", f"{subscripts!r} is not an einsum", hint='write one as "ij,jk->ik"')
    left, arrow, result = text.partition("->")
    if len(terms := left.split(",")) != c.count:
        c.fail("arity", f"{subscripts!r} is for {len(terms)} operands, not {c.count}")
    if any(is_complex(c, i) for i in range(c.count)):
        c.gives(c.fresh(ty.COMPLEXES))
    else:
        c.gives(c.dtype(*range(c.count), allowed=ty.NUMBERS))
    spare, widest = "".join(x for x in string.ascii_letters if x not in text), 0
    for i, term in enumerate(terms):
        extra = (x := c.tensor(i)).rank - len(term.replace("...", ""))
        if not 0 <= extra <= len(spare) * ("..." in term):
            c.fail("rank-mismatch", f"`{term}` does not fit a tensor of rank {x.rank}", x.extent)
        terms[i], widest = term.replace("...", spare[:extra][::-1]), max(widest, extra)
    if not arrow:
        result = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    if widest and "..." not in result:
        c.fail("rank-mismatch", "the result of this einsum has no `...` for the operands' own")
    result = result.replace("...", spare[:widest][::-1])
    for label in result:
        if result.count(label) > 1 or label not in "".join(terms):
            c.fail("bad-attribute", f"`{label}` must be in an operand, and only once in the result")
    return terms, result


def _sizes(c: Context, terms: Sequence[str]) -> dict[str, Dim]:
    found: dict[str, Dim] = {}
    for i, labels in enumerate(terms):
        for label, size in zip(labels, c.tensor(i).shape, strict=True):
            if found.get(label, 1) == 1:
                found[label] = size
            elif size != 1:
                found[label] = c.same(found[label], size, f"the sizes of `{label}` in this einsum")
    return found


def _plain(x: Any, labels: str, shape: Sequence[Dim], sizes: dict[str, Dim]) -> _Term:
    """Without the axes that only broadcast, and with each label once."""
    ones = tuple(i for i, label in enumerate(labels) if shape[i] == 1 and sizes[label] != 1)
    if ones:
        x, labels = squeeze(x, ones), "".join(v for i, v in enumerate(labels) if i not in ones)
    while twice := [label for label in labels if labels.count(label) > 1]:
        last = [labels.index(twice[0]), labels.rindex(twice[0])]
        others = [axis for axis in range(len(labels)) if axis not in last]
        x = diagonal(transpose(x, others + last))
        labels = "".join(labels[axis] for axis in others) + twice[0]
    return _Term(x, labels)


def _contracted(a: _Term, b: _Term, wanted: str) -> _Term:
    a, b = a.summed(wanted + b.labels), b.summed(wanted + a.labels)
    batch = [x for x in dict.fromkeys(wanted) if x in a.labels and x in b.labels]
    left, right = ([x for x in p.labels if x not in q.labels] for p, q in ((a, b), (b, a)))
    if left and right and wanted.index(right[0]) < wanted.index(left[0]):
        a, b, left, right = b, a, right, left
    inner = [x for x in a.labels if x in b.labels and x not in wanted]
    labels = "".join(batch + left + right)
    # A batch of products with a vector is quicker as one loop than as many small products.
    if not inner or (batch and not (left and right)):
        every = [x for x in dict.fromkeys(wanted) if x in labels] + inner
        x, y = (t.grouped(*([v] * (v in t.labels) for v in every)) for t in (a, b))
        return _Term(x * y, "".join(every)).summed(wanted)
    if batch:
        each = [[label] for label in batch]
        made = a.grouped(*each, left, inner) @ b.grouped(*each, inner, right)
    else:
        made = a.grouped(*([label] for label in left), inner) @ b.grouped(
            inner, *[right] * bool(right)
        )
    if len(right) > 1 or (batch and len(left) > 1):
        made = reshape(made, [(a if x in a.labels else b).size([x]) for x in labels])
    return _Term(made, labels)


@macro("einsum", None, subscripts=is_text)
def _einsum(c: Context, *operands: Any, subscripts: str) -> Any:
    written, result = _parsed(c, subscripts)
    sizes = _sizes(c, written)
    terms = [_plain(x, written[i], c.tensor(i).shape, sizes) for i, x in enumerate(operands)]
    path: list[Any] = [range(len(terms))]
    if len(terms) > 2:
        shapes = ([min(sizes[x].value or _GUESSED_SIZE, 4096) for x in t.labels] for t in terms)
        stand_ins = [np.broadcast_to(False, shape) for shape in shapes]
        equation = f"{','.join(term.labels for term in terms)}->{result}"
        path = np.einsum_path(equation, *stand_ins, optimize=("greedy", 1 << 60))[0][1:]
    for group in path:
        made, *rest = (terms[i] for i in sorted(group))
        terms = [term for i, term in enumerate(terms) if i not in group]
        while rest:
            wanted = result + "".join(term.labels for term in (*terms, *rest[1:]))
            made = _contracted(made, rest.pop(0), wanted)
        terms.append(made)
    return terms[0].summed(result).ordered(result)


@public
def einsum(subscripts: str, *operands: Any, optimize: Any = True) -> Any:
    """Sums of products, with a letter for each axis: `einsum("bi,oi->bo", x, w)`."""
    return prim("einsum", *operands, subscripts=subscripts)
