"""What each opcode of CPython 3.9 to 3.13 becomes. One without a rule is ``UNSUPPORTED``."""

from __future__ import annotations

import builtins
import dis
import inspect
import operator
from collections.abc import Callable
from typing import Any

from sot_core.bytecode import composites, operations, patterns
from sot_core.bytecode.decoding import VERSION
from sot_core.bytecode.emitter import Emitter
from sot_core.bytecode.instructions import EXHAUSTED, UNBOUND, Op
from sot_core.bytecode.layout import BlockEntry, Kind, count_visible

Rule = Callable[[Emitter], None]
RULES: dict[str, Rule] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def unsupported(e: Emitter) -> None:
    e.emit(Op.UNSUPPORTED, e.site.opcode.name)


def _only_in_modules(effect: int) -> Rule:
    """Never simulated, but CPython can be given the frame further on."""

    def rule(e: Emitter) -> None:
        unsupported(e)
        e.declare(max(-effect, 0), *[Kind.VALUE] * max(effect, 0))
        e.flow_to(e.site.opcode.end)

    return rule


def _applies(function: Callable[..., Any], count: int) -> Rule:
    return lambda e: e.apply(function, count)


def _inspects(function: Callable[..., Any]) -> Rule:
    """Pushes a fact about the top value, which stays."""

    def rule(e: Emitter) -> None:
        e.copy()
        e.apply(function, 1)

    return rule


def _rotate(e: Emitter, count: int) -> None:
    e.rearrange(count, count - 1, *range(count - 1))


# In the order of BINARY_OP's argument.
_ARITHMETIC = {
    "ADD": (operator.add, operator.iadd),
    "AND": (operator.and_, operator.iand),
    "FLOOR_DIVIDE": (operator.floordiv, operator.ifloordiv),
    "LSHIFT": (operator.lshift, operator.ilshift),
    "MATRIX_MULTIPLY": (operator.matmul, operator.imatmul),
    "MULTIPLY": (operator.mul, operator.imul),
    "MODULO": (operator.mod, operator.imod),
    "OR": (operator.or_, operator.ior),
    "POWER": (operator.pow, operator.ipow),
    "RSHIFT": (operator.rshift, operator.irshift),
    "SUBTRACT": (operator.sub, operator.isub),
    "TRUE_DIVIDE": (operator.truediv, operator.itruediv),
    "XOR": (operator.xor, operator.ixor),
}
_BINARY_OPS = [pair[in_place] for in_place in (0, 1) for pair in _ARITHMETIC.values()]
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
_CONVERSIONS: dict[int, Callable[[Any], str]] = {1: str, 2: repr, 3: ascii}
_INTRINSICS: dict[int, Callable[[Any], Any]] = {5: operator.pos, 6: tuple}
_IMPORT_STAR = 2
_MODULE_EFFECTS = {"LOAD_NAME": 1, "STORE_NAME": -1, "DELETE_NAME": 0}
_MODULE_EFFECTS |= {"IMPORT_STAR": -1, "SETUP_ANNOTATIONS": 0}

