"""Programs in which Python's ints meet float32 and float64 tensors, and constants of no dtype.

The ints are past 2**24 and the float64 data is near 1.7e9, so a value that passes through float32
on its way loses the very digits that the results are made of.
"""

import random

from tests.generated.programs import HEADER, indented

MODULI = (2**31, 2**31 - 1, 10**9 + 7)
HELPERS = """\
@ry.function
def advanced(seed, x):
    return (seed * 48271 + 11) % 2147483647, x + seed % 5

@ry.function
def repeated(count, seed, x):
    if count <= 0:
        return seed, x
    return repeated(count - 1, (seed * 69069 + count) % 2147483648, x + seed / 2147483648)
"""


class Numbers(random.Random):
    """`i` and `j` are ints below 2**31, `x` is float32, and `t` and `late` are float64."""

    def integer(self, ints):
        a, b = self.choice(ints), self.choice(ints)
        return self.choice([
            f"{a} * 1103515245 + 12345", f"{a} * {b} + 1", f"{a} + 16777217", f"{a} - {b}",
            f"{a} // 3 + {b}", f"abs({a} - 7 * {b})", f"max({a}, {b}) + 1", f"min({a}, 33554433)",
            f"{a} * len(rows) + {b}", f"({a} if {a} % 2 == 0 else {b} + 1)", f"-{a}",
            f"({a} % 1000) ** 3 + {b}", f"{a} ^ {b} + 1",
        ])  # fmt: skip

    def small(self, ints):
        """A Python number of modest size, which depends on an int's last digits."""
        a = self.choice(ints)
        return self.choice([
            f"({a} % 7)", f"(({self.integer(ints)}) % 5)", f"({a} / 2147483648)",
            f"({a} % 9 / 4)", f"float({a} % 3)", f"({a} + 1 - {a})", f"({a} % 4 * 0.5)",
            "float(len(rows))", "(1 / len(rows))", f"({a} / 4 - {a} // 4)",
        ])  # fmt: skip

    def constant(self):
        return self.choice(
            ["ops.ones(2)", "ops.array([1.0, 0.5])", "ops.full((2,), 0.25)", "ops.eye(2)[0]"]
        )

    def statement(self, ints, depth):
        own, tensor = self.choice("ij"), self.choice("xt")
        sign, small = self.choice("+-*"), self.small(ints)
        forms = [
            *[[f"{own} = ({self.integer(ints)}) % {self.choice(MODULI)}"]] * 4,
            *[[f"{tensor} = ops.tanh({tensor}) {sign} {small}"]] * 3,
            [f"{tensor} = {small} {sign} {tensor} / 4"],
            [f"{tensor} = {tensor} {sign} {self.constant()}"],
            [f"{tensor} = {tensor} + {tensor}[{own} % 2] / 2"],
            [f"{tensor} = ops.where({own} % 3 > 0, {tensor}, {small})"],
            [f"{own}, {tensor} = advanced({own}, {tensor})"],
            [f"{own}, {tensor} = repeated(n, {own}, {tensor})"],
            ["t = t + (late[1:] - late[:-1]) @ ops.eye(2)"],
            [f"t = t + (late[1:] * {self.choice(['ops.ones(2)', 'float(1)'])} - late[:-1])"],
            [f"t = t + ((late[1:] + {self.constant()}) - late[0]) / float(len(rows))"],
            ["x = x + ops.tanh(t).astype(ry.float32)"],
        ]
        if depth:
            head, counters = self.choice([
                ("for step in range(n):", ["step"]),
                ("for step in range(16777215, 16777215 + n):", ["step"]),
                ("for step, row in enumerate(rows):", ["step"]),
                (f"if {own} % 2 == 0:", []),
                (f"if {own} + 1 > {self.choice(ints)}:", []),
            ])  # fmt: skip
            inside = self.block(ints + counters, depth - 1) + ["x = x + row"] * ("row in" in head)
            forms += [[head, *indented(inside)]] * 8
        return self.choice(forms)

    def block(self, ints, depth):
        count = self.randrange(2, 5)
        return [line for _ in range(count) for line in self.statement(ints, depth)]

    def text(self):
        values = {
            "i": self.choice([42, 2**24 + 1, 2**31 - 1]),
            "n": self.choice([0, 1, 3, 4]),
            "x": "tensor((2,), 'float32', 1, 0)",
            "t": "tensor((2,), 'float64', 2, 0)",
            "rows": "tensor((3, 2), 'float32', 3, 0)",
            "late": "1.7e9 + np.array([0.0, 1.0, 3.0])",
        }
        bound = self.sample(["late", "rows"], self.randrange(3))
        args = [name for name in values if name not in bound]
        body = [f"j = {self.choice([1, 2**24 + 3])}", *self.block(["i", "j"], 2)]
        body.append(f"return {self.choice(['i, j, x, t', 'x, t', 'i % 10, j / 2147483648, x, t'])}")
        lines = [HEADER, HELPERS, "@ry.function", f"def main({', '.join(args + bound)}):"]
        lines += [*indented(body), f"ARGS = ({', '.join(str(values[name]) for name in args)})"]
        lines += [f"PARAMS = dict({', '.join(f'{name}={values[name]}' for name in bound)})\n"]
        return "\n".join(lines)
