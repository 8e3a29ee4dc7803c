import ctypes

import numpy as np

import relayish as ry
from relayish import nn
from relayish.runtime import abi
from tests.compare import assert_same
from tests.passes.test_pipeline import recursive


def workspace(run):
    native = run._latest.native()
    return native.artefact, next(iter(native.workspaces.values()))


def test_nothing_is_read_before_it_is_written(normal):
    """With every byte 0xFF, every float in the workspace is a NaN."""

    @ry.function
    def model(xs: ry.Tensor[4, 3, 5], lengths, p):
        return nn.lstm(xs, p, lengths=lengths)

    params = {"p": {"weight_ih": normal(28, 5), "weight_hh": normal(28, 7)}}
    args = normal(4, 3, 5), np.array([2, 1, 2])
    run = ry.compile(model, params)
    run(*args)
    unit, ws = workspace(run)
    start = ws.words[abi.CHUNKS] + 8
    ctypes.memset(start, 0xFF, ws.words[abi.END] - start)
    ctypes.memset(ws.address - unit.workspace_bytes, 0xFF, unit.workspace_bytes)
    ys, state = run(*args)
    assert_same((ys, state), ry.interpret(model, params)(*args))
    assert not np.isnan(ys).any() and not ys[2:].any() and not ys[1, 1].any()


def test_a_fold_uses_the_same_memory_at_any_length(normal):
    @ry.function
    def fold(xs, h, w, u):
        for x in xs:
            h = ry.ops.tanh(x @ w + h @ u)
        return h

    run, used = ry.compile(fold, {"w": normal(5, 7), "u": normal(7, 7)}), []
    for steps in (1000, 100_000):
        run(normal(steps, 2, 5), normal(2, 7))
        ws = workspace(run)[1]
        used.append((ws.words[abi.TOTAL], ws.words[abi.BUMP] - ws.words[abi.CHUNKS]))
    assert used[1][0] == used[0][0] and used[1][1] < 2 * used[0][1]


def test_calls_reuse_the_workspace(normal):
    run = ry.compile(recursive, {"w": normal(5, 28), "u": normal(7, 28), "b": normal(28)})
    args, totals = (normal(3000, 2, 5), normal(2, 7), normal(2, 7)), []
    for _ in range(20):
        run(*args)
        totals.append(workspace(run)[1].words[abi.TOTAL])
    assert len(set(totals)) == 1


def test_a_large_workspace_is_kept_only_while_calls_need_it():
    run, kept = ry.compile(ry.function(lambda n: ry.ops.cumsum(ry.ops.arange(n))[-1])), []
    for n in (5_000_000, 5_000_000, 5_000_000, 10):
        assert run(n) == n * (n - 1) // 2
        kept.append(workspace(run)[1].words[abi.TOTAL] > 64 << 20)
    assert kept == [False, True, True, False]
