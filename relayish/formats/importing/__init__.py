"""What every importer shares: building typed IR node by node, and reporting on foreign files."""

from relayish.formats.importing.builder import Builder, RanksDiffer
from relayish.formats.importing.reports import (
    Notice,
    Unsupported,
    damaged,
    identify,
    notice,
    require,
)
from relayish.formats.importing.values import Value

__all__ = [
    "Builder", "Notice", "RanksDiffer", "Unsupported", "Value",
    "damaged", "identify", "notice", "require",
]  # fmt: skip
