"""Which of Paddle's callables are tensor operators, and what a call of one returns and changes."""

from sot_core.ops.operators import operator_name
from sot_core.ops.shapes.contents import Contents
from sot_core.ops.shapes.statements import infer

__all__ = ["Contents", "infer", "operator_name"]
