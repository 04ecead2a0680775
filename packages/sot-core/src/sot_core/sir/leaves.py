"""What Paddle keeps for a leaf of the gradient: its ``grad``, its hooks, and whether it is cleared.

After ``clear_gradient()``, the next backward pass replaces ``grad`` instead of adding to it. Python
can ask neither for that mark nor for the hooks, so they are read from the leaf's autograd node.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot_core.sir.names import private_names

PLAIN, CLEARED, HOOKED, DERIVED = "a leaf", "a cleared leaf", "a leaf with hooks", "no leaf"

_WORD = ctypes.sizeof(ctypes.c_void_p)
_LONGEST_NODE = 4096
_PROBING_HOOKS = (11, 17, 23)
_bytes = (ctypes.c_uint8 * sys.maxsize).from_address(0)
_words = (ctypes.c_size_t * (sys.maxsize // _WORD)).from_address(0)


class _Layout(NamedTuple):
    hooks: int
    """The word that counts them."""
    is_cleared: int
    """A byte."""
    reduce_hooks: int
    """The first word of a vector. ``DataParallel`` hears through these that a gradient is ready."""


def is_readable() -> bool:
    """Whether this build of Paddle lays its nodes out as expected. The rest depends on it."""
    return _layout() is not None


def state_of(tensor: Any) -> str:
    if not tensor.is_leaf:
        return DERIVED
    if (node := tensor.grad_fn) is None:
        return PLAIN
    hooks, is_cleared, reduce_hooks = _layout()  # type: ignore[misc]
    address = node.node_ptr()
    word = address // _WORD
    if _words[word + hooks] or _words[word + reduce_hooks] != _words[word + reduce_hooks + 1]:
        return HOOKED
    return CLEARED if _bytes[address + is_cleared] else PLAIN


def mark(leaf: Any, is_cleared: bool) -> None:
    if leaf.grad_fn is None:
        # Compiled code makes leaves without a node, and `clear_gradient` would crash on one.
        was_stopped, leaf.stop_gradient = leaf.stop_gradient, False
        leaf.stop_gradient = was_stopped
    _bytes[leaf.grad_fn.node_ptr() + _layout().is_cleared] = is_cleared  # type: ignore[union-attr]


def store(leaf: Any, gradient: Any, is_cleared: bool) -> None:
    """Makes the tensor, or ``None``, the leaf's ``grad``. Nothing is copied."""
    if gradient is not None:
        leaf._copy_gradient_from(gradient)
        if leaf._grad_ivar().stop_gradient > gradient.stop_gradient:
            # Only a backward pass gives `grad` a flag of its own, so the first one has to be real.
            mark(leaf, True)
            paddle.autograd.backward([leaf], [gradient])
            leaf._copy_gradient_from(gradient)
        leaf._grad_ivar().stop_gradient = gradient.stop_gradient
    elif leaf._grad_ivar() is not None:
        # Releasing would empty the tensor for all who hold it, so another one takes its place.
        leaf._copy_gradient_from(paddle._C_ops.empty([1], leaf.dtype, leaf.place))
        leaf.clear_gradient(False)
    mark(leaf, is_cleared)


def backward(
    roots: Sequence[Any], leaves: Sequence[Any], seeds: Sequence[Any], retain_graph: bool
) -> list[Any]:
    """The leaves' gradients by Paddle's backward pass, which leaves their ``grad`` as it was.

    ``paddle.grad`` would do so too, but it never frees what the forward pass has saved.
    """
    before = [(leaf, leaf._grad_ivar(), state_of(leaf) is CLEARED) for leaf in leaves]
    try:
        for leaf in leaves:
            store(leaf, None, False)
        paddle.autograd.backward(list(roots), list(seeds), retain_graph)
        return [_as_result(leaf._grad_ivar()) for leaf in leaves]
    finally:
        for leaf, gradient, is_cleared in before:
            store(leaf, gradient, is_cleared)


def _as_result(gradient: Any) -> Any:
    if gradient is None or not gradient.is_dense():
        return gradient
    # Dense, since compiled code writes only to such a tensor.
    with private_names:
        result = gradient.detach().contiguous()
    result.stop_gradient = False
    return result


def _new_leaf() -> Any:
    leaf = paddle.Tensor(np.zeros(1, "float32"), place=paddle.CPUPlace())
    leaf.stop_gradient = False
    leaf._copy_gradient_from(leaf.detach())
    return leaf


@functools.cache
def _layout() -> _Layout | None:
    """Found by looking for the fields that change, never further into a node than the last one."""
    try:
        with paddle.enable_grad():
            return _find_layout({count: _new_leaf() for count in _PROBING_HOOKS})
    except (AttributeError, StopIteration):
        return None


def _find_layout(leaves: dict[int, Any]) -> _Layout:
    nodes = {count: leaf.grad_fn.node_ptr() for count, leaf in leaves.items()}
    for count, leaf in leaves.items():
        # One more is removed, since a node also counts the hooks that it has ever had.
        leaf._remove_grad_hook(leaf._register_grad_hook(id))
        for _ in range(count):
            leaf._register_grad_hook(id)
            leaf._register_backward_hook(int)

    def counts_hooks(word: int) -> bool:
        return all(_words[node // _WORD + word] == count for count, node in nodes.items())

    def is_mark(byte: int) -> bool:
        leaf, address = leaves[_PROBING_HOOKS[0]], nodes[_PROBING_HOOKS[0]] + byte
        leaf.clear_gradient()
        when_cleared = _bytes[address]
        leaf._unset_fake_empty()
        return (when_cleared, _bytes[address]) == (1, 0)

    def is_vector(word: int) -> bool:
        begins = {count: node // _WORD + word for count, node in nodes.items()}
        return all(_words[at + 1] - _words[at] == 2 * _WORD * n for n, at in begins.items())

    hooks = next(filter(counts_hooks, range(_LONGEST_NODE // _WORD)))
    is_cleared = next(filter(is_mark, range(hooks * _WORD, _LONGEST_NODE)))
    reduce_hooks = next(filter(is_vector, range(hooks, _LONGEST_NODE // _WORD)))
    return _Layout(hooks, is_cleared, reduce_hooks)
