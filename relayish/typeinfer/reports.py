"""Turns clashes into diagnostics: the place, where each side came from, and the call chain."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from relayish.diagnostics import Diagnostic, Label, Origin, Span
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.typeinfer.instance import Instance, Value
from relayish.typeinfer.solver import MOST_PARTS, Clash, Solver, default_dtype

MOST_LABELS = 5
_KINDS = {
    ty.FLOATS: "a float",
    ty.INTS: "an integer",
    ty.NUMBERS: "a number",
    ty.BOOLS: "bool",
    ty.BOOLS | ty.INTS: "bool or an integer",
}
_CODES = {
    "size": "shape-mismatch",
    "rank": "rank-mismatch",
    "dtype": "dtype-mismatch",
    "type": "type-mismatch",
}
# For each kind of place that a value flows to: its own error code, and how the message starts.
_PLACES = {
    "argument": (None, "{} does not fit its parameter"),
    "annotation": (None, "{} does not fit its annotation"),
    "field": (None, "{} does not fit its field"),
    "condition": (None, "a condition must be one bool"),
    "pattern": (None, "this pattern does not fit the value"),
    "unpack": (None, "this value does not unpack into {}"),
    "call": (None, "this call does not fit the function"),
    "result": (None, "this result does not fit where it is used"),
    "branch": ("branch-mismatch", "the branches disagree on {}"),
    "loop": ("loop-state", "{} changes from one step to the next"),
}


def describe_dtype(dtype: ty.DType | ty.DTypeVar) -> str:
    if isinstance(dtype, ty.DType):
        return dtype.name
    if dtype.default and dtype.allowed != ty.NUMBERS:
        return dtype.default
    return _KINDS.get(dtype.allowed, " or ".join(sorted(dtype.allowed)))


def _roots(origin: Origin) -> Iterator[Origin]:
    """The origins that a computed size goes back to, nearest first."""
    queue, seen = [origin], {origin}
    for current in queue:
        if not current.parents:
            yield current
        if len(queue) < 200:
            queue.extend(p for p in current.parents if p not in seen)
            seen.update(current.parents)


class Reporter:
    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self.problems: list[Diagnostic] = []
        self._blamed: set[object] = set()

    def show(self, type_: ty.Type) -> str:
        def settled(part: ty.Type) -> ty.Type:
            if isinstance(part, ty.TensorType) and isinstance(part.extent, ty.Shape):
                return ty.TensorType(part.extent, default_dtype(part.dtype))
            return ty.map_children(part, settled)

        text = str(settled(self.solver.resolve(type_)))
        return text if len(text) <= 200 else text[:197] + "..."

    def _describe(self, thing: Any) -> str:
        if isinstance(thing, ty.Shape):
            return f"rank {len(thing.dims)}"
        if isinstance(thing, ty.DType | ty.DTypeVar):
            return describe_dtype(thing)
        return str(thing) if isinstance(thing, Dim) else self.show(thing)

    def _origin(self, thing: Any) -> Origin | None:
        if isinstance(thing, ty.TensorType):
            thing = self.solver.shape(thing.extent) or self.solver.head(thing.dtype)
        return getattr(thing, "origin", None)

    def operator(
        self,
        instance: Instance,
        let: ir.Let,
        values: Sequence[Value],
        code: str,
        message: str,
        evidence: Sequence[Any],
        hint: str | None,
    ) -> None:
        assert isinstance(let.expr, ir.Prim)
        shown = [self.show(value.type) for value in values]
        symbol = graph.BINARY.get(let.expr.op)
        if symbol and len(shown) == 2:
            label = f" {symbol} ".join(shown)
        elif let.expr.op in ("getitem", "field"):
            label = shown[0] if shown else ""
        else:
            label = f"{let.expr.op}({', '.join(shown)})"
        self.add(instance, code, message, Label(let.span, label), evidence, hint)

    def flow(
        self,
        place: str,
        instance: Instance,
        span: Span,
        subject: str,
        clash: Clash,
        types: tuple[ty.Type, ty.Type] | None = None,
        other: Label | None = None,
    ) -> None:
        """A value does not fit where it goes. `subject` names it, in backticks if it is a name."""
        if clash.kind == "huge":
            message = f"this type has more than {MOST_PARTS} parts"
            self.add(instance, "limit", message, Label(span), (), "use a list, not nested tuples")
            return
        if clash.kind == "infinite":
            message = f"this would need an infinite type: a {self.show(clash.wanted)} inside itself"
            hint = "a value that contains others of its own kind needs a ry.Data class or a List"
            self.add(instance, "infinite-type", message, Label(span), (), hint)
            return
        own_code, opening = _PLACES[place]
        code, hint = own_code or _CODES[clash.kind], None
        given, wanted = self._describe(clash.given), self._describe(clash.wanted)
        sides = f"{given} here, but {wanted} {'before' if own_code else 'is needed'}"
        if clash.kind == "type" and type(clash.given) is type(clash.wanted) is not ty.DataType:
            counts = [len(ty.children(t)) for t in (clash.given, clash.wanted)]
            code = code if own_code or counts[0] == counts[1] else "arity"
        if clash.kind == "dtype":
            hint = "dtypes never promote: cast with .astype(...)"
        if place == "condition":
            hint = {"rank": "use ops.all, ops.any or ops.where", "dtype": "compare it: x != 0"}.get(
                clash.kind, "match on it, or compare its length"
            )
        elif place == "loop" and clash.kind == "rank":
            hint = "start it at its full shape, with ops.zeros"
        elif place == "loop" and clash.kind == "size":
            hint = "collect steps in a List, or annotate a size that varies: Tensor[None, ...]"
        elif place == "unpack" and isinstance(clash.given, ty.TensorType):
            hint = "use ops.split, or index it"
        notes = []
        if clash.path and (len(clash.path) > 1 or clash.kind != "size" or "`" in subject):
            steps = "".join(step for step in clash.path if not step.startswith(","))
            tail = "".join(step for step in clash.path if step.startswith(","))
            name = subject.split("`")[1] if "`" in subject else "value"
            notes.append(f"at `{name}{steps}`{tail}")
        elif clash.path:
            notes.append("at" + clash.path[0][1:])
        label = f"{self.show(types[0])}, not {self.show(types[1])}" if types else ""
        message = f"{opening.format(subject)}: {sides}"
        evidence = (clash.given, clash.wanted)
        self.add(instance, code, message, Label(span, label), evidence, hint, notes, other)

    def add(
        self,
        instance: Instance,
        code: str,
        message: str,
        primary: Label,
        evidence: Sequence[Any] = (),
        hint: str | None = None,
        notes: Sequence[str] = (),
        other: Label | None = None,
    ) -> None:
        span = instance.place(primary.span)
        sides = [(self._describe(e), origin) for e in evidence if (origin := self._origin(e))]
        # One wrong size clashes wherever it is used; those clashes are all the same mistake.
        pair = frozenset(text for text, _ in sides)
        blame: set[object] = {(pair, text, root) for text, o in sides for root in _roots(o)}
        blame.add((span, code))
        repeated = not self._blamed.isdisjoint(blame)
        self._blamed |= blame
        if repeated:
            return
        labels = [Label(span, primary.message)]

        def offer(at: Span, text: str) -> None:
            label = Label(at, text)
            if len(labels) < MOST_LABELS and not at.in_library and label not in labels:
                labels.append(label)

        ranked = [list(_origin_labels(text, origin)) for text, origin in sides]
        for side in ranked:
            offer(*side[0])
        if other is not None and other.span not in [label.span for label in labels]:
            offer(other.span, other.message)
        if swap := _swapped_arguments(instance):
            offer(swap[0], "called here")
            hint = swap[1]
        for depth in range(1, MOST_LABELS):
            for side in ranked:
                if depth < len(side) and side[depth][0] != span:
                    offer(*side[depth])
        self.problems.append(Diagnostic(code, message, labels, [*notes, *_chain(instance)], hint))


def _origin_labels(text: str, origin: Origin) -> Iterator[tuple[Span, str]]:
    for root in _roots(origin):
        verb = "comes from" if root is origin else "is computed from"
        yield root.span, f"{text} {verb} {root.what or ('here' if root is origin else 'this')}"
    if origin.parents:
        yield origin.span, f"{text} is computed here"


def _swapped_arguments(instance: Instance) -> tuple[Span, str] | None:
    """A call on the way here that passes a variable in the place of another parameter's name."""
    for callee in instance.chain():
        if callee.call is None or callee.site.in_library:
            continue
        params = [param.name for param in callee.function.params]
        given = [getattr(arg, "name", "") for arg in callee.call.expr.args]
        for name, param in zip(given, params, strict=False):
            if (
                name
                and name != param
                and name in params
                and given[params.index(name) :][:1] != [name]
            ):
                return callee.site, f"`{name}` is passed as `{param}`: are the arguments in order?"
    return None


def _chain(instance: Instance) -> list[str]:
    steps = []
    for callee in instance.chain():
        if callee.caller is not None and not callee.site.in_library:
            if not steps:
                steps.append(f"in {callee.title}")
            site = callee.site
            steps.append(f"called from {callee.caller.title} ({site.short_file}:{site.line})")
        elif not steps and not callee.function.span.in_library:
            steps.append(f"in {callee.title}")
    if len(steps) > 12:
        steps[6:-5] = [f"{len(steps) - 11} more calls"]
    return [", ".join(steps)] if len(steps) > 1 else []
