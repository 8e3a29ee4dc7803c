"""Turns clashes into diagnostics: the place, where each side came from, and the call chain."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from relayish.diagnostics import Diagnostic, Label, Origin, Span
from relayish.diagnostics.provenance import constants
from relayish.ir import dtypes as dt
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ops.differential import GRADIENT
from relayish.ops.record import REGISTRY, Family
from relayish.typeinfer.instance import Inferred, Instance
from relayish.typeinfer.solver import MOST_PARTS, Clash, Solver, default_dtype

MOST_LABELS = 5
_MOST_PROBLEMS = 100
_KINDS = {
    ty.FLOATS: "a float",
    ty.INTS: "an integer",
    ty.NUMBERS: "a number",
    ty.COMPLEXES: "a complex number",
    ty.BOOLS: dt.BOOL,
    ty.BOOLS | ty.INTS: "bool or an integer",
}
_CODES = {
    "size": "shape-mismatch",
    "rank": "rank-mismatch",
    "dtype": "dtype-mismatch",
    "type": "type-mismatch",
}
_OF_SHAPE = ("shape-mismatch", "rank-mismatch", "uneven-split")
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
    if dtype.default in ty.ALL_DTYPES and dtype.allowed != ty.NUMBERS:
        return dtype.default
    return _KINDS.get(dtype.allowed, " or ".join(sorted(dtype.allowed)))


def _ancestry(origin: Origin) -> list[Origin]:
    """An origin and those that it was computed from, nearest first."""
    queue, seen = [origin], {origin}
    for current in queue:
        queue.extend(dict.fromkeys(p for p in current.parents if p not in seen))
        seen.update(current.parents)
        if len(queue) > 200:
            break
    return queue


def _roots(origin: Origin) -> list[Origin]:
    found = _ancestry(origin)
    return [o for o in found if not o.parents] or found[-1:]


class Reporter:
    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self.problems: list[Diagnostic] = []
        self.evidence: set[Origin] = set()
        """Every origin that has a part in some problem."""
        self._blamed: set[object] = set()
        self._places: dict[tuple[str, int], list[Span]] = defaultdict(list)

    def show(self, type_: ty.Type) -> str:
        def settled(part: ty.Type) -> ty.Type:
            if isinstance(part, ty.TensorType) and isinstance(part.extent, ty.Shape):
                is_any = (
                    isinstance(part.dtype, ty.DTypeVar)
                    and not part.dtype.default
                    and part.dtype.allowed >= ty.FLOATS
                )
                return ty.TensorType(
                    part.extent, ty.float32 if is_any else default_dtype(part.dtype)
                )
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
        values: Sequence[Inferred],
        code: str,
        message: str,
        evidence: Sequence[Any],
        hint: str | None,
    ) -> None:
        assert isinstance(let.expr, ir.Prim)
        shown = [self.show(value.type) for value in values]
        target = self.solver.head(values[0].type) if values else None
        symbol = graph.BINARY.get(let.expr.op)
        if symbol and len(shown) == 2:
            label = f" {symbol} ".join(shown)
        elif let.expr.op in ("getitem", "field"):
            label = shown[0] if shown else ""
        else:
            label = f"{let.expr.op}({', '.join(shown)})"
        if not evidence and let.expr.op == "field" and isinstance(target, ty.TensorType):
            message = f"a tensor has no field `{let.expr.attrs['key']}`"
            evidence = [target]
        shaped = self._shaped(instance, let.expr.args if code in _OF_SHAPE else ())
        if let.expr.op == GRADIENT:
            label, shaped = "", self._returned(instance, let.expr.args[:1])
        self.add(instance, code, message, Label(let.span, label), evidence, hint, shaped=shaped)

    def _returned(self, instance: Instance, closures: Sequence[ir.Atom]) -> Iterator[Label]:
        """The places where a function returns, past any that only passes a result on."""
        callee = next((c for let, c in instance.callees.items() if let.targets == closures), None)
        while callee is not None and callee.function.span == instance.function.span:
            callee = next(iter(callee.callees.values()), None)
        for exit_ in walk.exits(callee.function.body, ir.Jump.RETURN) if callee else ():
            assert callee is not None
            yield Label(callee.place(exit_.span), f"this returns {self.show(callee.result)}")

    def _shaped(self, instance: Instance, atoms: Sequence[ir.Atom]) -> Iterator[Label]:
        for atom in atoms:
            if (let := _last_shaped(instance, atom)) and let.targets[0] in instance.values:
                type_ = self.solver.resolve(instance.values[let.targets[0]].type)
                if isinstance(type_, ty.TensorType) and isinstance(type_.extent, ty.Shape):
                    yield Label(let.span, f"this is {self.show(type_)}")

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
            advice = "a value that contains others of its own kind needs a ry.Data class or a List"
            self.add(instance, "infinite-type", message, Label(span), (), advice)
            return
        own_code, opening = _PLACES[place]
        code = own_code or _CODES[clash.kind]
        hint: str | None = None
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
        elif place == "branch" and clash.kind == "rank":
            hint = "a value has one rank, whatever the condition; an option can choose the code"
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
        if place == "unpack" and isinstance(clash.given, ty.TupleType | ty.TensorType):
            several = isinstance(clash.given, ty.TupleType)
            what = f"a tuple of {len(ty.children(clash.given))}" if several else "a tensor"
            message, label = f"{what} does not unpack into {subject}", given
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
        shaped: Iterable[Label] = (),
    ) -> None:
        span = instance.place(primary.span)
        sides = [(e, self._describe(e), origin) for e in evidence if (origin := self._origin(e))]
        self.evidence.update(o for _, _, origin in sides for o in _ancestry(origin))
        blame = _blame(sides)
        repeated = not self._blamed.isdisjoint(blame)
        self._blamed |= blame
        on_this_line = self._places[span.file, span.line]
        repeated |= any(_nested(span, earlier) for earlier in on_this_line)
        if repeated or len(self.problems) >= _MOST_PROBLEMS:
            return
        on_this_line.append(span)
        roots = Counter(root for _, _, origin in sides for root in _roots(origin))
        offers = [_origin_labels(text, origin, roots) for _, text, origin in sides]
        later = [other] if other else []
        later += [label for rank in zip_longest(*(o[1] for o in offers)) for label in rank if label]
        later += shaped
        later += [label for offer in offers for label in offer[2]]
        labels = _chosen(Label(span, primary.message), [offer[0] for offer in offers], later)
        self.problems.append(Diagnostic(code, message, labels, [*notes, *_chain(instance)], hint))


def _nested(a: Span, b: Span) -> bool:
    """Whether one holds the other: an expression and its part are wrong for one reason."""
    a, b = sorted((a, b), key=lambda s: (s.column, -s.end_line, -s.end_column))
    return bool(a.line) and (b.end_line, b.end_column) <= (a.end_line, a.end_column)


def _blame(sides: Sequence[tuple[Any, str, Origin]]) -> set[object]:
    """Two clashes are the same mistake if they share one of these.

    Of two sizes either may be wrong, so a size is blamed only for clashes between the same pair.
    A dtype other than the usual one, or a value of the wrong kind, is wrong wherever it goes.
    """
    pair = frozenset(text for _, text, _ in sides)
    blame: set[object] = set()
    for position, (thing, text, origin) in enumerate(sides):
        odd = isinstance(thing, ty.DType | ty.DTypeVar) and text not in (dt.FLOAT32, "a float")
        alone = odd or (isinstance(thing, ty.Type) and position == 0)
        blame.update((odd if alone else pair, text, root) for root in _roots(origin))
    return blame


def _chosen(primary: Label, sources: Sequence[Label], later: Sequence[Label]) -> list[Label]:
    """The primary, where each side came from, then as many as fit of `later`, on new lines."""
    labels = [primary]
    labels += [
        label
        for label in dict.fromkeys(sources)
        if not label.span.in_library and (label.span != primary.span or "`" in label.message)
    ]
    lines = {(label.span.file, label.span.line) for label in labels}
    for label in later:
        if (line := (label.span.file, label.span.line)) not in lines and not label.span.in_library:
            lines.add(line)
            labels.append(label)
    return labels[:MOST_LABELS]


def _origin_labels(
    text: str, origin: Origin, uses: Counter[Origin]
) -> tuple[Label, list[Label], list[Label]]:
    """The best place to show for a size, a rank or a dtype; others that gave it; and context."""
    made, context = [], []
    used_at = [Label(origin.span, f"{text} becomes a size here")] if origin.unchanged else []
    while origin.unchanged:
        (origin,) = origin.parents
    if origin.parents:
        context.append(Label(origin.span, f"{text} is computed here"))
    # What both sides are computed from cannot be why they differ.
    for root in sorted(_roots(origin), key=uses.__getitem__):
        verb = "comes from" if root is origin else "is computed from"
        first, *passed = (root.trace() if root.trace else []) or [root.span]
        made.append(Label(first, f"{text} {verb} {root.what or 'here'}"))
        context += [Label(span, f"{root.what} is passed here") for span in passed]
        context += [Label(at, f"`{name}` is set here") for name, at in constants(root.span)]
    return made[0], [*used_at, *made[1:]], context


def _last_shaped(instance: Instance, atom: ir.Atom) -> ir.Let | None:
    """The nearest operator in this function that gave `atom` its shape."""
    lets = walk.all_lets(instance.function.body)
    made: dict[ir.Atom, ir.Let] = {let.targets[0]: let for let in lets if let.targets}
    while (let := made.get(atom)) is not None and isinstance(let.expr, ir.Prim):
        family = REGISTRY[let.expr.op].family
        if family is not Family.ELEMENTWISE:
            return let if family in (Family.VIEW, Family.REDUCTION, Family.CONTRACTION) else None
        atom = next((arg for arg in let.expr.args if isinstance(arg, ir.Var)), let.expr.args[0])
    return None


def _chain(instance: Instance) -> list[str]:
    steps: list[str] = []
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
