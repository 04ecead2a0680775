"""Writes the heavy primitives as calls of the hand-written kernels in ``kernels/``."""

from sot_compiler.kernels.library.calls import Call, Epilogue, Operand
from sot_compiler.kernels.library.copies import copy
from sot_compiler.kernels.library.products import attention, attention_grad, matmul
from sot_compiler.kernels.library.windows import (
    Window,
    conv,
    conv_input_grad,
    conv_weight_grad,
    pool,
    pool_grad,
)

__all__ = [
    "Call",
    "Epilogue",
    "Operand",
    "Window",
    "attention",
    "attention_grad",
    "conv",
    "conv_input_grad",
    "conv_weight_grad",
    "copy",
    "matmul",
    "pool",
    "pool_grad",
]
