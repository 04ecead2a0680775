"""What tensors and Paddle answer without an operator: shapes, flags, modes and known contents."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle.base import core, framework

from sot_compiler.ir.symbols import hint, same
from sot_core.errors import BreakGraphError
from sot_core.reasons import DataDependencyControlFlowBreak
from sot_core.sir import graph
from sot_core.sir.graph import Statement
from sot_core.tracer import devices
from sot_core.tracer.attributes import GETTERS, SETTERS
from sot_core.tracer.containers import new_dict
from sot_core.tracer.folding import to_real, to_value
from sot_core.tracer.handlers.branches import fork_at
from sot_core.tracer.handlers.process import observer
from sot_core.tracer.handlers.sequences import unpack
from sot_core.tracer.known import converts_to_number
from sot_core.tracer.polyfills import paddle as polyfills
from sot_core.tracer.purity import SIZE
from sot_core.tracer.registry import Outcome, handler_of, handles, methods
from sot_core.tracer.values import (
    FALSE,
    NONE,
    TRUE,
    Constant,
    Object,
    Tensor,
    Variable,
    number,
    unsupported,
)
from sot_guards import is_object

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_MEMBERS = vars(paddle.Tensor)
_SAMPLE = paddle.Tensor(np.zeros(1), place=paddle.CPUPlace(), name="sot")


def dense_tensor(t: Tracer, value: Variable) -> Tensor:
    value = t.look(value)
    if not isinstance(value, Tensor) or value.node.meta.place == devices.UNSET:
        raise unsupported("a sparse, distributed or uninitialised tensor")
    return value


def _getter(name: str) -> Any:
    def register(get: Any) -> Any:
        GETTERS[_MEMBERS[name]] = lambda t, owner: get(t, dense_tensor(t, owner))
        return get

    return register


@_getter("shape")
def _shape(t: Tracer, tensor: Tensor) -> Object:
    return Object(SIZE, [number(size) for size in tensor.node.meta.shape])


@_getter("ndim")
def _ndim(t: Tracer, tensor: Tensor) -> Variable:
    return Constant(len(tensor.node.meta.shape))


@_getter("size")
def _size(t: Tracer, tensor: Tensor) -> Variable:
    count, cls = number(math.prod(tensor.node.meta.shape)), type(_SAMPLE.size)
    if cls is int:
        return count
    size = Object(cls, count, {"__dict__": new_dict(t, [("as_shape", _shape(t, tensor))])})
    size.maker = int
    return size


@_getter("dtype")
def _dtype(t: Tracer, tensor: Tensor) -> Variable:
    name = tensor.node.meta.dtype
    return Constant(getattr(paddle, name))


@_getter("stop_gradient")
def _stop_gradient(t: Tracer, tensor: Tensor) -> Variable:
    return Constant(tensor.node.meta.stop_gradient)


@_getter("place")
def _place(t: Tracer, tensor: Tensor) -> Variable:
    return Constant(devices.place_called(tensor.node.meta.place))


@_getter("type")
def _type(t: Tracer, tensor: Tensor) -> Variable:
    return Constant(_SAMPLE.type)


@_getter("data")
def _data(t: Tracer, tensor: Tensor) -> Variable:
    """The tensor itself in older releases."""
    if _SAMPLE.data is _SAMPLE:
        return tensor
    return t.recorder.record("paddle.Tensor.detach", _MEMBERS["detach"], [tensor], {})


@_getter("name")
def _name(t: Tracer, tensor: Tensor) -> Variable:
    if tensor.source:
        return t.read(tensor.real.name, tensor.source.attribute("name"))
    # Paddle makes a name up when first asked. Its own code only passes that on, or tests for one.
    if not t.visible_frames or t.visible_frames[-1].is_users:
        raise unsupported("the name of a new tensor")
    return Object(
        _PendingName, fields={"__bool__": TRUE}, recipe=(getattr, tensor, Constant("name"))
    )


class _PendingName:
    """Stands in for a string that exists only once the graph has run."""


def _set_stop_gradient(t: Tracer, owner: Variable, flag: Variable) -> Outcome:
    tensor, value = dense_tensor(t, owner), to_real(t, flag)
    if type(value) is not bool:
        raise unsupported("a stop_gradient that is no bool")
    old = tensor.node
    if value != old.meta.stop_gradient:
        new = graph.Value(old.meta._replace(stop_gradient=value), base=old.storage)
        statement = Statement(
            "paddle.Tensor.__setattr__",
            paddle.Tensor.__setattr__,
            (old, "stop_gradient", value),
            {},
            grad_enabled=t.recorder.grad_enabled,
            mutates=(old,),
            updates=((old, new),),
        )
        t.recorder.append(statement, {old: tensor})
        # `x[:]` shares the flag with `x`, so the next segment has to read them all afresh.
        t.must_end |= old.storage in t.recorder.aliases.subscripted
    return NONE


SETTERS[_MEMBERS["stop_gradient"]] = _set_stop_gradient


@handles(*methods((paddle.Tensor,), "__bool__", "__nonzero__"))
def _truth(t: Tracer, tensor: Variable, /) -> Outcome:
    if t.recorder.known.of(dense_tensor(t, tensor).node) is None:
        if both_ways := fork_at(t, dense_tensor(t, tensor)):
            return both_ways
        raise BreakGraphError(DataDependencyControlFlowBreak("a branch needs a tensor's value"))
    return _READERS["__bool__"](t, tensor)


def quicker_call(t: Tracer, function: Variable, args: list[Variable]) -> Variable:
    """What to call for real at a branch on a tensor. Paddle's ``__bool__`` is ten times slower."""
    asks_truth = isinstance(function, Constant) and (
        function.value is bool or function.value is operator.truth
    )
    if not asks_truth or len(args) != 1 or not isinstance(tensor := t.look(args[0]), Tensor):
        return function
    meta = tensor.node.meta
    is_flag = meta.dtype == "bool" and meta.place == "cpu" and all(same(n, 1) for n in meta.shape)
    method = t.lookup(tensor.cls, "__bool__")
    if not (is_flag and method and method.source and handler_of(t.real_of(method)) is _truth):
        return function
    t.guards.append(is_object(method.source, t.real_of(method)))
    return Constant(_read_flag)


