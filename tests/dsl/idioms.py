"""Everyday Python. Each function here is run as a model, and as plain Python on NumPy.

A function's parameters are named for the example values in `EXAMPLES` that it is given.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


class Pair(NamedTuple):
    h: object
    c: object = 1.5


@dataclasses.dataclass
class Layer:
    w: object
    b: object = None


@dataclasses.dataclass
class Config:
    how: str
    scale: float


EXAMPLES = {
    "x": _normal(3, 4),
    "y": _normal(3, 4),
    "v": _normal(4),
    "u": _normal(4, 4) / 2,
    "cube": _normal(3, 4, 5),
    "i": np.array([0, 2, 1, -1]),
    "j": np.array([3, 0, -2, 1]),
    "mask": _normal(3, 4) > 0,
    "n": 2,
    "step": np.int64(7),
    "d": {"a": _normal(4), "b": _normal(4)},
    "e": {"b": _normal(4), "a": _normal(4)},
    "ws": {"w0": _normal(4, 3), "w1": _normal(3, 2)},
    "t": (_normal(4), _normal(4)),
    "ys": [_normal(4) for _ in range(5)],
    "none": [],
    "blocks": (Layer(_normal(4, 3), _normal(3)), Layer(_normal(3, 5)), Layer(_normal(5, 2))),
    "pair": Pair(_normal(4), _normal(4)),
}
W = {"w0": _normal(4, 3), "w1": _normal(3, 2)}
LAYERS = [{"w": _normal(4, 3)}, {"w": _normal(3, 2)}]
CONFIG = Config("tanh", 0.5)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


# Lists


@case
def append(x, u):
    h, ys = np.zeros(4), []
    for row in x:
        h = np.tanh(row + h @ u)
        ys.append(h)
    return np.stack(ys)


@case
def plus_equals_and_plus(x):
    a, b = [], [x[0]]
    for row in x:
        a += [row * 2]
        b = b + [row, -row]
    return a, b


@case
def append_under_a_test(v):
    kept = []
    for item in v:
        if item > -0.5:
            kept.append(item)
        elif len(kept) > 5:
            kept = []
    return kept


@case
def last_items_and_length(v, n):
    seq = [v, 2 * v]
    while len(seq) < n + 4:
        seq.append(seq[-1] + seq[-2])
    return seq[-1], len(seq), seq[1]


@case
def a_stack(ys):
    stack, total = list(ys), ys[0] * 0
    while stack and total.sum() < 100:
        top = stack.pop()
        total = total * 2 + top
        if top.sum() > 1:
            stack.append(top / 4)
    return total


@case
def nested_appends(cube):
    rows = []
    for plane in cube:
        row = []
        for line in plane:
            row.append(line.sum())
        row = np.stack(row)
        rows.append(row)
    return np.stack(rows)


@case
def extend(ys, x):
    out = [x[0]]
    for row in x:
        out.extend(ys)
        out += ys[:1]
        out.extend([row])
    out.reverse()
    return out


@case
def repeated_items(v, n):
    return [v] * 3, [v, -v] * n


@case
def list_slices(ys, n):
    return ys[1:], ys[:-1], ys[::-1], ys[n : n + 2], ys[::2], ys[-2::-2], ys[9:], ys[:]


@case
def joined_lists(ys, v):
    return ys + [v], [v] + ys, [*ys, v, *ys[1:]], ys[:2] + ys[3:]


@case
def a_list_added_to_a_tensor(v):
    return v + [1.0, 2.0, 3.0, 4.0]


def _total(items, start):
    if not items:
        return start
    return items[0] + _total(items[1:], start)


@case
def recursion_on_slices(ys, none, v):
    return _total(ys, v), 1 if none else 0


@case
def truth_of_an_argument(ys):
    if not ys:
        return 0
    return len(ys)


@case
def items_of_a_list(v, x):
    hs = [v, v * 2]
    for row in x:
        for k in range(2):
            hs[k] = hs[k - 1] + row
    return hs


# Comprehensions


@case
def comprehensions(x, y, ys, n):
    return (
        [r * 2 for r in x if r.sum() > -1],
        [a - b for a, b in zip(x, y, strict=True)],
        [k * z for k, z in enumerate(ys)],
        [k * k for k in range(n + 2)],
        [p * q for p in x[0] for q in y[0] if p > q],
        np.stack([x for x in x]),
        np.concatenate([x[:, k : 2 * k] for k in range(3)], 1),
    )


@case
def folds(x, ys, n):
    return (
        sum(r.sum() for r in x),
        sum(z * z for z in ys),
        sum(ys),
        sum(x, x[0]),
        sum(k for k in range(n + 3)),
        sum(r.sum() > 0 for r in x),
        any(r.max() > 1 for r in x),
        all(z.min() > -1 for z in ys),
        max(r.sum() for r in x),
        min(x[0]),
        math.prod(x.shape),
    )


@case
def lazy_builtins(ys, x, n):
    return (
        list(map(np.tanh, ys)),
        list(map(lambda a, b: a * b, ys, x)),
        list(filter(lambda r: r.sum() > 0, x)),
        list(zip(ys, x, strict=False)),
        list(reversed(ys)),
        list(range(n)),
        list(x),
    )


@case
def dict_comprehensions(d, e):
    return (
        {k: d[k] * 2 for k in ("a", "b")},
        {k: z - 0.1 * e[k] for k, z in d.items()},
        {f"{k}_twice": 2 * d[k] for k in d if k != "a"},
        {f"w{k}": d["a"] * k for k in range(2)},
        dict(zip(("p", "q"), d.values(), strict=True)),
    )


@case
def closures_in_a_comprehension(x):
    return [(lambda z: z * r)(2.0) for r in x]


# Updates


@case
def element_updates(x, v, i, j, n):
    x = x.copy()
    x[n] = v
    x[:, n] += v[:3]
    x[0, 1] = 7
    x[i[:3], j[:3]] = v[1:]
    x[1:, ::2] *= 2
    x[0][3] = x[1, 1]
    x[..., -1] -= 1
    return x


@case
def masked_updates(x, y, mask):
    a, b, c = x * 1, x * 2, x * 3
    a[a < 0] = 0
    b[mask] = y[mask]
    c[mask[:, 0]] += 1
    c[:] = c + y[0]
    return a, b, c


@case
def updates_of_three_axes(cube, i):
    out = np.zeros_like(cube)
    out[i[:2], :, i[1:3]] = cube[0, :, :2].T
    out[:, 1, 2:] = cube[:, 0, :3]
    out[1, ::-2] = 5
    return out


@case
def a_table_filled_in_a_loop(x, u):
    out = np.zeros_like(x)
    out[0] = x[0]
    for t in range(1, len(x)):
        before = out[t - 1]
        out[t] = np.tanh(before @ u) + x[t]
    return out


@case
def two_rows_that_change_places(x):
    old, new = np.zeros_like(x[0]), np.ones_like(x[0])
    for row in x:
        for k in range(4):
            new[k] = old[k - 1] + row[k]
        old, new = new, old
    return old, new


@case
def a_swap_of_elements(v):
    v = -v
    first = v[0]
    v[0] = v[1]
    v[1] = first
    v[2], v[3] = v[3], v[2]
    return v


def _fresh(x, u):
    return x @ u


@case
def an_update_of_what_a_helper_made(x, u):
    logits = _fresh(x, u)
    logits[:, 0] = -9.0
    return logits


@case
def a_constant_made_in_each_step(x):
    rows = []
    for k in range(3):
        row = np.array([0, 0, 0])
        row[k] = 1
        rows.append(row)
    return rows, x


@case
def dict_updates(d, x):
    state = {"h": d["a"] * 1, "same": d["b"]}
    state["b"] = x[0]
    for row in x:
        state["b"] = state["b"] + row
        state["h"][0] += row[1]
    h = state["h"]
    h[1] = 0
    state["h"] = h
    made = {}
    for k, z in d.items():
        made[k] = -z
    made.update(c=x)
    return state, made


# Indexing


@case
def index_tensors(x, cube, i, j, n):
    return (
        x[i, j],
        x[i[:, None], j],
        x[[0, 2]],
        x[[0, n], [1, 3]],
        cube[i, :, j],
        cube[:, j, j],
        cube[i, 1:3, 0],
        cube[None, i, j, ::2],
        cube[..., j, j],
    )


@case
def masks(x, cube, mask):
    return x[x > 0], x[mask[:, 0]], cube[mask], cube[:, mask[0], 1], x[np.nonzero(mask)]


@case
def a_mask_that_is_an_argument(x, mask):
    return (mask * x).sum() + x[mask].sum() + np.where(mask, x, 0).sum()


# Unpacking


def _three(a, b, c):
    return a - 2 * b + 3 * c


def _keywords(a, b, scale=2.0):
    return (a - b) * scale


@case
def unpacking(x, t, ys, cube):
    a, b, c = x
    first, *rest = t
    *lead, last = cube.shape
    p, *middle, q = ys
    top, *others = x
    r, s = ys[:2]
    return a, b, c, first, rest[0], cube.reshape(*lead, last, 1), p, middle, q, top, others, r, s


@case
def star_calls(v, t, e, x):
    return (
        _three(v, *t),
        _three(*t, v),
        _three(*x),
        _keywords(**e),
        _keywords(**{**e, "scale": 3.0}),
        np.subtract(*t),
        x.reshape(*x.shape[:-1], 2, -1),
        np.zeros((*x.shape, 2)) + x[..., None],
    )


# Structures


@case
def dicts(d, e, v):
    return (
        dict(a=v),
        {**d, "b": v},
        {"c": v, **d},
        d | {"c": v},
        (d | e)["a"],
        dict(d, c=v),
        d.get("b", v),
        d.get("c", v),
        d.get("c") is None,
        "b" in d,
        "c" not in d,
        len(d),
        sum(z.sum() for z in d.values()),
    )


@case
def a_key_that_may_be_there(d, v):
    if "c" in d:
        v = v @ d["c"]
    if "b" in d and "z" not in d:
        v = v + d["b"]
    if "q" not in d:
        return v
    return d["q"]


@case
def tests_of_keys(d):
    total = 0.0
    for k, z in d.items():
        if k.startswith("a") or k in ("x", "y"):
            total = total + z.sum()
    return total


@case
def keys_from_a_counter(ws, x):
    a, b, c = x, x, x
    for k in range(2):
        a = a @ ws[f"w{k}"]
        b = b @ W[f"w{k}"]
    for k in range(len(ws)):
        c = c @ ws[f"w{k}"]
    for name, w in W.items():
        x = x @ w if name in W else x
    return a, b, c, x


@case
def keys_in_any_order(x):
    state = {"h": x[0], "c": {"p": x[1], "q": 0.0}}
    states = []
    for row in x:
        if row.sum() > 0:
            state = {"c": {"q": row[0], "p": state["h"]}, "h": state["c"]["p"] + row}
        states.append(state)
        states.append({"c": state["c"], "h": row})
    return state["h"], [s["h"] for s in states]


def _dense(x, w, b=None):
    return x @ w if b is None else x @ w + b


@case
def a_loop_over_layers(blocks, x):
    y, outputs = x, ()
    for k, block in enumerate(blocks):
        x = x @ block.w
        if block.b is not None:
            x = x + block.b
        if k < len(blocks) - 1:
            x = np.tanh(x)
        outputs += (x,)
    for block in blocks:
        y = _dense(y, block.w, block.b)
    return np.concatenate(outputs, 1), y, tuple(block.w.sum(0) for block in blocks)


@case
def a_loop_over_a_tuple_that_leaves_early(t, v, n):
    for z, scale in zip(reversed(t), t, strict=True):
        v = v + z * scale
        if v.sum() > -50:
            break
    return v, t[n - 1]


@case
def layers_by_position(x):
    for k in range(len(LAYERS)):
        x = x @ LAYERS[k]["w"]
    return x


@case
def none_as_a_field(v, blocks):
    return {"a": v, "b": None}, (v, None), blocks[1].b is None, Layer(v)


@case
def dataclasses_and_named_tuples(pair, x, u):
    state, layer = Pair(pair.h, c=pair.c), Layer(w=u, b=x[0])
    for row in x:
        h, c = state
        state = state._replace(h=h @ layer.w + c)
        layer = dataclasses.replace(layer, b=layer.b + row)
        layer.w = layer.w * 0.5
    return state, layer, Pair(u).c


class Cell:
    def __init__(self):
        self.w, self.config = EXAMPLES["u"], CONFIG

    def gate(self, z):
        return np.tanh(z) if self.config.how == "tanh" else z

    def __call__(self, z):
        return self.gate(z @ self.w) * self.config.scale


CELL = Cell()


def _configured(z, config):
    return np.tanh(z) * config.scale if config.how == "tanh" else z


@case
def objects(x):
    return CELL(x), CELL.gate(x), list(map(CELL, x)), _configured(x, CONFIG)


# Calls


def _softmax(z, axis=-1):
    powers = np.exp(z - np.max(z, axis=axis, keepdims=True))
    return powers / np.sum(powers, axis=axis, keepdims=True)


def _check(z):
    assert z.sum() < 1e9, f"too large: {z.sum()}"


def _applied(z, activation=np.tanh):
    return activation(z)


@case
def helpers(x, u):
    _check(x)
    return _softmax(x), _softmax(x, 0), _applied(x), _applied(x, np.abs), np.linalg.norm(u @ u)


# Numbers


@case
def bools_as_numbers(x, y, mask):
    return (x > 0) * x, (x > y).mean(), (1 - mask) * x, x + mask, mask * (x > 0), mask == 1


@case
def integers_as_floats(i, j, step, n, v):
    return (
        i / 2,
        i / (j + 9),
        step / 100,
        0.9 ** np.arange(n) * v[:n],
        i * 0.5 + v,
        i.mean(),
        i < 0.5,
        np.where(i > 0, i, 0.5),
        (step + 1) ** -0.5,
    )


@case
def an_index_that_is_also_divided(i, v):
    return i / 2 + v[i]


@case
def whole_numbers(i, n, v):
    return (
        divmod(n + 5, 3),
        divmod(i, 2),
        round(v[0] * 9),
        round(v[1], 2),
        np.round(v, 1),
        1 << n,
        i << 3,
        i >> n,
        v * int(v[0] * 9),
        v / (i > 0).sum().item(),
        v[:1].item(),
    )


@case
def limits_of_dtypes(x, i, mask):
    least = np.where(mask, x, np.finfo(x.dtype).min)
    return least, x + np.finfo(np.float32).eps, np.iinfo(i.dtype).max - abs(i)


# Loops


@case
def none_before_a_loop(x, u):
    h = None
    for row in x:
        if h is None:
            h = row
        else:
            h = np.tanh(h @ u + row)
    return h


def _step(row, state):
    if state is None:
        state = (row * 0, row * 0 + 1)
    h, c = state
    return h + row * c, c * 0.5


@case
def none_passed_to_a_helper(x):
    state, before, outputs = None, None, []
    for row in x:
        if row[0] > 100:
            continue
        state = _step(row, state)
        outputs.append(row if before is None else row - before)
        before = row
    return state, outputs


@case
def none_until_found(v, x):
    found = missing = None
    for k, item in enumerate(v):
        if item < 0 and found is None:
            found = k
        if item > 100:
            missing = x[0]
            break
    best = None if v[0] > 100 else v[0]
    return -1 if found is None else found, missing is None, best


@case
def a_number_that_becomes_a_tensor(x, cube):
    h, total, count = 0.0, 0, 0
    for row in x:
        h = 0.5 * h + row
        count += 1
    for plane in cube:
        for line in plane:
            if line[0] > 0:
                total = total + line
    return h / count, total


@case
def assignment_expressions(x):
    if (top := x.max()) > 0 and (spread := top - x.min()) > 1:
        x = x / spread
    while (size := abs(x).sum()) > 1:
        x = x / 2
    return x, size, [z for r in x if (z := r.sum()) > -9]


# Looking


@case
def shapes_compared(x, y, cube):
    return x.shape == y.shape, x.shape != cube.shape, x.shape == cube.shape[:2], x.shape == (3,)


# Operators


@case
def triangles(x, u, v, cube):
    return (
        *(np.tril(x), np.triu(cube, 1), np.tril(x > 0, -1)),
        *(np.diag(x), np.diag(x, 2), np.diag(x, -1), np.diag(v), np.diag(v, 1), np.diag(v, -2)),
        *(np.trace(u), np.trace(cube, 1), np.trace(cube, 0, 1, 2)),
    )


@case
def orders(x, v, i, n):
    return (
        *(np.sort(x), np.sort(x, 0), np.sort(i), np.sort(x, None)),
        *(np.cumprod(x), np.cumprod(x, 1), x.cumprod(0), np.cumprod(i + 2), np.cumprod(x[:0], 0)),
        *(np.roll(x, n), np.roll(x, -1, 0), np.roll(x, (1, n), (0, 1))),
        np.searchsorted(np.sort(v), x),
        np.searchsorted(np.sort(i), i, side="right"),
        np.searchsorted(v[:0], v[0]),
    )


@case
def repetitions(x, v, i, n, ys):
    return (
        *(np.repeat(x, n), np.repeat(x, 2, 0), x.repeat(abs(i), 1), np.repeat(v, [1, 0, 2, 1])),
        *(np.tile(v, 2), np.tile(x, (n, 1, 2)), np.tile(x, n)),
        *(np.hstack([x, x]), np.hstack([v, v[0]]), np.vstack([x, v]), np.hstack(ys), np.vstack(ys)),
        *(np.linspace(0, 1, 5), np.linspace(v[0], v[1], n + 1, endpoint=False)),
        np.linspace(v, 2 * v, 3),
    )


@case
def smooth_functions(x, y):
    return np.logaddexp(x, y), np.logaddexp(x, 0), np.arctan2(x, y)


@case
def einsums(x, y, u, v, cube):
    return (
        np.einsum("bi,oi->bo", x, u),
        np.einsum("oi,bi->bo", u, x),
        np.einsum("ij,ij", x, y),
        np.einsum("i,j->ji", v, x[:, 0]),
        np.einsum("ii", u),
        np.einsum("ii->i", u),
        np.einsum("bik,bi->bk", cube, x),
        np.einsum("bik,bjk->bij", cube, cube),
        np.einsum("...k,ji->...ij", cube, u),
        np.einsum("bi,ij,cj->bc", x, u, y),
        np.einsum("abc,dbc->da", cube, cube),
        np.einsum("ij->j", x),
        np.einsum("bi,bi->b", x, y[:1]),
    )


@case
def linear_algebra(u, v, x, cube):
    a, stack = u @ u.T + np.eye(4), cube @ cube.swapaxes(1, 2) + np.eye(4)
    return (
        *(np.linalg.solve(a, v), np.linalg.solve(a + u, x.T), np.linalg.solve(stack, u)),
        *(np.linalg.inv(a + u), np.linalg.cholesky(stack), np.linalg.det(u)),
        tuple(np.linalg.slogdet(stack - 3)[k] for k in range(2)),
        *(np.linalg.norm(x), np.linalg.norm(x, axis=1, keepdims=True), np.linalg.norm(v, 1)),
        *(np.linalg.norm(v, np.inf), np.linalg.norm(x, 1), np.linalg.norm(v, 3)),
    )
