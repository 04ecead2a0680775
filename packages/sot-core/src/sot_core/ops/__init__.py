"""What is known of Paddle's operators: facts, shapes, quirks, and rules that lower them to IR."""

from sot_compiler.ir import Unlowerable
from sot_core.ops.lowering import Draw, Lowered, lower
from sot_core.ops.rules.activations import keep_mask

__all__ = ["Draw", "Lowered", "Unlowerable", "keep_mask", "lower"]
