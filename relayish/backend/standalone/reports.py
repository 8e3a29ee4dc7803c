"""The failures of a built model, as a table in its constants and the code that prints one."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Sequence

from relayish.backend.kernels.code import Code
from relayish.backend.kernels.kernel import routine
from relayish.backend.kernels.vectors import Value
from relayish.diagnostics import Span, calls
from relayish.ir import dtypes as dt
from relayish.runtime import abi
from relayish.runtime.artefact import Site

NUMBERS = {
    "bad-argument": 1, "rank-mismatch": 2, "shape-mismatch": 3, "uneven-split": 4, "empty": 5,
    "index-out-of-range": 6, "arithmetic": 7, "raised": 8, "limit": 9,
}  # fmt: skip
"""What `NAME_run` returns for each code. These never change."""
_ENTRY = struct.Struct("<3i")  # the number, and the offsets of the message and of the place
_LONGEST_LINE, _DIGITS = 160, 20
_MARKS = "\1\2"  # where the two numbers go


def _plain(text: str) -> str:
    return re.sub(r"[\0-\10\13-\37]", "?", text)


def _place(site: Site) -> str:
    """Without folders, so that a build does not depend on where it is made."""
    span = site.span
    if not span.line or span.in_library:
        return ""
    text = span.source.line(span.line).strip() if span.source else ""
    text = text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 3] + "..."
    lines = [f"\n  --> {os.path.basename(span.file)}:{span.line}:{span.column}"]
    lines += [f"{span.line:>5} | {text}"] * bool(text)
    lines += (f"  = {note}" for note in calls.chain(span, site.function, folders=False))
    return _plain("\n".join(lines))


class Reports:
    """It starts with the model's own sites, which keep their numbers."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = {site: number for number, site in enumerate(sites)}

    def site(self, code: str, message: str, span: Span) -> int:
        return self._sites.setdefault(Site(code, message, span, ""), len(self._sites))

    def table(self) -> tuple[bytes, int]:
        """Also gives the room that any one report needs."""
        entries, texts, longest = bytearray(), bytearray(), 1
        offsets: dict[str, int] = {}
        for site in self._sites:
            message = _plain(site.message).format(*_MARKS)
            parts = f"error[{site.code}]: {message}", _place(site)
            encoded = [text.encode(errors="replace") for text in parts]
            for text, data in zip(parts, encoded, strict=True):
                if text not in offsets:
                    offsets[text] = _ENTRY.size * len(self._sites) + len(texts)
                    texts += data + b"\0"
            entries += _ENTRY.pack(NUMBERS[site.code], *map(offsets.get, parts))
            numbers = sum(map(message.count, _MARKS))
            longest = max(longest, sum(map(len, encoded)) + _DIGITS * numbers + 1)
        return bytes(entries + texts), longest


@routine()
def decimal(k: Code, out: Value, number: Value) -> None:
    """Gives the place after its last digit."""
    k.store(out, 0, k.number(ord("-"), dt.INT8))
    end, rest = k.variable(out + (number < 0).to_word()), k.variable(number)
    first = end.get()
    with k.forever():
        end.set(end.get() + 1)
        rest.set(rest.get() / 10)
        k.leave_if(rest.get() == 0)
    rest.set(number)
    with k.loop(end.get() - first) as back:
        digit = abs(rest.get().truncated_remainder(10)) + ord("0")
        k.store(end.get() - 1 - back, 0, digit.astype(dt.INT8))
        rest.set(rest.get() / 10)
    k.give(end.get())


@routine(decimal)
def report(k: Code, ws: Value, table: Value, out: Value) -> None:
    """Writes the workspace's failure as a C string, and gives its number."""
    entry, end = table + k.load(ws, abi.FAULT) * _ENTRY.size, k.variable(out)
    with k.loop(3, 1) as part:
        at = k.variable(table + k.load(entry, part, dt.INT32).to_word())
        with k.forever():
            k.leave_if((byte := k.load(at.get(), 0, dt.UINT8).to_word()) == 0)
            with k.either(byte <= len(_MARKS)) as (number, letter):
                with number:
                    end.set(k.call(decimal, end.get(), k.load(ws, abi.FAULT + byte)))
                with letter:
                    k.store(end.get(), 0, byte.astype(dt.INT8))
                    end.set(end.get() + 1)
            at.set(at.get() + 1)
    k.store(end.get(), 0, k.number(0, dt.INT8))
    k.give(k.load(entry, 0, dt.INT32).to_word())
