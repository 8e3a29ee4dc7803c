"""What every importer shares: building typed IR node by node, and reporting on foreign files."""

from relayish.formats.importing.builder import Builder, RanksDiffer
from relayish.formats.importing.reports import Unsupported, damaged, identify, require
from relayish.formats.importing.values import Traced
from relayish.formats.reading import Notice, notice

__all__ = [
    "Builder", "Notice", "RanksDiffer", "Unsupported", "Traced",
    "damaged", "identify", "notice", "require",
]  # fmt: skip
