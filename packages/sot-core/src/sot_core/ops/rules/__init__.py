"""What each of Paddle's operators computes, in primitives.

A rule has the operator's parameters, with nodes for tensors. It raises ``Unlowerable`` for what it
does not cover, and need not reject what Paddle rejects at every size: inference asks Paddle too.
"""

from sot_core.ops.rules import (  # noqa: F401
    activations,
    alignment,
    arithmetic,
    composites,
    creation,
    drawing,
    indexing,
    kernels,
    losses,
    messages,
    norms,
    products,
    rearranging,
    recurrent,
    reductions,
    resizing,
    sampling,
    selections,
    shapes_only,
    sorting,
    sparse,
    suppression,
    volumes,
    windows,
)
from sot_core.ops.rules.arguments import DataDependent, NeedsContents
from sot_core.ops.rules.table import Written, rule_for

__all__ = ["DataDependent", "NeedsContents", "Written", "rule_for"]
