"""The likeliest ranks for arguments that nothing describes, so that their sizes can be shown.

A guess is made for one open part of the parameters after another, the best attested first. Where
guesses clash, the search goes back to the last one that has a part in the clash.
"""

from __future__ import annotations

import itertools
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from relayish.diagnostics import Diagnostic, Error, Origin
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import ONE, Dim, DimVar
from relayish.ir.lists import list_of
from relayish.ops.record import Family
from relayish.typeinfer.entry import Typed
from relayish.typeinfer.rules import Rule
from relayish.typeinfer.solver import candidates

Place = tuple[int, ...]
"""A parameter's position, then the way to a part of its type."""
Guess = tuple[str, Any]
"""A "list"; a "record" and its names; a "tuple" and its length; a "tensor"; or a "shape", with for
each axis whether it is 1."""
Guesses = Mapping[Place, Guess]

_MOST_STEPS = 60_000  # of inference, over all the tries
_OF_SHAPES = {"shape-mismatch", "rank-mismatch", "uneven-split", "loop-state", "branch-mismatch"}
_PRODUCTS = ("matmul", "dense", "dot")
_NUMBERS = re.compile(r"(lr|rate|eps|epsilon|dt|alpha|temperature|decay|momentum|tol|key|[nk])\d*$")
_VECTORS = re.compile(r"(bias|gain|gamma|beta|scale)")


class Assumed(NamedTuple):
    """A signature, the parameters whose ranks were guessed, and the equations that remain."""

    signature: ty.FuncType
    guessed: Sequence[int] = ()
    equations: Sequence[str] = ()
    doubt: Diagnostic | None = None
    """The mistake at the likeliest ranks, if none were found that avoid it."""


class _Open(NamedTuple):
    doubt: int
    place: Place
    options: Sequence[Guess]


class _GaveUp(Exception):
    pass


def likeliest(general: Typed) -> Assumed:
    """Raises the mistake that the likeliest ranks show, if no others avoid one."""
    search = _Search(general)
    try:
        found = search.run() if search.is_needed else None
    except _GaveUp:
        found = None
    if isinstance(found, Typed):
        return _described(found, {place[0] for place in search.made if place[-1] < 0})
    if found is not None and search.is_proof:
        note = "no ranks of the arguments avoid a mistake; this one shows at the likeliest"
        raise Error(*(replace(d, notes=[*d.notes, note]) for d in search.first_failure))
    return Assumed(general.signature(), doubt=next(iter(search.first_failure), None))


class _Search:
    def __init__(self, general: Typed) -> None:
        self.general, self.steps = general, 0
        self.made: Guesses = {}
        self.first_failure: Sequence[Diagnostic] = ()
        self.is_proof = True
        """Whether every failure was one of shapes, under guesses that leave nothing out."""
        self._lacks_axes = False
        self._culprits: dict[object, set[Place]] = {}

    @property
    def is_needed(self) -> bool:
        is_open = None in self.general.arguments and not self.general.problems
        return is_open and (
            _next_open(self.general) is not None or bool(self.general.inference.from_numbers)
        )

    def run(self) -> Typed | set[Place]:
        """The typing, or else the places whose guesses are to blame."""
        typed, guesses = self._typed({}), dict[Place, Guess]()
        if typed.inference.problems:
            raise _GaveUp
        trail: list[tuple[Place, Iterator[Guess], set[Place]]] = []
        while (found := _next_open(typed)) is not None:
            trail.append((found.place, filter(self._may_help, found.options), set()))
            guesses[found.place] = next(trail[-1][1])
            _apply(typed, found.place, guesses[found.place])
            typed = self._forwards(typed)
            while typed.inference.problems:
                blamed = self._blamed(guesses, typed.inference.problems)
                while True:
                    while trail and trail[-1][0] not in blamed:
                        del guesses[trail.pop()[0]]
                    if not trail:
                        return blamed
                    place, options, earlier = trail[-1]
                    earlier |= blamed - {place}
                    if (option := next(options, None)) is not None:
                        break
                    blamed = earlier | {other for other in guesses if _holds(other, place)}
                    del guesses[trail.pop()[0]]
                guesses[place] = option
                typed = self._typed(guesses)
        self.made = guesses
        return typed

    def _may_help(self, guess: Guess) -> bool:
        """Many axes are tried only once an operator has asked for more, and a size of 1 only if
        the first clash was one of broadcasting."""
        kind, shape = guess
        if kind == "shape" and any(shape):
            return any("sizes on axis" in problem.message for problem in self.first_failure)
        return kind != "shape" or len(shape) <= 3 or self._lacks_axes

    def _typed(self, guesses: Guesses) -> Typed:
        if self.steps > _MOST_STEPS:
            raise _GaveUp
        typed = self.general.peeled()
        typed.solver.names = _letters(typed)
        for place, guess in guesses.items():
            _apply(typed, place, guess)
        self.steps += typed.inference.steps + 20
        return self._forwards(typed)

    def _forwards(self, typed: Typed) -> Typed:
        """A size is a Python int only if it is known to be one where it is used. So a clash of
        dtypes may go if the ranks are there from the start."""
        if all(problem.code in _OF_SHAPES for problem in typed.inference.problems):
            return typed

        def outline(part: ty.Type) -> ty.Type:
            if not isinstance(part, ty.TensorType):
                return ty.map_dims(ty.map_children(part, outline), lambda _: Dim.of(DimVar()))
            part = ty.map_dims(part, lambda size: size if size == 1 else Dim.of(DimVar()))
            extent = getattr(part, "extent", None)
            return ty.TensorType(
                extent if isinstance(extent, ty.Shape) else ty.ShapeVar(), ty.DTypeVar()
            )

        values = ((param, typed.root.values[param]) for param in typed.root.function.params)
        again = self.general.peeled({p: outline(typed.solver.resolve(v.type)) for p, v in values})
        self.steps += again.inference.steps
        return again

    def _blamed(self, guesses: Guesses, problems: Sequence[Diagnostic]) -> set[Place]:
        """As few of the guesses as still fail. Those of a like failure before are tried first."""
        self.first_failure = self.first_failure or list(problems)
        self._lacks_axes |= any(
            d.code == "rank-mismatch" and not d.message.startswith(("this result", "a product"))
            for d in problems
        )

        def fails(places: set[Place]) -> bool:
            kept = {place: guess for place, guess in guesses.items() if place in places}
            return kept == guesses or bool(self._typed(kept).inference.problems)

        key = problems[0].code, problems[0].labels[0].span, len(guesses)
        if key not in self._culprits or not fails(blamed := self._culprits[key] & guesses.keys()):
            blamed = set(guesses)
            for place in list(guesses)[-2::-1]:
                blamed -= {place} if fails(blamed - {place}) else set()
            self._culprits[key] = blamed
        layers = any(
            guesses[outer][0] == "list" and guesses[place][0] in ("record", "tuple")
            for outer, place in itertools.product(blamed, blamed)
            if _holds(outer, place)
        )
        self.is_proof &= not layers and all(problem.code in _OF_SHAPES for problem in problems)
        return set(blamed)


