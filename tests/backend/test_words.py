"""Terms against Python's integers, through the text that the writer prints for them."""

import operator
import random

from relayish.backend import words as w
from relayish.backend.source import printed

RULES = [
    (w.add, operator.add), (w.subtract, operator.sub), (w.scale, operator.mul),
    (w.least, min), (w.most, max),
    (lambda a, b: w.quotient(a, 3), lambda a, b: a // 3),
    (lambda a, b: w.remainder(a, 5), lambda a, b: a % 5),
    (lambda a, b: w.compare(a, "<=", b), operator.le),
    (lambda a, b: w.pick(w.compare(a, "!=", 2), a, b), lambda a, b: a if a != 2 else b),
]  # fmt: skip


def test_a_printed_term_has_the_value_of_its_tree():
    rng, values = random.Random(0), {"a": 7, "b": -4, "c": 2}

    def draw(depth):
        if not depth:
            name, number = rng.choice("abc"), rng.randint(-3, 3)
            return rng.choice([(w.named(name), values[name]), (number, number)])
        build, compute = rng.choice(RULES)
        (a, x), (b, y) = draw(rng.randrange(depth)), draw(rng.randrange(depth))
        return build(a, b), compute(x, y)

    for _ in range(2000):
        word, value = draw(4)
        assert eval(printed(word), {"pick": lambda c, a, b: a if c else b}, values) == value


def test_equal_sizes_are_equal_trees():
    a, b = w.named("a"), w.add(w.named("b"), 1)
    assert w.times(w.times(a, 2), b, 3) == w.times(6, b, a)
    assert w.quotient(w.times(a, 6, b), 6) == w.times(b, a)
    assert w.add(w.add(w.times(a, b), 1), -1) == w.times(a, b)
