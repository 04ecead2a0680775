"""What Paddle's operators do that neither a rule nor one observed call can show.

An operator is listed by the last part of its name, and its in-place twin shares its facts. One that
is listed nowhere gets the careful treatment: it is only ever tried on the program's own values.
"""

from __future__ import annotations

import functools
from typing import NamedTuple


class Facts(NamedTuple):
    """What holds of an operator in every call."""

    is_operator: bool = False
    """It is Paddle's, and not a function that a user has allowed in the graph."""
    is_kernel: bool = False
    """It is one of ``paddle._C_ops``, which take even a float tensor for a size."""
    is_python_operator: bool = False
    """It is behind ``+``, ``<`` or their like."""
    is_subscript: bool = False
    sets_flag: bool = False
    """It sets ``stop_gradient``, and leaves the contents alone."""
    detaches: bool = False
    makes_dense: bool = False
    """It gives a strided argument new storage, in place."""
    writes_first: bool = False
    is_uninitialised: bool = False
    """Its result holds whatever was in memory."""
    reads_first_only: bool = False
    """Of its other operands it takes only a shape or a dtype."""
    is_view: bool = False
    """It reads no elements of a dense tensor."""
    divides: bool = False
    """An integer zero may end the process."""
    ranks: bool = False
    """One rounding in its operand can reorder its results."""
    ignores_a_label: bool = False
    """Its kernel writes out of bounds for each label that it is told to ignore."""
    needs_valid_integers: bool = False
    """Its kernel trusts that lengths, counts or pivots fit, so it never gets made-up ones."""
    rejects_floats: bool = False
    """It can fail on the contents of floats. Any operator may on those of integers."""
    is_shaped_by_contents: bool = False
    is_measured: bool = False
    """Its results have one size that depends on data, for which a symbol can stand."""
    selects_by_mask: bool = False
    """That size is how many elements of its last tensor are not zero."""
    rejects_empty: bool = False
    """It may raise for an empty tensor, or depart from its rule."""
    integers_are_data: bool = False
    """No tensor of integers, however small, is one of its sizes or axes."""
    takes_arrays: bool = False
    """Its rule gives the shapes for a NumPy array too."""
    takes_halves: bool = False
    """For float16 and bfloat16 too, its rule gives eager's very bits."""
    takes_any_number: bool = False
    """Paddle checks nothing of its numbers that its rule does not check too."""


_PYTHON_OPERATORS = """__abs__ __neg__ __invert__ __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__
    __div__ __rdiv__ __truediv__ __rtruediv__ __floordiv__ __rfloordiv__ __mod__ __rmod__ __pow__
    __rpow__ __matmul__ __rmatmul__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __rand__
    __or__ __ror__ __xor__ __rxor__ __lshift__ __rlshift__ __rshift__ __rrshift__"""
_DIVISIONS = """__div__ __rdiv__ __truediv__ __rtruediv__ __floordiv__ __rfloordiv__ __mod__
    __rmod__ __pow__ __rpow__ div divide true_divide floor_divide trunc_divide mod floor_mod
    remainder gcd lcm pow elementwise_pow reciprocal"""
_ARITHMETIC = f"""{_PYTHON_OPERATORS} {_DIVISIONS} add subtract sub multiply mul maximum minimum
    equal not_equal less_than less_equal greater_than greater_equal where masked_fill lerp copysign
    __getitem__ __setitem__"""

