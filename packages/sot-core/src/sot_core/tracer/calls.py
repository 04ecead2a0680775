"""Calls: find a callable's handler, or bind its arguments and inline it."""

from __future__ import annotations

import inspect
import operator
import sys
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sot_core.errors import BreakGraphError
from sot_core.ops.shapes import operator_name
from sot_core.reasons import (
    BuiltinFunctionBreak,
    SideEffectBreak,
    UnsupportedPaddleAPIBreak,
)
from sot_core.runtime._hook import type_lookup
from sot_core.tracer import array_operands, folding, purity
from sot_core.tracer.containers import items_of, new_dict, table_of
from sot_core.tracer.fields import get_field
from sot_core.tracer.frames import Author, Frame, author_of, note_markers, program_of
from sot_core.tracer.polyfills.protocol import call_descriptor
from sot_core.tracer.registry import SHORTCUTS, Handler, Outcome, handler_of
from sot_core.tracer.values import (
    DESCRIPTORS,
    NONE,
    NOTHING,
    Constant,
    Generator,
    Object,
    Variable,
    new_tuple,
    unsupported,
)
from sot_guards import holds

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

Arguments = Sequence[Variable]
Keywords = dict[str, Variable]
Callee = tuple[Variable, types.CodeType, Variable, Author]
"""A function with what never changes about it: its code, its globals and its author."""

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, *DESCRIPTORS)
_BOUND_BUILTINS = (types.BuiltinMethodType, types.MethodWrapperType)
# Operations that fail if their method is missing, without trying another.
_OPERATIONS: dict[str, Any] = {
    "__call__": lambda function: function(),
    "__len__": len,
    **{
        f"__{name}__": getattr(operator, name)
        for name in ("getitem", "setitem", "delitem", "neg", "pos", "invert", "abs")
    },
}
_INPUT_AND_OUTPUT = ("print", "open", "input", "write", "warn", "flush")


def call(t: Tracer, function: Variable, args: Arguments, kwargs: Keywords) -> Outcome:
    function = t.look(function)
    if isinstance(function, Constant):
        return _call_constant(t, function, args, kwargs)
    if not isinstance(function, Object):
        raise unsupported("calling a number")
    if function in t.callees:
        return inline(t, function, args, kwargs)
    if function.source and (handler := _handler_of_object(function.real)):
        t.fix_identity(function)
        return _run_handler(t, handler, function.real, args, kwargs)
    if function.cls is types.FunctionType:
        return inline(t, function, args, kwargs)
    if function.cls is types.MethodType or function.cls in _BOUND_BUILTINS:
        unbound, receiver = _split_method(t, function)
        return call(t, unbound, [receiver, *args], kwargs)
    return call_special(t, function, "__call__", args, kwargs)


def apply(t: Tracer, function: Any, args: Arguments) -> Outcome:
    """``call``, for the functions that lowering puts in place of opcodes."""
    handler = handler_of(function)
    if handler is None or type(function) in DESCRIPTORS:
        return call(t, Constant(function), args, {})
    return _run_handler(t, handler, function, args, {})


def call_special(
    t: Tracer, owner: Variable, name: str, args: Arguments, kwargs: Keywords
) -> Outcome:
    """Calls a special method, which is looked up on the type alone."""
    cls = t.type_of(owner)
    method = t.lookup(cls, name)
    if method is None and name in _OPERATIONS:
        operands = [] if name == "__call__" else args
        raise folding.rejection(t, _OPERATIONS[name], owner, *operands)
    if method is None:
        raise unsupported(f"{cls.__name__}.{name}")
    return call_method(t, method, owner, args, kwargs)


def call_method(
    t: Tracer, method: Variable, owner: Variable, args: Arguments, kwargs: Keywords
) -> Outcome:
    if is_plain_method(t.type_of(method)):
        return call(t, method, [owner, *args], kwargs)
    return t.inline(call_descriptor, method, owner, new_tuple(*args), new_dict(t, kwargs.items()))