def _read_flag(tensor: Any) -> Any:
    return tensor._getitem_from_offset().item()


def _reader(name: str) -> Any:
    method = _MEMBERS[name]

    def read(t: Tracer, tensor: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
        node = dense_tensor(t, tensor).node
        numbers = t.recorder.known.of(node)
        if numbers is not None and name in _CONVERSIONS and not converts_to_number(node):
            raise unsupported(f"{name} of a tensor with dimensions")
        only = numbers.item() if numbers is not None and numbers.size == 1 else None
        if name in ("__int__", "__index__", "item") and type(hint(only)) is int and not args:
            return number(only)
        known = t.recorder.contents(dense_tensor(t, tensor), f"a tensor's {name.strip('_')}")
        if name in ("__str__", "__repr__") or (name == "__format__" and node.meta.shape):
            raise unsupported("a tensor's text, which follows the print options")
        if args or kwargs or (name not in ("numpy", "tolist") and known.size != 1):
            raise unsupported(f"{name} of this tensor")
        result = method(known)
        return to_value(t, result.copy() if isinstance(result, np.ndarray) else result)

    return read


_CONVERSIONS = ("__int__", "__index__", "__float__", "__complex__")
_OTHER_READERS = "__bool__ item tolist numpy __array__ __format__ __str__ __repr__"
_READERS = {
    name: _reader(name) for name in (*_CONVERSIONS, *_OTHER_READERS.split()) if name in _MEMBERS
}
for _name_of_reader, _read in _READERS.items():
    if _name_of_reader != "__bool__":
        handles(_MEMBERS[_name_of_reader])(_read)


@handles(_MEMBERS["__len__"])
def _length(t: Tracer, tensor: Variable, /) -> Outcome:
    shape = dense_tensor(t, tensor).node.meta.shape
    if not shape:
        raise unsupported("the length of a tensor without dimensions")
    return number(shape[0])


def _constant_answer(answer: Variable, *names: str) -> None:
    handles(*methods((paddle.Tensor,), *names))(
        lambda t, tensor: dense_tensor(t, tensor) and answer
    )


_constant_answer(TRUE, "is_dense")
_constant_answer(
    FALSE, "is_dist", "is_sparse", "is_sparse_coo", "is_sparse_csr", "is_selected_rows"
)


@handles(_MEMBERS["_is_initialized"])
def _is_initialized(t: Tracer, tensor: Variable, /) -> Outcome:
    if not all(dense_tensor(t, tensor).node.meta.shape):
        raise unsupported("whether an empty tensor is initialised")
    return TRUE


@handles(_MEMBERS["element_size"])
def _element_size(t: Tracer, tensor: Variable, /) -> Outcome:
    return Constant(core.size_of_dtype(getattr(paddle, dense_tensor(t, tensor).node.meta.dtype)))


if SIZE is not list:

    @handles(SIZE)
    def _new_size(t: Tracer, items: Variable = Constant(()), /) -> Outcome:
        sizes = unpack(t, items)
        if sizes is None or not all(t.type_of(size) is int for size in sizes):
            raise unsupported("a paddle.Size of anything but ints")
        return Object(SIZE, sizes)


@handles(core._has_grad)
def _has_grad(t: Tracer) -> Outcome:
    t.recorder.reads_modes = True
    return Constant(t.recorder.grad_enabled)


@handles(core._set_has_grad)
def _set_has_grad(t: Tracer, mode: Variable, /) -> Outcome:
    if t.type_of(mode) is not bool:
        raise unsupported("a gradient mode that is no bool")
    t.recorder.reads_modes = True
    t.recorder.grad_enabled = t.is_singleton(mode, True)
    return NONE


def _mode_answer(answer: Variable, *functions: Any) -> None:
    @handles(*functions)
    def ask(t: Tracer) -> Outcome:
        t.recorder.reads_modes = True
        return answer


# Nothing is translated outside dynamic mode.
_mode_answer(TRUE, framework.in_dygraph_mode, framework.in_dynamic_or_pir_mode)
_mode_answer(FALSE, framework.in_pir_mode, paddle.base.dygraph.base.in_to_static_mode)
handles(framework.name_struct)(lambda t, *args: t.inline(polyfills.no_context))


@handles(paddle.amp.auto_cast, paddle.amp.amp_guard)
def _auto_cast(
    t: Tracer, /, enable: Variable = TRUE, *args: Variable, **kwargs: Variable
) -> Outcome:
    t.recorder.reads_modes = True
    if devices.is_autocast_on() or not t.is_singleton(enable, False):
        raise unsupported("a change of paddle.amp.auto_cast")
    return t.inline(polyfills.no_context)


observer(
    *(each for name, each in vars(core).items() if name.startswith("is_compiled_with_")),
    core.get_all_custom_device_type,
    framework._current_expected_place_,
    *methods((type(core.globals()),), "__getitem__", "__contains__", "get", "is_public"),
    core.globals,
    paddle.device.get_all_custom_device_type,
    paddle.device.get_all_device_type,
)
