"""Backward passes, ``grad``, optimizers and schedules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import paddle
from paddle.base import core
from paddle.optimizer import lr

from sot_core.ops.rules.optimizers import UPDATES, fill
from sot_core.ops.rules.sparse import GRADIENT_PLACES
from sot_core.sir import leaves, sparse
from sot_core.tracer import budgets, calls, gradients
from sot_core.tracer.attributes import GETTERS, SETTERS
from sot_core.tracer.containers import items_of
from sot_core.tracer.frames import Frame
from sot_core.tracer.gradients import refusal, slot_of
from sot_core.tracer.handlers import deprecations, segments  # noqa: F401
from sot_core.tracer.handlers.tensors import dense_tensor
from sot_core.tracer.polyfills import training as polyfills
from sot_core.tracer.polyfills.paddle import no_context
from sot_core.tracer.registry import Outcome, handler_of, handles, methods, stands_for
from sot_core.tracer.sparse_gradients import SparseGradient
from sot_core.tracer.values import (
    NONE,
    TRUE,
    Constant,
    Object,
    Symbolic,
    Tensor,
    Unread,
    Variable,
    new_list,
    new_tuple,
    unsupported,
)

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_MEMBERS = vars(paddle.Tensor)
_KERNELS = {"sgd_": 2, "momentum_": 3, "adam_": 7, "adamw_": 7, "adamax_": 4, "adagrad_": 3}
_KERNELS |= {"adadelta_": 4, "rmsprop_": 5, "lamb_": 6}
"""With the number of their results, which optimizers unpack and drop."""


def _flag(t: Tracer, value: Variable) -> bool:
    if t.type_of(value) is not bool:
        raise unsupported("a flag that is no bool")
    return t.is_singleton(value, True)


def _tensors(t: Tracer, sequence: Variable) -> list[Tensor]:
    if t.type_of(sequence) not in (list, tuple):
        raise unsupported("tensors that are not in a list")
    return [dense_tensor(t, item) for item in items_of(t, sequence)]


def _seeds(t: Tracer, sequence: Variable, count: int) -> list[Tensor | None]:
    items = items_of(t, sequence) or [NONE] * count
    return [None if t.is_singleton(item, None) else dense_tensor(t, item) for item in items]


def _require_nones(t: Tracer, *values: Variable) -> None:
    if not all(t.is_singleton(value, None) for value in values):
        raise unsupported("a backward pass that draws its graph")


@handles(core.eager.run_backward)
def _backward(
    t: Tracer, roots: Variable, seeds: Variable, retain: Variable, /, *more: Variable
) -> Outcome:
    _require_nones(t, *more)
    tensors = _tensors(t, roots)
    gradients.backward(t, tensors, _seeds(t, seeds, len(tensors)), _flag(t, retain))
    return NONE


@handles(core.eager.run_partial_grad)
def _grad(
    t: Tracer, roots: Variable, targets: Variable, seeds: Variable, /, *options: Variable
) -> Outcome:
    # Whatever `retain_graph` says, Paddle walks a copy of the nodes and leaves them usable.
    _, create_graph, _, allow_unused, no_grad_vars, *more = options
    _require_nones(t, *more)
    if items_of(t, no_grad_vars):
        raise refusal("paddle.grad", "it has no_grad_vars")
    tensors = _tensors(t, roots)
    found = gradients.grad(
        t,
        tensors,
        _tensors(t, targets),
        _seeds(t, seeds, len(tensors)),
        create_graph=_flag(t, create_graph),
        allows_unused=_flag(t, allow_unused),
    )
    return new_list(*(gradient or NONE for gradient in found))


@handles(_MEMBERS["_grad_ivar"])
def _read_grad(t: Tracer, owner: Variable, /) -> Outcome:
    slot = slot_of(t, dense_tensor(t, owner))
    return slot.gradient or slot.sparse or NONE


def _is_sparse(usual: Any, t: Tracer, tensor: Variable, /) -> Outcome:
    return TRUE if type(tensor) is SparseGradient else usual(t, tensor)


_IS_SPARSE = _MEMBERS["is_selected_rows"]
handles(_IS_SPARSE)(functools.partial(_is_sparse, handler_of(_IS_SPARSE)))


GETTERS[_MEMBERS["grad"]] = GETTERS[_MEMBERS["grad_"]] = _read_grad
GETTERS[_MEMBERS["process_mesh"]] = lambda t, owner: dense_tensor(t, owner) and NONE
stands_for(core.eager.get_all_grads)(polyfills.all_gradients)


@handles(_MEMBERS["clear_gradient"])
def _clear_gradient(t: Tracer, owner: Variable, to_zero: Variable = TRUE, /) -> Outcome:
    slot = slot_of(t, dense_tensor(t, owner))
    if slot.state in (leaves.HOOKED, leaves.DERIVED):
        raise refusal("clear_gradient", f"the tensor is {slot.state}")
    if _flag(t, to_zero):
        slot.zero()
    else:
        slot.release()
    return NONE


def _set_grad(t: Tracer, owner: Variable, given: Variable) -> Outcome:
    """Paddle copies into the tensor that is there."""
    if t.is_singleton(given, None) and _grad_can_be_none():
        return _clear_gradient(t, owner, Constant(False))
    leaf = dense_tensor(t, owner)
    slot, source = slot_of(t, leaf), dense_tensor(t, given)
    is_leaf = leaf.source and slot.state is not leaves.DERIVED
    if not (is_leaf and slot.gradient):
        raise unsupported("assigning a first gradient")
    if source is not slot.gradient:
        t.recorder.update(
            _MEMBERS["copy_"], slot.gradient, source, TRUE, name="paddle.Tensor.copy_"
        )
    return NONE


@functools.cache
def _grad_can_be_none() -> bool:
    tensor = paddle.to_tensor([0.0], place=paddle.CPUPlace(), stop_gradient=False)
    try:
        tensor.grad = None
    except ValueError:
        return False
    return True


SETTERS[_MEMBERS["grad"]] = _set_grad


def _set_class(t: Tracer, owner: Variable, given: Variable) -> Outcome:
    """Paddle's ``hessian`` turns the Jacobian that it has made into its subclass."""
    owner, cls = t.look(owner), t.real_of(given)
    is_new = type(owner) is Object and not (owner.source or owner.recipe)
    if not (is_new and t.type_of(given) is type and cls.__bases__ == (t.type_of(owner),)):
        raise unsupported("changing an object's class")
    if "__slots__" in vars(cls) or not t.type_of(owner).__dictoffset__:
        raise unsupported("changing an object's class")
    owner.cls = cls  # type: ignore[attr-defined]
    return NONE


