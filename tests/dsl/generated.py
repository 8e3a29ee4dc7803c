"""A Hypothesis strategy for the source of well-typed programs that end.

Each defines `main(a, b, v)`, on two integers and a vector of three, and is also plain Python.
"""

from hypothesis import strategies as st

HEADER = """\
@ry.function
def swap(p):
    x, y = p
    return y, x

@ry.function
def twice(f, x):
    return f(f(x))

@ry.function
def count(xs, n):
    match xs:
        case Nil():
            return n
        case Cons(x, rest):
            return x + count(rest, n)

@ry.function
def main(a, b, v):
    c, u, xs, p = 1, v * 2, Cons(a, Nil()), (b, v)
"""
# For each kind of expression: its leaves, then its compound forms. `{kind}` is a hole.
FORMS = {
    "int": (
        ["a", "b", "c", "0", "3", "-2", "p[0]"],
        [
            "({int} + {int})", "({int} - {int})", "({int} * {int} % 7)", "({int} // 2)", "(-{int})",
            "({int} if {bool} else {int})", "max({int}, {int})", "count({list}, {int})",
            "len({list})", "swap({pair})[1]", "twice(lambda k: k + {int}, {int})",
            "(lambda k: k - {int})({int})", "{vector}.shape[0]",
        ],
    ),
    "bool": (
        ["(a < b)", "(c == 1)", "True", "False"],
        [
            "({int} <= {int})", "({int} < {int} < {int})", "(not {bool})", "({bool} and {bool})",
            "({bool} or {bool})", "({bool} == {bool})",
        ],
    ),
    "vector": (
        ["v", "u", "p[1]", "W"],
        [
            "({vector} + {vector})", "({vector} * -0.5)", "ops.tanh({vector})", "{vector}[::-1]",
            "({vector} if {bool} else {vector})", "({vector} - {vector}[{int} % 3])",
            "ops.sum(ops.stack([{vector}, {vector}]), axis=0)", "twice(ops.tanh, {vector})",
            "ops.concatenate(({vector}, {vector}))[2:5]", "ry.Record(h={vector}, n={int}).h",
        ],
    ),
    "list": (
        ["xs", "Cons(b, Nil())"],
        ["Cons({int}, {list})", "({list} if {bool} else Nil())"],
    ),
    "pair": (["p", "(1, W)"], ["({int}, {vector})", "swap(swap({pair}))"]),
}  # fmt: skip
SIMPLE = [
    "a = {int}", "b += {int}", "c = {int}", "a, b = b, a", "u = {vector}", "v, c = {vector}, {int}",
    "xs = {list}", "p = {pair}", "c, u = {pair}", "a = c = {int}", "b: int = {int}", "pass",
]  # fmt: skip
RESULT = "return {int}, {vector}, {list}"


@st.composite
def sources(draw):
    def pick(choices):
        return draw(st.sampled_from(choices))

    def fill(template, depth=2):
        first, *holes = template.split("{")
        for hole in holes:
            kind, rest = hole.split("}")
            leaves, compounds = FORMS[kind]
            first += fill(pick(leaves + compounds if depth else leaves), depth - 1) + rest
        return first

    def suite(header, depth, in_loop, may_leave=True):
        lines = block(depth - 1, in_loop)
        if may_leave and draw(st.integers(0, 3)) == 3:
            lines.append(fill(pick([RESULT, "break", "continue"] if in_loop else [RESULT]), 1))
        return [fill(header), *("    " + line for line in lines)]

    def statement(depth, in_loop):
        kind = pick(["simple", "simple", "if", "for", "while", "match"]) if depth else "simple"
        if kind == "if":
            headers = ["if {bool}:", *pick([[], ["else:"], ["elif {bool}:", "else:"]])]
            return [line for header in headers for line in suite(header, depth, in_loop)]
        if kind == "for":
            header = pick(["for c in range({int} % 4):", "for a in Cons({int}, Cons(2, Nil())):"])
            lines = suite(header, depth, True)
            return lines + (suite("else:", depth, False) if pick([0, 0, 1]) else [])
        if kind == "while":
            header, *body = suite(f"while n{depth} < 3 and {{bool}}:", depth, True)
            return [f"n{depth} = 0", header, f"    n{depth} += 1", *body]
        if kind == "match":
            first = pick(["Cons(a, xs)", "Cons(1 | 3, Cons(c, _))", "Cons(k, _) if k > {int}"])
            cases = [line for p in (first, "_") for line in suite(f"case {p}:", depth, in_loop)]
            return [fill("match {list}:"), *("    " + line for line in cases)]
        return [fill(pick(SIMPLE))]

    def block(depth, in_loop):
        return [line for _ in range(draw(st.integers(1, 3))) for line in statement(depth, in_loop)]

    lines = [*block(2, False), "return a + b + c + p[0], u + v + p[1], xs"]
    return HEADER + "".join(f"    {line}\n" for line in lines)
