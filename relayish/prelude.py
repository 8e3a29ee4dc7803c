"""Lists, options and trees, written in the DSL. Where a list is read, a tensor's rows will do."""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

import builtins

from relayish import ops
from relayish.dsl.functions import function
from relayish.ir.lists import Cons, List, Nil, Nothing, Option, Rose, Some, Tree
from relayish.ops.leaves import scanned as _scanned

__all__ = [
    "Cons", "List", "Nil", "Nothing", "Option", "Rose", "Some", "Tree",
    "concat", "drop", "filter", "flatten", "foldl", "foldr", "head", "last", "length", "map",
    "map_option", "nth", "range", "repeat", "reverse", "scan", "scanl", "scanr", "sum", "tail",
    "take", "tree_fold", "tree_map", "tree_size", "unfold", "unzip", "value_or", "zip", "zip_with",
]  # fmt: skip
_count, _pairs = builtins.range, builtins.zip


@function
def foldl(f, init, xs):
    """`f(...f(f(init, x0), x1)..., xn)`."""
    for x in xs:
        init = f(init, x)
    return init


@function
def foldr(f, init, xs):
    """`f(x0, f(x1, ...f(xn, init)...))`."""
    for x in reversed(xs):
        init = f(x, init)
    return init


@function
def reverse(xs):
    """The items, last first."""
    return ops.unstack(xs, reverse=True)


@function
def map(f, xs):
    """`f` of each item."""
    ys = Nil()
    for x in xs:
        ys = Cons(f(x), ys)
    return reverse(ys)


@function
def filter(keep, xs):
    """The items for which `keep` is true."""
    kept = Nil()
    for x in xs:
        if keep(x):
            kept = Cons(x, kept)
    return reverse(kept)


@function
def scan(f, init, xs):
    """`f(carry, x)` gives `(carry, y)`. Returns the last carry and the list of `y`s.

    Given a tuple or a record of sequences, each `x` has one item of each.
    """
    ys = Nil()
    for x in _scanned(xs):
        init, y = f(init, x)
        ys = Cons(y, ys)
    return init, reverse(ys)


@function
def scanl(f, init, xs):
    """The value of `foldl` after each item."""
    ys = Nil()
    for x in xs:
        init = f(init, x)
        ys = Cons(init, ys)
    return reverse(ys)


@function
def scanr(f, init, xs):
    """The value of `foldr` at each item."""
    ys = Nil()
    for x in reversed(xs):
        init = f(x, init)
        ys = Cons(init, ys)
    return ys


@function
def unfold(f, seed):
    """`f(seed)` gives `Some((item, seed))`, or `Nothing()` to stop. Returns the items."""
    items = Nil()
    while True:
        match f(seed):
            case Nothing():
                return reverse(items)
            case Some((item, seed)):
                items = Cons(item, items)


@function
def zip_with(f, xs, ys):
    """`f(x, y)` for each pair, up to the end of the shorter list."""
    zs = Nil()
    for x, y in _pairs(xs, ys):
        zs = Cons(f(x, y), zs)
    return reverse(zs)


@function
def zip(xs, ys):
    """The pairs, up to the end of the shorter list."""
    return zip_with(lambda x, y: (x, y), xs, ys)


@function
def unzip(pairs):
    """The list of first items, and the list of second items."""
    xs, ys = Nil(), Nil()
    for x, y in reversed(pairs):
        xs, ys = Cons(x, xs), Cons(y, ys)
    return xs, ys


@function
def concat(xs, ys):
    """`xs`, then `ys`."""
    return foldr(Cons, ops.unstack(ys), xs)


@function
def flatten(lists):
    """The items of each list in turn."""
    return foldr(concat, Nil(), lists)


@function
def length(xs):
    """The number of items."""
    return len(xs)


@function
def sum(xs):
    """The sum of a list of numbers or of tensors."""
    total = 0
    for x in xs:
        total = total + x
    return total


@function
def head(xs):
    """The first item. An empty list is an error."""
    match ops.unstack(xs):
        case Cons(x, _):
            return x
        case Nil():
            raise ValueError("an empty list has no head")


@function
def tail(xs):
    """All but the first item. An empty list is an error."""
    match ops.unstack(xs):
        case Cons(_, rest):
            return rest
        case Nil():
            raise ValueError("an empty list has no tail")


@function
def last(xs):
    """The last item. An empty list is an error."""
    return xs[-1]


@function
def nth(xs, n):
    """The item at position `n`."""
    return xs[n]


@function
def take(xs, n):
    """The first `n` items, or all if there are fewer."""
    kept = Nil()
    for _, x in _pairs(_count(n), xs):
        kept = Cons(x, kept)
    return reverse(kept)


@function
def drop(xs, n):
    """What is left after the first `n` items."""
    rest = ops.unstack(xs)
    for _ in _count(n):
        match rest:
            case Cons(_, rest):
                pass
            case Nil():
                break
    return rest


@function
def range(n):
    """The list 0, 1, ... n - 1."""
    return ops.unstack(ops.arange(n))


@function
def repeat(x, n):
    """A list of `n` times `x`."""
    xs = Nil()
    for _ in _count(n):
        xs = Cons(x, xs)
    return xs


@function
def map_option(f, option):
    """`Some(f(x))` for `Some(x)`, else `Nothing()`."""
    match option:
        case Some(x):
            return Some(f(x))
        case Nothing():
            return Nothing()


@function
def value_or(option, default):
    """`x` for `Some(x)`, else `default`."""
    match option:
        case Some(x):
            return x
        case Nothing():
            return default


@function
def tree_fold(f, tree):
    """`f(value, results)` at each node, given the list of its children's results."""
    match tree:
        case Rose(value, children):
            results = Nil()
            for child in children:
                results = Cons(tree_fold(f, child), results)
            return f(value, reverse(results))


@function
def tree_map(f, tree):
    """The same tree, with `f` of each value."""
    return tree_fold(lambda value, children: Rose(f(value), children), tree)


@function
def tree_size(tree):
    """The number of nodes."""
    return tree_fold(lambda _, sizes: 1 + sum(sizes), tree)