RULES |= {name: _only_in_modules(effect) for name, effect in _MODULE_EFFECTS.items()}
RULES |= {f"BINARY_{name}": _applies(pair[0], 2) for name, pair in _ARITHMETIC.items()}
RULES |= {f"INPLACE_{name}": _applies(pair[1], 2) for name, pair in _ARITHMETIC.items()}
RULES |= {
    # The stack
    "POP_TOP": lambda e: e.rearrange(1),
    "DUP_TOP": lambda e: e.rearrange(1, 0, 0),
    "DUP_TOP_TWO": lambda e: e.rearrange(2, 0, 1, 0, 1),
    "ROT_TWO": lambda e: _rotate(e, 2),
    "ROT_THREE": lambda e: _rotate(e, 3),
    "ROT_FOUR": lambda e: _rotate(e, 4),
    "ROT_N": lambda e: _rotate(e, e.argument),
    "COPY": lambda e: e.rearrange(e.argument, *range(e.argument), 0),
    "SWAP": lambda e: e.rearrange(e.argument, e.argument - 1, *range(1, e.argument - 1), 0),
    "PUSH_NULL": lambda e: e.declare(0, Kind.NULL),
    # Constants and variables
    "LOAD_CONST": lambda e: e.const(e.code.co_consts[e.argument]),
    "LOAD_ASSERTION_ERROR": lambda e: e.const(AssertionError),
    "LOAD_BUILD_CLASS": lambda e: e.const(builtins.__build_class__),
    "LOAD_FAST": lambda e: _load_fast(e, e.argument),
    "LOAD_FAST_CHECK": lambda e: e.emit(Op.LOAD_LOCAL, e.argument),
    "STORE_FAST": lambda e: e.emit(Op.STORE_LOCAL, e.argument),
    "MAKE_CELL": lambda e: e.emit(Op.MAKE_CELL, e.argument),
    "LOAD_CLOSURE": lambda e: e.emit(Op.LOAD_SLOT, _cell_slot(e)),
    "LOAD_DEREF": lambda e: e.emit(Op.LOAD_CELL, _cell_slot(e)),
    "STORE_DEREF": lambda e: e.emit(Op.STORE_CELL, _cell_slot(e)),
    # Operators
    "UNARY_POSITIVE": _applies(operator.pos, 1),
    "UNARY_NEGATIVE": _applies(operator.neg, 1),
    "UNARY_INVERT": _applies(operator.invert, 1),
    "UNARY_NOT": _applies(operator.not_, 1),
    "TO_BOOL": _applies(operator.truth, 1),
    "BINARY_SUBSCR": _applies(operator.getitem, 2),
    "BINARY_OP": lambda e: e.apply(_BINARY_OPS[e.argument], 2),
    "IS_OP": lambda e: e.apply(operator.is_not if e.argument else operator.is_, 2),
    "DELETE_SUBSCR": lambda e: e.perform(operator.delitem, 2),
    "STORE_ATTR": lambda e: _set_attribute(e, e.name),
    "DELETE_ATTR": lambda e: e.perform(delattr, 1, e.name),
    "GET_ITER": _applies(iter, 1),
    # Containers and strings
    "BUILD_TUPLE": lambda e: e.apply(operations.build_tuple, e.argument),
    "BUILD_LIST": lambda e: e.apply(operations.build_list, e.argument),
    "BUILD_SLICE": lambda e: e.apply(slice, e.argument),
    "LIST_TO_TUPLE": _applies(tuple, 1),
    "LIST_APPEND": lambda e: _add_to_container(e, list.append),
    "LIST_EXTEND": lambda e: _add_to_container(e, composites.extend_list),
    "SET_ADD": lambda e: _add_to_container(e, set.add),
    "SET_UPDATE": lambda e: _add_to_container(e, set.update),
    "MAP_ADD": lambda e: _add_to_container(e, dict.__setitem__, 2),
    "DICT_UPDATE": lambda e: _add_to_container(e, composites.update_dict),
    "CONVERT_VALUE": lambda e: e.apply(_CONVERSIONS[e.argument], 1),
    "FORMAT_SIMPLE": _applies(format, 1),
    "FORMAT_WITH_SPEC": _applies(format, 2),
    # Pattern matching
    "GET_LEN": _inspects(len),
    "MATCH_MAPPING": _inspects(patterns.is_mapping),
    "MATCH_SEQUENCE": _inspects(patterns.is_sequence),
    # Control flow
    "RETURN_VALUE": lambda e: e.emit(Op.RETURN),
    "YIELD_VALUE": lambda e: e.emit(Op.YIELD),
    "END_FOR": lambda e: e.drop(2 if VERSION < (3, 13) else 1),
    "END_SEND": lambda e: e.rearrange(2, 1),
    # What a new generator is first sent does not exist here; the POP_TOP that follows drops this.
    "RETURN_GENERATOR": lambda e: e.declare(0, Kind.NULL),
    "RERAISE": lambda e: e.emit(Op.RERAISE),
}


@lowers("NOP", "RESUME", "GEN_START", "COPY_FREE_VARS")
def _nothing(e: Emitter) -> None:
    pass


# Variables


def _cell_slot(e: Emitter) -> int:
    if VERSION >= (3, 11):
        return e.argument
    return e.slots.index((e.code.co_cellvars + e.code.co_freevars)[e.argument])


def _load_fast(e: Emitter, slot: int) -> None:
    # From 3.13 this opcode also loads the cells of a new closure.
    is_cell = e.slots[slot] in e.code.co_cellvars or slot >= e.code.co_nlocals
    e.emit(Op.LOAD_SLOT if is_cell else Op.LOAD_LOCAL, slot)


@lowers("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST")
def _two_locals(e: Emitter) -> None:
    for verb, slot in zip(e.site.opcode.name.split("_")[::2], divmod(e.argument, 16)):
        if verb == "LOAD":
            _load_fast(e, slot)
        else:
            e.emit(Op.STORE_LOCAL, slot)
    if e.site.opcode.name == "STORE_FAST_LOAD_FAST":
        e.declare(1, Kind.VALUE)


