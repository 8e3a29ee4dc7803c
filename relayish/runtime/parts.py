"""The parts of a call's arguments and results, as the `Entry` kernel checks and builds them.

They follow from the types alone. What differs between processes (addresses, classes) and between
calls of one kind (shapes) is in a table of words, where each part has its place, `at`.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

# The table starts with these: the list of idle workspaces, three C functions, and Python objects.
IDLE, MAIN, EMPTY_ARRAY, ARRAY_OVER, SET_BASE, NDARRAY, NONE, FAIL, ASSEMBLE = range(9)
LIST, DICT, NIL, CONS, HEAD, TAIL, FIXED = range(9, 16)


class Array(NamedTuple):
    """At its place: the sizes, with -1 for any. With `rows` it stands for a list."""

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
    sequence; the keys in their order; and which field each is."""

    at: int
    parts: tuple[Part, ...]
    named: bool


class Layout(NamedTuple):
    """Of a cell, as in `cells.Cell`."""

    slots: tuple[int, ...]
    spare: tuple[int, ...]
    words: int
    header: int


class Items(NamedTuple):
    """A list. At its place: the classes of arrays, lists and tuples, with 0 for one that it may
    not be; and whether it may be empty."""

    at: int
    cell: Layout
    item: Part
    rows: Array | None


class Case(NamedTuple):
    """A constructor. At its place: the class and its fields' names."""

    at: int
    tag: int
    cell: Layout
    parts: tuple[Part, ...]


class Tree(NamedTuple):
    """The constructors of a data type, and then of each other that its values can hold."""

    kinds: tuple[tuple[Case, ...], ...]


class Node(NamedTuple):
    """A value of one of the kinds of the tree around it."""

    kind: int


class Result(NamedTuple):
    """Starts at register `word`. At its place: a Python function that decodes it, then unless
    `dtype` is None the NumPy dtype, and for a list (`rows`) its class and attribute."""

    at: int
    word: int
    dtype: str | None = None
    rank: int = 0
    rows: bool = False


Part: TypeAlias = Array | Number | Fields | Items | Tree | Node
