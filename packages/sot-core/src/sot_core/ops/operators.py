"""Tells Paddle's tensor operators from its other callables, and from what others patched in."""

from __future__ import annotations

import fnmatch
import functools
import inspect
import re
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import paddle

_NAMESPACES = """paddle paddle.nn.functional paddle.linalg paddle.fft paddle.signal paddle.Tensor
    paddle.vision.ops paddle.incubate.nn.functional paddle.incubate paddle.geometric paddle.compat
    paddle.compat.nn.functional paddle._C_ops paddle._legacy_C_ops paddle.special paddle.tensor
    paddle.metric"""
"""Where operators are published, the preferred spelling first."""


def _any_of(globs: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs.split())))


_OPERATOR_MODULES = _any_of(
    """paddle.tensor.* paddle.nn.functional.* paddle.fft paddle.signal paddle.vision.ops
    paddle.incubate.nn.functional.* paddle.incubate.operators.softmax_* paddle.incubate.tensor.math
    paddle.geometric.* paddle.compat paddle.compat.nn.functional* *.generated_tensor_methods_patch
    paddle.metric.metrics paddle.base.libpaddle.*ops*"""
)

_METHODS = _any_of(
    """__abs__ __neg__ __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __div__ __rdiv__
    __truediv__ __rtruediv__ __floordiv__ __rfloordiv__ __mod__ __rmod__ __pow__ __rpow__ __matmul__
    __rmatmul__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __getitem__ __setitem__ astype type_as
    bfloat16 bool byte cdouble cfloat char complex64 complex128 double float float16 float32 float64
    half int int8 int16 int32 int64 long short uint8 new_empty new_full new_ones new_zeros
    clone contiguous detach cpu to"""
)
"""The operators among the methods that are written for eager tensors only."""

_NOT_OPERATORS = _any_of(
    """_[!_]* __getattr__ monkey_patch_* is_tensor is_complex is_floating_point is_integer tolist
    broadcast_shape broadcast_shapes seed set_printoptions create_* from_numpy asarray as_tensor
    array_* *_array *_array_* set_ resize_ read_file sdp_kernel *_with_distance_loss
    class_center_sample margin_cross_entropy
    c_* all_gather* all_reduce* all_to_all* barrier broadcast broadcast_ reduce reduce_ *_allreduce*
    reduce_scatter* partial_* p_recv* p_send* send_v2 recv_v2 send_and_recv global_* dist_* sync_*
    *shard_tensor* reshard dtensor_* moe_*mesh* print assert* save* load* fetch* feed* data
    share_* *parameter* *persistable* shadow_* *run_program* run_custom_op py_func* memcpy*
    coalesce_tensor* sparse_* *_sparse *selected_rows* check_* *_check_* update_loss_scaling*
    *adam* sgd* *momentum* *adagrad* adadelta* rmsprop* lamb* asgd* rprop* average_accumulates*"""
)
"""They read values into Python, have effects beyond their arguments, or take callables."""


def operator_name(function: Any) -> str | None:
    """The public dotted name of a tensor operator, or ``None`` for any other callable.

    An operator that a library has replaced keeps the name that it has in an unpatched Paddle.
    """
    if not isinstance(function, _FUNCTION_TYPES):
        return None
    if name := _published().get(function):
        return name
    if not isinstance(function, types.FunctionType):
        return _name_before_patching(function)
    if function not in _unpublished:
        _unpublished[function] = _name_before_patching(function)
    return _unpublished[function]


def _name_before_patching(function: Any) -> str | None:
    if not _is_paddles(function):
        return None
    for namespace, members in _namespaces():
        name = function.__name__
        for key in (name, name.lstrip("_")):
            if key in members and not _is_paddles(members[key]):
                return f"{namespace}.{key}" if _is_operator(namespace, key, function) else None
    return None


_FUNCTION_TYPES = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
# Weak, since most of them are users' functions, whose closures may hold a model.
_unpublished: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


@functools.cache
def _published() -> dict[Any, str]:
    names: dict[Any, str] = {}
    for namespace, members in _namespaces():
        functions = [item for item in [*members.items()] if isinstance(item[1], _FUNCTION_TYPES)]
        # A function's own name comes before its aliases.
        for key, function in sorted(functions, key=lambda item: item[0] != item[1].__name__):
            if function not in names and _is_operator(namespace, key, function):
                names[function] = f"{namespace}.{key}"
    return names


def _namespaces() -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name in _NAMESPACES.split():
        owner = paddle.Tensor if name == "paddle.Tensor" else sys.modules.get(name)
        if owner is not None:
            yield name, vars(owner)


def _is_operator(namespace: str, key: str, function: Any) -> bool:
    if namespace == "paddle.Tensor" and _METHODS.match(key):
        return _is_paddles(function)
    module = getattr(function, "__module__", None) or ""
    return (
        bool(_OPERATOR_MODULES.match(module))
        and not _NOT_OPERATORS.match(key)
        and _is_paddles(function)
    )


def _is_paddles(function: Any) -> bool:
    """Judged by the globals of the code, which ``functools.wraps`` does not disguise."""
    if isinstance(function, types.MethodDescriptorType):
        return function.__objclass__ is paddle.Tensor
    if isinstance(function, types.BuiltinFunctionType):
        return (function.__module__ or "").startswith("paddle.")
    if not isinstance(function, types.FunctionType):
        return False
    home = function.__globals__.get("__name__", "")
    if home == "decorator":
        # Paddle 3.0 makes its decorators with this package.
        parts = inspect.getclosurevars(function).nonlocals
        return _is_paddles(parts.get("caller")) and _is_paddles(parts.get("func"))
    wrapped = vars(function).get("__wrapped__")
    return home.startswith("paddle.") and (wrapped is None or _is_paddles(wrapped))
