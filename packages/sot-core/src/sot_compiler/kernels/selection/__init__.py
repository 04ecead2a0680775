"""Selections by value: a mask's true elements, and the boxes that suppression leaves."""

from __future__ import annotations

from collections.abc import Sequence

from sot_compiler.ir import Node
from sot_compiler.kernels.calls import Code, call, typed
from sot_compiler.kernels.record import Kernel, Result, Site, row_major
from sot_compiler.kernels.routines import Routine


def _results(node: Node) -> Sequence[Result]:
    return [(shape, None, dtype) for shape, dtype in node.attrs["room"]]


def _compact(site: Site) -> Code:
    (mask,), (places, count) = site.inputs, site.results
    fields = {"mask": mask.data, "places": places.data, "count": count.data, "size": mask.shape[0]}
    return call(Routine("selection/compact"), "sot_compaction", fields)


def _suppress(site: Site) -> Code:
    inputs, (places, count), attrs = site.inputs, site.results, site.node.attrs
    fields = {
        **{
            name: each.data
            for name, each in zip(("boxes", "scores", "labels", "categories"), inputs)
        },
        **{"places": places.data, "count": count.data, "size": places.shape[0]},
        **{"most": attrs["most"], "overlap": site.real(attrs["overlap"])},
        "category_count": inputs[3].shape[0] if len(inputs) > 3 else 0,
    }
    return call(typed("selection/suppress", site.node.dtype), "sot_suppression", fields)


def _detect(site: Site) -> Code:
    (boxes, scores), (rows, places, counts) = site.inputs, site.results
    how = site.node.attrs["how"]._asdict()
    reals = "least_score", "overlap", "overlap_decay", "least_decayed", "sigma"
    fields = {
        **{"boxes": boxes.data, "scores": scores.data},
        **{"rows": rows.data, "places": places.data, "counts": counts.data},
        **dict(zip(("images", "classes", "size"), scores.shape)),
        **how,
        **{name: site.real(how[name]) for name in reals},
        "method": f"SOT_{how['method'].upper()}",
    }
    return call(typed("selection/detect", site.node.dtype), "sot_detection", fields)


KERNELS = (
    Kernel("compact", "compact", _compact, (row_major,), results=_results),
    Kernel("suppress", "suppress", _suppress, (row_major,) * 4, results=_results),
    Kernel("detect", "detect", _detect, (row_major, row_major), results=_results),
)
