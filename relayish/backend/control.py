"""Control code as a tree: statements on words, with their effect on references."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from relayish.backend.words import Word
from relayish.diagnostics import Span
from relayish.ir.nodes import Jump

GIVEN = frozenset(("ws", "constants"))
"""The variables that every function has throughout."""


@dataclass(eq=False)
class Do:
    """One line, or with no word only its effects. It `takes` over references."""

    word: Word | None
    uses: frozenset[str] = frozenset()
    result: str | None = None
    takes: tuple[str, ...] = ()
    pure: bool = False
    size: int | None = None
    """For a new tensor of fixed size: its bytes, so that the plan may give it a place."""
    span: Span | None = None


@dataclass(eq=False)
class Invoke:
    """Calls a function, whose arguments and results are in the registers.

    One in the caller's own cycle keeps `saved` in a frame meanwhile.
    """

    function: str
    site: int
    saved: tuple[str, ...] = ()


@dataclass(eq=False)
class Switch:
    """Runs the first arm whose condition holds. The last has none."""

    conditions: list[Word]
    arms: list[Block]
    results: list[str]


@dataclass(eq=False)
class Repeat:
    params: list[str]
    first: Exit
    body: Block
    results: list[str]


@dataclass(eq=False)
class Exit:
    """A return with `callee` goes on there in place of coming back."""

    jump: Jump
    words: tuple[Word, ...] = ()
    takes: tuple[str, ...] = ()
    callee: str | None = None


Statement = Do | Invoke | Switch | Repeat


@dataclass(eq=False)
class Block:
    statements: list[Statement]
    exit: Exit


@dataclass(eq=False)
class Procedure:
    """`owned` are the variables that hold a reference. One in `lenders` lives off another's."""

    name: str
    body: Block
    owned: set[str] = field(default_factory=set)
    lenders: dict[str, str] = field(default_factory=dict)


def inner_blocks(statement: Statement) -> list[Block]:
    if isinstance(statement, Switch):
        return statement.arms
    return [statement.body] if isinstance(statement, Repeat) else []


def all_blocks(block: Block) -> Iterator[Block]:
    yield block
    for statement in block.statements:
        for inner in inner_blocks(statement):
            yield from all_blocks(inner)


def all_statements(block: Block) -> Iterator[Statement]:
    return (statement for inner in all_blocks(block) for statement in inner.statements)