@lowers("LOAD_FAST_AND_CLEAR")
def _put_local_aside(e: Emitter) -> None:
    e.emit(Op.LOAD_SLOT, e.argument)
    e.const(UNBOUND)
    e.emit(Op.STORE_LOCAL, e.argument)
    e.declare(0, Kind.NULLABLE)


def _unbind(e: Emitter, load: Op, store: Op, slot: int) -> None:
    e.emit(load, slot)
    e.drop()
    e.const(UNBOUND)
    e.emit(store, slot)


RULES["DELETE_FAST"] = lambda e: _unbind(e, Op.LOAD_LOCAL, Op.STORE_LOCAL, e.argument)
RULES["DELETE_DEREF"] = lambda e: _unbind(e, Op.LOAD_CELL, Op.STORE_CELL, _cell_slot(e))

_CALLABLE = (Kind.NULL, Kind.VALUE) if VERSION < (3, 13) else (Kind.VALUE, Kind.NULL)


@lowers("LOAD_GLOBAL")
def _load_global(e: Emitter) -> None:
    index, for_call = divmod(e.argument, 2 if VERSION >= (3, 11) else 1)
    e.emit(Op.LOAD_GLOBAL, e.code.co_names[index])
    if for_call:
        e.declare(0, *_CALLABLE)


@lowers("STORE_GLOBAL")
def _store_global(e: Emitter) -> None:
    e.emit(Op.GLOBALS)
    e.const(e.name)
    e.shuffle(3, 1, 2, 0)
    e.perform(dict.__setitem__, 3)


@lowers("DELETE_GLOBAL")
def _delete_global(e: Emitter) -> None:
    e.emit(Op.GLOBALS)
    e.perform(composites.delete_global, 1, e.name)


@lowers("IMPORT_NAME")
def _import_name(e: Emitter) -> None:
    e.emit(Op.GLOBALS)
    e.apply(composites.import_name, 3, e.name)


@lowers("IMPORT_FROM")
def _import_from(e: Emitter) -> None:
    e.copy()
    e.apply(composites.import_from, 1, e.name)


# Attributes, items and operators


@lowers("LOAD_ATTR", "LOAD_METHOD")
def _load_attribute(e: Emitter) -> None:
    index, for_call = divmod(e.argument, 2 if VERSION >= (3, 12) else 1)
    e.apply(getattr, 1, e.code.co_names[index])
    if for_call or e.site.opcode.name == "LOAD_METHOD":
        e.declare(1, *_CALLABLE)


@lowers("LOAD_SUPER_ATTR")
def _load_super_attribute(e: Emitter) -> None:
    if e.argument & 2:
        e.emit(Op.CALL, (2, ()))
    else:
        e.apply(composites.implicit_super, 3)
    e.apply(getattr, 1, e.code.co_names[e.argument >> 2])
    if e.argument & 1:
        e.declare(3, *_CALLABLE)


def _set_attribute(e: Emitter, name: str) -> None:
    e.const(name)
    e.shuffle(3, 1, 2, 0)
    e.perform(setattr, 3)


@lowers("STORE_SUBSCR")
def _store_item(e: Emitter) -> None:
    e.shuffle(3, 1, 2, 0)
    e.perform(operator.setitem, 3)


@lowers("BINARY_SLICE")
def _load_slice(e: Emitter) -> None:
    e.apply(slice, 2)
    e.apply(operator.getitem, 2)


@lowers("STORE_SLICE")
def _store_slice(e: Emitter) -> None:
    e.apply(slice, 2)
    _store_item(e)


@lowers("COMPARE_OP")
def _compare(e: Emitter) -> None:
    shift = 5 if VERSION >= (3, 13) else 4 if VERSION >= (3, 12) else 0
    e.apply(_COMPARISONS[e.argument >> shift], 2)
    if VERSION >= (3, 13) and e.argument & 16:
        e.apply(operator.truth, 1)


@lowers("CONTAINS_OP")
def _contains(e: Emitter) -> None:
    e.swap()
    e.apply(operator.contains, 2)
    if e.argument:
        e.apply(operator.not_, 1)


@lowers("CALL_INTRINSIC_1")
def _intrinsic(e: Emitter) -> None:
    if e.argument in _INTRINSICS:
        e.apply(_INTRINSICS[e.argument], 1)
    elif e.argument == _IMPORT_STAR:
        _only_in_modules(0)(e)
    else:
        unsupported(e)


# Containers and strings


@lowers("BUILD_SET")
def _build_set(e: Emitter) -> None:
    e.apply(operations.build_tuple, e.argument)
    e.apply(set, 1)