def is_plain_method(cls: type) -> bool:
    """Whether binding an instance of this class only supplies the first argument."""
    plain = (types.FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType)
    return cls in plain or cls.__name__ == "instancemethod"


def _handler_of_object(real: Any) -> Handler | None:
    if handler := handler_of(real):
        return handler
    if purity.is_pure(real):
        return lambda t, /, *args, **kwargs: folding.fold(t, real, args, kwargs)
    if type(real) in _FUNCTIONS and (name := operator_name(real)):
        return lambda t, /, *args, **kwargs: t.recorder.record(
            name, real, array_operands.converted(t, name, args), kwargs
        )
    return None


def _call_constant(t: Tracer, function: Constant, args: Arguments, kwargs: Keywords) -> Outcome:
    real = function.value
    needs_instance = type(real) in DESCRIPTORS and type(real) is not types.ClassMethodDescriptorType
    if needs_instance and not (args and issubclass(t.type_of(args[0]), real.__objclass__)):
        raise unsupported(f"{real.__qualname__} on another type")
    if handler := _handler_of_object(real):
        return _run_handler(t, handler, real, args, kwargs)
    if type(real) is types.FunctionType:
        return inline(t, function, args, kwargs)
    if isinstance(real, type) or type(type_lookup(type(real), "__call__", 0)) is types.FunctionType:
        return call_special(t, function, "__call__", args, kwargs)
    raise _cannot_look_inside(real)


def is_opaque(function: Variable) -> bool:
    """Whether it is a compiled function whose call breaks the graph before anything is done."""
    real = function.value if type(function) is Constant else None
    return type(real) is types.BuiltinFunctionType and not _handler_of_object(real)


def _cannot_look_inside(real: Any) -> BreakGraphError:
    name = getattr(real, "__qualname__", None) or getattr(real, "__name__", type(real).__name__)
    # Cython's own classes give a descriptor here.
    module = str(getattr(getattr(real, "__objclass__", real), "__module__", ""))
    if module.startswith("paddle"):
        return BreakGraphError(UnsupportedPaddleAPIBreak(f"{name} runs only eagerly"))
    if name.rpartition(".")[2] in _INPUT_AND_OUTPUT:
        return BreakGraphError(SideEffectBreak(f"{name} acts on the world outside the program"))
    return BreakGraphError(BuiltinFunctionBreak(f"{name} is compiled code"))


def _run_handler(
    t: Tracer, handler: Handler, real: Any, args: Arguments, kwargs: Keywords
) -> Outcome:
    try:
        return handler(t, *args, **kwargs)
    except TypeError:
        trace = sys.exc_info()[2]
        if trace and trace.tb_next:
            raise
    raise unsupported(f"{getattr(real, '__name__', 'a call')} with these arguments")


def _split_method(t: Tracer, method: Object) -> tuple[Variable, Variable]:
    receiver = get_field(t, method, "__self__") or NONE
    if method.cls is types.MethodType or not method.source:
        return get_field(t, method, "__func__") or NONE, receiver
    # A built-in method tells only its name; equality then proves which function it runs.
    real = method.real
    owner = t.type_of(receiver)
    unbound: Any = issubclass(owner, type) and type_lookup(real.__self__, real.__name__, None)
    if type(unbound) is types.ClassMethodDescriptorType:
        t.guards.append(holds("{}.__name__ == {}", method.source, real.__name__))
        return Constant(unbound), receiver
    for cls in owner.__mro__:
        unbound = vars(cls).get(real.__name__)
        if type(unbound) in DESCRIPTORS and unbound.__get__(real.__self__, owner) == real:
            template = "{0} == {1}.__get__({0}.__self__, type({0}.__self__))"
            t.guards.append(holds(template, method.source, unbound))
            return Constant(unbound), receiver
    raise _cannot_look_inside(real)


