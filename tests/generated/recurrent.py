"""Recurrent programs: those whose work `hoist`, `defer`, `batch` and `batch_trees` move, with every
reason for it to stay.

Steps have exits, asserts, and lookups that can fail, in any order. The items past an exit are wrong
indices, zero divisors and NaNs, and a branch that is never taken needs terabytes.
"""

import random
import re

import numpy as np

from tests.generated import programs as general
from tests.generated.programs import indented

REACHED = "whose work hoist, defer, batch or trees moves"
MOVED = re.compile("hoisted: it is|done once|put off|and batched|batched over the nodes")
"""In the passes' notes."""
WORDS, IN, HIDDEN, OUT = 7, 3, 16, 256
WEIGHTS = {
    "table": (WORDS, IN),
    "wide": (WORDS, HIDDEN),
    "w": (IN, HIDDEN),
    "v": (IN, HIDDEN),
    "u": (HIDDEN, HIDDEN),
    "both": (IN + HIDDEN, HIDDEN),
    "head": (HIDDEN, OUT),
    "b": (HIDDEN,),
}
HUGE = f"ops.tanh(vast[:, None] * vast[None, :]).sum(0)[:{HIDDEN}]"
TREE = f"""\
class Term(ry.Data): ...
class Word(Term):
    i: int
    x: Tensor[{IN}, ry.DTYPE]
class Blank(Term): ...
class Marked(Term):
    i: int
    left: Term
class Pair(Term):
    i: int
    left: Term
    right: Term"""


def poisoned(x, start):
    x[start:] = np.resize([np.nan, np.inf, 1e30], x[start:].shape)
    return x