@lowers("BUILD_MAP")
def _build_dict(e: Emitter) -> None:
    if e.argument:
        e.apply(operations.build_tuple, 2 * e.argument)
    e.apply(*((composites.pair_up, 1) if e.argument else (dict, 0)))


@lowers("BUILD_CONST_KEY_MAP")
def _build_dict_from_keys(e: Emitter) -> None:
    e.shuffle(e.argument + 1, e.argument, *range(e.argument))
    e.apply(operations.build_tuple, e.argument)
    e.apply(composites.zip_dict, 2)


def _add_to_container(e: Emitter, function: Callable[..., Any], count: int = 1) -> None:
    depth = count_visible(e.top(e.argument + count))
    e.shuffle(depth, *range(depth - count), 0, *range(depth - count, depth))
    e.perform(function, count + 1)


@lowers("DICT_MERGE")
def _merge_keywords(e: Emitter) -> None:
    e.shuffle(4, 0, 1, 2, 0, 2, 3)  # The function lies below its positional arguments.
    e.perform(composites.merge_keywords, 3)


@lowers("UNPACK_SEQUENCE")
def _unpack(e: Emitter) -> None:
    e.apply(composites.unpack, 1, e.argument)
    e.emit(Op.SPREAD, e.argument)


@lowers("UNPACK_EX")
def _unpack_starred(e: Emitter) -> None:
    after, before = divmod(e.argument, 256)
    e.apply(composites.unpack_starred, 1, before, after)
    e.emit(Op.SPREAD, before + 1 + after)


@lowers("FORMAT_VALUE")
def _format_value(e: Emitter) -> None:
    count = 2 if e.argument & 4 else 1
    if e.argument & 3:
        e.shuffle(count, *reversed(range(count)))
        e.apply(_CONVERSIONS[e.argument & 3], 1)
        e.shuffle(count, *reversed(range(count)))
    e.apply(format, count)


@lowers("BUILD_STRING")
def _build_string(e: Emitter) -> None:
    e.apply(operations.build_tuple, e.argument)
    e.const("")
    e.swap()
    e.apply(str.join, 2)


# Calls and functions


@lowers("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW")
def _call(e: Emitter) -> None:
    # Of two callable entries, one is NULL or else the second is an argument.
    entries = e.argument + (1 if e.site.opcode.name.startswith("CALL_FUNCTION") else 2)
    e.emit(Op.CALL, (count_visible(e.top(entries)) - 1, e.site.opcode.keywords))
    e.declare(entries, Kind.VALUE)


@lowers("CALL_FUNCTION_EX")
def _call_unpacked(e: Emitter) -> None:
    has_keywords = e.argument & 1
    if not has_keywords:
        e.apply(dict, 0)
    e.shuffle(3, 0, 2, 0, 1)
    e.apply(composites.star_arguments, 2)
    e.swap()
    e.apply(operations.call_unpacked, 3)
    e.declare(has_keywords + (3 if VERSION >= (3, 11) else 2), Kind.VALUE)


@lowers("MAKE_FUNCTION")
def _make_function(e: Emitter) -> None:
    attributes = {4: "__annotations__", 2: "__kwdefaults__", 1: "__defaults__"}
    names = [name for flag, name in attributes.items() if e.argument & flag]
    has_closure = bool(e.argument & 8)
    if VERSION < (3, 11):
        names.insert(0, "__qualname__")
        e.shuffle(2 + has_closure, 1 + has_closure, *range(1 + has_closure))
    if has_closure:
        e.emit(Op.GLOBALS)
        e.shuffle(3, 1, 2, 0)
    else:
        e.emit(Op.GLOBALS)
        e.const(None)
    e.apply(operations.make_function, 3)
    for name in names:
        if name == "__annotations__" and VERSION >= (3, 10):
            e.swap()
            e.apply(composites.pair_up, 1)
            e.swap()
        e.shuffle(2, 1, 0, 1)
        _set_attribute(e, name)


@lowers("RETURN_CONST")
def _return_constant(e: Emitter) -> None:
    e.const(e.code.co_consts[e.argument])
    e.emit(Op.RETURN)


# Jumps, loops and generators


