"""Copies from one layout to another."""

from __future__ import annotations

from sot_compiler.kernels.calls import (
    Axis,
    Code,
    Operand,
    call,
    merged,
    offsets_in_loops,
    typed,
)

_COPY_RANK = 6  # SOT_COPY_RANK
_TYPES = {1: "uint8_t", 2: "uint16_t", 4: "uint32_t", 8: "uint64_t"}
_KERNEL_DTYPES = {4: "float32", 8: "float64"}


def copy(itemsize: int, out: Operand, x: Operand) -> Code:
    """``out[...] = x``, for operands of one shape and any strides."""
    axes = merged(sorted(zip(out.shape, out.strides, x.strides), key=_place_in_out))
    out_data, x_data = (f"({_TYPES[itemsize]} *)({operand.pointer})" for operand in (out, x))
    if itemsize not in _KERNEL_DTYPES:
        loops, (to, source) = offsets_in_loops(axes, 2)
        return Code(f"{loops}*({out_data}{to}) = *({x_data}{source});", frozenset())
    # The kernel transposes the last two axes: the one contiguous in x, and the one in out.
    axes[:-1] = sorted(axes[:-1], key=lambda axis: axis[2] == 1)
    axes = [(1, 0, 0)] * (2 - len(axes)) + axes
    loops, (to, source) = offsets_in_loops(axes[:-_COPY_RANK], 2)
    axes = axes[-_COPY_RANK:]
    fields = {"out": out_data + to, "in": x_data + source, "rank": len(axes), "axes": axes}
    inner = call(typed("copy/copy", _KERNEL_DTYPES[itemsize]), "sot_copy", fields)
    return Code(loops + inner.code, inner.routines)


def _place_in_out(axis: Axis) -> tuple[bool, int]:
    """A symbolic stride is a product of sizes, and so most likely a large one."""
    stride = axis[1]
    return (True, -stride) if isinstance(stride, int) else (False, 0)
