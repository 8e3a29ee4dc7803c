"""PyTorch import. docs/pytorch.md describes it.

`forward` runs on the example, and each call that it makes to torch is also written as IR. Sizes
reach it as symbolic numbers, so they stay open unless Python itself looks at one. Whatever Python
does look at becomes a check in the model, or a refusal.
"""

from __future__ import annotations

from typing import Any

from relayish.ir.module import Module


def from_torch(module: Any, example_args: Any) -> Module:
    """A `torch.nn.Module` in evaluation mode, with a copy of its weights.

    `example_args` is a tuple of arguments for `forward`, or a dict of them by name. They give
    ranks and dtypes; sizes stay open, unless the weights or Python code fix them. The model is
    compared with the module on the example, and refused if they differ.
    """
    from relayish.formats.importing import require

    require("torch", "torch", "importing a PyTorch module")
    from relayish.formats.from_torch.convert import convert

    return convert(module, example_args)
