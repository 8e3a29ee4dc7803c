"""Random well-typed programs: every pass, and native code with and without them, agree."""

import os
import random

import numpy as np
import pytest

import relayish as ry
from relayish import Nothing
from tests.compare import every_way

HEADER = """
import relayish as ry
from relayish import Cons, Nil, Nothing, Some, ops

@ry.function
def first(xs, default):
    match xs:
        case Cons(x, _):
            return x
        case Nil():
            return default
"""
# By kind of value: vector, matrix, int, bool, list of vectors, option, function, pair.
FORMS = {
    "v": [
        "ops.tanh({v} + {v})", "{v} * 0.5 - {v}", "ops.tanh({v} @ w + {v} @ w.T + b)", "{v}[::-1]",
        "{m}[{i} % 4]", "{m}[:, {i} % 4]", "ops.tanh({m} @ {v})", "first({l}, {v})",
        "{f}({v})", "{p}[0]",
        "ops.scatter({v}, {i} % 4, 0.25)", "({v} if {b} else {v})", "ops.mean({m}, axis=0)",
        "ops.tanh(ops.concatenate([{v}, {v}]) @ ops.concatenate([w, w]))", "w[{i} % 4] @ w",
        "ops.mean(ops.stack(Cons({v}, {l})), axis=0)", "ops.sigmoid(ops.sum({v}[: {i} % 5])) * {v}",
    ],
    "m": ["{m}.T", "ops.tanh({m} @ w)", "{m} * 0.5 + {v}", "ops.scatter({m}, {i} % 4, {v})"],
    "i": ["({i} + 1) % 7", "len({l})", "{i} * 3 % 5", "{p}[1]", "2"],
    "b": ["{i} < {i}", "{i} % 2 == 0", "({b} and {b})", "(not {b})"],
    "l": ["Cons({v}, {l})", "ops.unstack({m})", "ops.unstack({l}, reverse=True)", "[{v}]"],
    "o": ["Some({v})", "(Nothing() if {b} else {o})"],
    "f": ["shift({v})", "(ops.tanh if {b} else {f})"],
    "p": ["({v}, {i})"],
}  # fmt: skip
STATE = ", ".join(f"{kind}{n}" for kind in "vmilofp" for n in (0, 1))


class Writer:
    def __init__(self, seed):
        self.random, self.lines, self.names = random.Random(seed), [], 0

    def expression(self, kind, depth=2):
        if kind != "b" and (depth <= 0 or self.random.random() < 0.25):
            return f"{kind}{self.random.randrange(2)}"
        text = self.random.choice(FORMS[kind][: None if depth > 0 else 2])
        while "{" in text:
            start = text.index("{")
            inner = self.expression(text[start + 1], depth - 1)
            text = f"{text[:start]}({inner}){text[start + 3 :]}"
        return text

    def block(self, depth, calls, looping):
        pad, e, choose = "    " * depth, self.expression, self.random.choice
        for _ in range(self.random.randint(1, 3)):
            form = choose(["set"] * 4 + ["if", "for", "range", "match", "call"] * (depth < 4))
            if form == "set" or (form == "call" and not calls):
                kind = choose("vvvvmillofp")
                self.lines.append(f"{pad}{kind}{choose('01')} = {e(kind)}")
            elif form == "call":
                self.lines.append(f"{pad}v{choose('01')}, l{choose('01')} = {choose(calls)}")
            elif form == "match":
                self.lines.append(f"{pad}match {e('o')}:")
                for case in (f"Some(v{choose('01')})", "Nothing()"):
                    self.lines.append(f"{pad}    case {case}:")
                    self.block(depth + 2, calls, looping)
            elif form == "if":
                self.lines.append(f"{pad}if {e('b')}:")
                self.block(depth + 1, calls, looping)
                leaving = [f"return {e('v')}, {e('l')}", "pass", *(f"return {c}" for c in calls)]
                self.lines.append(f"{pad}    {choose(leaving + ['break', 'continue'] * looping)}")
            else:
                over = (
                    f"v{choose('01')} in ops.unstack({e('m')})"
                    if form == "for"
                    else "i0 in range(3)"
                )
                self.lines.append(f"{pad}for {over}:")
                self.block(depth + 1, calls if self.random.random() < 0.2 else [], True)

    def program(self):
        calls = [f"{name}(fuel - 1, w, b, {STATE})" for name in ("left", "right")]
        self.lines = [HEADER, "@ry.function", "def shift(by):", "    return lambda x: x * 0.5 + by"]
        for name in ("left", "right"):
            self.lines += ["@ry.function", f"def {name}(fuel, w, b, {STATE}):"]
            self.lines += ["    if fuel <= 0:", "        return v0 + f0(v1), l0"]
            self.block(1, calls, False)
            self.block(1, calls, False)
            self.lines.append(f"    return {self.expression('v')}, {self.expression('l')}")
        self.lines += ["@ry.function", "def main(v, m, i, xs, o, w, b):"]
        start = (
            "v, -v, m, m.T, i, 1, Cons(v, xs), xs, o, Some(v), shift(v), ops.tanh, (v, i), (v, 0)"
        )
        self.lines.append(f"    return left(2, w, b, {start})")
        return "\n".join(self.lines)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RELAYISH_PROGRAMS", 6))))
def test_a_generated_program(seed, normal):
    module = ry.parse(Writer(seed).program())
    params = {"w": normal(4, 4) / 3, "b": normal(4)}
    args = normal(4), normal(4, 4), np.int64(seed % 5), normal(3, 4), Nothing()
    every_way(module, *args, params=params, plain=True)
