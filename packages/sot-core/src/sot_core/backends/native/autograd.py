"""Joins a compiled run to eager autograd, as one node."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base import core

from sot_core.backends.native import _call, tensors

_PYLAYER_METHODS = {
    2: "_ZN3egr15GradNodePyLayerclERN6paddle12small_vectorISt6vectorINS1_6TensorESaIS4_EELj15EEEbb",
    3: "_ZN3egr15GradNodePyLayer19ClearTensorWrappersEv",
    4: "_ZNK3egr15GradNodePyLayer4CopyEv",
}
_INPUT_SLOTS = "_ZNK3egr12GradNodeBase10OutputMetaEv"
_PLAIN_CLEAR = "_ZN14AssignGradNode19ClearTensorWrappersEv"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_LONGEST_NODE = 4096


class Tape:
    """What one forward pass leaves for its backward pass."""

    __slots__ = ("context", "outputs")
    context: Any
    outputs: Any

    def gradients(self, seeds: Sequence[Any], *, create_graph: bool) -> Sequence[Any]:
        raise NotImplementedError


class Compiled(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tape: Tape, inputs: list[Any]) -> Any:
        context.tape, tape.context = tape, context
        return tape.outputs

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        return (context.tape.gradients(seeds, create_graph=core._has_grad()),)


def join(tape: Tape, inputs: list[Any], outputs: tuple[Any, ...]) -> None:
    """Makes the tape the history of the outputs, which are fresh tensors."""
    tape.outputs = outputs
    Compiled.apply(tape, inputs)
    _call.make_reusable(tape.context)
    # Either would close a cycle that passes through C++, where the collector cannot see it.
    tape.context = tape.outputs = None


@functools.cache
def is_connected() -> bool:
    """Whether Paddle's nodes are as extension/nodes.c expects them."""
    if not tensors.RETURNS_BY_POINTER:
        return False
    leaf, tape = tensors.from_array([0.0]), Tape()
    leaf.stop_gradient = False
    tape.outputs = (tensors.from_array([0.0]),)
    with paddle.enable_grad():
        Compiled.apply(tape, [tensors.from_array([0.0]), leaf])
    context, node = tape.context, tape.outputs[0].grad_fn.node_ptr()
    context.tape = None
    table, clear, slots = _word(node), *map(tensors.exported, (_PLAIN_CLEAR, _INPUT_SLOTS))
    node_offset = _find(node, id(context), core.eager.PyLayer.__basicsize__)
    context_offset = _find(id(context), node, _LONGEST_NODE)
    methods = _PYLAYER_METHODS.items()
    if any(_word(table + _WORD * place) != tensors.exported(name) for place, name in methods):
        return False
    if not (clear and slots and node_offset and context_offset):
        return False
    first_input = _word(_word(ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(slots)(node)))
    if ctypes.c_uint8.from_address(first_input).value != 1:  # Its gradient is stopped.
        return False
    _call.bind_nodes(table, clear, slots, node_offset, context_offset)
    return True


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _find(pointer: int, address: int, size: int) -> int:
    """The offset of the first pointer-sized field with that value, or 0."""
    return next((at for at in range(_WORD, size, _WORD) if _word(address + at) == pointer), 0)
