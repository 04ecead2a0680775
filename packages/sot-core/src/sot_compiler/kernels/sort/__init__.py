"""Sorting, and the largest or smallest few."""

from __future__ import annotations

from sot_compiler.kernels.calls import Code, call, product
from sot_compiler.kernels.record import Kernel, Site, row_major
from sot_compiler.kernels.routines import Routine


def _write(site: Site) -> Code:
    node, (x,), (places,) = site.node, site.inputs, site.results
    fields = {
        "x": x.data,
        "places": places.data,
        "rows": product(*x.shape[:-1]),
        "length": x.shape[-1],
        "count": places.shape[-1],
        "type": f"SOT_RANKS_{node.inputs[0].dtype.upper()}",
        "method": f"SOT_{node.attrs['method'].upper()}",
        "descending": node.attrs["descending"],
    }
    return call(Routine("sort/sort"), "sot_ranking", fields)


KERNELS = (Kernel("argsort", "argsort", _write, (row_major,)),)
