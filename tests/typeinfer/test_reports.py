"""What a report marks: the clash, where each side came from, the calls and the path."""

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, Tensor, ops, prelude
from tests.dsl.oracles import define, marked, mistake, mistakes

B, H, N = ry.dims("B H N")


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def marks(diagnostic):
    return [marked(label) for label in diagnostic.labels]


def test_the_whole_report():
    cell = define("""
        @ry.function
        def cell(h, u):
            return ops.tanh(h @ u)

        @ry.function
        def step(h, u):
            return cell(h, u)

        @ry.function
        def main(u: Tensor[65, 256]):
            h = ops.zeros((16, 64))
            return step(h, u)
    """)
    found = mistake(ry.infer, cell.main)
    assert (
        str(found).replace(found.labels[0].span.file, "model.py")
        == """\
error[shape-mismatch]: the inner sizes of this product differ: 64 and 65
  --> model.py:3:21
 3 |     return ops.tanh(h @ u)
   |                     ^^^^^ Tensor[16, 64] @ Tensor[65, 256]
  --> model.py:11:24
11 |     h = ops.zeros((16, 64))
   |                        -- 64 comes from here
  --> model.py:10:13
10 | def main(u: Tensor[65, 256]):
   |             --------------- 65 comes from the annotation of `u`
  = in cell, called from step (model.py:7), called from main (model.py:12)"""
    )


def test_a_weight_is_named_and_shown_where_it_is_made():
    table = ones(5, 3)

    @ry.function
    def f(x: Tensor[3]):
        return x @ table

    found = mistake(ry.infer, f)
    assert marks(found) == ["x @ table", "Tensor[3]", "ones(5, 3)"]
    assert "weight `table`" in found.labels[2].message
    assert "transposed" in found.hint or "swapped" in found.hint


def test_a_bound_weight_is_followed_into_its_record():
    def weights():
        return {"layer": {"w": ones(4, 2), "b": ones(3)}}

    f = ry.function(lambda x, layer: x @ layer.w + layer.b)
    run = ry.interpret(f, params=weights())
    x = ones(4)
    found = mistake(lambda: run(x))
    assert marks(found)[:3] == ["x @ layer.w + layer.b", "ones(4, 2)", "ones(3)"]
    assert "weight `layer.b`" in found.labels[2].message


def test_an_argument_is_shown_where_it_is_made_and_where_it_is_passed():
    f = ry.function(lambda x, y: x + y)
    first = ones(3)
    second = ones(4)
    found = mistake(lambda: f(y=second, x=first))
    assert marks(found) == ["x + y", "ones(3)", "ones(4)", "first"]


def test_a_name_with_two_assignments_is_not_followed():
    f = ry.function(lambda x: x + ops.ones(4))
    x = ones(4)
    x = x[:3]
    assert "x" in marks(mistake(lambda: f(x)))


def test_a_size_constant_is_shown_where_it_is_used_and_where_it_is_set():
    width = 5

    @ry.function
    def f(x: Tensor[4]):
        y = ops.zeros(2 * width)
        return x + y

    assert marks(mistake(ry.infer, f)) == ["x + y", "Tensor[4]", "2 * width", "5"]


def test_a_computed_size_shows_what_it_was_computed_from():
    @ry.function
    def f(w: Tensor[8, 2]):
        a = ops.zeros(3)
        b = ops.zeros(4)
        both = ops.concatenate([a, b])
        return both @ w

    assert set(marks(mistake(ry.infer, f))) >= {"3", "4", "Tensor[8, 2]", "both @ w"}


def test_the_path_inside_the_loop_state():
    @ry.function
    def f(xs: Tensor[N, 3]):
        state = ops.zeros(2), ops.zeros(3)
        for x in xs:
            state = state[0], ops.concatenate([x, x])
        return state

    found = mistake(ry.infer, f)
    assert found.code == "loop-state" and "at `state[1]`, axis 0" in found.notes


def test_the_path_inside_a_data_type():
    @ry.function
    def f(flag):
        if flag:
            found = ry.Some((1, ops.zeros((2, 3))))
        else:
            found = ry.Some((1, ops.zeros((2, 4))))
        return found

    found = mistake(ry.infer, f)
    assert found.code == "branch-mismatch" and "at `found.value[1]`, axis 1" in found.notes
    assert {"3", "4"} <= set(marks(found))


def test_two_named_sizes_differ_even_where_a_call_makes_them_equal():
    @ry.function
    def f(x: Tensor[B, H], y: Tensor[B, N]):
        return x + y

    for args in [(), (ones(2, 3), ones(2, 3))]:
        found = mistake(ry.infer, f, *args)
        assert "H and N" in found.message
        assert marks(found) == ["x + y", "Tensor[B, H]", "Tensor[B, N]"]


def test_library_code_is_never_shown():
    @ry.function
    def f(xs: ry.List[Tensor[3]]):
        return prelude.foldl(ops.add, ops.zeros(4), xs)

    found = mistake(ry.infer, f)
    assert {label.span.file for label in found.labels} == {__file__}
    assert "prelude.py" not in str(found)


def test_one_wrong_size_is_one_error_however_often_it_is_used():
    w = ones(5, 4)

    @ry.function
    def f(x: Tensor[4]):
        y = ops.tanh(x @ w)
        return y + y @ w, x @ w, ops.split(y, 3)

    assert marks(mistake(ry.infer, f))[0] == "x @ w"


