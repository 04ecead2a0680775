"""Finds the program behind a loaded layer's method, in PIR whichever way it was saved."""

from __future__ import annotations

import itertools
import linecache
import weakref
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core
from paddle.jit.pir_translated_layer import PirTranslatedLayer
from paddle.jit.translated_layer import TranslatedLayer

from sot_core.saved.writer import ProgramWriter, Unwritable
from sot_core.signals import is_from_signal

RUNNERS = [
    cls._execution_method_creator("forward", None).__code__
    for cls in (PirTranslatedLayer, TranslatedLayer)
]
"""The code of every method of a loaded layer."""

_functions: weakref.WeakKeyDictionary[Any, Callable[..., Any] | str] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)


def call(function: Callable[..., Any], method: Any, layer: Any, /, *inputs: Any) -> Any:
    """What the tracer follows in place of ``method(layer, *inputs)``."""
    try:
        return function(layer, *inputs)
    except Exception as error:
        failure = error
    return ask_paddle(failure, method, layer, *inputs)


def ask_paddle(failure: Exception, method: Any, layer: Any, /, *inputs: Any) -> Any:
    """The program has changed nothing so far, and Paddle has the last word on what it rejects."""
    if is_from_signal(failure):
        raise failure
    return method(layer, *inputs)


def function_for(layer: Any, holder: Any) -> Callable[..., Any]:
    """``function(layer, *inputs)`` does what the program does in evaluation mode.

    Raises ``Unwritable`` if Paddle has to run the program.
    """
    if holder not in _functions:
        try:
            _functions[holder] = _define(_written(layer, holder))
        except Unwritable as reason:
            _functions[holder] = str(reason)
    found = _functions[holder]
    if isinstance(found, str):
        raise Unwritable(found)
    return found


def _written(layer: Any, holder: Any) -> ProgramWriter:
    is_legacy = isinstance(layer, TranslatedLayer)

    def weight(name: str) -> str:
        saved_name = name if is_legacy else holder._suffix_varname_dict.get(name)
        own = layer._persistable_var_name_dict.get(saved_name)
        if own is None:
            raise Unwritable(f"the weight {name} was not loaded")
        return f"layer.{'_parameters' if own in layer._parameters else '_buffers'}[{own!r}]"

    if is_legacy:
        program, inputs, outputs = _from_legacy(holder)
        leaves = [False] * len(outputs)
    else:
        program, inputs, outputs = holder.infer_program, holder.input_vars, holder.output_vars
        leaves = [not value.stop_gradient for value in outputs]
    writer = ProgramWriter(weight)
    writer.function(program.global_block(), inputs, outputs, leaves)
    return writer


def _from_legacy(holder: Any) -> tuple[Any, list[Any], list[Any]]:
    """The loader has taken out the operators that name the inputs and outputs. They go back in."""
    desc = core.ProgramDesc(holder.infer_program)
    block = desc.block(0)
    ends = (
        ("feed", holder.input_descs, block._prepend_op, core.VarDesc.VarType.FEED_MINIBATCH),
        ("fetch", holder.output_descs, block.append_op, core.VarDesc.VarType.FETCH_LIST),
    )
    for kind, variables, new_op, store_type in ends:
        store = block.var(kind.encode())
        store.set_type(store_type)
        store.set_persistable(True)
        for column, variable in enumerate(variables):
            source, target = (kind, variable.name()) if kind == "feed" else (variable.name(), kind)
            op = new_op()
            op.set_type(kind)
            op.set_input("X", [source])
            op.set_output("Out", [target])
            op._set_attr("col", column)
    try:
        program = paddle.pir.translate_to_pir(desc)
    except (RuntimeError, ValueError, NotImplementedError) as error:
        if is_from_signal(error):
            raise
        raise Unwritable(f"Paddle cannot turn this legacy program into PIR: {error}") from None

    def ordered(name: str) -> list[Any]:
        ops = [op for op in program.global_block().ops if op.name() == name]
        return sorted(ops, key=lambda op: op.attrs()["col"])

    inputs = [op.result(0) for op in ordered("pd_op.feed")]
    return program, inputs, [op.operand_source(0) for op in ordered("pd_op.fetch")]


def _define(writer: ProgramWriter) -> Callable[..., Any]:
    filename, lines = f"<saved program {next(_numbers)}>", [f"{each}\n" for each in writer.lines]
    namespace = dict(writer.namespace)
    exec(compile("".join(lines), filename, "exec"), namespace)
    function: Callable[..., Any] = namespace.pop("forward")
    # So that reports and tracebacks show the line.
    linecache.cache[filename] = 0, None, lines, filename
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function
