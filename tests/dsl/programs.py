"""Programs that cover the Python subset. Each is also plain Python, and so is its own oracle."""

import math
from collections import namedtuple
from functools import partial
from typing import Generic, TypeVar

import numpy as np

import relayish as ry
from relayish import Cons, List, Nil, Nothing, Some, Tensor, ops

CASES = {}
rng = np.random.default_rng(0)
T = TypeVar("T")
B, H, N = ry.dims("B H N")


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def cells(*items):
    return Cons(items[0], cells(*items[1:])) if items else Nil()


def case(*calls):
    """Register a function with its example calls: each a tuple of arguments, or one argument."""

    def register(function):
        made = ry.function(function)
        CASES[function.__name__] = made, [c if type(c) is tuple else (c,) for c in calls]
        return made

    return register


V, M, W = normal(4), normal(3, 4), normal(4, 4)
SCALE, SIZES, PARAMS = 0.25, (2, 2), {"w": W, "b": V}
LAYERS = [(normal(4, 3), normal(3)), (normal(3, 2), normal(2))]
Pair = namedtuple("Pair", "first second")


@case((7, 2), (-7, 2), (7, -3))
def integers(a, b):
    return a + b, a - b, a * b, a // b, a % b, -a, +a, a**2, a & b, a | b, a ^ b, ~a, abs(a)


@case((V, M))
def tensors(v, m):
    return (m + v) * 2 - 1 / (1 + v**2), m @ v, -(v**2), (-v) ** 2, m.T, 2**v, v - (v - 1)


@case((1, 2, 3), (2, 2, 1), (3, 2, 1))
def comparisons(a, b, c):
    return a < b < c, a <= b != c, a == b or not b > c, a >= b and b >= c and c > 0


@case((4, 0), (4, 2), (4, 3))
def short_circuit(a, b):
    return b != 0 and a % b == 0, b == 0 or a // b > 1, a // b if b != 0 else -1


@case(1, 2, 5)
def membership(n):
    return n in (1, 5), n not in [2, 3], 3 in SIZES


@case((1, 2))
def assignments(a, b):
    a, b = b, a
    c = d = a * 10
    (e, f), g = (a, b), c
    c += 1
    d *= c
    [h, i] = e + f, g
    return a, b, c, d, h, i


@case((M, 1), (M, -1))
def indexing(m, i):
    return m[i], m[:, i], m[i:, ::-1], m[None, ..., 1:3], m[i, i], m[[0, 2]], m[: i + 1]


@case(M)
def methods(m):
    rows, columns = m.shape
    flat = m.reshape(rows * columns)
    return flat.sum() / m.size, m.max(axis=0), m.argmax(), m.ndim, len(m), m.mean(-1) * rows


@case(M, V)
def shapes_of_any_rank(x):
    halves = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
    return halves + ops.ones(x.shape[:-1] + (2, 1))


@case(M)
def arithmetic_on_sizes(m):
    assert m.shape == (3, 4), f"not {m.shape}"
    width = m.shape[-1]
    return m / math.sqrt(width), m * width**-0.5, m.shape != (width, 4), max((1, width))


@case(2.7, -2.7)
def casts(x):
    return int(x), float(int(x)) / 2, bool(x), min(x, 1.0), max(x, 0.0, -1.0)


@case(V)
def constants(v):
    return v * SCALE / math.sqrt(4) + math.pi, v.reshape(SIZES), v @ PARAMS["w"] + PARAMS["b"]


@case(V)
def layers_written_out(v):
    for w, b in LAYERS:
        v = ops.tanh(v @ w + b)
    return v


@case(-5, 0, 5, 50)
def branches(n):
    if n < 0:
        kind, extra = -1, n
    elif n == 0:
        return 0
    elif n < 10:
        kind = 1
        extra = kind + n
    else:
        kind = extra = 2
    return kind * 100 + extra