def _holds(outer: Place, inner: Place) -> bool:
    """The shape of a part that was guessed to be a tensor has that part's place, and then -1."""
    return outer != inner and inner[: len(outer)] == outer


def _parts(typed: Typed) -> Iterator[tuple[Place, Any, str]]:
    """Each open variable in the parameters, with the name that it goes by."""
    solver, params = typed.solver, typed.root.function.params
    stack: list[tuple[Place, ty.Type, str]]
    stack = [((i,), typed.root.values[p].type, p.name) for i, p in [*enumerate(params)][::-1]]
    while stack:
        place, part, name = stack.pop()
        if isinstance(part := solver.head(part), ty.TypeVar):
            yield place, part, name
        elif isinstance(part, ty.TensorType) and solver.shape(part.extent) is None:
            yield (*place, -1), part, name
        elif not isinstance(part, ty.FuncType):
            names = getattr(part, "names", None) or itertools.repeat(name)
            inner = enumerate(zip(ty.children(part), names, strict=False))
            stack += [((*place, i), child, own) for i, (child, own) in inner][::-1]


def _next_open(typed: Typed) -> _Open | None:
    found = []
    for place, part, name in _parts(typed):
        variable = part if isinstance(part, ty.TypeVar) else typed.solver.extent(part.extent)
        if isinstance(part, ty.TypeVar):
            rules = [job for job in typed.solver.waiting.get(variable, ()) if isinstance(job, Rule)]
            if forms := _forms(part, rules):
                return _Open(0, place, forms)
        else:
            found.append(_Open(*_shapes(typed, place, part, name)))
    return min(found, key=lambda one: one.doubt, default=None)


def _forms(unknown: ty.TypeVar, rules: Sequence[Rule]) -> list[Guess]:
    """What something may be of which not even that is known."""
    uses = [rule for rule in rules if rule.values and rule.known(0) is None]
    used = {rule.op.name for rule in rules}
    names = [rule.attrs["key"] for rule in uses if rule.op.name == "field"]
    names += [
        name for rule in uses if rule.op.name == "with_fields" for name in rule.attrs["needed"]
    ]
    if names:
        return [("record", tuple(dict.fromkeys(names)))]
    if used & {"unstack", "stack", "concatenate"}:
        return [("list", None), ("tensor", None)]
    if not used & {"getitem", "len", "zeros", "ones", "reshape", "broadcast_to", "split"}:
        return []
    picks = [rule.let.expr.args[1:] for rule in uses if rule.op.name == "getitem"]
    numbers = [p[0].value for p in picks if len(p) == 1 and isinstance(p[0], ir.Const)]
    count = max((n + 1 if n >= 0 else -n for n in numbers), default=0)
    return [("tensor", None), *[("tuple", count)] * (0 < count <= 32)]