TABLE = {
    "is_python_operator": _PYTHON_OPERATORS,
    "is_subscript": "__getitem__",
    "sets_flag": "__setattr__",
    "detaches": "detach",
    "makes_dense": "contiguous",
    "writes_first": "__setitem__",
    "is_uninitialised": "empty empty_like new_empty",
    "reads_first_only": "expand_as view_as type_as reduce_as",
    "is_view": """reshape view view_as flatten unflatten __getitem__ split chunk unbind
        split_with_num split_with_sizes""",
    "takes_arrays": "to_tensor assign",
    "divides": _DIVISIONS,
    "ranks": "argsort topk nms matrix_nms multiclass_nms3",
    "ignores_a_label": "nll_loss",
    "needs_valid_integers": """ctc_loss rnnt_loss warpctc warprnnt lu_solve lu_unpack roi_align
        roi_pool psroi_pool""",
    "rejects_floats": """inv inverse pinv cond cholesky cholesky_inverse cholesky_solve solve
        lu_solve triangular_solve eig eigh eigvals eigvalsh svd svdvals svd_lowrank pca_lowrank
        matrix_power matrix_norm matrix_rank multinomial bernoulli poisson binomial
        binary_cross_entropy bce_loss gaussian_nll_loss gammainc gammaincc clip clamp histogram
        histogramdd histogram_bin_edges dropout quantile nanquantile""",
    "is_shaped_by_contents": """nonzero argwhere where_index restrict_nonzero masked_select unique
        unique_consecutive bincount int_bincount range range_v2 lstsq nms matrix_nms multiclass_nms
        multiclass_nms3 generate_proposals generate_proposals_v2 distribute_fpn_proposals
        collect_fpn_proposals yolo_box_post segment_sum segment_mean segment_min segment_max
        segment_pool viterbi_decode ctc_align beam_search beam_search_decode reindex_graph
        reindex_heter_graph graph_reindex sample_neighbors weighted_sample_neighbors
        graph_sample_neighbors graph_khop_sampler tdm_sampler decode_jpeg sequence_expand
        repeat_interleave_with_tensor_index index_elementwise_get sequence_mask""",
    "is_measured": """nonzero argwhere masked_select __getitem__ unique nms matrix_nms
        multiclass_nms3 repeat_interleave repeat_interleave_with_tensor_index segment_sum
        segment_mean segment_min segment_max segment_pool""",
    "selects_by_mask": "nonzero argwhere masked_select __getitem__",
    "rejects_empty": "nll_loss scatter_nd scatter_nd_add",
    "integers_are_data": f"""{_ARITHMETIC} ctc_loss rnnt_loss warpctc warprnnt lu_solve lu_unpack
        roi_align roi_pool psroi_pool yolo_box yolo_loss accuracy gather index_select index_fill
        take isin kron inner multiplex bucketize bitwise_left_shift bitwise_right_shift ldexp
        atleast_1d atleast_2d atleast_3d cartesian_prod column_stack dstack block_diag combinations
        vander cummax cummin msort median mode nansum increment is_empty isreal rank histogram
        randint_like shard_index scatter_add scatter_reduce select_scatter slice_scatter cross
        masked_scatter cosine_embedding_loss multi_margin_loss hsigmoid_loss dice_loss
        adaptive_log_softmax_with_loss softmax_with_cross_entropy npair_loss edit_distance
        send_u_recv send_ue_recv
        send_uv nll_loss put_along_axis take_along_axis index_add index_put embedding""",
    "takes_halves": """astype cast type_as to half bfloat16 float16 float32 float64 float double
        reshape view flatten squeeze unsqueeze transpose t expand broadcast_to tile flip roll concat
        stack split chunk unbind slice strided_slice gather gather_nd index_select embedding assign
        clone detach contiguous __getitem__ __setitem__ where zeros ones zeros_like ones_like
        __lt__ __le__ __gt__ __ge__ less_than less_equal greater_than greater_equal __add__ __radd__
        __sub__ __rsub__ __mul__ __rmul__ __neg__ add subtract multiply""",
    "takes_any_number": f"""{_ARITHMETIC} scale full full_like new_full fill to_tensor clip clamp
        arange linspace slice strided_slice narrow roll tril triu pad leaky_relu nan_to_num
        reshape view expand broadcast_to zeros ones empty new_empty full_with_tensor""",
}
"""For each field of ``Facts``, the operators of which it holds."""


@functools.cache
def facts_of(name: str) -> Facts:
    """For a statement's dotted name. Nothing is known of a function that is not Paddle's."""
    if not name.startswith("paddle."):
        return Facts()
    own = name.rpartition(".")[2]
    is_in_place = own.endswith("_") and not own.endswith("__")
    listed = own[:-1] if is_in_place else own
    found = {fact: True for fact, names in TABLE.items() if listed in names.split()}
    if is_in_place:
        found["writes_first"] = True
    is_kernel = name.startswith(("paddle._C_ops.", "paddle._legacy_C_ops."))
    return Facts(is_operator=True, is_kernel=is_kernel, **found)
