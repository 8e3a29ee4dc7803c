"""What each torch function means, in relayish's operators. A rule has torch's own signature."""

from relayish.formats.from_torch.rules import (  # noqa: F401
    creation,
    elementwise,
    indexing,
    layers,
    losses,
    products,
    recurrent,
    reductions,
    shapes,
    signals,
)
from relayish.formats.from_torch.rules.call import RULES, Call, Operand

__all__ = ["RULES", "Call", "Operand"]
