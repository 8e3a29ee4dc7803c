"""Spans, labels, reports and their rendering."""

from relayish.diagnostics.report import Diagnostic, Error, Label, Origin, error, suggest
from relayish.diagnostics.spans import NOWHERE, Source, Span, caller_span

__all__ = [
    "NOWHERE", "Diagnostic", "Error", "Label", "Origin", "Source", "Span",
    "caller_span", "error", "suggest",
]  # fmt: skip
