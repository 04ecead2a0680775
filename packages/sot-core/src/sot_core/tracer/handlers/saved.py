"""Layers that run a static program: those that were loaded, and those under ``to_static``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from sot_compiler.ir.symbols import Symbol
from sot_core.errors import BreakGraphError
from sot_core.ops.shapes import Contents
from sot_core.reasons import DataDependencyDynamicShapeBreak, UnsupportedPaddleAPIBreak
from sot_core.saved import layers
from sot_core.saved.control import ControlEmitter
from sot_core.saved.emitter import NewSymbol
from sot_core.saved.operations import Slot, Unsupported
from sot_core.tracer import devices
from sot_core.tracer.containers import table_of
from sot_core.tracer.fields import get_field
from sot_core.tracer.folding import to_real
from sot_core.tracer.polyfills import saved as polyfills
from sot_core.tracer.registry import Outcome, handles, stands_for
from sot_core.tracer.values import (
    NONE,
    Constant,
    Object,
    Tensor,
    Unread,
    Variable,
    new_list,
    new_tuple,
)
from sot_guards import Source, holds, is_same, pinned

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

stands_for(StaticFunction.__call__)(polyfills.call_static)
stands_for(StaticFunction.__get__)(polyfills.bind_static)


def _left_to_paddle(cause: str) -> BreakGraphError:
    reason = UnsupportedPaddleAPIBreak(f"Paddle runs this saved program: {cause}")
    reason.hint = "Translate the model's Python code instead, if you have it."
    return BreakGraphError(reason)


@handles(*layers.METHODS)
def _call_method(t: Tracer, function: Variable, layer: Variable, /, *inputs: Variable) -> Outcome:
    name = to_real(t, get_field(t, function, "__name__") or NONE)
    method, _ = _method_of(t, name, layer)
    are_arrays = all(issubclass(t.type_of(each), (paddle.Tensor, np.ndarray)) for each in inputs)
    if len(inputs) != len(method.program.inputs) or not are_arrays:
        raise _left_to_paddle("it is not given one tensor for each of its inputs")
    t.recorder.reads_modes = True
    for slot, given in zip(method.program.inputs, inputs):
        _fix_declared_sizes(t, slot, given)
    if devices.is_autocast_on():
        raise _left_to_paddle("it is called under auto_cast")
    return t.inline(polyfills.call, Constant(name), t.pin(t.context), function, layer, *inputs)


def _fix_declared_sizes(t: Tracer, slot: Slot, given: Variable) -> None:
    """Beside a free axis, the others are fixed on purpose. As symbols they would only be pinned."""
    if type(given) is Unread and given.seen is None and None in slot.shape:
        shape = given.source.attribute("shape")
        pairs = enumerate(zip(slot.shape, given.real.shape))
        t.history.fixed.update(shape.item(axis) for axis, (mine, its) in pairs if mine == its)


def _method_of(t: Tracer, name: str, layer: Variable) -> tuple[layers.SavedMethod, Source]:
    layer = t.look(layer)
    if not isinstance(layer, Object) or not layer.source:
        raise _left_to_paddle("it was loaded inside the translated code")
    real, source = layer.real, layer.source
    flag = "training" if isinstance(real, layers.SavedLayer) else "_is_test"
    mode = t.look(get_field(t, layer, "__dict__") or NONE)
    is_set = t.is_singleton(table_of(t, mode).get(flag) or NONE, True)
    is_test = is_set != (flag == "training")
    if (holder := real._program_holder_dict.get(name)) is None:
        raise _left_to_paddle(f"it has no method {name}")
    try:
        method = layers.method_of(real, holder, is_test)
    except Unsupported as cause:
        raise _left_to_paddle(str(cause)) from None
    held = source.attribute("_program_holder_dict").item(name)
    return method, source.apply(layers.method_of, held, is_test, label=f"the saved {name}")


@handles(polyfills.keep_breaks_here)
def _keep_breaks_here(t: Tracer, /) -> Outcome:
    t.count_work()
    return NONE


@handles(polyfills.run)
def _run(t: Tracer, name: Variable, /, *arguments: Variable) -> Outcome:
    _, _, layer, *inputs = arguments
    method, source = _method_of(t, to_real(t, name), layer)
    program, recorder = method.program, t.recorder
    t.guards.append(holds("{}.digest == {}", source, method.digest))
    given = [t.look(each) for each in (*inputs, *_weights_of(t, method, source, layer))]
    if not all(isinstance(each, Tensor) for each in given):
        raise _left_to_paddle("one of its tensors is not dense")
    tensors = {each.node: each for each in given if isinstance(each, Tensor)}
    values: list[Any] = [each.node for each in given]  # type: ignore[attr-defined]
    for slot, value in zip(program.inputs, values):
        if value.meta.dtype != slot.dtype:
            raise _left_to_paddle(f"{slot.name} is {value.meta.dtype}, and not {slot.dtype}")

    known = recorder.known
    contents = Contents(lambda value: (known.real([value]) or [None])[0], known.sizes_in)
    grad_enabled = method.trains and recorder.grad_enabled
    emitter = ControlEmitter(
        program, contents, _symbol_maker(t), trains=method.trains, grad_enabled=grad_enabled
    )
    try:
        outputs = emitter.run_program(values)
    except BreakGraphError as error:
        where = error.reason.location
        error.reason.message = (
            f"at {where and where.name} in a saved program, {error.reason.message}"
        )
        error.reason.hint = "The program's parts are compiled, apart from the caller's graph."
        raise
    for statement in emitter.statements:
        recorder.append(statement, tensors)
    made = [tensors.get(value) or Tensor(value) for value in outputs]
    marked = [
        new_tuple(tensor, Constant(flag))
        for tensor, flag in zip(made, method.stop_gradients)
        if flag not in (None, tensor.node.meta.stop_gradient)
    ]
    return t.inline(polyfills.finish, new_list(*made), new_list(*marked))


def _symbol_maker(t: Tracer) -> NewSymbol | None:
    context = t.context
    if not (context and context.has_own_backend and context.may_select):
        return None
    births: list[int] = []

    def new_symbol(hint: int, minimum: int) -> Symbol:
        if not births:
            t.guards.append(is_same(pinned(context).attribute("may_select"), True))
            message = "a size that a saved program takes from data is needed"
            births.append(t.recorder.postpone(DataDependencyDynamicShapeBreak(message)))
        return t.recorder.selections.new_symbol(hint, births[0], minimum)

    return new_symbol


def _weights_of(
    t: Tracer, method: layers.SavedMethod, source: Source, layer: Variable
) -> list[Variable]:
    own = table_of(t, t.look(get_field(t, t.look(layer), "__dict__") or NONE))
    found = [table_of(t, t.look(own.get(table) or NONE)).get(key) for table, key in method.weights]
    if not all(found):
        raise _left_to_paddle("one of its weights has been removed")
    constants = source.attribute("program").attribute("constants")
    for place, real in enumerate(method.program.constants):
        t.recorder.buffers.add(constants.item(place))
        found.append(t.read(real, constants.item(place)))
    return [each for each in found if each]
