"""The common cases of helpers that would otherwise take most of a model's instructions.

A shortcut reads through the tracer, and so sees earlier writes and leaves the usual guards.
"""

from __future__ import annotations

import collections
import functools
import types
from typing import TYPE_CHECKING, Any

import paddle
from paddle.base import core, framework
from paddle.nn import Layer

from sot_core.bytecode import composites
from sot_core.bytecode.instructions import BytecodeProgram, Op
from sot_core.bytecode.layout import count_visible
from sot_core.tracer.attributes import bound_method
from sot_core.tracer.containers import Table, items_of, key_of, new_dict, table_of
from sot_core.tracer.fields import attributes_of
from sot_core.tracer.polyfills import containers as polyfills
from sot_core.tracer.polyfills import paddle as paddle_polyfills
from sot_core.tracer.registry import Outcome, handles, shortens
from sot_core.tracer.values import NONE, SCALARS, Constant, Object, Variable, new_tuple

if TYPE_CHECKING:
    from sot_core.tracer.frames import Frame
    from sot_core.tracer.interpreter import Tracer

_MEMBER_TABLES = ("_parameters", "_sub_layers", "_buffers")
_PLAIN_DICTS: tuple[type, ...] = (dict, collections.OrderedDict)
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_post_hooks")


@handles(composites.star_arguments)
def _star_arguments(t: Tracer, function: Variable, items: Variable) -> Outcome:
    if t.type_of(items) is tuple:
        return items
    return t.inline(composites.star_arguments, function, items)


@handles(composites.merge_keywords)
def _merge_keywords(t: Tracer, function: Variable, target: Variable, source: Variable) -> Outcome:
    if t.type_of(source) is dict and not table_of(t, target).keys():
        return _copy_entries(t, target, source)
    return t.inline(composites.merge_keywords, function, target, source)


@shortens(composites.context_methods)
def _context_methods(t: Tracer, frame: Frame) -> Variable | None:
    manager = frame.slots[0]
    members = [t.lookup(t.type_of(manager), name) for name in ("__enter__", "__exit__")]
    functions = [each for each in members if each and t.type_of(each) is types.FunctionType]
    if len(functions) < len(members):
        return None
    return new_tuple(*(bound_method(each, manager) for each in functions))


@shortens(paddle_polyfills._getitem)
def _size_item(t: Tracer, frame: Frame) -> Variable | None:
    size, key = frame.slots[:2]
    if type(key) is Constant and type(key.value) is int:
        items: list[Variable] = items_of(t, size)
        return items[key.value] if -len(items) <= key.value < len(items) else None
    return None


@shortens(polyfills.update)
def _update(t: Tracer, frame: Frame) -> Variable | None:
    target, source, keywords = frame.slots[:3]
    if not t.type_of(target) is t.type_of(source) is dict or table_of(t, keywords).keys():
        return None
    return _copy_entries(t, target, source)


def _copy_entries(t: Tracer, target: Variable, source: Variable) -> Variable:
    for key, value in table_of(t, source).items():
        table_of(t, target).set(key_of(t, key), value)
    return NONE


@shortens(composites.pair_up)
def _pair_up(t: Tracer, frame: Frame) -> Variable | None:
    items = items_of(t, frame.slots[0])
    if not all(t.type_of(key) is str for key in items[::2]):
        return None
    return new_dict(t, zip([key_of(t, key) for key in items[::2]], items[1::2]))


def _shortens_paddles(function: Any, names: str) -> Any:
    """Only while the function uses no other names than these, which the shortcut knows of."""
    code = getattr(function, "__code__", None)
    is_paddles = code is not None and code.co_filename.startswith(paddle.__path__[0])
    if is_paddles and set(function.__code__.co_names) <= set(names.split()):
        return shortens(function)
    return shortens()


