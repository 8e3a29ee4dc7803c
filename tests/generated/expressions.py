"""Writes an expression of a wanted type. Choice 0 is always the simplest, so failures shrink."""

import itertools
from dataclasses import dataclass

from tests.generated.kinds import (
    BOOL,
    FLOAT,
    INT,
    RAGGED,
    Array,
    Arrow,
    Many,
    Maybe,
    Pair,
    Sum,
    constructors,
    holds_function,
)

SIZES = (2, 3, 1, 0, 4, 5, 7, 9, 17, 33)


@dataclass(frozen=True)
class Name:
    text: str
    kind: object
    mutable: bool = False


def captured(scope):
    """What a nested function may read. A function that could be reassigned might call itself."""
    return [Name(n.text, n.kind) for n in scope if not (n.mutable and holds_function(n.kind))]


class Expressions:
    def __init__(self, choices):
        self.choices, self.serial = iter(choices), itertools.count()
        self.sizes = [self.pick(SIZES), self.pick(SIZES)]
        self.dtype = self.pick(["float32"] * 5 + ["float64"])
        self.special = self.pick([0, 0, 0.1])  # the share of elements that are NaN, infinite or 0
        self.sums, self.globals, self.weights = [], [], {}
        self.preamble = []  # of the global function that is being written

    def pick(self, options):
        return options[next(self.choices, 0) % len(options)]

    def one_in(self, count):
        return self.pick(range(count)) == count - 1

    def fresh(self, prefix):
        return f"{prefix}{next(self.serial)}"

    def vector(self):
        return Array((self.pick(self.sizes),), self.dtype)

    def matrix(self):
        return Array((self.pick(self.sizes), self.pick(self.sizes)), self.dtype)

    def kind(self, depth=2, functions=True):
        def inner():
            return self.kind(depth - 1, functions)

        simple = [self.vector] * 5 + [self.matrix, self.matrix, lambda: INT]
        simple += [lambda: self.pick([BOOL, FLOAT, RAGGED, Array((self.sizes[0],), "int32")])]
        nested = [lambda: Many(inner())] * 2 + [lambda: Maybe(inner())]
        nested += [lambda: Pair(inner(), inner()), *(lambda s=s: s for s in self.sums)]
        nested += [lambda: Arrow((self.kind(0),), inner())] * functions
        return self.pick(simple + nested * (depth > 0))()

    def data(self, kind):
        """A seeded array, as Python outside any model."""
        shape = tuple(self.pick(range(4)) if size is None else size for size in kind.shape)
        return f"tensor({shape}, {kind.dtype!r}, {next(self.serial)}, {self.special})"

    def weight(self, kind):
        if (key := (kind, self.one_in(2))) not in self.weights:
            self.weights[key] = self.fresh("w")
            self.globals.append(f"{self.weights[key]} = {self.data(kind)}")
        return self.weights[key]

    def declared(self, kind, text):
        """A constant whose type would otherwise be left open."""
        self.preamble.append(f"{(name := self.fresh('k'))}: {kind} = {text}")
        return name

    def leaf(self, kind, scope):
        names = [name.text for name in reversed(scope) if name.kind == kind]
        if names and not self.one_in(12):
            return self.pick(names[:1] + names[:2] + names)
        if kind == INT:
            return f"ry.int64({self.pick([1, 0, 2, -1, 7, 2**62])})"
        if kind == BOOL:
            return self.declared(kind, self.pick(["True", "False"]))
        match kind:
            case Array(()):
                floats = ["0.5", "-0.0", "math.inf", "math.nan"] * ("float" in kind.dtype)
                number = self.pick(["1", "-2", *floats])
                return f"ry.{kind.dtype}({number})"
            case Array((None,)):
                return self.declared(kind, self.weight(Array((self.pick(self.sizes),))))
            case Array():
                return self.weight(kind)
            case Many() | Maybe():
                return self.declared(kind, f"{next(iter(constructors(kind)))}()")
            case Arrow():
                return self.function(kind, scope, 1)
        name, fields = next(iter(constructors(kind).items()))
        return f"{name}({', '.join(self.leaf(field, scope) for field in fields)})"

    def function(self, kind, scope, depth):
        params = [Name(self.fresh("a"), param) for param in kind.params]
        body = self.expression(kind.result, captured(scope) + params, depth)
        return f"(lambda {', '.join(param.text for param in params)}: {body})"

    def expression(self, kind, scope, depth=2):
        if depth <= 0 or self.pick(range(6)) == 0:
            return self.leaf(kind, scope)

        def e(wanted=kind):
            return self.expression(wanted, scope, depth - 1)

        if isinstance(kind, Array):
            forms = self.array_forms(kind, scope, e)
        elif isinstance(kind, Arrow):
            forms = [lambda: self.function(kind, scope, depth)] * 3
        else:
            forms = [
                lambda name=name, fields=fields: f"{name}({', '.join(map(e, fields))})"
                for name, fields in constructors(kind).items()
                if fields or isinstance(kind, Sum)
            ] * 2
        if isinstance(kind, Many):
            forms += self.list_forms(kind.item, scope, e)
        forms.append(lambda: f"({e()} if {e(BOOL)} else {e()})")
        uses = [form for name in scope for form in self.uses(name, kind, e)]
        return self.pick(uses if uses and self.one_in(3) else forms)()

    def update(self, kind, scope):
        """The next state of a loop or a recursion: as often as not, a recurrent cell."""
        if isinstance(kind, Array) and kind.shape and kind != RAGGED and "float" in kind.dtype:
            if self.one_in(2):
                return self.pick(self.products(kind, scope, lambda k: self.leaf(k, scope)))()
        return self.expression(kind, scope)

    def uses(self, name, kind, e):
        """The ways to get `kind` out of a variable of another type."""
        text = name.text
        match name.kind:
            case Arrow(params, result) if result == kind:
                yield lambda: f"{text}({', '.join(map(e, params))})"
            case Pair(first, second) if kind in (first, second):
                yield lambda: f"{text}[{int(second == kind)}]"
            case Maybe(item) if item == kind:
                yield lambda: f"prelude.value_or({text}, {e()})"
            case Many(item) if item == kind:
                yield lambda: f"({text}[{self.pick(['0', '-1'])}] if len({text}) > 0 else {e()})"
                if isinstance(kind, Array) and kind.dtype == self.dtype and kind != RAGGED:
                    yield lambda: f"ops.sum(ops.stack(Cons({e()}, {text})), axis=0)"
            case Many() if kind == INT:
                yield lambda: f"ry.int64(len({text}))"

    def index(self, size, e):
        """Now and then out of range, which must fail everywhere."""
        return f"{e(INT)} % {size + self.one_in(6)} - {self.pick([0, size])}"

    def list_forms(self, item, scope, e):
        other, same = self.kind(0), Many(item)
        forms = [
            lambda: f"[{e(item)}, {e(item)}]" if item != RAGGED else e(),
            lambda: f"prelude.reverse({e()})",
            lambda: f"prelude.concat({e()}, {e()})",
            lambda: f"prelude.{self.pick(['take', 'drop'])}({e()}, {e(INT)} % 3)",
            lambda: f"prelude.map({e(Arrow((other,), item))}, {e(Many(other))})",
            lambda: f"prelude.filter({e(Arrow((item,), BOOL))}, {e(same)})",
            lambda: f"prelude.scanl({e(Arrow((item, other), item))}, {e(item)}, {e(Many(other))})",
        ]
        if isinstance(item, Array) and item not in (RAGGED, BOOL) and len(item.shape) < 2:
            rows = Array((self.pick(self.sizes), *item.shape), item.dtype)
            forms += [lambda: f"ops.unstack({e(rows)})"] * 2
        return forms

    def array_forms(self, kind, scope, e):
        if kind == BOOL:
            return [
                lambda: f"({e(INT)} {self.pick(['<', '==', '>=', '!='])} {e(INT)})",
                lambda: f"({e(INT)} % 2 == 0)",
                lambda: f"({e()} {self.pick(['and', 'or', '^'])} {e()})",
                lambda: f"(not {e()})",
                lambda: f"(ops.sum({e(self.vector())}) > 0.125)",
                lambda: f"ops.{self.pick(['any', 'all'])}(ops.isfinite({e(self.vector())}))",
            ]
        if kind == RAGGED:
            return [
                lambda: f"{e()}[{e(INT)} % 3 :]",
                lambda: f"ops.concatenate([{e()}, {e()}])[:20]",
                lambda: f"ops.tanh({e()} + {e(FLOAT)})",
                lambda: f"{e()}[::-2]",
            ]
        forms = self.integer_forms(kind, e) if "int" in kind.dtype else self.float_forms(kind, e)
        if kind.shape and kind.dtype != "int32":
            forms += [lambda: self.twins(self.leaf(kind, scope))] * 2
        if "float" in kind.dtype and kind.shape:
            forms += self.products(kind, scope, e) * 3
        return forms + self.views(kind, e)

    def twins(self, x):
        """Work on one value that is the same, or differs in an attribute or a constant."""
        forms = [f"{x}[::-1]", f"{x}[::1]", f"({x} * 2)", f"({x} * 3)"]
        forms += [f"ops.cumsum({x}, axis={axis})" for axis in (0, -1)]
        first = self.pick(range(len(forms)))
        return f"({forms[first]} - {forms[first ^ self.pick([1, 1, 0])]})"

    def integer_forms(self, kind, e):
        some = Array((self.pick(self.sizes) or 1,), self.dtype)
        return [
            lambda: f"({e()} {self.pick(['+', '-', '*', '&', '^'])} {e()})",
            lambda: f"({e()} {self.pick(['+', '//', '%'])} {self.pick([1, 3, -2])})",
            lambda: f"ops.{self.pick(['minimum', 'maximum'])}({e()}, {e()})",
            lambda: f"({e(Array(kind.shape, self.dtype))} > 0.125).astype(ry.{kind.dtype})",
            *[lambda: f"ops.argmax({e(some)})"] * (kind == INT),
        ]

    def float_forms(self, kind, e):
        unary = ["tanh", "sigmoid", "relu", "negative", "abs", "sin", "exp", "sqrt"]
        wider = Array(kind.shape, "float64" if kind.dtype == "float32" else "float32")
        return [
            lambda: f"({e()} + {e()})",
            lambda: f"({e()} {self.pick(['*', '-', '*', '/'])} {e()})",
            lambda: f"({e()} {self.pick(['*', '+'])} {self.pick(['0.5', '1', '0', '-1'])})",
            lambda: f"({e()} {self.pick(['*', '+'])} {e(Array(kind.shape[1:], kind.dtype))})",
            lambda: f"ops.{self.pick(unary)}({e()})",
            lambda: f"ops.tanh({e()})",
            lambda: f"ops.{self.pick(['minimum', 'maximum'])}({e()}, {e()})",
            lambda: f"ops.where({e()} > 0.125, {e()}, {e()})",
            lambda: f"{e(wider)}.astype(ry.{kind.dtype})",
            *[lambda: f"ops.sum({e(RAGGED)})"] * (kind == FLOAT),
            *[lambda: f"ops.softmax({e()})"] * (bool(kind.shape) and 0 not in kind.shape),
        ]

    def products(self, kind, scope, e):
        """What recurrent cells are made of, and so what the optimisations look for."""
        *rows, width = kind.shape
        fitting = [
            name
            for name in reversed(scope)
            if isinstance(name.kind, Array) and name.kind != RAGGED
            if (name.kind.shape[:-1], name.kind.dtype) == (tuple(rows), kind.dtype)
            if name.kind.shape
        ]

        def left():
            if fitting and not self.one_in(4):
                name = self.pick(fitting[:3])
                return name.text, name.kind.shape[-1]
            inner = self.pick(self.sizes)
            return e(Array((*rows, inner), kind.dtype)), inner

        def weight(*shape):
            return self.weight(Array(shape, kind.dtype))

        def product(width=width):
            x, inner = left()
            return self.pick(
                [
                    lambda: f"{x} @ {weight(inner, width)}",
                    lambda: f"ops.dense({x}, {weight(width, inner)}, {weight(width)})",
                    lambda: f"{x} @ {e(Array((inner, width), kind.dtype))}",
                ]
            )()

        def joined():
            (x, m), (y, n) = left(), left()
            return f"(ops.concatenate([{x}, {y}], axis=-1) @ {weight(m + n, width)})"

        return [
            lambda: f"({product()})",
            lambda: f"ops.tanh({product()} + {product()} + {weight(width)})",
            lambda: self.pick(
                [
                    joined,
                    lambda: f"ops.split({product(2 * width)}, 2, axis=-1)[{self.pick([0, 1])}]",
                ]
            )(),
        ]

    def views(self, kind, e):
        shape, dtype, size = kind.shape, kind.dtype, self.pick(self.sizes)
        forms = []
        if len(shape) < 2:
            rows, columns = Array((size, *shape), dtype), Array((*shape, size), dtype)
            forms += [lambda: f"ops.sum({e(rows)}, axis=0)"] * (dtype != "int32")
            if size:
                forms.append(lambda: f"{e(rows)}[{self.index(size, e)}]")
                forms.append(lambda: f"{e(columns)}[..., {self.index(size, e)}]")
                forms.append(lambda: f"ops.max({e(columns)}, axis=-1)")
        if shape:
            forms.append(lambda: f"{e()}[::-1]")
            forms += [lambda: f"ops.cumsum({e()}, axis=0)"] * (dtype != "int32")
        if shape and shape[0]:
            row = Array(shape[1:], dtype)
            forms.append(lambda: f"ops.scatter({e()}, {self.index(shape[0], e)}, {e(row)})")
            forms.append(lambda: f"ops.concatenate([{e()}[1:], {e(row)}[None]])")
        if len(shape) == 2:
            turned = Array(shape[::-1], dtype)
            forms.append(lambda: f"{e(turned)}.T")
            forms.append(lambda: f"ops.reshape({e(turned)}, {shape})")
        return forms
