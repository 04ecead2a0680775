"""Sparse gradients, as ``Embedding(sparse=True)`` makes them. A graph holds one as two tensors.

``rows`` has places in the table, which may repeat, and ``values`` the gradient for each of them.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.nn.functional import embedding

from sot_core.sir import leaves


def look_up(ids: Any, table: Any, padding_idx: int | None) -> Any:
    """The rows as a leaf, whose gradient the graph gives to the table itself."""
    found = embedding(ids, table.detach(), padding_idx)
    found.stop_gradient = False
    return found


def backward(
    roots: Sequence[Any], targets: Sequence[Any], seeds: Sequence[Any], retain_graph: bool
) -> list[Any]:
    """Like ``leaves.backward``. Rows that compiled code has looked up may be no leaves."""
    found: dict[int, Any] = {}
    for place, target in enumerate(targets):
        if not target.is_leaf:
            target.register_hook(functools.partial(_keep, found, place))
    places = [place for place, target in enumerate(targets) if target.is_leaf]
    own = [targets[place] for place in places]
    found.update(zip(places, leaves.backward(roots, own, seeds, retain_graph)))
    return [found.get(place) for place in range(len(targets))]


def _keep(found: dict[int, Any], place: int, gradient: Any) -> None:
    found[place] = gradient.detach().clone()
    found[place].stop_gradient = False


def accumulate(table: Any, rows: Any, values: Any) -> None:
    """Adds to the table's ``grad``. Only a backward pass can make a sparse tensor of this kind."""
    with paddle.enable_grad():
        paddle.autograd.backward([embedding(rows, table, sparse=True)], [values.detach()])


def update(kernel: str, place: int, rows: Any, values: Any, *others: Any) -> None:
    """Calls an optimizer's kernel, with the gradient at that place among its other arguments."""
    table = others[0].detach()
    table.stop_gradient = False
    accumulate(table, rows, values)
    getattr(paddle._C_ops, kernel)(*others[:place], table._grad_ivar(), *others[place:])


def rows_of(gradient: Any) -> Any:
    rows = gradient.rows()
    packed = struct.pack(f"{len(rows)}q", *rows)  # NumPy takes twice as long over a list.
    return paddle.Tensor(np.frombuffer(packed, "int64"), place=paddle.CPUPlace())


def values_of(gradient: Any) -> Any:
    return gradient._get_tensor_from_selected_rows()
