"""Takes in a first step that a converter simplified, because its states were zero.

The template on zero states, and the code that is there, are each brought to a polynomial whose
coefficients are arrays. They must agree to within the rounding of constants that were folded.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ops.folding import fold
from relayish.passes.roll.numbering import LEAF, ROW, UNITS, Node, sequence_shape
from relayish.passes.roll.steps import Computed, Counter, Fixed, Role, Run, is_elementwise, is_float
from relayish.passes.roll.units import numbers, squeezed

Polynomial = dict[tuple[int, ...], Any]
_ROUNDING = 1e-6
_MOST_TERMS = 64
_DEEPEST = 150


def take_first_step(run: Run) -> None:
    firsts = [state.first for state in run.following]
    if any(first.op == LEAF or numbers(first.shape) is None for first in firsts):
        return
    if not all(map(is_float, firsts)) or not all(map(_has_row_before, run.roles)):
        return
    algebra = _Algebra([role.like for role in run.roles if isinstance(role, Fixed)])
    values: dict[Role, Polynomial] = {}
    with np.errstate(all="ignore"):
        for role in run.roles:
            if isinstance(role, Computed):
                values[role] = algebra.applied(role.like, [values[r] for r in role.operands])
            elif isinstance(role, Fixed):
                values[role] = algebra.of(role.like)
            else:
                assert isinstance(role.like.type, ty.TensorType)
                number = role.at(-1) if isinstance(role, Counter) else 0
                values[role] = {(): np.asarray(number).astype(role.like.type.element)}
        for state, role in run.following.items():
            found = algebra.shaped(algebra.of(state.first), state.first, state.like)
            if not _equal(found, values[role]):
                return
    run.steps.insert(0, {role: state.first for state, role in run.following.items()})
    run.start = -1
    run.covered |= algebra.values.keys() - algebra.fixed


def _has_row_before(role: Role) -> bool:
    if not isinstance(role, Computed) or role.like.op != ROW:
        return True
    position = role.operands[1]
    length = squeezed(sequence_shape(role.like.operands[0]))[role.like.detail].value
    return not isinstance(position, Counter) or 0 <= position.at(-1) < (length or math.inf)


class _Algebra:
    def __init__(self, fixed: Sequence[Node]) -> None:
        self.fixed = {node.bare for node in fixed}
        self.values: dict[Node, Polynomial] = {}
        self._factors: dict[Hashable, list[tuple[Sequence[Polynomial], int]]] = {}
        self._count = 0

    def of(self, node: Node, depth: int = 0) -> Polynomial:
        if node not in self.values:
            if node.is_constant:
                value: Polynomial = {(): node.atom.value}  # type: ignore[union-attr]
            elif node.op == LEAF or node in self.fixed or depth > _DEEPEST:
                value = self._factor(node, [])
            else:
                value = self.applied(node, [self.of(n, depth + 1) for n in node.operands])
            self.values[node] = value
        return self.values[node]

    def shaped(self, value: Polynomial, source: Node, result: Node) -> Polynomial:
        """Leading axes of size 1 make no difference to arithmetic."""
        shapes = sorted((source.shape, result.shape), key=len)
        if shapes[1] == (1,) * (len(shapes[1]) - len(shapes[0])) + shapes[0]:
            return value
        if (constant := _constant(value, source)) is not None:
            return {(): constant.reshape(numbers(result.shape))}
        return self._factor((UNITS, result.type), [value])

    def applied(self, node: Node, args: Sequence[Polynomial]) -> Polynomial:
        if node.op == UNITS:
            return self.shaped(args[0], node.operands[0], node)
        if is_float(node) and (value := _arithmetic(node.op, args)) is not None:
            if len(value) <= _MOST_TERMS:
                return {m: c for m, c in value.items() if not m or np.any(c)} or {(): 0.0}
        if node.op == "Pack" and all(arg.keys() == {()} for arg in args):
            return {(): tuple(map(_constant, args, node.operands))}
        constants = list(map(_constant, args, node.operands))
        if node.op == ROW and constants[0] is not None:
            rows = constants[0].reshape(numbers(squeezed(node.operands[0].shape)))
            return {(): np.take(rows, constants[1], node.detail)}
        if isinstance(node.detail, ir.Prim):
            if (folded := fold(node.op, constants, node.detail.attrs)) is not None:
                return {(): folded}
        return self._factor(node.label[:2] if is_elementwise(node) else node.label, args)  # type: ignore[index]

    def _factor(self, label: Hashable, args: Sequence[Polynomial]) -> Polynomial:
        known = self._factors.setdefault(label, [])
        for others, number in known:
            if all(map(_equal, args, others)):
                return {(number,): 1.0}
        self._count += 1
        known.append((args, self._count))
        return {(self._count,): 1.0}


def _arithmetic(op: str, args: Sequence[Polynomial]) -> Polynomial | None:
    a, b = args[0], args[-1]
    match op:
        case "add" | "subtract":
            sign = 1 if op == "add" else -1
            return {m: a.get(m, 0.0) + sign * b.get(m, 0.0) for m in a | b}
        case "negative":
            return {m: -c for m, c in a.items()}
        case "multiply":
            total: Polynomial = {}
            for m, n in ((m, n) for m in a for n in b):
                key = tuple(sorted(m + n))
                total[key] = total.get(key, 0.0) + a[m] * b[n]
            return total
        case "matmul" if any(arg.keys() == {()} and not np.any(arg[()]) for arg in args):
            finite = all(np.isfinite(c).all() for arg in args for c in arg.values())
            return {} if finite else None
    return None


def _constant(value: Polynomial, node: Node) -> Any:
    """In the node's shape and dtype; None if it is no constant."""
    if value.keys() != {()} or (sizes := numbers(node.shape)) is None:
        return None
    if not isinstance(node.type, ty.TensorType):
        return value[()]
    array = np.asarray(value[()], node.type.element)
    array = array.reshape(array.shape[max(array.ndim - len(sizes), 0) :])
    return np.broadcast_to(array, sizes)[()]


def _equal(a: Polynomial, b: Polynomial) -> bool:
    return a is b or all(_close(a.get(m, 0.0), b.get(m, 0.0)) for m in a | b)


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) or isinstance(b, tuple):
        return type(a) is type(b) and len(a) == len(b) and all(map(_close, a, b))
    try:
        a, b = np.broadcast_arrays(a, b)
    except ValueError:
        return False
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    largest = np.abs(a, where=np.isfinite(a), out=np.zeros(a.shape)).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=_ROUNDING * largest)
