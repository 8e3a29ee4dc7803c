"""The laws of unification."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN, Dim, DimVar
from relayish.ir.lists import list_of
from relayish.typeinfer.solver import Clash, Solver

TYPES = [ty.TypeVar(name) for name in "abc"]
SIZES = [Dim.of(DimVar(name)) for name in "mn"]
DTYPES = [ty.DTypeVar(), ty.DTypeVar(ty.FLOATS)]


def types(sizes, dtypes, variables):
    tensors = st.builds(ty.tensor, st.lists(sizes, max_size=2), dtypes)
    return st.recursive(
        tensors | variables,
        lambda inner: st.one_of(
            st.builds(list_of, inner),
            st.builds(ty.TupleType, st.tuples(inner, inner)),
            st.builds(ty.FuncType, st.tuples(inner), inner),
        ),
        max_leaves=4,
    )


GROUND = types(st.integers(2, 3), st.sampled_from([ty.float32, ty.int64]), st.nothing())
OPEN = types(
    st.sampled_from([2, 3, *SIZES]), st.sampled_from([ty.float32, *DTYPES]), st.sampled_from(TYPES)
)


def unify(*pairs):
    solver = Solver()
    try:
        for a, b in pairs:
            solver.flow(a, b)
            solver.settle()
    except Clash:
        return None
    return solver


@st.composite
def hidden(draw, type_):
    """`type_` with some of its parts replaced by new variables."""
    if draw(st.integers(0, 3)) == 0:
        return ty.TypeVar()
    type_ = ty.map_children(type_, lambda child: draw(hidden(child)))
    return ty.map_dims(type_, lambda d: Dim.of(DimVar()) if draw(st.booleans()) else d)


@given(OPEN)
def test_a_type_unifies_with_itself_and_learns_nothing(a):
    assert unify((a, a)).resolve(a) == a


@given(OPEN, OPEN)
def test_a_unifier_makes_both_sides_equal_in_either_direction(a, b):
    forward, backward = unify((a, b)), unify((b, a))
    assert (forward is None) == (backward is None)
    for solver in (forward, backward) if forward else ():
        assert solver.resolve(a) == solver.resolve(b)
        assert solver.resolve(solver.resolve(a)) == solver.resolve(a)


@given(OPEN, OPEN, OPEN)
def test_the_order_of_equations_does_not_decide_success(a, b, c):
    assert (unify((a, b), (b, c)) is None) == (unify((b, c), (a, b)) is None)


@given(GROUND, st.data())
def test_the_unifier_is_found_and_is_most_general(whole, data):
    a, b = data.draw(hidden(whole)), data.draw(hidden(whole))
    assert unify((a, b), (b, whole)).resolve(a) == whole


@given(GROUND, GROUND)
def test_ground_types_unify_only_if_equal(a, b):
    assert (unify((a, b)) is not None) == (a == b)


@given(OPEN)
def test_no_type_contains_itself(a):
    inside = [part for part in ty.parts(a) if part in TYPES and part is not a]
    assume(inside)
    assert unify((inside[0], a)) is None


@given(st.integers(1, 6), st.integers(0, 9), st.integers(1, 60))
def test_a_linear_equation_is_solved_exactly_if_it_can_be(scale, offset, total):
    solver = unify((ty.tensor([scale * SIZES[0] + offset]), ty.tensor([total])))
    solutions = [n for n in range(1, 61) if scale * n + offset == total]
    if total != offset:
        assert ([solver.size(SIZES[0])] if solver else []) == solutions


def test_an_equation_waits_for_its_other_variable():
    m, n = SIZES
    product = ty.tensor([m * n]), ty.tensor([12])
    assert unify(product, (ty.tensor([m]), ty.tensor([3]))).size(n) == 4
    assert unify(product, (ty.tensor([m]), ty.tensor([5]))) is None


@pytest.mark.parametrize("order", [1, -1])
def test_an_unknown_size_widens_a_join_but_not_its_inputs(order):
    fixed, join = ty.TypeVar(), ty.TypeVar()
    flows = [(fixed, join), (ty.tensor([UNKNOWN]), join)][::order]
    solver = unify((ty.tensor([3]), fixed), *flows)
    assert (solver.resolve(fixed), solver.resolve(join)) == (ty.tensor([3]), ty.tensor([UNKNOWN]))
