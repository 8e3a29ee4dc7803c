"""The prelude, against Python's own lists."""

import functools
import itertools

import numpy as np
import pytest

import relayish as ry
from relayish import Nothing, Some, prelude
from relayish.prelude import Rose
from tests.dsl.oracles import assert_same, mistake

LISTS = [[], [5], [3, -1, 4, 2]]


def mix(a, b):
    return 2 * a - b


def square(x):
    return x * x


def positive(x):
    return x > 0


def carry(total, x):
    return total + x, total * x


MIX, SQUARE, POSITIVE, CARRY = map(ry.function, (mix, square, positive, carry))


def running(f, xs):
    return list(itertools.accumulate(xs, f, initial=7))


ON_LISTS = {
    "foldl": ((MIX, 7), (), lambda xs: functools.reduce(mix, xs, 7)),
    "foldr": ((MIX, 7), (), lambda xs: running(lambda a, x: mix(x, a), xs[::-1])[-1]),
    "scanl": ((MIX, 7), (), lambda xs: running(mix, xs)[1:]),
    "scanr": ((MIX, 7), (), lambda xs: running(lambda a, x: mix(x, a), xs[::-1])[:0:-1]),
    "scan": (
        (CARRY, 7),
        (),
        lambda xs: (7 + sum(xs), [(7 + sum(xs[:i])) * x for i, x in enumerate(xs)]),
    ),
    "map": ((SQUARE,), (), lambda xs: [x * x for x in xs]),
    "filter": ((POSITIVE,), (), lambda xs: [x for x in xs if x > 0]),
    "reverse": ((), (), lambda xs: xs[::-1]),
    "zip": ((), ([8, 9],), lambda xs: list(zip(xs, [8, 9], strict=False))),
    "zip_with": ((MIX,), ([8, 9],), lambda xs: list(map(mix, xs, [8, 9]))),
    "concat": ((), ([8, 9],), lambda xs: [*xs, 8, 9]),
    "length": ((), (), len),
    "sum": ((), (), sum),
    "take": ((), (2,), lambda xs: xs[:2]),
    "drop": ((), (2,), lambda xs: xs[2:]),
}
TREE = Rose(1, [Rose(2, [Rose(4, [])]), Rose(3, [])])
COUNT_DOWN = ry.function(lambda n: Some((n * n, n - 1)) if n > 0 else Nothing())
WEIGH = ry.function(lambda value, below: value + 10 * prelude.foldl(MIX, 0, below))
OTHERS = [
    ("head", ([3, 4],), 3),
    ("tail", ([3, 4],), [4]),
    ("last", ([3, 4],), 4),
    ("nth", ([3, 4, 5], 1), 4),
    ("flatten", ([[1], [], [2, 3]],), [1, 2, 3]),
    ("unzip", ([(1, 2.5), (3, 4.5)],), ([1, 3], [2.5, 4.5])),
    ("unfold", (COUNT_DOWN, 3), [9, 4, 1]),
    ("range", (3,), [0, 1, 2]),
    ("repeat", (1.5, 2), [1.5, 1.5]),
    ("map_option", (SQUARE, Some(3)), Some(9)),
    ("map_option", (SQUARE, Nothing()), Nothing()),
    ("value_or", (Some(3), 0), 3),
    ("value_or", (Nothing(), 0), 0),
    ("tree_size", (TREE,), 4),
    ("tree_map", (SQUARE, TREE), Rose(1, [Rose(4, [Rose(16, [])]), Rose(9, [])])),
    ("tree_fold", (WEIGH, TREE), 1 + 10 * mix(mix(0, 2 + 10 * mix(0, 4)), 3)),
]


@pytest.mark.parametrize("name", ON_LISTS)
def test_on_lists_and_on_the_rows_of_a_tensor(name):
    before, after, expected = ON_LISTS[name]
    for xs in LISTS:
        for given in (xs, np.array(xs, np.int64)):
            assert_same(getattr(prelude, name)(*before, given, *after), expected(xs))


@pytest.mark.parametrize(("name", "args", "expected"), OTHERS)
def test_the_others(name, args, expected):
    assert_same(getattr(prelude, name)(*args), expected)


def test_every_function_is_covered():
    covered = {*ON_LISTS, *(name for name, _, _ in OTHERS)}
    assert covered == {name for name in prelude.__all__ if name.islower()}


@pytest.mark.parametrize("function", [prelude.head, prelude.tail, prelude.last])
def test_an_empty_list_is_an_error_at_the_users_call(function):
    found = mistake(ry.function(lambda n: function(prelude.range(n))), 0)
    assert found.labels[0].span.file == __file__
