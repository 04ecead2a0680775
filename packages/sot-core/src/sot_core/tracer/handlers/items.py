"""``item()`` needs no break if its number only goes back into arithmetic with tensors.

Nor does it if the number is only stored, and a backward pass follows.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import paddle

from sot_compiler.ir.symbols import same
from sot_core.reasons import DataDependencyOperationBreak
from sot_core.tracer.handlers import operators, tensors  # noqa: F401
from sot_core.tracer.recorder import Cut, Unfetched
from sot_core.tracer.registry import Outcome, handler_of, handles
from sot_core.tracer.values import Constant, Tensor, Variable

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_MOST_UNUSED, _MOST_LOSSES = 8, 64
"""Past that many numbers that have met no tensor, the program is collecting them."""
_FLOATS = ("float32", "float64")
_TENSORS = (paddle.Tensor, paddle.base.framework.EagerParamBase)
_NAMES = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
_OPERATORS = {name: getattr(paddle, name) for name in ("cast", "full", "reshape", *_NAMES.values())}
_OPERATORS["Tensor.detach"], _OPERATORS["Tensor.clone"] = paddle.Tensor.detach, paddle.Tensor.clone


def _record(t: Tracer, name: str, *args: Any) -> Tensor:
    values = [arg if isinstance(arg, Variable) else Constant(arg) for arg in args]
    result = t.recorder.record(f"paddle.{name}", _OPERATORS[name], values, {})
    assert isinstance(result, Tensor)
    return result


def _item(read: Any, t: Tracer, owner: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    tensor = tensors.dense_tensor(t, owner)
    meta, recorder = tensor.node.meta, t.recorder
    is_plain = meta.dtype in (*_FLOATS, "int32", "int64") and meta.place == "cpu"
    is_single = is_plain and all(same(size, 1) for size in meta.shape) and not (args or kwargs)
    if not is_single or t.sealed or recorder.known.of(tensor.node) is not None:
        return read(t, owner, *args, **kwargs)
    if len(recorder.unused_items) >= (_MOST_UNUSED if meta.stop_gradient else _MOST_LOSSES):
        raise Cut(min(recorder.unused_items))
    born = recorder.postpone(DataDependencyOperationBreak("a tensor's item needs its value"))
    recorder.unused_items.add(born)
    number = _record(t, "reshape", _record(t, "Tensor.detach", tensor), ())
    if meta.dtype == "float64":
        return Unfetched(_record(t, "Tensor.clone", number), born, is_float=True)
    return Unfetched(_record(t, "cast", number, "float64"), born, is_float=meta.dtype in _FLOATS)


def _float(usual: Any, t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
    if len(args) == 1 and type(given := args[0]) is Unfetched:
        return Unfetched(given.tensor, given.born, is_float=True)
    tensor = args[0] if len(args) == 1 else None
    if type(tensor) is Tensor and tensor.cls is paddle.Tensor and not tensor.node.meta.shape:
        method = t.lookup(tensor.cls, "__float__")
        is_loss = not tensor.node.meta.stop_gradient and tensor.node.meta.dtype in _FLOATS
        if is_loss and method and handler_of(t.real_of(method)):
            return _item(usual, t, tensor)
    return usual(t, *args, **kwargs)


def _arithmetic(name: str, usual: Any, t: Tracer, left: Variable, right: Variable, /) -> Outcome:
    if type(left) is not Unfetched and type(right) is not Unfetched:
        return usual(t, left, right)
    numbers = [each for each in (left, right) if isinstance(each, Unfetched)]
    born = min(each.born for each in numbers)
    other = t.look(right if left is numbers[0] else left)
    if isinstance(other, Tensor) and other.cls in _TENSORS and other.node.meta.dtype in _FLOATS:
        t.recorder.unused_items.discard(born)
        number = _record(t, "cast", numbers[0].tensor, other.node.meta.dtype)
        return usual(t, *(number if each is numbers[0] else each for each in (left, right)))
    is_number = len(numbers) == 2 or t.type_of(other) in (int, float)
    # Python raises where a tensor would give infinity.
    is_safe = name != "divide" or (isinstance(t.look(right), Constant) and t.real_of(right) != 0)
    if not (is_number and is_safe):
        raise Cut(born)
    t.recorder.unused_items.difference_update(each.born for each in numbers if each.born != born)
    operands = (
        each.tensor if isinstance(each, Unfetched) else _record(t, "full", (), each, "float64")
        for each in (left, right)
    )
    are_floats = [each.is_float for each in numbers]
    are_floats += [len(numbers) == 1 and t.type_of(other) is float, name == "divide"]
    return Unfetched(_record(t, name, *operands), born, is_float=any(are_floats))


handles(paddle.Tensor.item)(functools.partial(_item, handler_of(paddle.Tensor.item)))
handles(float)(functools.partial(_float, handler_of(float)))
for _short, _name in _NAMES.items():
    for _function in getattr(operator, _short), getattr(operator, f"i{_short}"):
        handles(_function)(functools.partial(_arithmetic, _name, handler_of(_function)))