@_shortens_paddles(
    framework.get_flags,
    "isinstance list tuple _global_flags is_public update ValueError str TypeError",
)
def _get_flags(t: Tracer, frame: Frame) -> Variable | None:
    given = frame.slots[0]
    parts = items_of(t, given) if t.type_of(given) in (list, tuple) else [given]
    names = [_name_in(t, each) for each in parts]
    if not all(name and _FLAGS.is_public(name) for name in names):
        return None
    return new_dict(t, [(name, t.observe(_read_flag, name)) for name in names])


_FLAGS = core.globals()


def _read_flag(name: str) -> Any:
    """A function of ours, which another process can find by its name."""
    return _FLAGS[name]


@_shortens_paddles(
    Layer.__call__,
    """in_to_static_mode _forward_pre_hooks _forward_post_hooks __class__ _build_once Layer _built
    in_dygraph_mode in_profiler_mode in_sot_simulation_mode forward _dygraph_call_func""",
)
def _call_layer(t: Tracer, frame: Frame) -> None:
    """Without hooks, the frame starts at the call of ``forward``, even under Paddle's profiler."""
    layer = frame.slots[0]
    hooks = [_table_in(t, layer, name) for name in _HOOK_TABLES]
    if not all(table and table.is_empty() for table in hooks):
        return
    if t.lookup(t.type_of(layer), "_build_once") is t.lookup(Layer, "_build_once"):
        t.recorder.reads_modes = True
        frame.index = _start_of_forward(frame.program)


@functools.lru_cache(maxsize=1)
def _start_of_forward(program: BytecodeProgram) -> int:
    """Where ``self.forward`` begins, with nothing on the stack; or else the frame's own start."""
    for index, (first, second) in enumerate(zip(program.instructions, program.instructions[1:])):
        loads_self = first.op is Op.LOAD_LOCAL and first.argument == 0
        if loads_self and second.op is Op.APPLY and second.argument == (getattr, 1, ("forward",)):
            return index if not count_visible(program.sites[index].layout) else 0
    return 0


@_shortens_paddles(
    Layer.__getattr__,
    """__dict__ _parameters in_to_static_mode _convert_into_variable _sub_layers _buffers object
    __getattribute__""",
)
def _get_member(t: Tracer, frame: Frame) -> Variable | None:
    layer, name = frame.slots[0], _name_in(t, frame.slots[1])
    if name:
        for kind in _MEMBER_TABLES:
            table = _table_in(t, layer, kind)
            if table is None:
                break
            if found := table.get(name):
                return found
    return None


@_shortens_paddles(
    Layer.__setattr__,
    """isinstance paddle jit dy2static program_translator StaticFunction object __setattr__
    _patched_name getattr type property __dict__ get framework Parameter ValueError len
    _loaddict_holder name set_value _buffers _sub_layers pir Value get_defining_op TypeError
    __name__ Layer _parameters core eager Tensor _non_persistable_buffer_names_set add unique_name
    generate Variable assign in_to_static_mode RuntimeError""",
)
def _set_plain(t: Tracer, frame: Frame) -> Variable | None:
    """A number, a string or their like goes where it would in any other object."""
    layer, name, value = frame.slots[0], _name_in(t, frame.slots[1]), frame.slots[2]
    if name is None or t.type_of(value) not in SCALARS or t.lookup(t.type_of(layer), name):
        return None
    tables = [_table_in(t, layer, kind) for kind in _MEMBER_TABLES]
    if not all(table and table.get(name) is None for table in tables):
        return None
    own = attributes_of(t, t.look(layer))
    assert own
    own.set(name, value)
    return NONE


def _name_in(t: Tracer, value: Variable) -> str | None:
    value = t.look(value)
    return value.value if type(value) is Constant and type(value.value) is str else None


def _table_in(t: Tracer, layer: Variable, name: str) -> Table | None:
    """``layer.name``, if that is a plain dict which takes no code to find."""
    layer, cls = t.look(layer), t.type_of(layer)
    is_plain = type(layer) is Object and type(t.lookup(cls, "__getattribute__")) is Constant
    own = attributes_of(t, layer) if is_plain and not t.lookup(cls, name) else None
    found = own.get(name) if own else None
    if found is None or t.type_of(found) not in _PLAIN_DICTS:
        return None
    return table_of(t, found)