SETTERS[vars(object)["__class__"]] = _set_class


def _overwriter(name: str) -> None:
    @handles(_MEMBERS[name])
    def overwrite(t: Tracer, tensor: Variable, source: Variable, /, *more: Variable) -> Outcome:
        target = dense_tensor(t, tensor)
        is_leaf = target.source and slot_of(t, target).state is not leaves.DERIVED
        if target.node.base or not (is_leaf or target.node.meta.stop_gradient):
            raise unsupported(f"{name} of a view, or of a tensor with a history")
        if len(more) != (name == "copy_"):
            raise unsupported(f"{name} with these arguments")
        args = target, dense_tensor(t, source), *(Constant(_flag(t, each)) for each in more)
        t.recorder.update(_MEMBERS[name], *args, name=f"paddle.Tensor.{name}")
        return NONE


_overwriter("copy_")
_overwriter("set_value")


def _kernel(name: str, results: int) -> None:
    function, path = getattr(paddle._C_ops, name), f"paddle._C_ops.{name}"
    assert path in UPDATES

    @handles(function)
    def update(t: Tracer, /, *args: Variable) -> Outcome:
        if not any(frame.is_indivisible for frame in t.frames):
            raise refusal(path, "it is called outside an optimizer's step")
        place = GRADIENT_PLACES.get(name, 0)
        if isinstance(gradient := args[place], SparseGradient):
            head = Constant(name), Constant(place), *gradient.tensors(t)
            t.recorder.update(sparse.update, *head, *args[:place], *args[place + 1 :])
        else:
            t.recorder.update(function, *args, name=path)
        return new_tuple(*[NONE] * results)


for _name, _results in _KERNELS.items():
    _kernel(_name, _results)


@handles(polyfills.indivisibly)
def _indivisibly(t: Tracer, function: Variable, /, *args: Variable) -> Outcome:
    original = t.pin(t.real_of(function))
    frame = calls.inline(t, original, args, {})
    # Or its next call would be inlined too, and pass its handler by.
    del t.callees[original]
    assert isinstance(frame, Frame)
    frame.is_indivisible = True
    return frame


@handles(polyfills.attempt)
def _attempt(t: Tracer, /, *args: Variable) -> Outcome:
    t.effects.append((polyfills.attempt, *args))
    t.must_end = True
    return NONE


@handles(polyfills.begin_break)
def _begin_break(t: Tracer) -> Outcome:
    t.count_work()
    return NONE


@handles(polyfills.set_rate)
def _set_rate(t: Tracer, tensor: Variable, rate: Variable, /) -> Outcome:
    if t.type_of(rate) not in (int, float):
        rate = t.call(Constant(float), rate)  # type: ignore[assignment]
    elif isinstance(rate, Unread) and rate.seen is None:
        # A symbol from the start, as a schedule may keep its first rate for a long time.
        rate.seen = Symbolic(t.new_symbol(rate.real, rate.source), rate.source)
    t.recorder.update(fill, tensor, rate)
    return NONE


def _through(polyfill: Callable[..., Any], functions: list[Any], count: int) -> None:
    """Registers a polyfill that is given the original, and that many arguments."""

    def handler(original: Any, t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
        if len(args) != count or kwargs:
            raise refusal(original.__qualname__, "it has these arguments")
        # It only chooses between a graph and a break, so it needs no guard.
        if budgets.count_parameters(t.real_of(args[0])) > budgets.PARAMETERS:
            raise refusal(original.__qualname__, f"it has over {budgets.PARAMETERS} parameters")
        return t.inline(polyfill, Constant(original), *args)

    for function in functions:
        handles(function)(functools.partial(handler, function))


def _classes(module: Any, base: type) -> tuple[type, ...]:
    found = vars(module).values()
    return tuple(each for each in found if isinstance(each, type) and issubclass(each, base))


_OPTIMIZERS = _classes(paddle.optimizer, paddle.optimizer.Optimizer)
_OPTIMIZERS = tuple(each for each in _OPTIMIZERS if each is not paddle.optimizer.LBFGS)
_through(polyfills.step, methods(_OPTIMIZERS, "step"), 1)
_through(polyfills.minimize, methods(_OPTIMIZERS, "minimize"), 2)


def _schedule_step(original: Any, t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
    """It only computes numbers, which would make each step's trace another one."""
    if kwargs:
        raise refusal(original.__qualname__, "it has keyword arguments")
    return t.inline(polyfills.after_graph, Constant(original), *args)


for _step in methods(_classes(lr, lr.LRScheduler), "step"):
    handles(_step)(functools.partial(_schedule_step, _step))


@handles(paddle.static.program_guard)
def _program_guard(t: Tracer, /, *programs: Variable) -> Outcome:
    if not any(frame.is_indivisible for frame in t.frames):
        raise unsupported("program_guard")
    return t.inline(no_context)
