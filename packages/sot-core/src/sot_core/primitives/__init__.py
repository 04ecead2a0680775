"""Statements as a few pure primitives, and their gradients."""

from sot_core.primitives.gradients import gradients
from sot_core.primitives.lowering import Draw, Lowered, lower
from sot_core.primitives.node import Unlowerable
from sot_core.primitives.rules.activations import keep_mask

__all__ = ["Draw", "Lowered", "Unlowerable", "gradients", "keep_mask", "lower"]