@case(0, 1, 27)
def collatz(n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@case(0, 3, 12)
def early_exits(n):
    total = 0
    for i in range(n):
        if i % 2 == 1:
            continue
        for j in range(i, 0, -1):
            if j == 3:
                break
            total += j
            if total > 25:
                return -total
    return total


@case(0, 4)
def while_true(n):
    while True:
        n += 3
        if n % 5 == 0:
            found = n
            break
    return found


@case(7, 9, 2)
def loop_else(n):
    for i in range(2, n):
        if n % i == 0:
            factor = i
            break
    else:
        factor = -1
    k = 0
    while k < 3:
        k += 1
        if k == n:
            break
    else:
        return factor
    return 100 * k


@case((0, 5, 2), (5, 0, -2), (3, 3, 1), (1, 8, 3))
def ranges(a, b, c):
    total = 0
    for i in range(a, b, c):
        total = total * 10 + i
    for i in reversed(range(a, b, c)):
        total = total * 10 + i
    return total


@case(M)
def rows(m):
    total = ops.zeros(4)
    for i, (row, other) in enumerate(zip(m, reversed(m), strict=False), 1):
        total = total * 0.5 + row * other * i
    return total


@case(3)
def loop_variable_survives(n):
    i = -1
    for i in range(n):  # noqa: B007
        pass
    return i


@case((1, 2, 5))
def rotation(a, b, n):
    for _ in range(n):
        a, b = b, a + b
    return a, b


@case(V)
def tuple_loop(v):
    for step in (1, 2.5, v):
        v = v * step
    return v


@case(V)
def tuples(v):
    pair = (v, v * 2)
    longer = (*pair, v * 3)
    first, *rest = longer
    return pair[0], longer[-1], len(longer), longer[1:], first, rest[1], pair + (v,)


@case(V)
def loop_over_a_named_tuple_of_values(v):
    parts = (v, v * 2, v[0])
    for part in parts:
        v = v + part
    return v


@case(V)
def split_parts(v):
    parts = ops.split(v, 2)
    a, b = parts
    return ops.concatenate([b, a, *parts]), ops.stack(parts)


@case((Pair(V, 2.0), {"w": W, "b": V}))
def records(pair, params):
    state = ry.Record(h=pair.first @ params["w"], c=pair.second)
    first, second = pair
    return state.h + state["c"] + first * second


@case((V, 3))
def closures(v, n):
    def scaled(x):
        return x * n

    def twice(f):
        return lambda x: f(f(x))

    return twice(scaled)(v), twice(twice(lambda x: x + v))(v)


@case(1)
def late_binding(n):
    def get():
        return n

    before = get()
    n = n + 10
    return before, get()


@case(1)
def late_binding_through_another_name(n):
    def get():
        return n

    same = get
    n = n + 10
    return same()


@case(5)
def closures_made_by_a_factory(n):
    def adder(k):
        def add(x):
            return x + k + n

        return add

    one, two = adder(1), adder(2)
    return one(two(0))


@case(True, False)
def chosen_function(flag):
    k = 3
    f = (lambda x: x + k) if flag else (lambda x: x * k)
    return f(5)


@case(V)
def defaults_and_keywords(v):
    def affine(x, scale=2.0, *, shift=1):
        return x * scale + shift

    return affine(v), affine(v, 3.0), affine(scale=v, x=v, shift=2)


@case((V, 3.0))
def partial_application(v, k):
    def affine(x, scale, shift):
        return x * scale + shift + k

    def apply(f, x):
        return f(x)

    return apply(partial(affine, v, k), 1.0), apply(partial(affine, shift=v, scale=k), v)


@case(1)
def late_binding_of_a_constant(n):
    k = 1
    get = lambda: k  # noqa: E731
    k = 2
    return get() + n


@case(V)
def captured_structures(v):
    steps = [lambda x: x + v, lambda x: x * v[0]]
    dtype, halves = v.dtype, ops.split(v, 2)

    def run(x):
        for step in steps:
            x = step(x)
        return x + ops.ones(4, dtype) + ops.concatenate([*halves])

    return run(v)


@case(V)
def dict_as_record(v):
    state = {"h": v, "count": 2}
    return state["h"] * state["count"]


@case((M, 3))
def strict_zip(m, n):
    total = 0.0
    for i, row in zip(range(n), m, strict=True):
        total += row[i]
    return total


@case(V)
def let_polymorphism(v):
    def identity(x):
        return x

    return identity(v), identity(True), identity((v, 1))


@case(0, 6)
def nested_recursion(n):
    def factorial(k):
        return 1 if k == 0 else k * factorial(k - 1)

    def ping(k):
        return n if k == 0 else pong(k - 1) + 1

    def pong(k):
        return 0 if k == 0 else 2 * ping(k - 1)

    return factorial(n), ping(n)


@case((2, 3))
def ackermann(m, n):
    if m == 0:
        return n + 1
    return ackermann(m - 1, 1 if n == 0 else ackermann(m, n - 1))


@case(10, 7)
def even(n):
    return True if n == 0 else odd(n - 1)


@ry.function
def odd(n):
    return False if n == 0 else even(n - 1)


@case(cells(), cells(1), cells(1, 2), cells(3, 3, 4), cells(5, 1, 0))
def nested_patterns(xs):
    match xs:
        case Nil():
            return 0
        case Cons(x, Nil()):
            return x
        case Cons(x, Cons(y, _) as rest) if x == y:
            return 100 + nested_patterns(rest)
        case Cons(head=x, tail=Cons(_, Nil())):
            return -x
        case _:
            return 7


@case((0, True), (1, False), (2, True), (-1, False), (9, False))
def literal_patterns(n, flag):
    match n, flag:
        case 0, _:
            result = 1
        case (1 | 2 as k, True) | (-1 as k, False):
            result = 10 * k
        case k, False if k > 5:
            result = 3
        case _:
            result = 4
    return result


@case(Some(0), Some(2), Some(30), Nothing())
def guards_are_lazy(option):
    match option:
        case Some(n) if n == 0:
            return -1
        case Some(n) if 12 // n > 1:
            return 1
        case Some(_) | Nothing():
            return 0


@case((cells(1, 2, 3), cells(10, 20)))
def two_subjects(xs, ys):
    match xs, ys:
        case Cons(x, xr), Cons(y, yr):
            return Cons(x + y, two_subjects(xr, yr))
        case _:
            return Nil()


class Tree(ry.Data, Generic[T]): ...


class Leaf(Tree[T]):
    value: T


class Fork(Tree[T]):
    left: Tree[T]
    right: Tree[T]


@ry.function
def fold(leaf, fork, tree):
    match tree:
        case Leaf(value):
            return leaf(value)
        case Fork(left, right):
            return fork(fold(leaf, fork, left), fold(leaf, fork, right))


@case(Fork(Leaf(V), Fork(Leaf(V * 2), Leaf(V * 3))))
def generic_data(tree):
    sums = fold(lambda v: Leaf(v.sum() > 0), Fork, tree)
    return sums, fold(lambda _: 1, lambda a, b: a + b, sums), fold(ops.tanh, ops.add, tree)


class Expr(ry.Data): ...


class Stmt(ry.Data): ...


class Number(Expr):
    value: float


class After(Expr):
    steps: List[Stmt]
    result: "Expr"


class Add(Stmt):
    amount: Expr


@case(After(cells(Add(Number(1.5)), Add(After(Nil(), Number(2.0)))), Number(4.0)))
def mutually_recursive_data(expr):
    match expr:
        case Number(value):
            return value
        case After(steps, result):
            total = mutually_recursive_data(result)
            for step in steps:
                total += mutually_recursive_data(step.amount)
            return total


class State(ry.Data):
    h: Tensor[H]
    count: int


@case((State(V, 1), M))
def sized_data(state: State, m: Tensor[N, H]):
    for row in m:
        state = State(h=state.h + row, count=state.count + 1)
    return state


@case((M, normal(4, 8)))
def named_sizes(x: Tensor[B, H], w: Tensor[H, 2 * H]) -> Tensor[B, H]:
    a, b = ops.split(x @ w, 2, axis=1)
    gate: Tensor[B, H] = a * b
    return gate


@case(0, 3)
def run_time_sizes(n):
    grown: Tensor[None] = ops.zeros(0)
    for i in range(n):
        grown = ops.concatenate([grown, ops.ones(i)])
    return grown


@case((cells(*normal(3, 2, 4)), normal(2, 3), normal(2, 3), *map(normal, (4, 3), (12, 12)), V[0]))
def lstm(xs, h, c, w, u, b):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            i, f, g, o = ops.split(x @ w + h @ u + b, 4, axis=-1)
            c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
            h = ops.sigmoid(o) * ops.tanh(c)
            return Cons(h, lstm(rest, h, c, w, u, b))


@case(3)
def assertions(n):
    """A docstring is no statement."""
    assert n > 0, "n must be positive"
    if n > 100:
        raise ValueError("too large")
    return n


@case(V)
def unused_and_shadowed(größe):
    ops_ = größe * 2
    _ = ops_ + 1
    len = ops_
    return len


@case(0, 3)
def optional_state(n):
    best = Nothing()
    for i in range(n):
        match best:
            case Nothing():
                best = Some((i, 1.5))
            case Some((k, x)):
                best = Some((k + i, x * 2))
    return best


@case((V, 2))
def function_as_loop_state(v, n):
    def f(x):
        return x

    def after(g):
        return lambda x: g(x) * 2

    for _ in range(n):
        f = after(f)
    return f(v)