class Recurrent(random.Random):
    """In a step, `i` is an integer item, `x` a float one, and `h` the state. `k` is an index and
    `on` a flag that no step changes."""

    def __init__(self, choices):
        super().__init__(choices)
        self.dtype = self.choice(["float32", "float32", "float64"])
        self.weights, self.count = dict(WEIGHTS), 0
        self.rows, self.items = (), ["i", "x"]

    def one_in(self, n):
        return not self.randrange(n)

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def tensor(self, *shape):
        return f"tensor({shape}, {self.dtype!r}, {self.randrange(1000)}, 0)"

    def index(self):
        steady = ["k", "order[k]", f"{WORDS - 1} // k"]
        if "i" not in self.items or self.one_in(8):
            return self.choice(steady)
        return self.choice(
            [*["i"] * 5, "i + k", "order[i]", f"{WORDS - 1} // int(i)", "int(i) % k", "-i"]
        )

    def feature(self):
        """`IN` floats that do not depend on the state."""
        looked_up = self.choice(["table[{}]", "ops.tanh(table[{}])", "ops.take(table, {}, 0) * 2"])
        if "x" not in self.items or self.one_in(2):
            return looked_up.format(self.index())
        picked = f"x * x[..., {self.index()} // 3, None]"
        both = f"x + {looked_up.format(self.index())}"
        return self.choice(["x", "x", "ops.tanh(x)", "x - x.max(-1, keepdims=True)", picked, both])

    def term(self, state=True):
        """`HIDDEN` floats."""
        product = f"({self.feature()}) @ {self.choice('wv')}"
        options = [product, product, product, f"ops.tanh({product}) @ u", f"wide[{self.index()}]"]
        options += ["ops.tanh(b) * b", "ops.tanh(table[k] @ w) @ u"]
        if state:
            options += ["h @ u", "h @ u", f"wide[ops.argmax(h) % {WORDS} + k]"]
            options += ["ops.concatenate([x, h], -1) @ both"] * ("x" in self.items)
        return self.choice(options)

    def condition(self, state=True):
        """Usually true."""
        options = [f"k < {WORDS}", "k != 0"]
        options += [f"i < {WORDS}", f"i >= -{WORDS}", "i != 0", "i != 5"] * 2 * ("i" in self.items)
        options += ["x.sum() < 1000", f"({self.feature()}).max() < 2"] * ("x" in self.items)
        options += ["h.max() < 0.999", f"({self.term()}).sum() < 9"] * state
        return self.choice(options)

    def check(self, state=True):
        holds, message = self.condition(state), self.fresh("check ")
        if self.one_in(3):
            return [f"if not ({holds}):", f"    raise ValueError({message!r})"]
        return [f"assert {holds}, {message!r}"]

    def step(self, leave, skip):
        """Lines that update `h`. `leave` and `skip` end the loop and the step."""
        terms, parts = [], []
        for _ in range(self.choice([1, 1, 2, 3])):
            terms.append(self.fresh("z"))
            parts.append([f"{terms[-1]} = {self.term()}"])
        parts += [self.check() for _ in range(self.choice([0, 1, 1, 2]))]
        if self.one_in(4):
            parts.append([f"{self.fresh('unused')} = {self.feature()}"])
        if self.one_in(3):
            test = self.choice(["on", "not on", self.condition()])
            side = [*self.check() * self.one_in(3), f"h = ops.tanh(h + {self.term()})"]
            parts.append([f"if {test}:", *indented(side)])
        if self.one_in(5):
            parts.append([f"if {self.choice(['k == 99', 'h.max() > 99'])}:", f"    h = h + {HUGE}"])
        if skip and self.one_in(6):
            parts.append([f"if not ({self.condition()}):", f"    {skip}"])
        self.shuffle(parts)
        if not self.one_in(3):
            ends = ["i == 0"] * 3 * ("i" in self.items) + ["not (x.sum() < 1000)"] * (
                "x" in self.items
            )
            exit_ = [f"if {self.choice([*ends, 'h.min() < -0.99'])}:", f"    {leave}"]
            parts.insert(0 if self.one_in(2) else self.randrange(len(parts) + 1), exit_)
        terms += self.sample(["h @ u", "b", self.term(), "h"], self.choice([1, 2]))
        self.shuffle(terms)
        parts.append([f"h = ops.tanh({' + '.join(terms)} + h / 2)"])
        return [line for part in parts for line in part] + self.check() * self.one_in(5)

    def output(self):
        picked = f"(h @ head)[..., {self.index()}]"
        scaled = f"ops.tanh(h @ head) * table[{self.index()}, 0]"
        return self.choice(["h", "h @ head", "ops.softmax(h @ head)", picked, picked, scaled])

    def loop(self):
        read = ["i = ids[t]", "x = xs[t]"]
        self.shuffle(read)
        self.items, *head = self.choice([
            ("i", "for i in ids:"),
            ("x", "for x in xs:"),
            ("ix", "for i, x in zip(ids, xs):"),
            ("ix", "for t, x in enumerate(xs):", "i = ids[t]"),
            ("ix", "for t in range(n):", *read),
            ("ix", "for t in range(n - 1, -1, -1):", *read),
            ("i", "for t in range(1, n, 2):", "i = ids[t]"),
            ("ix", "while t < n:", *read, "t += 1"),
            ("i", "while True:", "i = ids[t]", "t += 1"),
        ])  # fmt: skip
        listing = self.one_in(2)
        result = "return h, ys" if listing else "return h"
        body = self.check(False) * (self.items == "x" and self.one_in(4)) + head[1:]
        body += self.step(self.choice(["break", "break", result]), "continue")
        if listing:
            body += [f"y = {self.output()}", *self.check() * self.one_in(3), "ys = Cons(y, ys)"]
        return [], ["t, ys = 0, Nil()" if listing else "t = 0", head[0], *indented(body), result]

    def recursion(self):
        self.items = item = self.choice("iix")
        end = self.choice(["return {}", "return {}", "raise ValueError('no end')"])
        again = "walk(rest, h, SHARED)"
        if self.one_in(2):
            end, step = (
                end.format("h"),
                [*self.step("return h", f"return {again}"), f"return {again}"],
            )
        else:
            end, step = end.format("Nil()"), self.step("return Nil()", None)
            late = self.choice([f"Cons(y, {again})", f"Cons({self.output()}, {again})"])
            step += [f"y = {self.output()}", f"return {late}"]
        cases = ["case Nil():", f"    {end}", f"case Cons({item}, rest):", *indented(step)]
        walk = ["def walk(items, h, SHARED):", "    match items:", *indented(indented(cases))]
        return ["@ry.function", *walk], [
            f"return walk({'ids' if item == 'i' else 'xs'}, h, SHARED)"
        ]

    def case(self, children):
        parts = [[f"{child[0]} = fold({child}, SHARED)"] for child in children]
        parts += [[f"z = {self.term(False)}"], *[self.check(False)] * self.one_in(3)]
        self.shuffle(parts)
        terms = ["z", *(f"{child[0]} @ u" for child in children), *["b"] * self.one_in(2)]
        parts += [[f"h = ops.tanh({' + '.join(terms)})"], self.check() * self.one_in(8)]
        return indented([*(line for part in parts for line in part), "return h"])

    def fold(self):
        cases = ["case Word(i, x):", *self.case([])]
        self.items = "i"
        cases += ["case Marked(i, left):", *self.case(["left"])]
        cases += ["case Pair(i, left, right):", *self.case(self.sample(["left", "right"], 2))]
        blank = self.choice(["b", "b", "ops.tanh(b @ u)", "wide[k]"])
        cases += ["case Blank():", f"    return {HUGE if self.barren else blank}"]
        fold = ["def fold(term, SHARED):", "    match term:", *indented(indented(cases))]
        return [TREE.replace("DTYPE", self.dtype), "@ry.function", *fold], [
            "return fold(term, SHARED)"
        ]

    def word(self, odds):
        if self.one_in(odds):
            return self.choice([0, 5, WORDS + self.randrange(50), -WORDS - self.randrange(1, 50)])
        return self.choice([1, 2, 3, 4, -1, -2])

    def term_of(self, size, odds):
        if size == 1:
            blank = not self.barren and self.one_in(6)
            return "Blank()" if blank else f"Word({self.word(odds)}, {self.tensor(IN)})"
        if self.one_in(4):
            return f"Marked({self.word(odds)}, {self.term_of(size - 1, odds)})"
        left = self.randrange(1, size)
        sides = (self.term_of(n, odds) for n in (left, size - left))
        return f"Pair({self.word(odds)}, {', '.join(sides)})"

    def sequences(self):
        """With 50 rows to an item, a chunk has three."""
        self.rows = self.choice([(), (), (2,), (50,)])
        good = self.choice([0, 1, 2, 4, 4, 7, 7, 11])
        odds = self.choice([4, 1000, 1000])
        ids = [self.word(odds) for _ in range(good)]
        if not self.one_in(3):
            ids += [0, *(self.word(1) for _ in range(self.randrange(1, 4)))]
        steps = max(len(ids) + self.choice([0, 0, 0, 2, -1]), 0)
        return {
            "ids": f"np.array({ids}, np.int64)",
            "xs": f"poisoned({self.tensor(steps, *self.rows, IN)}, {good})",
            "n": self.choice([good, good, good, len(ids), len(ids) + 2, 0]),
            "h": self.tensor(*self.rows, HIDDEN),
        }

    def text(self):
        self.barren = self.one_in(6)
        """Whether a tree has no `Blank`."""
        if self.one_in(4):
            args = {"term": self.term_of(self.choice([1, 2, 5, 9]), self.choice([3, 8, 1000]))}
            helpers, body = self.fold()
        else:
            args = self.sequences()
            helpers, body = self.recursion() if self.one_in(4) else self.loop()
        shared = {name: self.tensor(*shape) for name, shape in WEIGHTS.items()}
        shared["order"] = f"np.array({[self.word(12) for _ in range(WORDS)]})"
        given = {
            "k": self.choice([1, 1, 1, 1, 2, 2, -1, 0, 40]),
            "on": self.one_in(2),
            "vast": f"np.ones(2**20, {self.dtype!r})",
        }
        used = set(re.findall(r"\w+", "\n".join(helpers + body)))
        shared = {name: value for name, value in (given | shared).items() if name in used}
        bound = [] if self.one_in(4) else [name for name in shared if name not in given]
        args |= {name: value for name, value in shared.items() if name not in bound}
        if body[-1] in ("return h", "return fold(term, SHARED)") and "u" in used and self.one_in(4):
            helpers += [
                "@ry.function",
                f"def state({', '.join([*args, *bound])}):",
                *indented(body),
            ]
            body = [f"return ry.grad(lambda u: state({', '.join([*args, *bound])}).sum())(u)"]
        lines = [general.HEADER + "from tests.generated.recurrent import poisoned\n", *helpers]
        lines += ["@ry.function", f"def main({', '.join([*args, *bound])}):", *indented(body)]
        lines += [f"ARGS = ({', '.join(map(str, args.values()))},)"]
        lines += [f"PARAMS = dict({', '.join(f'{name}={shared[name]}' for name in bound)})\n"]
        return "\n".join(lines).replace("SHARED", ", ".join(shared))
