"""The size algebra, against arithmetic on integers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

import relayish as ry
from relayish.ir.dims import UNKNOWN, Dim
from tests.dsl.oracles import mistake

NAMES = dict(zip("ABC", ry.dims("A B C"), strict=True))
VALUES = st.fixed_dictionaries({name: st.integers(0, 9) for name in NAMES})
LEAVES = st.sampled_from(list(NAMES)) | st.integers(0, 5)
RING = [operator.add, operator.sub, operator.mul]


def trees(operations, dividing):
    def extend(inner):
        both = st.tuples(st.sampled_from(operations), inner, inner)
        return both | st.tuples(st.sampled_from(dividing), inner, st.integers(1, 4))

    return st.recursive(LEAVES, extend, max_leaves=6)


def size(tree):
    if not isinstance(tree, tuple):
        return NAMES[tree] if isinstance(tree, str) else Dim.of(tree)
    operation, a, b = tree
    return {min: Dim.min, max: Dim.max}.get(operation, operation)(size(a), size(b))


def number(tree, values):
    if isinstance(tree, tuple):
        return tree[0](number(tree[1], values), number(tree[2], values))
    return values.get(tree, tree)


ANY = trees([*RING, min, max], [operator.floordiv, operator.mod])
POLYNOMIALS = trees(RING, RING).map(size)


@settings(max_examples=300)
@given(ANY, VALUES)
def test_simplifying_then_substituting_is_arithmetic(tree, values):
    simplified, expected = size(tree), number(tree, values)
    if not simplified.unknown:
        assert simplified.substitute(lambda symbol: Dim.of(values[symbol.name])) == expected
        assert expected >= 0 or not simplified.nonnegative


@given(POLYNOMIALS, POLYNOMIALS, POLYNOMIALS)
def test_equal_polynomials_have_one_form(a, b, c):
    assert a + b == b + a and a * b == b * a and a - a == 0
    assert (a + b) + c == a + (b + c) and (a * b) * c == a * (b * c)
    assert a * (b + c) == a * b + a * c and hash(a + b) == hash(b + a)


@given(POLYNOMIALS, POLYNOMIALS)
def test_an_exact_quotient_multiplies_back(a, b):
    assert (a * 3 * NAMES["A"]).divide(3 * NAMES["A"]) == a
    quotient = a.divide(b)
    assert quotient is None or quotient * b == a


@settings(max_examples=200)
@given(ANY.map(size))
def test_a_size_reads_back_from_its_text(a):
    assert a.unknown or Dim.of(eval(repr(a), dict(NAMES))) == a


def test_an_unknown_size_absorbs_everything():
    for result in (UNKNOWN + 1, UNKNOWN * 0, UNKNOWN - UNKNOWN, UNKNOWN // 2, UNKNOWN.min(3)):
        assert result.unknown


def test_names():
    (alone,), single = ry.dims("N"), ry.dims("N")
    assert alone == single and ry.dims("B, H") == ry.dims("B H")
    assert mistake(ry.dims, "4H").code == "bad-annotation"
