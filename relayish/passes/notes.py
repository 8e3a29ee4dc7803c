"""What the passes did, and why they did not, by source line."""

from __future__ import annotations

from relayish.diagnostics import Span


class Notes:
    def __init__(self) -> None:
        self._notes: dict[tuple[Span, str], None] = {}
        self.reorders = False
        """Whether a failure may not be the one that comes first as written, or lacks its item."""

    def add(self, span: Span, text: str) -> None:
        place = (span.file, span.line, span.column, span.end_line, span.end_column)
        self._notes[Span(*place, span.source), text] = None

    def __str__(self) -> str:
        lines: list[str] = []
        place = None
        for span, text in sorted(self._notes, key=lambda n: (n[0].file, n[0].line, n[0].column)):
            written = span.source.line(span.line) if span.source else ""
            if place != (span.file, span.line):
                place = (span.file, span.line)
                lines.append(f"{span.short_file}:{span.line}: {written.strip()[:100]}".rstrip())
            part = written[span.column - 1 : span.end_column - 1]
            quoted = (
                part and span.line == span.end_line and len(part) < min(50, len(written.strip()))
            )
            lines.append(f"    `{part}`: {text}" if quoted else f"    {text}")
        return "\n".join(lines)
