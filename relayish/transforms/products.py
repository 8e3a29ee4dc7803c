"""`ry.vjp` and `ry.jvp`: the Jacobian times a vector, from the left and from the right.

A pullback is linear in its cotangent, and its own transpose is the Jacobian. So `jvp` is reverse
mode twice, and works wherever a second derivative does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from relayish.diagnostics import error
from relayish.dsl.statics import at_read_time
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir.lowering import Lowering, Macro
from relayish.ops.leafwise import all_zeros
from relayish.transforms.linking import Writer, call, closure, readable, transposed


class _Linked(NamedTuple):
    """`whole` and `main`, which leaves out any aux, take `captured` and then a tuple of primals."""

    writer: Writer
    captured: Sequence[Any]
    whole: Callable[..., Any]
    main: Callable[..., Any]


def _linked(lowering: Lowering, kind: str, f: Any, count: int, has_aux: bool) -> _Linked:
    linker, span = lowering.linker, graph.here()
    if isinstance(f, graph.Node | functools.partial):
        captured, name, title = [graph.wrap(lowering.atom(f, span))], "", "f"
    else:
        parameters = (f := readable(f)).parameters
        given = parameters.bind(range(count), {}, span)
        name = f.link(linker, {k: v for k, v in parameters.defaults.items() if k not in given})
        captured, title = list(f.captures()), f.name

    def whole(*args: Any) -> Any:
        *others, primals = args
        spread = graph.unpacked(primals, count)
        return call(name, *others, *spread) if name else others[0](*spread)

    def main(*args: Any) -> Any:
        return graph.unpacked(whole(*args), 2)[0] if has_aux else whole(*args)

    return _Linked(
        Writer(linker, (kind, name, count, has_aux), f"{kind}_{title}", span), captured, whole, main
    )


def _results(build: Callable[[Lowering], Any], operands: Sequence[Any], count: int) -> Any:
    def make(lowering: Lowering, node: graph.Node) -> ir.Atom:
        with graph.staging(node.span):
            return lowering.atom(build(lowering), node.span)

    return tuple(graph.unpacked(graph.Node(make, operands), count))


def _arranged(value: Any, product: Any, has_aux: bool) -> tuple[Any, ...]:
    if not has_aux:
        return value, product
    result, aux = graph.unpacked(value, 2)
    return result, product, aux


def _check(has_aux: Any, primals: Sequence[Any]) -> None:
    if not isinstance(has_aux, bool):
        raise error("bad-argument", f"`has_aux` is True or False, not {has_aux!r}", graph.here())
    if not primals:
        raise error("bad-argument", "there must be at least one primal", graph.here())


def _run(name: str, body: Callable[..., Any], *args: Any) -> Any:
    """On plain values, in the interpreter."""
    return Macro(body, name, [f"x{i}" for i in range(len(args))])(*args)


@at_read_time
def vjp(fun: Any, *primals: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)`, and the function from a cotangent of that to a tuple of the primals'.

    With `has_aux`, `fun` returns `(result, aux)`, and `aux` comes third.
    """
    _check(has_aux, primals)
    if not graph.is_staged([fun, *primals]):
        again = functools.partial(vjp, fun, has_aux=has_aux)

        def pullback(cotangent: Any) -> Any:
            return _run("vjp", lambda *x: again(*x[:-1])[1](x[-1]), *primals, cotangent)

        value, *aux = _run("vjp", lambda *x: again(*x)[::2], *primals)
        return value, pullback, *aux

    def build(lowering: Lowering) -> Any:
        writer, captured, whole, main = _linked(lowering, "vjp", fun, len(primals), has_aux)
        names = [*[""] * len(captured), "primals", "cotangent"]
        pull = writer.function(
            "pullback", names, transposed(writer, "product", len(captured), main)
        )
        return _arranged(whole(*captured, primals), closure(pull, *captured, primals), has_aux)

    return _results(build, primals, 2 + has_aux)


@at_read_time
def jvp(fun: Any, primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)`, and its derivative along `tangents`. Both are tuples, built alike.

    With `has_aux`, `fun` returns `(result, aux)`, and `aux` comes third.
    """
    primals, tangents = (_spread(fun, given) for given in (primals, tangents))
    _check(has_aux, primals)
    if (count := len(primals)) != len(tangents):
        message = f"there are {count} primals, but {len(tangents)} tangents"
        raise error("bad-argument", message, graph.here())
    if not graph.is_staged([fun, *primals, *tangents]):
        return _run("jvp", lambda *x: jvp(fun, x[:count], x[count:], has_aux), *primals, *tangents)

    def build(lowering: Lowering) -> Any:
        writer, captured, whole, main = _linked(lowering, "jvp", fun, count, has_aux)
        pull = transposed(writer, "product", len(captured), main)
        push = transposed(writer, "transpose", len(captured) + 1, pull_of_one(pull))
        value = whole(*captured, primals)
        zeros = all_zeros(graph.unpacked(value, 2)[0] if has_aux else value)
        return _arranged(value, push(*captured, primals, (zeros,), tangents)[0], has_aux)

    def pull_of_one(pull: Callable[..., Any]) -> Callable[..., Any]:
        """In a tuple, a result that is an integer is no mistake."""
        return lambda *args: pull(*args[:-1], args[-1][0])

    return _results(build, [*primals, *tangents], 2 + has_aux)


def _spread(fun: Any, given: Any) -> tuple[Any, ...]:
    if isinstance(given, tuple | list) or (isinstance(given, graph.Node) and given.length):
        return tuple(given)
    if isinstance(given, graph.Node) and not isinstance(fun, graph.Node | functools.partial):
        parameters = readable(fun).parameters
        count = len(parameters.names) - len(parameters.defaults)
        return tuple(graph.unpacked(graph.prim("join_tuples", given), count))
    message = "the primals and the tangents are tuples, with an item for each argument"
    raise error("bad-argument", message, graph.here(), hint="write ry.jvp(f, (x,), (dx,))")
