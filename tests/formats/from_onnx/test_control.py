"""If, Loop, Scan and sequences."""

import numpy as np
import pytest

import relayish as ry
from tests.compare import assert_same
from tests.formats.from_onnx.models import parse

ZERO, ONE = np.int64(0), np.int64(1)

HALVING = """(int64 count, bool go, float[N] x, float floor) => (y, ys) {{
    y, ys = Loop({given}, x) <body = step (int64 i, bool c, float[N] v) => (again, half, row) {{
        half = Mul(v, point5)
        top = ReduceMax <keepdims = 0> (half)
        again = {again}
        number = Cast <to = 1> (i)
        row = Add(half, number)
    }}>
}}"""


def halving(given="count, go", again="Greater(top, floor)"):
    text = HALVING.format(given=given, again=again)
    model = parse(text.replace("float[N]", "float[2]"), point5=np.float32(0.5))
    return model


@pytest.mark.parametrize(
    ("count", "go", "floor", "rows"),
    [(0, True, 0, 0), (-1, True, 0, 0), (5, False, 0, 0), (5, True, 99, 1), (5, True, 0, 5)],
)
def test_how_many_steps_a_loop_takes(agree, count, go, floor, rows):
    y, ys = agree(halving(), [count, go, np.float32([8, 4]), np.float32(floor)])
    assert ys.shape == (rows, 2) and y[0] == 8 / 2**rows


@pytest.mark.parametrize(
    ("given", "again"),
    [
        ('"", go', "Greater(top, floor)"),
        ('count, ""', "Greater(top, floor)"),
        ("count, go", "Identity(c)"),
        ('count, ""', "Constant <value = bool {1}> ()"),
    ],
)
def test_each_form_of_loop(agree, given, again):
    calls = [
        [count, go, np.float32([8, 4]), np.float32(1)] for count in (0, 9) for go in (False, True)
    ]
    agree(halving(given, again), *calls, native=given == '"", go')


def test_a_loop_with_no_steps_keeps_its_open_sizes(load):
    model = parse(HALVING.format(given="count, go", again="Identity(c)"), point5=np.float32(0.5))
    assert ry.interpret(load(model))(0, True, np.ones(3), 0.0)[1].shape == (0, 3)


def test_a_carried_value_may_grow(agree, normal):
    model = parse("""(int64 count, float[1, 3] x) => (y) {
        y = Loop(count, "", x) <body = step (int64 i, bool c, float[?, 3] v) => (c, longer) {
            total = ReduceSum(v, first)
            longer = Concat <axis = 0> (v, total)
        }>
    }""", first=[ZERO])  # fmt: skip
    agree(model, [0, normal(1, 3)], [4, normal(1, 3)], native=True)


def test_the_first_step_may_change_a_rank(agree, normal):
    model = parse("""(float[T, 3] x) => (y, ys) {
        steps = Shape <end = 1> (x)
        y, ys = Loop(steps, "", zero) <body = step (int64 i, bool c, float[] v) => (c, u, r) {
            row = Gather(x, i)
            u = Add(v, row)
            r = Neg(u)
        }>
    }""", zero=np.float32(0))  # fmt: skip
    agree(model, [normal(4, 3)], [normal(1, 3)])


def test_a_loop_that_rebuilds_its_output_writes_rows(agree, load, normal):
    model = parse("""(float[T, 4] x, float[N, 4] blank) => (y) {
        steps = Shape <end = 1> (x)
        y = Loop(steps, "", blank) <body = step (int64 i, bool c, float[?, 4] v) => (c, u) {
            here = Unsqueeze(i, zero)
            next = Add(here, one)
            row = Slice(x, here, next)
            head = Slice(v, zero, here)
            tail = Slice(v, next, far)
            u = Concat <axis = 0> (head, row, tail)
        }>
    }""", zero=[ZERO], one=[ONE], far=[2**63 - 1])  # fmt: skip
    agree(model, *([normal(3, 4), normal(rows, 4)] for rows in (3, 5, 1)))
    # Copying the buffer at each step would move four terabytes.
    x = normal(500_000, 4)
    assert_same(ry.compile(load(model))(x, np.zeros_like(x)), x, 0)


def test_nested_loops_read_values_from_around_them(agree, normal):
    model = parse("""(float[T, 3] x, int64 count) => (ys) {
        steps = Shape <end = 1> (x)
        ys = Loop(steps, "") <body = outer (int64 i, bool c) => (c, y) {
            row = Gather(x, i)
            y = Loop(count, "", row) <body = inner (int64[1] j, bool[1] d, float[3] v) => (d, u) {
                product = MatMul(v, w)
                u = Tanh(product)
            }>
        }>
    }""", w=normal(3, 3))  # fmt: skip
    agree(model, [normal(4, 3), 2], [normal(1, 3), 0])


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        "scan_input_directions = [1, 0], scan_output_directions = [1],",
        "scan_input_axes = [1, -2], scan_output_axes = [-1],",
    ],
)
def test_scan(agree, normal, attributes):
    model = parse(f"""(float[B, 4] h, float[T, B, 4] x, float[T, B, 4] z) => (last, ys) {{
        last, ys = Scan(h, x, z) <{attributes} num_scan_inputs = 2,
            body = step (float[?, 4] s, float[?, 4] a, float[?, 4] b) => (t, float[?, 4] y) {{
                product = Mul(s, a)
                t = Add(product, b)
                y = Tanh(t)
            }}>
    }}""")  # fmt: skip
    agree(model, [normal(3, 4), normal(3, 3, 4), normal(3, 3, 4)])
    if "axes" not in attributes:
        agree(model, [normal(2, 4), normal(5, 2, 4), normal(5, 2, 4)])


