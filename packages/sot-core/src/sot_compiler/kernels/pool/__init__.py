"""Poolings. An average is a sum, which the operator's rule divides."""

from __future__ import annotations

from sot_compiler.kernels.calls import Code
from sot_compiler.kernels.conv import size_of, window_of
from sot_compiler.kernels.pool.calls import pool, pool_grad
from sot_compiler.kernels.record import Kernel, Site, channels_last
from sot_compiler.schedule.indexing import CHANNELS_LAST


def _write(site: Site) -> Code:
    node, (first, *image) = site.node, site.inputs
    head = node.dtype, node.attrs["kind"], site.results[0], first
    if node.op == "pool":
        return pool(*head, size_of(node), window_of(node))
    return pool_grad(*head, image[0] if image else None, size_of(node), window_of(node))


KERNELS = (
    Kernel("pool", "pool", _write, (channels_last,), CHANNELS_LAST),
    Kernel("pool_grad", "pool_grad", _write, (channels_last, channels_last), CHANNELS_LAST),
)
