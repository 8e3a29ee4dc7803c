"""A Hypothesis strategy for well-typed programs that end.

Each is the text of a Python file that defines `main`, its arguments `ARGS`, and `PARAMS`.
"""

import numpy as np
from hypothesis import strategies as st

from tests.generated.expressions import Expressions, Name, captured
from tests.generated.kinds import (
    BOOL,
    INT,
    Array,
    Arrow,
    Many,
    Maybe,
    Pair,
    Sum,
    constructors,
    holds_function,
)

HEADER = """\
import math
from typing import Callable

import numpy as np

import relayish as ry
from relayish import Cons, List, Nil, Nothing, Option, Some, Tensor, ops, prelude
from tests.generated.programs import tensor
"""


def tensor(shape, dtype, seed, special):
    rng = np.random.default_rng(seed)
    if "float" not in dtype:
        return rng.integers(-3 * (dtype != "bool"), 2 if dtype == "bool" else 6, shape).astype(
            dtype
        )
    odd = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
    plain = rng.standard_normal(shape) / np.sqrt(max([1, *shape[:-1]]))
    return np.where(rng.random(shape) < special / len(shape or "1") ** 3, odd, plain).astype(dtype)


def indented(lines):
    return ["    " + line for line in lines]


def listed(names):
    return ", ".join(name.text for name in names)


class Statements(Expressions):
    """Each method gives lines, and adds what they define to `scope`."""

    def local(self, kind, prefix="x"):
        return Name(self.fresh(prefix), kind, True)

    def subject(self, scope, wanted, otherwise):
        """A type that some variable has, so that the program works on its inputs."""
        known = [name.kind for name in reversed(scope) if isinstance(name.kind, wanted)]
        return self.pick(known) if known and not self.one_in(6) else otherwise()

    def state(self):
        return self.kind(1) if self.one_in(2) else self.vector()

    def some_list(self, scope):
        return self.subject(scope, Many, lambda: Many(self.kind(1)))

    def define(self, scope, kind, text):
        scope.append(name := self.local(kind))
        # A size of None must be declared, or the variable would keep its first value's size.
        annotated = "None" in str(kind) or self.one_in(8)
        return [f"{name.text}{f': {kind}' * annotated} = {text}"]

    def block(self, scope, result, depth, looping=False, most=2):
        lines = []
        for _ in range(self.pick(range(1, most + 1))):
            forms = [self.assign] * 3
            if depth > 0:
                forms += [self.branch, self.loop, self.loop, self.match, self.recursion]
                forms += [self.recursion] * 2
            lines += self.pick(forms)(scope, result, depth - 1, looping)
        return lines

    def assign(self, scope, *_):
        if self.one_in(12):
            return [f"assert {self.expression(BOOL, scope, 1)} or {self.leaf(INT, scope)} < 3"]
        mutable = [name for name in scope if name.mutable]
        if mutable and not self.one_in(3):
            name = self.pick(mutable[::-1])
            return [f"{name.text} = {self.expression(name.kind, scope)}"]
        kind = self.kind()
        return self.define(scope, kind, self.expression(kind, scope))

    def side(self, scope, result, depth, looping, leaves=True):
        """The body of a branch, which may leave early."""
        scope = list(scope)
        lines = self.block(scope, result, depth, looping, 1)
        exits = ["", "", "", *["break", "continue"] * 2 * looping, *["return"] * bool(result)]
        leaving = self.pick(exits) if leaves else ""
        if leaving == "return":
            leaving += " " + self.expression(result, scope, 1)
        elif leaves and self.one_in(10):
            leaving = "raise ValueError('stop')"
        return indented(lines + [leaving] * bool(leaving))

    def branch(self, scope, *where):
        lines = [f"if {self.expression(BOOL, scope)}:", *self.side(scope, *where)]
        return lines + (["else:", *self.side(scope, *where, False)] if self.one_in(2) else [])

    def pattern(self, kind, scope, depth):
        options = list(constructors(kind).items()) * 2 if depth > 0 else []
        if kind in (INT, BOOL) and self.one_in(2):
            return self.pick(["0", "1 | 2", "-1"] if kind == INT else ["True", "False"])
        if (chosen := self.pick([None, *options])) is None:
            if self.one_in(5):
                return "_"
            scope.append(name := Name(self.fresh("p"), kind))
            return name.text
        inside = ", ".join(self.pattern(field, scope, depth - 1) for field in chosen[1])
        if self.one_in(6):
            scope.append(name := Name(self.fresh("p"), kind))
            return f"({chosen[0]}({inside}) as {name.text})"
        return f"{chosen[0]}({inside})"

    def match(self, scope, *where):
        kind = self.subject(scope, Many | Maybe | Pair | Sum, lambda: Maybe(self.kind(1)))
        lines, subject = [], self.expression(kind, scope, 1)
        options = list(constructors(kind).items())
        # Constructors differ, and the last case is needed, so every case can be reached.
        first = self.pick(range(len(options)))
        for name, fields in (options[first:] + options[:first])[: self.pick([1, 2])]:
            inner = list(scope)
            inside = ", ".join(self.pattern(field, inner, 2) for field in fields)
            partial = len(options) > 2 or (len(options) == 2 and not lines)
            guard = f" if {self.expression(BOOL, inner, 1)}" * (not partial or self.one_in(4))
            lines += [f"case {name}({inside}){guard}:", *self.side(inner, *where)]
        lines += ["case _:", *self.side(scope, *where, False)]
        return [f"match {subject}:", *indented(lines)]

    def loop(self, scope, result, depth, _):
        kind = self.state()
        lines = self.define(scope, kind, self.leaf(kind, scope))
        carried, items = scope[-1], self.some_list(scope)
        item, count = Name(self.fresh("e"), items.item), Name(self.fresh("i"), INT)
        source, bound = self.expression(items, scope, 1), f"{self.leaf(INT, scope)} % 4"
        typed = [f"{count.text} = ry.int64({count.text})"]
        if source.startswith("["):  # a loop over a display is written out, and has no `continue`
            source = f"prelude.reverse({source})"
        header, opening, names = self.pick(
            [
                ([f"for {item.text} in {source}:"], [], [item]),
                ([f"for {item.text} in reversed({source}):"], [], [item]),
                ([f"for {count.text}, {item.text} in enumerate({source}):"], typed, [count, item]),
                ([f"for {count.text} in range({bound}):"], typed, [count]),
                (
                    [f"{count.text} = {bound}", f"while {count.text} > 0:"],
                    [f"{count.text} -= 1"],
                    [count],
                ),
            ]
        )
        inner = scope + names
        body = self.block(inner, result, depth, True) if self.one_in(2) else []
        body.append(f"{carried.text} = {self.update(kind, inner)}")
        if self.one_in(3):
            lines += self.define(scope, Many(kind), self.declared(Many(kind), "Nil()"))
            body.append(f"{scope[-1].text} = Cons({carried.text}, {scope[-1].text})")
        return lines + header + indented(opening + body)


