"""The parts of a call's arguments and results, as the `Entry` kernel checks and builds them.

They follow from the types alone. What differs between processes (addresses, classes) and between
calls of one kind (shapes) is in a table of words, where each part has its place, `at`.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

# The table starts with these: the list of idle workspaces, three C functions, and Python objects.
IDLE, MAIN, EMPTY_ARRAY, ARRAY_OVER, SET_BASE, NDARRAY, NONE, FAIL, ASSEMBLE, FIXED = range(10)


class Array(NamedTuple):
    """At its place: the sizes. With `rows` it stands for a list."""

    at: int
    dtype: str
    rank: int
    rows: bool = False


class Number(NamedTuple):
    """At its place: 0 or the class that it has: Python's, NumPy's scalar, or NumPy's array."""

    at: int
    dtype: str


class Fields(NamedTuple):
    """At its place: the class. If `named`, the attribute that holds a record's dict, or 0 for a
    named tuple, and the keys."""

    at: int
    parts: tuple[Part, ...]
    named: bool


class Case(NamedTuple):
    """A constructor. At its place: the class and its fields' names. None is a subtree."""

    at: int
    tag: int
    header: int
    words: int
    slots: tuple[int, ...]
    parts: tuple[Array | Number | None, ...]


class Tree(NamedTuple):
    cases: tuple[Case, ...]


class Result(NamedTuple):
    """Starts at register `word`. At its place: a Python function that decodes it, then unless
    `dtype` is None the NumPy dtype, and for a list (`rows`) its class and attribute."""

    at: int
    word: int
    dtype: str | None = None
    rank: int = 0
    rows: bool = False


Part: TypeAlias = Array | Number | Fields | Tree