def test_the_batched_scan_of_opset_8(agree, normal):
    model = parse("""(int64[2] lengths, float[2, 3] h, float[2, 4, 3] x) => (last, ys) {
        last, ys = Scan(lengths, h, x) <num_scan_inputs = 1, directions = [1],
            body = step (float[3] s, float[3] a) => (float[3] t, float[3] y) {
                t = Sub(a, s)
                y = Neg(t)
            }>
    }""", opset=8)  # fmt: skip
    agree(model, [np.array([4, 2]), normal(2, 3), normal(2, 4, 3)])


SQUEEZE_IF_ONE = """(float[{size}, 3] x) => ({output}) {{
    rows = Shape <end = 1> (x)
    single = Equal(rows, one)
    picked = If(single) <
        then_branch = squeezed () => (a) {{ a = Squeeze(x, first) }},
        else_branch = kept () => (b) {{ b = Neg(x) }}>
    y = {then}
}}"""


def squeeze_if_one(size, then="Relu(picked)", output="y"):
    text = SQUEEZE_IF_ONE.format(size=size, then=then, output=output)
    return parse(text, one=[ONE], first=[ZERO], flat=[-ONE])


@pytest.mark.parametrize("rows", [1, 2])
def test_a_condition_on_a_fixed_shape_folds_before_ranks_meet(load, normal, rows):
    module, x = load(squeeze_if_one(rows)), normal(rows, 3)
    assert_same(ry.interpret(module)(x), np.maximum(x[0] if rows == 1 else -x, 0))
    assert "if " not in str(module)


def test_ranks_may_differ_until_a_later_node_evens_them(agree, normal):
    agree(squeeze_if_one("N", "Reshape(picked, flat)"), [normal(1, 3)], [normal(4, 3)])


def test_the_declared_rank_settles_an_output_that_sizes_decide(load, normal):
    run = ry.interpret(load(squeeze_if_one("N", output="float[N, 3] y")))
    assert_same(run(x := normal(2, 3)), np.maximum(-x, 0))
    with pytest.raises(ry.Error, match="`y` would have rank 1"):
        run(normal(1, 3))


def test_with_nothing_declared_the_first_branch_is_kept(load, normal):
    with pytest.warns(UserWarning, match="only the sizes for which the If `picked` is true"):
        run = ry.interpret(load(squeeze_if_one("N")))
    assert_same(run(x := normal(1, 3)), np.maximum(x[0], 0))
    with pytest.raises(ry.Error, match="node `a` in picked/then_branch"):
        run(normal(2, 3))


def test_an_output_whose_rank_depends_on_data_is_refused(load):
    model = parse("""(bool flag, float[1, 3] x) => (y) {
        y = If(flag) <then_branch = s () => (a) { a = Squeeze(x) },
            else_branch = k () => (b) { b = Neg(x) }>
    }""")
    with pytest.raises(ry.Error, match="must have one rank(.|\n)*node `y`"):
        load(model)


@pytest.mark.parametrize("order", [("then", "else"), ("else", "then")])
def test_what_one_branch_needs_does_not_bind_the_other(agree, normal, order):
    model = parse(f"""(bool flag, float[N] x) => (y) {{
        y = If(flag) <
            {order[0]}_branch = fixed () => (a) {{ a = MatMul(x, w) }},
            {order[1]}_branch = free () => (b) {{ b = Neg(x) }}>
    }}""", w=normal(3, 2))  # fmt: skip
    fixed = order[0] == "then"
    agree(model, [fixed, normal(3)], [not fixed, normal(5)], native=fixed)


def test_a_sequence_that_a_loop_fills(agree, normal):
    model = parse("""(float[T, B, 3] x) => (stacked, joined, parts) {
        rows = SplitToSequence <keepdims = 0> (x, one)
        count = SequenceLength(rows)
        none = SequenceEmpty()
        parts = Loop(count, "", none) <body = step (int64 i, bool c, seq(float) s) => (c, more) {
            row = SequenceAt(rows, i)
            y = Tanh(row)
            more = SequenceInsert(s, y)
        }>
        stacked = ConcatFromSequence <axis = 1, new_axis = 1> (parts)
        joined = ConcatFromSequence <axis = -1> (parts)
    }""", one=ONE)  # fmt: skip
    agree(model, [normal(4, 2, 3)], [normal(1, 5, 3)], native=True)


def test_positions_in_a_sequence_of_unequal_items(agree, load, normal):
    model = parse("""(seq(float[?]) s, float[2] x, int64 i) => (item, more, fewer) {
        item = SequenceAt(s, i)
        more = SequenceInsert(s, x, i)
        fewer = SequenceErase(s, i)
    }""")
    items = [normal(1), normal(3), normal(4)]
    agree(model, *([items, normal(2), i] for i in range(-3, 3)))
    for outside in (3, -4):
        with pytest.raises(ry.Error, match="outside the sequence"):
            ry.interpret(load(model))(items, normal(2), outside)


@pytest.mark.parametrize("split", [2, [1, 0, 4]])
def test_splitting_into_a_sequence(agree, normal, split):
    kind, body = (
        "int64[K]" if np.ndim(split) else "int64",
        "{ y = SplitToSequence <axis = 1> (x, k) }",
    )
    agree(parse(f"(float[2, N] x, {kind} k) => (y) {body}"), [normal(2, 5), np.array(split)])
    agree(parse(f"(float[2, 5] x) => (y) {body}", k=split), [normal(2, 5)])


def test_a_sequence_with_no_declared_shape(agree, normal):
    model = parse("""(seq(float[]) s) => (float[?, ?] y) {
        joined = ConcatFromSequence <axis = 0> (s)
        y = Softmax(joined)
    }""")
    agree(model, [[normal(2, 3), normal(1, 3)]])
