"""What a loop carries may grow without an annotation, and any other change is a mistake."""

import numpy as np

import relayish as ry
from relayish import Tensor, ops
from tests.compare import every_way
from tests.dsl.oracles import mistake


def test_a_cache_in_a_record_grows_from_nothing(normal):
    def attend(xs):
        cache, total = {"keys": np.zeros((0, 4), np.float32)}, xs[0]
        for x in xs:
            cache = {"keys": np.concatenate([cache["keys"], x[None] + total])}
            total = np.tanh(cache["keys"] @ x) @ cache["keys"]
        return cache["keys"], total

    xs, model = normal(5, 4) / 4, ry.function(attend)
    assert str(ry.infer(model, Tensor[5, 4]).result) == "tuple[Tensor[None, 4], Tensor[4]]"
    every_way(model, xs, expected=attend(xs))


def test_a_prompt_is_followed_by_single_tokens():
    def count(tokens, n):
        seen = tokens[:0]
        for _ in range(n):
            seen = np.concatenate([seen, tokens])
            tokens = seen.sum()[None]
        return seen

    every_way(ry.function(count), np.arange(3), 4, expected=count(np.arange(3), 4))


def test_a_step_that_takes_one_size_must_keep_it(normal):
    @ry.function
    def widen(h, w, n):
        for _ in range(n):
            h = ops.tanh(h @ w)
        return h

    assert mistake(ry.infer, widen, normal(4), normal(4, 5), 3).code == "loop-state"


def test_a_named_size_follows_what_becomes_open():
    N = ry.dims("N")

    @ry.function
    def longer(x: Tensor[N], n):
        return ops.concatenate([x + 1, ops.zeros(n)])

    @ry.function
    def thrice(n):
        x = ops.zeros(1)
        for _ in range(3):
            x = longer(x, n)
        return x

    every_way(thrice, 1, expected=np.float32([3, 2, 1, 0]))
