"""Poolings. An average is a sum, which the operator's rule divides."""

from __future__ import annotations

from sot_compiler.ir.dtypes import arithmetic
from sot_compiler.kernels.calls import Code, call, typed
from sot_compiler.kernels.conv import size_of, stepping_of
from sot_compiler.kernels.pool.calls import pool, pool_grad
from sot_compiler.kernels.record import ALIKE, Kernel, Site, channels_last, row_major
from sot_compiler.views import CHANNELS_LAST


def _write(site: Site) -> Code:
    node, (first, *image) = site.node, site.inputs
    head = arithmetic(node.dtype), node.attrs["kind"], site.results[0], first
    if node.op == "pool":
        return pool(*head, size_of(node.attrs["window"]), stepping_of(node.attrs["window"]))
    return pool_grad(
        *head,
        image[0] if image else None,
        size_of(node.attrs["window"]),
        stepping_of(node.attrs["window"]),
    )


def _write_regions(site: Site) -> Code:
    (x, spans, images), (y,) = site.inputs, site.results
    fields = {
        **{"x": x.data, "spans": spans.data, "images": images.data, "y": y.data},
        **dict(zip(("count", "channels", "rows", "columns"), y.shape)),
        **dict(zip(("height", "width"), x.shape[2:])),
        "samples": site.node.attrs["samples"],
    }
    return call(typed("pool/regions", site.node.dtype), "sot_regions", fields)


KERNELS = (
    Kernel(
        "regions",
        "pool_regions",
        _write_regions,
        (channels_last, row_major, row_major),
        CHANNELS_LAST,
    ),
    Kernel("pool", "pool", _write, (channels_last,), CHANNELS_LAST, storage=lambda node: ALIKE),
    Kernel("pool_grad", "pool_grad", _write, (channels_last, channels_last), CHANNELS_LAST),
)