def _shapes(
    typed: Typed, place: Place, x: ty.TensorType, name: str
) -> tuple[int, Place, list[Guess]]:
    solver, variable = typed.solver, typed.solver.extent(x.extent)
    uses: list[tuple[Rule, int, list[int]]] = []
    for rule in typed.inference.rules():
        if rule.let in rule.instance.stuck:
            types = [solver.head(value.type) for value in rule.values]
            shapes = [
                solver.extent(t.extent) if isinstance(t, ty.TensorType) else None for t in types
            ]
            known = [len(shape.dims) for shape in shapes if isinstance(shape, ty.Shape)]
            uses += [(rule, i, known) for i, shape in enumerate(shapes) if shape is variable]
    mixed = [(rule, known) for rule, _, known in uses if rule.op.family is Family.ELEMENTWISE]
    others = [(rule, i) for rule, i, _ in uses if rule.op.family is not Family.ELEMENTWISE]
    partner = max((rank for _, known in mixed for rank in known), default=0)
    is_whole = candidates(solver.head(x.dtype)) <= ty.INTS
    if _NUMBERS.match(name) or (is_whole and not any(i == 0 for _, i in others)):
        doubt, first = 1, 0
    elif any(rule.op.name in _PRODUCTS for rule, _ in others):
        doubt, first = 2, 2
    elif others:
        doubt, first = 3, 1 if is_whole else 2
    elif _VECTORS.search(name) or [rule.op.name for rule, _ in mixed] == ["add"]:
        doubt, first = 4 if partner else 7, 1
    else:
        doubt, first = (5, partner) if partner else (6, 2)
    ranks = list(dict.fromkeys((first, 2, 1, 3, 0, 4, 5)))
    # More axes on a weight or a bias only broadcast, which those of its partner can do as well.
    if not mixed and all(rule.op.name in _PRODUCTS and i == 1 for rule, i in others):
        ranks = [2, 1] if others else ranks
    elif not others and [rule.op.name for rule, _ in mixed] == ["add"] and partner:
        ranks = list(dict.fromkeys((first, 1, 0, 2)))
    ones = [(False,) * rank for rank in ranks]
    if sum(rule.count > 1 for rule, _ in mixed) > 1:  # It may broadcast against several sizes.
        ones += [
            tuple(i == one for i in range(rank)) for rank in (2, 1, 3) for one in range(rank)[::-1]
        ]
    return doubt, place, [("shape", shape) for shape in ones]


def _apply(typed: Typed, place: Place, guess: Guess) -> None:
    """Nothing happens if other guesses have settled this part, or have left it out."""
    part, name = next(((p, name) for at, p, name in _parts(typed) if at == place), (None, ""))
    if part is None:
        return
    (kind, detail), solver = guess, typed.solver
    if kind == "shape":
        span = typed.root.function.params[place[0]].span
        origin = Origin(span, f"`{name}`, taken to have rank {len(detail)}")
        sizes = tuple(
            (ONE if is_one else Dim.of(DimVar(next(solver.names, "")))).at(origin)
            for is_one in detail
        )
        solver.bind(solver.extent(part.extent), ty.Shape(sizes, origin))
    elif kind == "tensor":
        solver.bind(part, ty.TensorType(ty.ShapeVar(), ty.DTypeVar()))
    elif kind == "list":
        solver.bind(part, list_of(ty.TypeVar()))
    else:
        names, count = (detail, len(detail)) if kind == "record" else (None, detail)
        solver.bind(part, ty.TupleType(tuple(ty.TypeVar() for _ in range(count)), names))
    solver.settle()
    typed.inference.finish()


def _written(typed: Typed) -> set[str]:
    annotations = (t for f in typed.program.functions.values() for t in walk.annotations(f))
    return {v.name for t in annotations for size in ty.dims_in(t) for v in size.variables()}


def _letters(typed: Typed) -> Iterator[str]:
    written = _written(typed)
    names = (a + n for n in ("", *string.digits[2:]) for a in "BNMKDEFGHPQRSUVWXYZAC")
    return (name for name in names if name not in written)


def _described(typed: Typed, guessed: set[int]) -> Assumed:
    """Each size that is still open gets a letter."""
    solver, root = typed.solver, typed.root
    types = [*(root.values[param].type for param in root.function.params), root.result]
    pairs = [(solver.size(one.given), solver.size(one.wanted)) for one in solver.equations]
    sizes = [*(d for type_ in types for d in ty.dims_in(solver.resolve(type_))), *sum(pairs, ())]
    variables = dict.fromkeys(v for size in sizes for v in size.variables())
    free, written = _letters(typed), _written(typed)
    for variable in variables:
        if isinstance(variable, DimVar) and variable.name not in written:
            variable.name = next(free, "")
    signature = typed.signature()
    shown = (ty.dims_in(typed.named(ty.tensor(pair))) for pair in pairs)
    return Assumed(signature, sorted(guessed), list(dict.fromkeys(f"{a} == {b}" for a, b in shown)))