class Recursions(Statements):
    """Each kind gives the functions' parameters and bodies, the first call, and its type."""

    def recursion(self, scope, _, depth, __):
        nested, outer = self.one_in(2), self.preamble
        if not nested:
            self.preamble = []
        kinds = [self.over_list, self.over_list, self.over_data, self.over_data, self.over_count]
        kinds += [self.continuations]
        functions, arguments, kind = self.pick(kinds)(
            scope, captured(scope) if nested else [], self.fresh("f"), depth
        )
        lines = []
        for name, params, body in functions:
            typed = [f"{p.text}: {p.kind}" if "None" in str(p.kind) else p.text for p in params]
            lines += ["@ry.function"] * (not nested) + [f"def {name}({', '.join(typed)}):"]
            lines += indented(self.preamble * (not nested) + body)
        if not nested:
            self.globals.append("\n".join(lines))
            lines, self.preamble = [], outer
        given = ", ".join(argument() for argument in arguments)
        return lines + self.define(scope, kind, f"{functions[0][0]}({given})")

    def step(self, scope, state, result, depth, calls):
        """Work, then calls of any shape. Each of `calls` is a call that lacks only its state."""
        scope = list(scope)
        lines = self.block(scope, result, depth, most=1) if self.one_in(3) else []
        lines += self.define(scope, state.kind, self.update(state.kind, scope))
        now = scope[-1].text
        shapes = ["tail", "after", "either", "twice", "looped"]
        shapes += ["cons"] * 10 * (result == Many(state.kind))
        shape = self.pick(shapes + ["nested"] * (result == state.kind))
        first, second = self.pick(calls), self.pick(calls)
        if shape == "tail":
            return [*lines, f"return {first}{now})"]
        if shape == "cons":
            return [*lines, f"return Cons({now}, {first}{now}))"]
        if shape == "nested":
            return [*lines, f"return {first}{second}{now}))"]
        if shape == "either":
            lines += [f"if {self.expression(BOOL, scope, 1)}:", f"    return {second}{state.text})"]
        lines += self.define(scope, result, f"{first}{now})")
        if shape == "twice":
            lines += self.define(scope, result, f"{second}{state.text})")
        if shape == "looped":
            lines += [f"for _ in range({self.leaf(INT, scope)} % 2):"]
            lines += [f"    {scope[-1].text} = {second}{state.text})"]
        return [*lines, f"return {self.expression(result, scope)}"]

    def end(self, scope, result):
        if isinstance(result, Many) and not self.one_in(3):
            return indented([f"empty: {result} = Nil()", "return empty"])
        return indented([f"return {self.expression(result, scope, 1)}"])

    def cycle(self, name):
        """One function, or several that call each other; their state; and their result."""
        state = Name(self.fresh("s"), self.state())
        result = self.pick([lambda: state.kind, lambda: Many(state.kind), self.kind])()
        return [name + letter for letter in self.pick(["a", "a", "a", "ab", "abc"])], state, result

    def over_list(self, scope, seen, name, depth):
        items, (names, state, result) = self.some_list(scope), self.cycle(name)
        xs, x = Name(self.fresh("xs"), items), Name(self.fresh("e"), items.item)
        rest, functions = Name(self.fresh("rest"), items), []
        for position, function in enumerate(names):
            calls = [f"{other}({rest.text}, " for other in (names * 2)[position + 1 :][:2]]
            step = self.step([*seen, rest, state, x], state, result, depth, calls)
            end = self.end([*seen, state], result)
            cases = ["case Nil():", *end, f"case Cons({x.text}, {rest.text}):", *indented(step)]
            functions.append((function, [xs, state], [f"match {xs.text}:", *indented(cases)]))
        given = [lambda: self.leaf(items, scope), lambda: self.leaf(state.kind, scope)]
        return functions, given, result

    def over_count(self, scope, seen, name, depth):
        (names, state, result), n = self.cycle(name), Name(self.fresh("n"), INT)
        functions = []
        for position, function in enumerate(names):
            following = (names * 2)[position + 1]
            calls = [f"{following}({n.text} - 1, ", f"{function}({n.text} - 2, "]
            end = self.end([*seen, state], result)
            step = self.step([*seen, n, state], state, result, depth, calls)
            functions.append((function, [n, state], [f"if {n.text} <= 0:", *end, *step]))
        given = [lambda: f"{self.leaf(INT, scope)} % 4", lambda: self.leaf(state.kind, scope)]
        return functions, given, result

    def over_data(self, scope, seen, name, depth):
        if not self.sums:
            return self.over_list(scope, seen, name, depth)
        tree = Name(self.fresh("t"), self.pick(self.sums))
        result, cases = self.pick([self.vector, self.vector, self.kind])(), []
        for constructor, kinds in tree.kind.constructors.items():
            fields = [Name(self.fresh("p"), kind) for kind in kinds]
            inner, body = seen + fields, []
            for field in fields:
                if field.kind is tree.kind:
                    body += self.define(inner, result, f"{name}({field.text})")
                elif field.kind == Many(tree.kind):
                    body += self.define(inner, Many(result), f"prelude.map({name}, {field.text})")
            body.append(f"return {self.update(result, inner)}")
            cases += [f"case {constructor}({listed(fields)}):", *indented(body)]
        function = name, [tree], [f"match {tree.text}:", *indented(cases)]
        return [function], [lambda: self.leaf(tree.kind, scope)], result

    def continuations(self, scope, seen, name, _):
        """A closure that grows with the recursion, which no pass can remove."""
        items, kind = self.some_list(scope), self.kind(1, functions=False)
        xs, then = Name(self.fresh("xs"), items), Name(self.fresh("then"), Arrow((kind,), kind))
        x, y = Name(self.fresh("e"), items.item), Name(self.fresh("a"), kind)
        longer = f"lambda {y.text}: {then.text}({self.expression(kind, [*seen, x, y])})"
        cases = ["case Nil():", f"    return {then.text}({self.leaf(kind, seen)})"]
        cases += [f"case Cons({x.text}, rest):", f"    return {name}(rest, {longer})"]
        function = name, [xs, then], [f"match {xs.text}:", *indented(cases)]
        given = [lambda: self.leaf(items, scope), lambda: self.leaf(then.kind, scope)]
        return [function], given, kind