def test_independent_mistakes_come_together_and_in_order():
    @ry.function
    def f(x: Tensor[4], n: Tensor[4, ry.int64], xs):
        a = x @ ops.ones((5, 2))
        b = x + n
        c = ops.split(x, 3)
        d = ops.tahn(x)
        e = x + ops.ones(7)
        match xs:
            case Nil():
                return a, b, c, d, e

    assert [d.code for d in mistakes(ry.infer, f)] == [
        "shape-mismatch", "dtype-mismatch", "uneven-split", "unknown-name", "shape-mismatch",
        "missing-case",
    ]  # fmt: skip


def test_swapped_arguments_are_one_error_at_both_places():
    @ry.function
    def cell(x, h):
        return x @ ops.ones((3, 5)) + h @ ops.ones((5, 5))

    @ry.function
    def f(item: Tensor[3], state: Tensor[5]):
        return cell(state, item)

    found = mistake(ry.infer, f)
    assert marks(found)[0] == "x @ ops.ones((3, 5))" and "cell(state, item)" in marks(found)
    assert "`state` and `item`" in found.hint


def test_swapped_names_in_a_pattern_are_found():
    @ry.function
    def total(xs: ry.List[float]):
        match xs:
            case Cons(rest, x):
                return x + total(rest)
            case Nil():
                return 0.0

    assert "Cons(rest, x)" in marks(mistake(ry.infer, total))


def test_a_missing_cast():
    found = mistake(ry.function(lambda x, y: x * y), ones(2), ones(2, dtype=int))
    assert found.code == "dtype-mismatch" and "astype" in found.hint


def test_builder_nodes_are_placed_at_their_python_expressions():
    x = ry.var("x", Tensor[2, 3])
    w = ry.var("w", Tensor[4, 5])
    body = ops.tanh(x @ w)
    found = mistake(ry.infer, ry.Function([x, w], body))
    assert marks(found) == ["x @ w", 'ry.var("x", Tensor[2, 3])', 'ry.var("w", Tensor[4, 5])']


def test_builder_branches_that_disagree():
    flag, sb = ry.var("flag"), ry.ScopeBuilder()
    with sb.if_scope(flag):
        sb.ret(ops.zeros((flag.ndim + 2,)))
    with sb.else_scope():
        sb.ret(ones(3))
    found = mistake(ry.infer, ry.Function([flag], sb.get()))
    assert found.code == "branch-mismatch" and marks(found)[0] == "sb.ret(ones(3))"


def test_a_report_spans_notebook_cells():
    first = define("@ry.function\ndef project(x, w):\n    return x @ w\n")
    second = define(
        "w = np.ones((4, 2))\nf = ry.function(lambda: project(ops.ones(3), w))",
        project=first.project,
    )
    found = mistake(ry.infer, second.f)
    assert marks(found) == ["x @ w", "3", "np.ones((4, 2))"]
    assert found.labels[0].span.file != found.labels[1].span.file


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        (lambda f: f(ones(3)), "arity", "missing `y`"),
        (lambda f: f(ones(3), 1, 2), "arity", "takes 2 arguments"),
        (lambda f: f(ones(3), yy=1), "arity", "no parameter `yy`"),
        (lambda f: f(ones(4), 1), "shape-mismatch", "argument `x`"),
        (lambda f: f(ones(3, 1), 1), "rank-mismatch", "argument `x`"),
        (lambda f: f(ones(3), 1.5), "dtype-mismatch", "argument `y`"),
        (lambda f: f(ones(3), object()), "bad-argument", "argument `y`"),
    ],
)
def test_wrong_arguments_are_marked_at_the_call(call, code, words):
    @ry.function
    def f(x: Tensor[3], y: int):
        return x[y]

    found = mistake(call, ry.interpret(f))
    assert found.code == code and words in found.message
    assert marks(found)[0].startswith("f(ones(") and len(found.labels) > 1


def test_no_swap_is_suggested_that_would_not_help():
    @ry.function
    def f(xs):
        _, ys = ry.prelude.scan(lambda h, x: (h + x, h), ops.zeros(3), xs)
        return ys.mean()

    with pytest.raises(ry.Error) as caught:
        ry.interpret(f)(np.ones((5, 3), np.float32))
    assert "swapped" not in str(caught.value) and "stack" in str(caught.value)


def test_arithmetic_on_a_record_is_reported_there_and_not_in_the_model():
    loss = ry.function(lambda w, x: ops.tanh(x @ w["u"]).sum())
    step = ry.function(lambda w, x: w - 0.1 * ry.grad(loss)(w, x))
    with pytest.raises(ry.Error) as caught:
        ry.interpret(step)({"u": np.eye(2, dtype=np.float32)}, np.ones(2, np.float32))
    assert "w - 0.1 * ry.grad" in str(caught.value) and "has no field" not in str(caught.value)


def test_a_field_of_a_built_in_type_is_given_no_place():
    with pytest.raises(ry.Error) as caught:
        ry.infer(ry.function(lambda x: ry.Cons(x, x)), ry.Tensor[3])
    assert "importlib" not in str(caught.value)
