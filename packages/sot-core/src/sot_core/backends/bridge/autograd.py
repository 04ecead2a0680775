"""Joins a compiled run to eager autograd, as one node."""

from __future__ import annotations

import ctypes
import functools
import mmap
from array import array
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base import core

from sot_core.backends.bridge import _call, tensors
from sot_core.backends.bridge.tensors import WORD, exported, fields, word
from sot_core.signals import is_from_signal
from sot_core.sir.names import private_names

_GRADIENTS = "6paddle12small_vectorISt6vectorINS1_6TensorESaIS4_EELj15EEE"
_TABLE = "_ZTVN3egr15GradNodePyLayerE"
_TABLE_WORDS = 8
_METHODS = (
    f"_ZN3egr15GradNodePyLayerclERN{_GRADIENTS}bb",
    "_ZN3egr15GradNodePyLayer19ClearTensorWrappersEv",
    "_ZNK3egr15GradNodePyLayer4CopyEv",
)
"""What the node's virtual table has after its two words of prefix and two destructors."""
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
_LONGEST_NODE = 4096
_PROBING_HOOKS = (11, 17, 23)
"""One node for each, since in a single one, what was in that memory before can pass for a field."""

is_mended = False
"""Whether nodes get the virtual table of extension/nodes.c."""


class StaleTensor(Exception):
    """A tape raises it if a tensor that it reads has changed since the forward pass."""


class Tape:
    """What one forward pass leaves for its backward pass."""

    __slots__ = ("context", "outputs")
    context: Any
    outputs: Any
    takes_missing_seeds = False
    """Whether an output that got no gradient has ``None`` for its seed, instead of zeros."""

    def gradients(self, seeds: Sequence[Any], *, create_graph: bool) -> Sequence[Any]:
        raise NotImplementedError


def _backward(context: Any, *seeds: Any) -> Any:
    try:
        with private_names:
            found = context.tape.gradients(seeds, create_graph=core._has_grad())
    except StaleTensor:
        if not is_mended:
            raise RuntimeError("A tensor has been modified by an inplace operation.") from None
        _call.report_stale_tensor()
        return ([None] * context.count,)
    return (found,) if is_mended else ([None, *found],)


class _CompiledLayer(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, tape: Tape, inputs: list[Any]) -> Any:
        context.tape, context.count, tape.context = tape, len(inputs), context
        if tape.takes_missing_seeds:
            context.set_materialize_grads(False)
        return tape.outputs


# Paddle's own method is Python, in which a signal's handler could raise. This binds it in C.
_bound = functools.partial(functools.partial, _call.call_uninterrupted, is_from_signal, _backward)
_CompiledLayer._backward_function.backward = property(_bound)


def join(tape: Tape, inputs: list[Any], outputs: tuple[Any, ...]) -> Sequence[Any]:
    """The outputs, which must be fresh tensors, with the tape as their history."""
    tape.outputs = outputs
    if is_mended:
        _CompiledLayer.apply(tape, inputs)
        _call.make_reusable(tape.context)
    else:
        _CompiledLayer.apply(tape, [_Witness.apply(*inputs), *inputs])
        outputs = _behind_a_gate(outputs)
    # Either would close a cycle that passes through C++, where the collector cannot see it.
    tape.context = tape.outputs = None
    return outputs


def wanted(count: int) -> Sequence[int]:
    """For each input of the node that is running, whether its gradient will be used."""
    return _call.wanted_gradients(count) if is_mended else [True] * count


class _Witness(paddle.autograd.PyLayer):
    """Paddle refuses a list of gradients unless the first is wanted. This one is if any is."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Any:
        context.count = len(inputs)
        context.set_materialize_grads(False)  # Paddle 3.0 would crash in making the zero.
        return tensors.from_array([0.0])

    @staticmethod
    def backward(context: Any, seed: Any) -> Any:
        return (None,) * context.count


def _behind_a_gate(outputs: Sequence[Any]) -> tuple[Any, ...]:
    """Paddle's own node drops what hooks return, and crashes in a second backward pass."""
    passed: set[int] = set()

    def let_through(place: int, gradient: Any) -> None:
        if place in passed:
            raise RuntimeError(
                "On this build of Paddle, compiled code cannot be differentiated twice. "
                'Translate it with backend="replay".'
            )
        passed.add(place)

    gates = [output.clone() for output in outputs]
    for place, gate in enumerate(gates):
        gate.register_hook(functools.partial(let_through, place))
    return tuple(gate.clone() for gate in gates)


class _Sample:
    """A node with some hooks, whose first input needs no gradient."""

    def __init__(self, hooks: int) -> None:
        leaf, tape = tensors.from_array([0.0]), Tape()
        leaf.stop_gradient = False
        self._outputs = tape.outputs = (tensors.from_array([0.0]),)
        with paddle.enable_grad():
            _CompiledLayer.apply(tape, [tensors.from_array([0.0]), leaf])
        self._context, tape.context.tape = tape.context, None
        for _ in range(hooks):
            self._outputs[0].register_hook(lambda grad: grad)
        self.hooks, self.context = hooks, id(self._context)
        self.node: int = self._outputs[0].grad_fn.node_ptr()


def find_layout() -> list[int]:
    """The offsets that extension/nodes.c needs. It reads Paddle's memory, and so may crash."""
    samples = [_Sample(hooks) for hooks in _PROBING_HOOKS]
    node, table = samples[0].node, exported(_TABLE)
    is_expected = word(node) == table + 2 * WORD and _size_of(table) == _TABLE_WORDS * WORD
    if not (tensors.RETURNS_BY_POINTER and is_expected):
        raise LookupError("the nodes have another virtual table")
    if [word(table + WORD * place) for place in range(4, 7)] != [*map(exported, _METHODS)]:
        raise LookupError("the nodes have other methods")
    nodes = fields({each.context: each.node for each in samples}, core.eager.PyLayer.__basicsize__)
    contexts = fields({each.node: each.context for each in samples}, _LONGEST_NODE)
    node_offset, context_offset = next(nodes), next(contexts)
    counts = fields({each.node: each.hooks for each in samples}, context_offset)
    (hook_count,) = (at for at in counts if _is_map(node + at))
    return [node_offset, context_offset, hook_count]


def bind(layout: Sequence[int]) -> None:
    global is_mended
    helpers = [*map(exported, _HELPERS)]
    if not all(helpers):
        raise LookupError("a function of nodes is not exported")
    _call.bind_nodes(array("Q", [exported(_TABLE) + 2 * WORD, *helpers, *layout]).tobytes())
    is_mended = True


def _size_of(address: int) -> int:
    """Of the exported symbol there, as its library's table has it."""
    info, entry = (ctypes.c_void_p * 4)(), ctypes.c_void_p()
    wants_entry, size_offset = 1, 16
    ctypes.CDLL(None).dladdr1(ctypes.c_void_p(address), info, ctypes.byref(entry), wants_entry)
    return word(entry.value + size_offset) if entry.value else 0


def _is_map(size_address: int) -> bool:
    """Whether a size follows the three distinct pointers of a std::map, as no other count does."""
    words = {word(size_address - WORD * back) for back in (1, 2, 3)}
    return len(words) == 3 and min(words) >= mmap.PAGESIZE
