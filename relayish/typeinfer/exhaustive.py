"""Finds the values that a match misses and the cases that it never reaches (Maranget's method)."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import Diagnostic, Label
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk

Row = tuple[ir.Pattern, ...]
_ANY = ir.Wildcard()
_LISTED = 6


def head(pattern: ir.Pattern) -> tuple[Any, Row] | None:
    """What a pattern tests for, with its subpatterns. None if it takes anything."""
    while isinstance(pattern, ir.Alias):
        pattern = pattern.pattern
    if isinstance(pattern, ir.Destructure):
        return pattern.constructor or ("tuple", len(pattern.fields)), pattern.fields
    if isinstance(pattern, ir.Const):
        is_bool = isinstance(pattern.value, bool | np.bool_)
        return (dt.BOOL if is_bool else "number", pattern.value), ()
    return None


def alternatives(test: Any) -> list[tuple[Any, int]] | None:
    """Every test of the same type, each with its number of fields. None if there is no end."""
    if isinstance(test, ty.Constructor):
        return [(c, len(c.field_names)) for c in test.data.constructors]
    if test[0] == "number":
        return None
    return [(test, test[1])] if test[0] == "tuple" else [((dt.BOOL, b), 0) for b in (True, False)]


def _narrow(rows: Sequence[Row], test: Any, arity: int) -> list[Row]:
    narrowed = []
    for row in rows:
        first = head(row[0])
        if first is None or first[0] == test:
            narrowed.append(((_ANY,) * arity if first is None else first[1]) + row[1:])
    return narrowed


def _uncovered(rows: Sequence[Row], wanted: Row) -> Iterator[list[str]]:
    """Examples of what `wanted` matches and no row does, a text for each column."""
    if not rows or not wanted:
        if not rows:
            yield ["_"] * len(wanted)
        return
    if any(all(head(pattern) is None for pattern in row) for row in rows):
        return
    if (first := head(wanted[0])) is not None:
        tests: list[tuple[Any, int]] | None = [(first[0], len(first[1]))]
    else:
        seen = next((h for row in rows if (h := head(row[0]))), None)
        tests = None if seen is None else alternatives(seen[0])
    if tests is None:
        rest = [row[1:] for row in rows if head(row[0]) is None]
        yield from (["_", *example] for example in _uncovered(rest, wanted[1:]))
        return
    for test, arity in tests:
        for example in _uncovered(_narrow(rows, test, arity), _narrow([wanted], test, arity)[0]):
            inside = ", ".join(example[:arity])
            if isinstance(test, ty.Constructor):
                yield [f"{test.name}({inside})", *example[arity:]]
            else:
                yield [f"({inside})" if test[0] == "tuple" else str(test[1]), *example[arity:]]


def is_reachable(earlier: Sequence[ir.Pattern], pattern: ir.Pattern) -> bool:
    return next(_uncovered([(p,) for p in earlier], (pattern,)), None) is not None


def _without_guards(pattern: ir.Pattern, let: ir.Let) -> Row:
    """A case as it was written, or nothing if it has a guard, and so covers nothing for certain.

    The reader pairs each case with the guards' outcomes, placed at the `match` itself.
    """
    if isinstance(pattern, ir.Destructure) and pattern.constructor is None and pattern.fields[1:]:
        written, *tests = pattern.fields
        if written.span != let.span and all(test.span == let.span for test in tests):
            return () if any(isinstance(test, ir.Const) for test in tests) else (written,)
    return (pattern,)


def check_matches(function: ir.Function) -> Iterator[Diagnostic]:
    for let in walk.all_lets(function.body):
        if not isinstance(let.expr, ir.Match):
            continue
        patterns = [arm.pattern for arm in let.expr.arms]
        for number, pattern in enumerate(patterns):
            if not is_reachable(patterns[:number], pattern):
                labels = [Label(pattern.span, "the cases above take all that this one would")]
                catch_all = next((p for p in patterns[:number] if head(p) is None), None)
                hint = None
                if catch_all is not None:
                    labels.append(Label(catch_all.span, "this takes every value"))
                    if isinstance(catch_all, ir.Var) and catch_all.name[:1].isupper():
                        hint = f"a bare name binds; to test for it, write `{catch_all.name}()`"
                message = "this case is never reached"
                yield Diagnostic("unreachable-case", message, labels, hint=hint)
                if catch_all is not None:
                    break
        if not is_reachable(patterns, _ANY):
            continue
        rows = [_without_guards(pattern, let) for pattern in patterns]
        found = _uncovered([row for row in rows if row], (_ANY,))
        missing = [example[0] for example in itertools.islice(found, _LISTED + 1)]
        if missing:
            listed = ", ".join(missing[:_LISTED]) + (" and more" if missing[_LISTED:] else "")
            yield Diagnostic(
                "missing-case",
                f"this match does not cover {listed}",
                [Label(let.span, f"no case for {missing[0]}")],
                hint=f"add `case {missing[0]}:`",
            )
