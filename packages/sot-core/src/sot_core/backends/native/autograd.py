"""Joins a compiled run to eager autograd, as one node."""

from __future__ import annotations

import ctypes
import functools
import mmap
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle.base import core

from sot_core.backends.native import _call, tensors

_GRADIENTS = "6paddle12small_vectorISt6vectorINS1_6TensorESaIS4_EELj15EEE"
_METHODS = (
    f"_ZN3egr15GradNodePyLayerclERN{_GRADIENTS}bb",
    "_ZN3egr15GradNodePyLayer19ClearTensorWrappersEv",
    "_ZNK3egr15GradNodePyLayer4CopyEv",
)
"""What the node's virtual table has after the two destructors."""
_HELPERS = (
    "_ZN14AssignGradNode19ClearTensorWrappersEv",
    "_ZNK3egr12GradNodeBase10OutputMetaEv",
    f"_ZN3egr12GradNodeBase18ApplyGradientHooksERKN{_GRADIENTS}",
    "_ZN6paddle12small_vectorISt6vectorINS_6TensorESaIS2_EELj15EED2Ev",
    "__cxa_allocate_exception",
    "_ZN6common7enforce13EnforceNotMetC2ERKNS_12ErrorSummaryEPKci",
    "_ZTIN6common7enforce13EnforceNotMetE",
    "_ZN6common7enforce13EnforceNotMetD2Ev",
    "__cxa_throw",
)
_WORD = ctypes.sizeof(ctypes.c_void_p)
_LONGEST_NODE = 4096
_PROBING_HOOKS = (11, 17, 23)
"""One node for each, since in a single one, what was in that memory before can pass for a field."""


class StaleTensor(Exception):
    """A tape raises it if a tensor that it reads has changed since the forward pass."""


class Tape:
    """What one forward pass leaves for its backward pass."""

    __slots__ = ("context", "outputs")
    context: Any
    outputs: Any

    def gradients(self, seeds: Sequence[Any], *, create_graph: bool) -> Sequence[Any]:
        raise NotImplementedError


class Compiled(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, tape: Tape, inputs: list[Any]) -> Any:
        context.tape, context.count, tape.context = tape, len(inputs), context
        return tape.outputs

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        try:
            return (context.tape.gradients(seeds, create_graph=core._has_grad()),)
        except StaleTensor:
            _call.report_stale_tensor()
            return ([None] * context.count,)


def join(tape: Tape, inputs: list[Any], outputs: tuple[Any, ...]) -> None:
    """Makes the tape the history of the outputs, which are fresh tensors."""
    tape.outputs = outputs
    Compiled.apply(tape, inputs)
    _call.make_reusable(tape.context)
    # Either would close a cycle that passes through C++, where the collector cannot see it.
    tape.context = tape.outputs = None


class _Probe:
    """A node with some hooks, whose first input needs no gradient."""

    def __init__(self, hooks: int) -> None:
        leaf, tape = tensors.from_array([0.0]), Tape()
        leaf.stop_gradient = False
        self._outputs = tape.outputs = (tensors.from_array([0.0]),)
        with paddle.enable_grad():
            Compiled.apply(tape, [tensors.from_array([0.0]), leaf])
        self._context, tape.context.tape = tape.context, None
        for _ in range(hooks):
            self._outputs[0].register_hook(lambda grad: grad)
        self.hooks, self.context = hooks, id(self._context)
        self.node: int = self._outputs[0].grad_fn.node_ptr()


@functools.cache
def is_connected() -> bool:
    """Whether Paddle's nodes are as extension/nodes.c expects them."""
    if not tensors.RETURNS_BY_POINTER:
        return False
    probes = [_Probe(hooks) for hooks in _PROBING_HOOKS]
    node = probes[0].node
    table, helpers = _word(node), [*map(tensors.exported, _HELPERS)]
    methods = [_word(table + _WORD * place) for place in range(2, 5)]
    if methods != [*map(tensors.exported, _METHODS)] or not all(helpers):
        return False
    first_input = _word(_word(ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(helpers[1])(node)))
    is_stopped = ctypes.c_uint8.from_address(first_input).value == 1
    nodes = _fields({each.context: each.node for each in probes}, core.eager.PyLayer.__basicsize__)
    contexts = _fields({each.node: each.context for each in probes}, _LONGEST_NODE)
    node_offset, context_offset = next(nodes, 0), next(contexts, 0)
    counts = _fields({each.node: each.hooks for each in probes}, context_offset)
    hook_counts = [at for at in counts if _is_map(node + at)]
    if not (is_stopped and node_offset and len(hook_counts) == 1):
        return False
    _call.bind_nodes(
        array("Q", [table, *helpers, node_offset, context_offset, *hook_counts]).tobytes()
    )
    return True


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _fields(contents: Mapping[int, int], size: int) -> Iterator[int]:
    """The offsets at which each object, given by its address, holds its word."""
    for at in range(_WORD, size, _WORD):
        if all(_word(address + at) == word for address, word in contents.items()):
            yield at


def _is_map(size_address: int) -> bool:
    """Whether a size follows the three distinct pointers of a std::map, as no other count does."""
    words = {_word(size_address - _WORD * back) for back in (1, 2, 3)}
    return len(words) == 3 and min(words) >= mmap.PAGESIZE
