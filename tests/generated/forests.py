"""Programs that do the same work on many items, which may be sequences of any lengths or trees.

An item's work has branches, loops, exits, asserts and lookups that can fail, so items part ways and
meet again. Its matrices are just large enough to be batched.
"""

import random

from tests.generated.everyday import AS_IT_IS
from tests.generated.programs import HEADER, indented

WIDTH, WORDS = 64, 5
TREE = f"""\
class Term(ry.Data): ...
class Word(Term):
    i: int
class Pair(Term):
    left: Term
    right: Term
class Group(Term):
    x: Tensor[{WIDTH}]
    children: List[Term]
"""


class Forests(random.Random):
    """In an item, `h` is a vector, `k` an integer, `xs` rows, `ys` a list of vectors and `grown` a
    matrix with a row for some of the steps. `n` is an integer that all the items share."""

    def tensor(self, *shape):
        return f"tensor({shape}, 'float32', {self.randrange(1000)}, 0)"

    def test(self, ints):
        return self.choice([
            f"h[{self.randrange(4)}] > 0.0123", f"({self.choice(ints)} + k) % 3 == 0",
            f"{self.choice(ints)} % 2 == 0", "n > 1", "h.sum() > 0.5", "len(ys) > 1",
        ])  # fmt: skip

    def vector(self, ints, rows):
        x, at = self.choice(["h", *rows * 2]), self.choice(ints)
        return self.choice([
            f"{x} @ w", f"{x} @ w + h @ u", f"u @ {x}", f"{x} * 2",
            f"table[{at} % {WORDS}] + h @ u",
            f"table[k] @ w + {x}", f"np.tanh(grown @ u).sum(0) + {x}", f"(grown @ {x}) @ grown / 9",
            f"h * h[{at} % 4] * 3 + {x}", f"np.outer({x}, h) @ h / 9", f"ys[-1] @ w + {x}",
            f"(h @ u if {self.test(ints)} else {x})",
        ])  # fmt: skip

    def statement(self, ints, rows, depth, exits):
        forms = [[f"h = np.tanh({self.vector(ints, rows)})"] for _ in range(6)]
        forms += [["ys.append(h)"], ["grown = np.concatenate([grown, h[None]])"]]
        forms += [[f"k = (k + {self.choice(ints)}) % {WORDS}"]]
        forms += [[f"assert k != {self.randrange(30)}, 'check {self.randrange(99)}'"]]
        forms += [[f"if {self.test(ints)}:", f"    {jump}"] for jump in exits]
        if not depth:
            return self.choice(forms)
        t, x = f"t{depth}", f"x{depth}"
        head, more, own = self.choice([
            (f"for {x} in xs:", [], [x]),
            (f"for {t}, {x} in enumerate(xs):", [t], [x]),
            (f"for {t} in range(k):", [t], []),
            (f"for {t} in range(n):", [t], []),
            (f"if {self.test(ints)}:", [], []),
            (f"if {self.test(ints)}:", [], []),
        ])  # fmt: skip
        jumps = [*exits, "break", "break", "continue"] if head.startswith("for") else exits
        lines = [head, *indented(self.block(ints + more, rows + own, depth - 1, jumps))]
        if head.startswith("if") and self.randrange(2):
            lines += ["else:", *indented(self.block(ints, rows, depth - 1, exits))]
        return self.choice([*forms, *[lines] * 14])

    def block(self, ints, rows, depth, exits):
        count = self.randrange(1, 4)
        return [line for _ in range(count) for line in self.statement(ints, rows, depth, exits)]

    def sequence(self):
        result = self.choice(["h, k * 1", "h, np.stack(ys).sum(0)", "grown.sum(0), h"])
        body = ["ys = [h]", f"grown: Tensor[None, {WIDTH}] = h[None]"]
        body += self.block(["k", "n"], [], 2, [f"return {result}"] * self.randrange(2))
        return ["def item(xs, h, k, SHARED):", *indented([*body, f"return {result}"])]

    def fold(self):
        down = [self.choice(["h", "h", "np.tanh(h @ w)", "-h"]) for _ in range(3)]
        second = self.choice([down[1], down[1], "a"])
        each = self.choice(["c", "np.tanh(c @ u + x)", "c * (x @ w)"])
        then = self.choice(["break", "continue", "x = -x"])
        visit = ["for child in children:", f"    c = fold(child, {down[2]}, SHARED)"]
        children = self.choice([
            [*visit, f"    x = x + {each}"],
            [f"cs = [fold(child, {down[2]}, SHARED) for child in children]",
             f"x = sum([{each} for c in cs], x)"],
            [*visit, "    if c[0] > 0.3:", f"        {then}", "    h = h + c"],
        ])  # fmt: skip
        cases = ["case Word(i):", "    return np.tanh(table[i] @ w + h)", "case Pair(left, right):"]
        pair = [f"a = fold(left, {down[0]}, SHARED)", f"b = fold(right, {second}, SHARED)"]
        cases += indented([*pair, "return np.tanh(a @ u + b @ w)"])
        cases += ["case Group(x, children):", *indented([*children, "return np.tanh(x @ u + h)"])]
        lines = [TREE, "def fold(term, h, SHARED):", "    match term:", *indented(indented(cases))]
        return [*lines, "def item(xs, h, k, SHARED):", "    return fold(xs, h, SHARED), k"]

    def term(self, size):
        if size <= 1:
            return f"Word({self.choice([*range(WORDS)] * 40 + [7, 9])})"
        if self.randrange(2):
            left = self.randrange(1, size)
            return f"Pair({self.term(left)}, {self.term(size - left)})"
        count = self.randrange(4)
        children = "".join(f"Cons({self.term(size // count)}, " for _ in range(count))
        return f"Group({self.tensor(WIDTH)}, {children}Nil(){')' * count})"

    def text(self):
        count, kind = self.choice([1, 2, 3, 5]), self.choice(["tree", "ragged", "even"])
        one = self.term if kind == "tree" else lambda size: self.tensor(size, WIDTH)
        items = f"[{', '.join(one(self.randrange(6)) for _ in range(count))}]"
        if kind == "even":
            items = self.tensor(count, self.randrange(4), WIDTH)
        ks = f"np.array({[self.choice([*range(WORDS)] * 20 + [8]) for _ in range(count)]})"
        body = self.choice([
            ["return ry.vmap(item, (0, 0, 0, None, None, None, None))(items, hs, ks, SHARED)"],
            ["return ry.vmap(item, (0, None, 0, *[None] * 4))(items, hs[0], ks, SHARED)"],
            ["return [item(xs, h, k, SHARED) for xs, h, k in zip(items, hs, ks) if k != 1]"],
            ["total = hs[0]", "for i, xs in enumerate(items):",
             "    total = total / 2 + item(xs, hs[i], ks[i], SHARED)[0]", "return total"],
        ])  # fmt: skip
        lines = [HEADER, AS_IT_IS, *(self.fold() if kind == "tree" else self.sequence())]
        if self.randrange(4) == 0:
            if "total" in body[0] and self.randrange(2):
                lines += ["def whole(items, hs, ks, SHARED):", *indented(body)]
                body = ["loss = lambda hs, u: whole(items, hs, ks, SHARED).sum()"]
                body += ["return ry.grad(loss, (0, 1))(hs, u)"]
            else:
                lines += [
                    "def loss(xs, h, k, SHARED):",
                    "    return item(xs, h, k, SHARED)[0].sum()",
                ]
                axes = "(0, 0, 0, None, None, None, None)"
                body = self.choice([
                    [f"return ry.vmap(ry.grad(loss, (1, 5)), {axes})(items, hs, ks, SHARED)"],
                    [f"total = lambda hs, u: sum(ry.vmap(loss, {axes})(items, hs, ks, SHARED))",
                     "return ry.grad(total, (0, 1))(hs, u)"],
                ])  # fmt: skip
        weights = {"w": (WIDTH, WIDTH), "u": (WIDTH, WIDTH), "table": (WORDS, WIDTH)}
        shared = [f"{name}={self.tensor(*shape)}" for name, shape in weights.items()]
        args = [items, self.tensor(count, WIDTH), ks, str(self.randrange(4))]
        bound = self.randrange(3) > 0
        args += [] if bound else [one.partition("=")[2] for one in shared]
        lines += ["@ry.function", "def main(items, hs, ks, SHARED):", *indented(body)]
        lines += [f"ARGS = ({', '.join(args)})", f"PARAMS = dict({', '.join(shared * bound)})\n"]
        return "\n".join(lines).replace("SHARED", "n, w, u, table")
