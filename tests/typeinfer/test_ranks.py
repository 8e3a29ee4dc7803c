"""With no annotation and no example, a signature shows sizes at the likeliest ranks."""

import pytest

import relayish as ry
from relayish import Cons, Nil, ops
from relayish.display.notebook import call_signature
from relayish.driver.binding import Binding


@ry.function
def lstm(xs, h, c, w, u, b):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            i, f, g, o = ops.split(x @ w + h @ u + b, 4, axis=-1)
            c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
            h = ops.sigmoid(o) * ops.tanh(c)
            return Cons(h, lstm(rest, h, c, w, u, b))


def shown(f):
    return call_signature(f.name, Binding(f).in_general()).splitlines()


def test_an_lstm_shows_its_sizes_and_says_that_ranks_are_assumed():
    assert shown(lstm) == [
        "lstm(xs: List[Tensor[B, N]], h: Tensor[B, M], c: Tensor[B, M], w: Tensor[N, 4 * M], "
        "u: Tensor[M, 4 * M], b: Tensor[4 * M]) -> List[Tensor[B, M]]",
        "  (ranks assumed for xs, h, c, w, u, b; others may work too)",
    ]
    assert "Tensor[4 * M]" in lstm._repr_html_()


def test_the_value_of_infer_keeps_the_ranks_open():
    assert str(ry.infer(lstm)).count("Tensor[...]") >= 6


def test_a_records_fields_and_a_convolutions_ranks_are_found():
    @ry.function
    def layer(x, p):
        return ops.tanh(x @ p.w + p.b)

    @ry.function
    def image(x, w):
        return ops.max_pool(ops.conv(x, w), (2, 2))

    assert "{'w': Tensor[N, M], 'b': Tensor[M]}" in shown(layer)[0]
    assert shown(image)[0].partition("], w")[0].count(",") == 3


def test_equations_that_remain_are_listed():
    @ry.function
    def flat(x, y):
        return x.reshape(-1) + y.reshape(-1)

    assert shown(flat)[1].startswith("  where ") and " * " in shown(flat)[1]


def test_a_function_that_fails_at_every_rank_is_an_error():
    @ry.function
    def chain(x):
        return x @ ops.ones((3, 2)) @ ops.ones((5, 2))

    for action in (shown, ry.infer):
        with pytest.raises(ry.Error, match="inner sizes .* 2 and 5"):
            action(chain)


def test_a_function_that_fails_only_at_the_likeliest_ranks_is_not():
    @ry.function
    def corner(x):
        return x[0, 0, 0, 0]

    assert shown(corner)[0] == "corner(x: Tensor[B, N, M, K]) -> scalar"