class Program(Recursions):
    def declare_sum(self):
        made = Sum(self.fresh("Data"))
        first = tuple(self.kind(1, functions=False) for _ in range(self.pick([1, 1, 0, 2])))
        made.constructors[self.fresh("Leaf")] = first
        for _ in range(self.pick([1, 1, 2])):
            children = self.pick([(made, made), (made, made), (made,), (Many(made),), ()])
            others = [self.kind(1, functions=False) for _ in range(self.pick([0, 1]))]
            made.constructors[self.fresh("Node")] = (*others, *children)
        lines = [f"class {made}(ry.Data): ..."]
        for name, fields in made.constructors.items():
            lines.append(f"class {name}({made}):")
            lines += indented([f"f{i}: {kind}" for i, kind in enumerate(fields)] or ["pass"])
        self.globals.append("\n".join(lines))
        self.sums.append(made)

    def value(self, kind, depth=3):
        """An argument."""
        if isinstance(kind, Array):
            return self.data(kind)
        if isinstance(kind, Many):
            count = self.pick([3, 0, 1, 2, 5]) if depth > 0 else 0
            if isinstance(kind.item, Array) and None not in kind.item.shape and self.one_in(2):
                count = 200 if depth == 3 and self.one_in(12) else count  # more than one chunk
                return self.data(Array((count, *kind.item.shape), kind.item.dtype))
            return f"[{', '.join(self.value(kind.item, depth - 2) for _ in range(count))}]"
        options = list(constructors(kind).items())
        name, fields = self.pick(options + options[1:] * 2 if depth > 0 else options[:1])
        if len(fields) > 1 and fields[-1] is fields[-2] is kind and self.one_in(4):
            given = "".join(f"{self.value(field, 0)}, " for field in fields[:-2])
            return f"(lambda t: {name}({given}t, t))({self.value(kind, depth - 1)})"
        return f"{name}({', '.join(self.value(field, depth - 1) for field in fields)})"

    def text(self):
        for _ in range(self.pick([0, 1, 1, 2])):
            self.declare_sum()
        kinds = [Many(self.pick([self.vector, self.vector, self.matrix])()), INT, *self.sums]
        kinds += [self.kind(functions=False), self.vector()]
        params = [Name(self.fresh("v"), kind) for kind in kinds]
        scope = list(params)
        body = self.pick([self.assign, self.loop, *[self.recursion] * 3])(scope, None, 1, False)
        body += self.block(scope, None, 2, most=1)
        results = [name for name in scope[len(params) :] if not holds_function(name.kind)]
        body.append(f"return ({listed(results or params[-1:])},)")
        # A tensor needs no annotation. An empty list does, or its items would have no type.
        typed = [
            p.text
            if isinstance(p.kind, Array) and None not in p.kind.shape
            else f"{p.text}: {p.kind}"
            for p in params
        ]
        main = ["@ry.function", f"def main({', '.join(typed)}):", *indented(self.preamble + body)]
        values = [self.value(param.kind) for param in params]
        bound = f"{params[-1].text}={values.pop()}" if self.one_in(2) else ""
        ending = f"ARGS = ({', '.join(values)})\nPARAMS = dict({bound})\n"
        return "\n\n".join([HEADER, *self.globals, "\n".join(main), ending])


def programs():
    """The choices are one string. Were they drawn one by one, Hypothesis would spend six examples
    in seven on near copies of the last."""
    return st.binary(min_size=800, max_size=800).map(lambda choices: Program(choices).text())
