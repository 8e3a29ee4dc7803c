"""Reads treebanks written as s-expressions: `(3 (2 It) (4 works))`. Trees may be of any depth."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from relayish.diagnostics import Error, Label, Source, Span, error
from relayish.storage.files import undecodable

T = TypeVar("T")

# Only ASCII spaces separate: the Stanford Sentiment Treebank has no-break spaces inside words.
# A byte-order mark is left between the trees where files were joined.
_TOKEN = re.compile(r"[()]|[^() \t\f\v\ufeff]+")
_FORM = "a leaf is `(label word)`, and any other node is `(label child child ...)`"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Phrase:
    """A node of a parse tree. A leaf has a `word`; any other node has `children`."""

    label: str
    word: str | None = None
    children: tuple[Phrase, ...] = ()

    def __iter__(self) -> Iterator[Phrase]:
        """Every node, children before their parent and left before right."""
        order, stack = [], [self]
        while stack:
            order.append(stack.pop())
            stack.extend(order[-1].children)
        return reversed(order)

    @property
    def words(self) -> list[str]:
        return [node.word for node in self if node.word is not None]

    def fold(self, combine: Callable[[Phrase, list[T]], T]) -> T:
        """`combine(node, results)` at each node, given its children's results."""
        results: list[T] = []
        for node in self:
            start = len(results) - len(node.children)
            results[start:] = [combine(node, results[start:])]
        return results[0]

    def __str__(self) -> str:
        pieces: list[str] = []
        stack: list[Phrase | str] = [self]
        while stack:
            item = stack.pop()
            if isinstance(item, str):
                pieces.append(item)
            elif item.word is not None:
                pieces.append(f"({item.label} {item.word})")
            else:
                pieces.append(f"({item.label}")
                stack.append(")")
                for child in reversed(item.children):
                    stack += (child, " ")
        return "".join(pieces)

    def __repr__(self) -> str:
        text = str(self)
        return f"<Phrase {text if len(text) <= 200 else text[:200] + '...'}>"


def read_treebank(path: str | os.PathLike[str]) -> list[Phrase]:
    """The trees of a file: UTF-8, UTF-16 or UTF-32."""
    if not isinstance(path, str | os.PathLike):
        raise error("bad-argument", f"a treebank is a file's path, not a {type(path).__name__}")
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            data = file.read()
    except (OSError, ValueError) as cause:
        hint = "for the text itself, use parse_treebank" if name.lstrip()[:1] == "(" else None
        reason = getattr(cause, "strerror", None) or cause
        raise error("bad-file", f"cannot read {name}: {reason}", hint=hint) from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        raise undecodable(name, cause) from None
    return parse_treebank(text, name)


Place = tuple[int, int, int]
"""A line, an offset in it and a length."""


def _span(source: Source, place: Place) -> Span:
    line, offset, length = place
    return Span(source.name, line, offset + 1, line, offset + length + 1, source)


@dataclass(slots=True)
class _Open:
    place: Place
    children: list[Phrase]
    label: str = ""
    word: str | None = None


def parse_treebank(text: str, name: str = "<treebank>") -> list[Phrase]:
    """The trees in `text`. They may share a line or span several. `name` is for error reports."""
    if not isinstance(text, str):
        raise error("bad-argument", f"a treebank's text is a str, not a {type(text).__name__}")
    # Ctrl-Z is how DOS tools end a file.
    source = Source.of_text(name, text.removesuffix("\x1a"))
    trees: list[Phrase] = []
    stack: list[_Open] = []
    restart: Place | None = None

    def refuse(message: str, place: Place, hint: str = _FORM) -> Error:
        return error("syntax", message, _span(source, place), hint=hint)

    for number, line in enumerate(source.lines, 1):
        for match in _TOKEN.finditer(line):
            token = match.group()
            place = (number, match.start(), len(token))
            node = stack[-1] if stack else None
            if token == "(":
                if node is None:
                    restart = None
                elif node.word is not None:
                    message = f"the leaf `{node.word}` is not closed before this node"
                    raise refuse(message, place, "a bracket in a word is written -LRB- or -RRB-")
                elif not match.start():
                    restart = restart or place
                stack.append(_Open(place, []))
            elif node is None:
                what = (
                    "this `)` closes nothing" if token == ")" else "this text is outside any tree"
                )
                raise refuse(what, place)
            elif token == ")":
                if node.word is None and not node.children:
                    raise refuse("this node has no word and no children", node.place)
                stack.pop()
                done = Phrase(node.label, node.word, tuple(node.children))
                (stack[-1].children if stack else trees).append(done)
            elif node.children:
                raise refuse(f"the word `{token}` follows a child, with no node of its own", place)
            elif node.word is not None:
                raise refuse(f"this leaf has a second word, after `{node.word}`", place)
            elif node.label:
                node.word = token
            else:
                node.label = token
    if stack:
        also = [Label(_span(source, restart), "another tree may start here")] if restart else []
        raise error("syntax", "this `(` is never closed", _span(source, stack[0].place), also=also)
    return trees