def inline(t: Tracer, function: Variable, args: Arguments, kwargs: Keywords) -> Outcome:
    key = id(function.value) if type(function) is Constant else function
    if (callee := t.callees.get(key)) is None:
        code_value = t.look(get_field(t, function, "__code__") or NONE)
        assert isinstance(code_value, Constant)
        # Closures of a library are known by their code.
        if handler := handler_of(code_value.value):
            return handler(t, function, *args, **kwargs)
        callee = t.callees[key] = _callee(t, function, code_value.value)
    _, code, namespace, author = callee
    frame = enter(t, function, code, _bind(t, function, code, args, kwargs), namespace, author)
    if shortcut := SHORTCUTS.get(id(code)):
        return shortcut(t, frame) or frame
    if not code.co_flags & inspect.CO_GENERATOR:
        return frame
    frame.generator = Generator(frame, born=t.step - 1)
    t.generators.append(frame.generator)
    t.births[t.step - 1] = t.location
    return frame.generator


def _callee(t: Tracer, function: Variable, code: types.CodeType) -> Callee:
    namespace = t.look(get_field(t, function, "__globals__") or NONE)
    real_namespace = namespace.value if isinstance(namespace, Constant) else namespace.real  # type: ignore[attr-defined]
    if real_namespace is None or code.co_flags & _ASYNC:
        raise unsupported(f"a call of {code.co_name}")
    author = author_of(code, real_namespace)
    if author is Author.TRANSLATOR:
        namespace = Constant(real_namespace)
    elif isinstance(namespace, Constant):
        namespace = t.pin(real_namespace)
    return function, code, namespace, author


def enter(
    t: Tracer,
    function: Variable,
    code: types.CodeType,
    parameters: Arguments,
    namespace: Variable,
    author: Author,
) -> Frame:
    program = program_of(code)
    if author is Author.USER and isinstance(function, Object):
        note_markers(function.real)
    cells = items_of(t, get_field(t, function, "__closure__") or NONE) if code.co_freevars else []
    unbound = [NOTHING] * (len(program.slots) - len(parameters) - len(cells))
    return Frame(program, namespace, [*parameters, *unbound, *cells], author)


def _bind(
    t: Tracer, function: Variable, code: types.CodeType, args: Arguments, kwargs: Keywords
) -> Arguments:
    """The parameters' values. A wrong call is made for real, to get CPython's own error."""
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    takes_more = code.co_flags & inspect.CO_VARARGS
    takes_others = code.co_flags & inspect.CO_VARKEYWORDS
    if len(args) == positional == named and not (kwargs or takes_more or takes_others):
        return args
    names = code.co_varnames[:named]
    bound, by_keyword = dict(zip(names[:positional], args)), names[code.co_posonlyargcount :]
    others = {}
    for name, value in kwargs.items():
        if name not in by_keyword:
            others[name] = value
        elif name in bound:
            raise _wrong_call(code)
        else:
            bound[name] = value
    if (others and not takes_others) or (len(args) > positional and not takes_more):
        raise _wrong_call(code)
    for index, name in enumerate(names):
        if name not in bound:
            default = _default(t, function, name, index - positional)
            if default is None:
                raise _wrong_call(code)
            bound[name] = default
    rest = [new_tuple(*args[positional:])] if takes_more else []
    return [
        *map(bound.__getitem__, names),
        *rest,
        *([new_dict(t, others.items())] if takes_others else []),
    ]


def _wrong_call(code: types.CodeType) -> BreakGraphError:
    return unsupported(f"a call of {code.co_name} with the wrong arguments")


def _default(t: Tracer, function: Variable, name: str, from_end: int) -> Variable | None:
    defaults = get_field(t, function, "__defaults__" if from_end < 0 else "__kwdefaults__") or NONE
    if t.is_singleton(defaults, None):
        return None
    if from_end >= 0:
        return table_of(t, defaults).get(name)
    items = items_of(t, defaults)
    return items[from_end] if -from_end <= len(items) else None
