"""Programs whose work is in proportion to their steps, and a count of the work that they do.

Each step does a bounded amount, in ways that a compiler can turn into a copy or a walk of all that
came before.
"""

import random

import numpy as np

import relayish as ry
from relayish.driver.compiled import version_for
from relayish.driver.interpreted import run_on
from relayish.interp.machine import Machine
from relayish.passes import traits
from relayish.runtime import abi
from tests.generated.agreement import load
from tests.generated.everyday import AS_IT_IS
from tests.generated.programs import HEADER, indented

WIDTH, MARK = 16, "# Its work is in proportion to its steps."
# For each kind of state: how it starts, ways to use it in a step, and what is returned.
STATES = [
    (f"grown: Tensor[None, {WIDTH}] = xs[:1]; tips = [h]", [
        "grown = np.concatenate([grown, h[None]])", "h = h + grown[-1] / 2",
        "grown = np.concatenate([grown, h[None], xs[:2]], 0)", "h = h + grown[len(grown) // 2] / 2",
        "tips.append(grown[-1])",
    ], "grown, np.stack(tips)"),
    (f"wide: Tensor[2, None, {WIDTH}] = xs[:2, None]", [
        "wide = np.concatenate([wide, np.stack([h, -h])[:, None]], axis=1)",
        "h = h + wide[1, -1] / 2",
    ], "wide"),
    ("ys = [h]", ["ys.append(h)", "ys = ys + [h]", "ys += [h, -h]", "h = h + ys[-1] / 2"],
     "np.stack(ys)"),
    ("zs = [h]", ["zs = prelude.concat(zs, [h])", "zs = prelude.concat(zs, [h, -h])"],
     "ops.stack(zs)"),
    ("table, rows = xs * 1, [h]", [
        "table[t] = h + table[t - 1] / 2", "rows.append(table[t] * 1)", "table[t] += h",
        "table[t] = table[t - 1]",
    ], "table + rows[-1]"),
    ("kept, seen, last = xs, Cons(h, Nil()), h", [
        "kept = ops.scatter(kept, t, h)", "seen = Cons(kept[t], seen)", "last = kept[t - 1]",
        "h = h + last / 2",
    ], "kept + ops.stack(seen).mean(0) + last"),
    ("pass", [
        "h = h + items[t] / 2", "h = h + items[-1 - t] / 2", "h = h + items[t // 2] / 2",
        "h = h + items[-1] / 2", "h = h + items[len(items) - 1 - t] / 2",
    ], "h"),
]  # fmt: skip


class Linear(random.Random):
    """`xs` has a row for each step, and `items` is a list of those rows."""

    def statement(self, forms):
        line = [self.choice(forms)]
        head = self.choice([None, None, None, "if t % 3 != 1:", "for _ in range(t % 3):"])
        return [head, *indented(line)] if head else line

    def text(self, states=None):
        states = states or self.sample(STATES, 3)
        step = [self.statement(forms) for _, forms, _ in states for _ in range(3)]
        self.shuffle(step)
        lines = [self.choice(["h = np.tanh(xs[t] @ w + h)", "h = np.tanh(w @ (h + xs[t]))"])]
        lines += [line for statement in step for line in statement]
        head = self.choice(["for t in range(len(xs)):", "for t, _ in enumerate(items):"])
        body = ["h = xs[0] * 1", *(first for first, _, _ in states), head, *indented(lines)]
        body.append(f"return {', '.join(last for _, _, last in states)}")
        return "\n".join([
            HEADER, AS_IT_IS, MARK, "@ry.function", "def main(xs, items, w):",
            *indented(body), f"XS = tensor((7, {WIDTH}), 'float32', 0, 0)",
            "ARGS = XS, list(XS)", f"PARAMS = dict(w=tensor({WIDTH, WIDTH}, 'float32', 1, 0))\n",
        ])  # fmt: skip


class _Counting(Machine):
    """Counts bindings, and the cells of lists that an operator has to pass."""

    operations = 0

    def _step(self, frame, let, args):
        self.operations += 1
        if traits.is_op(let.expr, "getitem") and isinstance(args[0], ry.List):
            self.operations += int(args[1]) if args[1] >= 0 else len(args[0])
        elif traits.is_op(let.expr, "len", "unstack", "stack") and isinstance(args[0], ry.List):
            is_same = traits.is_op(let.expr, "unstack") and not let.expr.attrs["reverse"]
            self.operations += 0 if is_same else len(args[0])
        return super()._step(frame, let, args)


def work(run, *args):
    """The operations of the optimised program, and the bytes that its native code allocates."""
    run(*args)
    version = version_for(run, args, {})
    machine = _Counting(run.program(*args))
    run_on(machine, version.model, args, version.interface.passed)
    (workspace,) = version.native().workspaces.values()
    return np.array([machine.operations, workspace.words[abi.ALLOCATED]])


def check(source):
    """Ten times the steps may take over ten times the work, since buffers grow in jumps."""
    file = load(source)
    run, rows = ry.compile(file.main, file.PARAMS, threads=1), np.resize(file.XS, (600, WIDTH))
    few, many = (work(run, xs, list(xs)) for xs in (rows[:60], rows))
    assert (many < 16 * few + 1000).all(), f"operations and bytes grow from {few} to {many}"