@lowers("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
def _jump(e: Emitter) -> None:
    e.jump(e.site.opcode.target)


@lowers(*(name for name in dis.opmap if name.startswith("POP_JUMP_")))
def _branch(e: Emitter) -> None:
    opcode = e.site.opcode
    if opcode.name.endswith("NONE"):
        e.branch(None, not opcode.name.endswith("NOT_NONE"), opcode.target)
        return
    if VERSION < (3, 13):
        e.apply(operator.truth, 1)
    e.branch(True, opcode.name.endswith("TRUE"), opcode.target)


@lowers("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
def _short_circuit(e: Emitter) -> None:
    e.copy()
    e.apply(operator.truth, 1)
    e.branch(True, "TRUE" in e.site.opcode.name, e.site.opcode.target)
    e.drop()


@lowers("FOR_ITER")
def _for_iter(e: Emitter) -> None:
    e.copy()
    e.apply(operations.advance, 1)
    e.copy()
    if VERSION >= (3, 12):
        e.branch(EXHAUSTED, True, e.site.opcode.target)
    else:
        e.branch(EXHAUSTED, False, e.site.opcode.end)
        e.drop(2)
        e.jump(e.site.opcode.target)


@lowers("GET_YIELD_FROM_ITER")
def _delegate_iterator(e: Emitter) -> None:
    if e.code.co_flags & inspect.CO_ITERABLE_COROUTINE:
        unsupported(e)
    else:
        e.apply(iter, 1)


@lowers("YIELD_FROM", "SEND")
def _delegate(e: Emitter) -> None:
    e.drop()
    e.emit(Op.DELEGATE)
    if VERSION >= (3, 12):
        e.declare(2, Kind.NULL, Kind.VALUE)
    if VERSION >= (3, 11):
        e.jump(e.site.opcode.target)


# Exceptions


@lowers("RAISE_VARARGS")
def _raise(e: Emitter) -> None:
    makers: tuple[Callable[..., Any], ...]
    makers = (composites.active_exception, composites.make_exception, composites.chain_exception)
    e.apply(makers[e.argument], e.argument)
    e.emit(Op.RAISE if e.argument else Op.RERAISE)


@lowers("SETUP_FINALLY")
def _open_block(e: Emitter) -> None:
    e.blocks += (BlockEntry(e.site.opcode.target, len(e.site.layout)),)


@lowers("POP_BLOCK")
def _close_block(e: Emitter) -> None:
    e.blocks = e.blocks[:-1]


@lowers("PUSH_EXC_INFO")
def begin_handler(e: Emitter) -> None:
    e.emit(Op.LOAD_HANDLED)
    e.shuffle(2, 1, 0, 0)
    e.emit(Op.STORE_HANDLED)
    e.declare(1, Kind.SAVED, Kind.VALUE)


@lowers("POP_EXCEPT")
def _end_handler(e: Emitter) -> None:
    e.emit(Op.STORE_HANDLED)
    if VERSION < (3, 11):
        e.declare(3)
        _close_block(e)


@lowers("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")
def _match_exception(e: Emitter) -> None:
    e.shuffle(2, 0, 0, 1)
    e.apply(composites.exception_matches, 2)
    if VERSION < (3, 11):
        e.declare(2, Kind.VALUE)
        e.branch(True, False, e.site.opcode.target)


@lowers("BEFORE_WITH", "SETUP_WITH")
def _enter_context(e: Emitter) -> None:
    e.apply(composites.context_methods, 1)
    e.emit(Op.SPREAD, 2)
    e.emit(Op.CALL, (0, ()))
    if VERSION < (3, 11):
        _open_block(e)


@lowers("WITH_EXCEPT_START")
def _exit_context_with_exception(e: Emitter) -> None:
    e.shuffle(3, 0, 1, 2, 0, 2, 2)
    e.apply(type, 1)
    e.shuffle(2, 1, 0, 0)
    e.apply(getattr, 1, "__traceback__")
    if VERSION >= (3, 11):
        e.emit(Op.CALL, (3, ()))
        return
    # The traceback is on CPython's stack, and is raised again without what __exit__ has added.
    e.shuffle(4, 2, 3, 0, 1, 2, 3)
    e.emit(Op.CALL, (3, ()))
    e.shuffle(3, 2, 1, 0)
    _set_attribute(e, "__traceback__")


# Pattern matching


def _report_match(e: Emitter) -> None:
    if VERSION < (3, 11):
        e.copy()
        e.const(None)
        e.apply(operator.is_not, 2)


@lowers("MATCH_KEYS")
def _match_keys(e: Emitter) -> None:
    e.shuffle(2, 0, 1, 0, 1)
    e.apply(patterns.match_keys, 2)
    _report_match(e)


@lowers("MATCH_CLASS")
def _match_class(e: Emitter) -> None:
    e.apply(patterns.match_class, 3, e.argument)
    _report_match(e)


@lowers("COPY_DICT_WITHOUT_KEYS")
def _match_rest(e: Emitter) -> None:
    e.shuffle(2, 0, 0, 1)
    e.apply(patterns.without_keys, 2)
