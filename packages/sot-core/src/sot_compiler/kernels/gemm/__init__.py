"""Products of matrices, and the packing of frozen ones."""

from __future__ import annotations

from sot_compiler import ir
from sot_compiler.ir import Node
from sot_compiler.kernels.calls import Code, product
from sot_compiler.kernels.gemm import packed, weights
from sot_compiler.kernels.gemm.calls import matmul
from sot_compiler.kernels.record import Kernel, Layouts, Site, in_rows, row_major, strided
from sot_compiler.views import View

_OFTEN = 4


def _factor(node: Node, layouts: Layouts) -> View:
    """A recurrence would have the kernel transpose its matrix anew in every step."""
    is_reused = layouts.factors[node] >= _OFTEN and node.ndim == 2
    return in_rows(node, layouts) if is_reused else strided(node, layouts)


def _gains_by_packing(node: Node) -> bool:
    """Less than a group of columns would leave lanes idle, which a dot product does not."""
    if node.dtype != "float32" or node.ndim != 2:
        return False
    return "weights" in node.attrs or int(node.shape[1]) >= packed.GROUP // 2


def _packed_matmul(site: Site) -> Code:
    a, *b = site.inputs
    return packed.packed_matmul(site.results[0], a, weights.operand(site.node, b), site.epilogue)


def _pack_matrix(node: Node) -> list[Node]:
    return weights.pack_taps(node, ir.reshape(node.inputs[1], [1, *node.inputs[1].shape]))


def _matmul(site: Site) -> Code:
    (a, b), arithmetic = site.inputs, site.node.attrs.get("arithmetic")
    return matmul(site.node.dtype, site.results[0], a, b, site.epilogue, arithmetic)


def _unpack(site: Site) -> Code:
    (table, indices), (out,) = site.inputs, site.results
    pointers = out.pointer, table.pointer, indices.pointer
    return packed.unpack(
        site.node.attrs["weights"], *pointers, product(*indices.shape), out.shape[-1]
    )


KERNELS = (
    Kernel(
        "packed_matmul",
        "matmul",
        _packed_matmul,
        (in_rows, row_major, row_major),
        applies=_gains_by_packing,
        pack=_pack_matrix,
        storage=weights.storage_of,
        may_overwrite_addend=weights.may_overwrite_addend,
    ),
    Kernel("matmul", "matmul", _matmul, (strided, _factor)),
    Kernel(
        "pack",
        "pack",
        lambda site: packed.pack(
            site.node.attrs["weights"], site.results[0].pointer, site.inputs[0]
        ),
        (strided,),
    ),
    Kernel("unpack", "unpack", _unpack, (row_major, row_major)),
)
