"""Non-maximum suppression. Boxes with equal scores fall as they do in eager mode."""

from __future__ import annotations

import inspect
import operator
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import FLOATS, Detection, Node, require
from sot_core.ops import quirks
from sot_core.ops.rules.arguments import integer, integers, measured_count
from sot_core.ops.rules.creation import literal
from sot_core.ops.rules.table import lowers


def _limit(given: Any) -> int:
    return max(operator.index(integer(given, "an option")), -1)


@lowers("vision.ops.nms _C_ops.nms")
def nms(
    boxes: Node,
    iou_threshold: float = 0.3,
    scores: Node | None = None,
    category_idxs: Node | None = None,
    categories: Any = None,
    top_k: Any = None,
) -> Node:
    """Paddle ignores categories without scores, and ``top_k`` without categories."""
    count, operands, most = measured_count(), [boxes], -1
    require(boxes.dtype in FLOATS and boxes.shape[1:] == (4,), "the boxes have another form")
    if scores is not None:
        require(scores.shape == boxes.shape[:1], "the scores do not fit")
        require(quirks.sorts_as_gnu_does(), "this Paddle orders equal scores in another way")
        operands = ir.typed((boxes, scores))
    if scores is not None and category_idxs is not None:
        require(category_idxs.shape == scores.shape and "int" in category_idxs.dtype, "odd labels")
        operands += [ir.cast(category_idxs, "int64"), literal(integers(categories), "int64")]
        if top_k is not None:
            require(0 < (most := _limit(top_k)) <= scores.shape[0], "top_k is out of range")
            require(count > 0, "Paddle raises if no box remains")
    return ir.suppress(operands, iou_threshold, most, count)


def _detect(boxes: Node, scores: Node, how: Detection) -> tuple[Node, Node, Node]:
    require(
        boxes.dtype in FLOATS and boxes.ndim == scores.ndim == 3, "each class has its own boxes"
    )
    require(boxes.shape == (scores.shape[0], scores.shape[2], 4), "the boxes have another form")
    return ir.detect(boxes, scores, how, measured_count())


@lowers("_C_ops.multiclass_nms3")
def multiclass_nms3(
    bboxes: Node,
    scores: Node,
    rois_num: Node | None,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Node, Node, Node]:
    measured_count()
    how = Detection(
        "drop",
        _limit(background_label),
        _limit(nms_top_k),
        _limit(keep_top_k),
        bool(normalized),
        score_threshold,
        overlap=nms_threshold,
        overlap_decay=nms_eta,
    )
    return _detect(bboxes, scores, how)


@lowers("_C_ops.matrix_nms")
def matrix_nms_kernel(
    bboxes: Node,
    scores: Node,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> tuple[Node, Node, Node]:
    measured_count()
    require(quirks.sorts_as_gnu_does(), "this Paddle orders equal scores in another way")
    require(nms_top_k != 0, "Paddle reads a box that it has not kept")
    how = Detection(
        "decay_gaussian" if use_gaussian else "decay_linear",
        _limit(background_label),
        _limit(nms_top_k),
        _limit(keep_top_k),
        bool(normalized),
        score_threshold,
        least_decayed=post_threshold,
        sigma=gaussian_sigma,
    )
    return _detect(bboxes, scores, how)


@lowers("vision.ops.matrix_nms")
def matrix_nms(
    bboxes: Node,
    scores: Node,
    score_threshold: float,
    post_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
    return_index: bool = False,
    return_rois_num: bool = True,
) -> Any:
    decay: Any = post_threshold, use_gaussian, gaussian_sigma, background_label, normalized
    rows, places, counts = matrix_nms_kernel(
        bboxes, scores, score_threshold, nms_top_k, keep_top_k, *decay
    )
    return rows, counts if return_rois_num else None, places if return_index else None


def _with_attributes(rule: Any, tensors: int) -> Any:
    """The legacy kernels take their options as names and values by turns."""

    def legacy(*args: Any) -> Any:
        measured_count()
        options = dict(zip(args[tensors::2], args[tensors + 1 :: 2]))
        require(options.keys() <= inspect.signature(rule).parameters.keys(), "an unknown option")
        return rule(*args[:tensors], **options)

    return legacy


lowers("_legacy_C_ops.multiclass_nms3")(_with_attributes(multiclass_nms3, 3))
lowers("_legacy_C_ops.matrix_nms")(_with_attributes(matrix_nms_kernel, 2))
