"""What `forward` is told while it is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from relayish.formats.from_torch.flow import hooks
from relayish.formats.from_torch.scalars import Scalar


@contextlib.contextmanager
def exporting(is_told: bool) -> Iterator[None]:
    """As under `torch.export`, where code skips its shortcuts that look at elements."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Any:
        """torch's own takes only a real bool for `is_causal`, and sizes often decide it."""
        if not isinstance(flag := kwargs.get("is_causal"), Scalar):
            return attend(*args, **kwargs)
        sides = (lambda v=v: attend(*args, **kwargs | {"is_causal": v}) for v in (True, False))
        return hooks.choose(hooks.goes_on(flag), *sides)

    flags: dict[str, Any] = dict.fromkeys(("_is_compiling_flag", "_is_exporting_flag"), is_told)
    with (
        mock.patch.multiple(torch.compiler, **flags),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attention),
    ):
        yield
