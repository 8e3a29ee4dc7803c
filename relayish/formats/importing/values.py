"""A value of the model that is being imported."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from relayish.diagnostics import error
from relayish.ir import dtypes as dt
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ir.quantized import widened

if TYPE_CHECKING:
    from relayish.formats.importing.folding import Folder


class Traced(graph.Known):
    """An emitted node whose type is known, and whose contents may be."""

    __slots__ = ("_folder",)

    def __init__(self, atom: ir.Atom, folder: Folder) -> None:
        super().__init__(atom)
        self._folder = folder

    @property
    def type(self) -> ty.Type:
        return self._folder.typer.type(self.atom)

    @property
    def tensor(self) -> ty.TensorType:
        found = self.type
        if not isinstance(found, ty.TensorType):
            raise error("type-mismatch", f"a tensor is needed here, not {found}", graph.here())
        return found

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def element(self) -> dt.Element:
        return self.tensor.element

    @property
    def constant(self) -> np.ndarray | None:
        found = widened(self._folder.constant(self.atom))
        return None if found is None or isinstance(found, tuple) else np.asarray(found)
