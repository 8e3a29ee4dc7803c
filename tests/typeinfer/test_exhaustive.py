"""Missing and unreachable cases, against trying every value."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

import relayish as ry
from relayish import Cons, Nil, Nothing, Some
from tests.dsl.oracles import define, marked, mistake

FLAGS = st.sampled_from(["_", "True", "False"])
OPTIONS = st.sampled_from(["_", "Nothing()"]) | FLAGS.map("Some({})".format)
ENDS = st.sampled_from(["_", "Nil()"])
LISTS = ENDS | st.builds("Cons({}, {})".format, FLAGS, ENDS | ENDS.map("Cons(_, {})".format))
BITS = [True, False]
TAILS = [Nil(), Cons(True, Nil()), Cons(True, Cons(True, Nil()))]
VALUES = list(
    itertools.product(
        [Nothing(), *map(Some, BITS)], [Nil(), *(Cons(b, tail) for b in BITS for tail in TAILS)]
    )
)


@settings(max_examples=150)
@given(st.lists(st.builds("({}, {})".format, OPTIONS, LISTS), min_size=1, max_size=5))
def test_the_findings_are_those_of_trying_every_value(patterns):
    cases = "".join(f"        case {p}: return {i}\n" for i, p in enumerate(patterns))
    f = define(f"def f(pair):\n    match pair:\n{cases}").f
    taken = {f(value) for value in VALUES}
    expected = {("unreachable-case", i + 3) for i in range(len(patterns)) if i not in taken}
    expected |= {("missing-case", 2)} if None in taken else set()
    try:
        ry.infer(ry.function(f))
        found = set()
    except ry.Error as failure:
        found = {(d.code, d.labels[0].span.line) for d in failure.diagnostics}
    assert found == expected


def test_every_missing_case_is_listed_on_the_match_line():
    @ry.function
    def f(xs):
        match xs:
            case Cons(Some(x), Nil()):
                return x

    found = mistake(ry.infer, f)
    assert marked(found.labels[0]) == "match xs"
    for case in ("Nil()", "Cons(Nothing(), _)", "Cons(Some(_), Cons(_, _))"):
        assert case in found.message


def test_a_guard_covers_nothing_and_does_not_show_in_the_report():
    @ry.function
    def f(option):
        match option:
            case Some(x) if x > 0:
                return x
            case Nothing():
                return 0

    assert mistake(ry.infer, f).message == "this match does not cover Some(_)"


def test_numbers_need_a_default():
    @ry.function
    def f(n):
        match n:
            case 0 | 1:
                return 1

    assert mistake(ry.infer, f).code == "missing-case"


def test_patterns_of_two_types_are_one_mistake():
    @ry.function
    def f(xs):
        match xs:
            case Nil():
                return 0
            case Some(x):
                return x

    assert mistake(ry.infer, f).code == "type-mismatch"
