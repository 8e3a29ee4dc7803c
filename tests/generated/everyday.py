"""Programs of everyday Python on NumPy, which run as they are with no relayish at all.

`h` is a vector, `m` a matrix that is updated, `ys` a list of vectors that is never empty, `d` a
dict of vectors, and `last` a vector or None.
"""

import random

from tests.generated.programs import HEADER, indented

AS_IT_IS = "AS_IT_IS = True"
HELPERS = """\
def mixed(p, q, scale=0.5):
    return np.tanh(p - scale * q)
"""


class Everyday(random.Random):
    def position(self, ints):
        return f"{self.choice(ints)} % 3" if self.randrange(3) else self.choice(["0", "-1", "2"])

    def vector(self, ints, depth=2):
        """A new array, so that no update shows under another name."""
        at = self.position(ints)
        if not depth:
            held = ["h", f"m[{at}]", f"m[:, {at}]", "ys[-1]", "ys[0]", "d['p']", "d.get('z', h)"]
            return f"np.sin({self.choice([*held, f'ys[{at} % len(ys)]', 'm[ids, ids[::-1]]'])})"
        a, b = (self.vector(ints, self.randrange(depth)) for _ in range(2))
        return self.choice([
            f"mixed({a}, {b})", f"mixed(*({a}, {b}))", f"mixed(**d, scale=2.0) * {a}",
            f"(({a} > 0.123) * {b})", f"np.tanh(np.einsum('i,ji->j', {a}, w))",
            f"np.tanh(w @ {a})", f"np.tanh({a} @ w)", f"np.roll({a}, {at})", f"np.sort({a})",
            f"np.cumprod({a})", f"({a} if last is None else last * {b})", f"({a} * 0.9 ** ({at}))",
            f"np.tanh(sum(y * {b} for y in ys))", f"np.tanh(sum(z for z in d.values()) + {a})",
            f"np.stack([r.sum() for r in m * {a}])", f"({a} / (1 + np.linalg.norm({b})))",
            f"np.logaddexp({a}, {b})", f"(np.tril(m) @ {a})",
        ])  # fmt: skip

    def test(self, ints):
        return self.choice([
            f"({self.vector(ints, 1)}).sum() > 0.321", f"{self.choice(ints)} % 2 == 0",
            "any(y[0] > 0.456 for y in ys)", "len(ys) > 2", "last is None",
        ])  # fmt: skip

    def statement(self, ints, depth, looping):
        new, at, key = self.vector(ints), self.position(ints), self.choice("pq")
        forms = [
            *[[f"h = {new}"]] * 3,
            *[[f"ys.append({new})"]] * 2,
            [f"ys += [{new}]"],
            [f"ys = {self.choice([f'ys + [{new}]', f'[{new}] + ys', f'ys[1:] + [{new}]'])}"],
            [f"ys = {self.choice(['ys[::-1]', 'ys[:2]', 'ys[-2:]', 'list(map(np.tanh, ys))'])}"],
            [f"ys = [y * {new} for y in ys if y.sum() > -0.234] + [h * 2]"],
            [f"ys[{at} % len(ys)] = {new}"],
            ["if len(ys) > 1:", "    h = np.cos(ys.pop())"],
            [f"m[{at}] = {new}"],
            [f"m[:, {at}] += {new}"],
            [f"m[{at}, 1:] *= ({new})[:2]"],
            ["m[m > 0.789] = 0.5"],
            [f"d['{key}'] = {new}"],
            [f"d = {{**d, '{key}': {new}}}"],
            [f"d = {{'q': {new}, 'p': d['q'] * 1}}"],
            [f"d = {{name: np.tanh(z + {new}) for name, z in d.items()}}"],
            ["top, _, bottom = m", "h = np.tanh(top - bottom)"],
            [f"last = {new}"],
        ]
        if looping:
            forms += [[f"if {self.test(ints)}:", f"    {self.choice(['break', 'continue'])}"]] * 2
        if depth:
            head, counters, loops = self.choice([
                (f"for t{depth} in range(n):", [f"t{depth}"], True),
                (f"for t{depth}, row in enumerate(rows):", [f"t{depth}"], True),
                (f"if {self.test(ints)}:", [], looping),
            ])  # fmt: skip
            inside = self.block(ints + counters, depth - 1, loops)
            forms += [[head, *indented(["h = h + row"] * ("row in" in head) + inside)]] * 12
        return self.choice(forms)

    def block(self, ints, depth, looping=False):
        count = self.randrange(1, 4)
        return [line for _ in range(count) for line in self.statement(ints, depth, looping)]

    def text(self):
        body = ["h, m, ys = rows[0] * 1, w.copy(), [rows[1] * 1]", "d = dict(p=h * 2, q=-h)"]
        body += ["last = None", "for row in rows[:k]:", "    last = row * 2"]
        body += self.block(["n", "k"], 2) + self.block(["n", "k"], 1)
        body.append("return h, m, ys, d['p'], d['q'], h * 0 if last is None else last")
        args = [self.choice([0, 1, 3, 4]), self.randrange(3), "np.array([2, 0, -2])"]
        args += [f"tensor(({self.choice([2, 5])}, 3), 'float32', {self.randrange(99)}, 0)"]
        matrix, bound = "tensor((3, 3), 'float32', 1, 0)", self.randrange(2)
        lines = [HEADER, AS_IT_IS, HELPERS, "@ry.function", "def main(n, k, ids, rows, w):"]
        lines += [*indented(body), f"ARGS = ({', '.join(map(str, args + [matrix][bound:]))})"]
        return "\n".join([*lines, f"PARAMS = dict({f'w={matrix}' * bound})\n"])
