"""Which of Paddle's callables are tensor operators, and what a call of one returns and changes."""

from sot_core.inference.statements import infer
from sot_core.primitives.operators import operator_name

__all__ = ["infer", "operator_name"]
