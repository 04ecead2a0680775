"""Writes a loop nest as vectorised C. Sizes, strides and constants become arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sot_compiler.codegen import expressions
from sot_compiler.codegen.calls import Call
from sot_compiler.ir import FLOATS, PRIMITIVES
from sot_compiler.ir.dtypes import item_bytes
from sot_compiler.ir.symbols import Expr, Size, divides, hint, product, same, surely
from sot_compiler.schedule.loops import Instruction, Loop, cost
from sot_compiler.views import Home, Index

_WIDEST_VECTOR = 16
_FEW_PIECES, _MANY_PIECES, _CYCLES_FOR_MANY = 8, 64, 30_000
_ACCESS_CYCLES = 2
"""What is large enough for several threads does not fit in the level 1 cache."""
_CHUNK = 64
"""Threads share a vectorised variable in pieces of this many elements."""
_COMBINE = {name: each.combines for name, each in PRIMITIVES.items() if each.combines}
_PREFIXES = {"float32": "vf", "int32": "vi"}
"""Of the functions in vector.h."""
_FOLD = {"sum": "vf_sum", "max": "vf_maximum_lane", "min": "vf_minimum_lane"}


def write_loop(loop: Loop) -> Call:
    return _Writer(loop).call


@dataclass
class _Scope:
    """The body of one C loop."""

    variables: int
    lines: list[str] = field(default_factory=list)
    names: dict[object, str] = field(default_factory=dict)


class _Writer:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.code = loop, loop.code
        self.call = call = Call(loop.name)
        self.sweeps, self.dependence = loop.sweeps(), loop.dependence()
        self.last = len(loop.sizes) - 1
        self.vector_bit = 1 << self.last if self._suits_vectors() else 0
        self.lanes = "VF"
        """How many lanes are in use."""
        self.declarations: dict[str, str] = {}
        self.scopes = [_Scope(0)]
        self.count = 0

        outer = loop.variables(reduced=False)
        work = sum(
            _ACCESS_CYCLES if e.buffer else cost(e.op) for e in loop.code if e.op != "constant"
        )
        call.cycles = product(loop.sizes) * work // (8 if self.vector_bit else 1)
        self.shared = self._shared_variables(outer)
        call.count = product([self._pieces(variable) for variable in self.shared])
        self._nest(outer, self._sweep_all)
        lines = [*self.declarations.values(), "int failed = 0;", *self.scopes[0].lines]
        call.code = "\n".join([*lines, "return failed;"])
        # Loads are hoisted out of inner loops, so an empty nest must not even begin.
        call.work = [product(loop.sizes[variable] for variable in outer)]
        indirect = (e.buffer for e in loop.code if e.buffer and e.offsets)
        call.needs = [(product(loop.sizes), buffer.size) for buffer in indirect]

    def _suits_vectors(self) -> bool:
        loop = self.loop
        if not loop.sizes or surely(loop.sizes[-1] < 4):
            return False
        varying = [e for e, bits in zip(self.code, self.dependence) if bits >> self.last]
        for each in varying:
            if each.is_cumulative and loop.reduced[-1]:
                return False
            if each.is_store and each.offsets and self._may_collide(each):
                return False
        if any(each.dtype == "float32" and not each.buffer for each in varying):
            return True
        if loop.reduced[-1] and any(e.is_reduction and item_bytes(e.dtype) > 4 for e in self.code):
            return False  # A total that is wider than a register would stay in memory.
        is_narrow = all(each.dtype in ("float32", "int32", "bool") for each in varying)
        return is_narrow or (hint(loop.sizes[-1]) >= 64 and all(map(self._has_vectors, varying)))

    def _has_vectors(self, each: Instruction) -> bool:
        if each.index:
            return same(each.index.strides[-1], 1) and not each.offsets
        operand = self.code[each.args[-1]].dtype
        return bool(expressions.vector(_COMBINE.get(each.op, each.op), operand, each.dtype))

    def _pieces(self, variable: int) -> Size:
        size = self.loop.sizes[variable]
        return (size + _CHUNK - 1) // _CHUNK if self._is_lanes(variable) else size

    def _shared_variables(self, variables: Sequence[int]) -> list[int]:
        """The outermost that is long enough to go round; and another, if that leaves cores idle."""
        lengths = {v: hint(self._pieces(v)) for v in variables if self._may_share(v)}
        ranked = sorted(lengths, key=lambda variable: -min(lengths[variable], _FEW_PIECES))
        is_long = hint(self.call.cycles) >= _CYCLES_FOR_MANY
        if is_long and len(ranked) > 1 and lengths[ranked[0]] < _MANY_PIECES:
            return sorted(each for each in ranked[:2] if lengths[each] > 1) or ranked[:1]
        return ranked[:1]

    def _may_share(self, variable: int) -> bool:
        """Whether each element that is added to, or scattered to, belongs to one of its values."""
        for each in self.code:
            is_scatter = each.is_store and each.offsets and self.loop.is_ordered
            if not (is_scatter or each.op == "accumulate"):
                continue
            assert each.index
            stride = each.index.strides[variable]
            if same(stride, 0) or any(self.dependence[at] >> variable & 1 for at in each.offsets):
                return False
            if is_scatter and not self._is_lanes(variable) and abs(hint(stride)) < _CHUNK:
                return False  # The threads would fight over cache lines.
        return True

    def _share_of(self, variable: int) -> tuple[str, str]:
        """The bounds of a thread's pieces. With two variables, a step counts pairs of pieces."""
        if len(self.shared) == 1:
            return "begin", "end"
        outer, inner = self.shared
        row = self._integer(self._pieces(inner))
        if variable == outer:
            return f"begin / {row}", f"(end - 1) / {row} + 1"
        return f"MAX(begin - i{outer} * {row}, 0)", f"(end - i{outer} * {row})"

    def _may_collide(self, scatter: Instruction) -> bool:
        """Whether two lanes could write to one element."""
        assert scatter.index
        is_computed = self.dependence[scatter.args[1]] >> self.last
        return bool(is_computed) or same(scatter.index.strides[-1], 0)

    def _is_lanes(self, variable: int) -> bool:
        return bool(self.vector_bit >> variable & 1)

    def _is_vector(self, number: int) -> bool:
        return bool(self.dependence[number] & self.vector_bit)

    # Arguments

    def _integer(self, value: Size) -> str:
        if isinstance(value, int) and value in (0, 1):
            return str(value)
        place = self.call.number(value)
        self.declarations[f"n{place}"] = f"const int64_t n{place} = n[{place}].integer;"
        return f"n{place}"

    def _constant(self, each: Instruction) -> str:
        value, is_real = each.number, each.dtype in FLOATS
        if not isinstance(value, Expr) and value in (0, 1, -1, 0.5, 2):
            if each.dtype == "bool":
                return str(int(value != 0))
            return repr(float(value) if is_real else int(value))
        if each.dtype == "bool":
            return f"n[{self.call.number(value, is_real=True)}].real != 0"
        return f"n[{self.call.number(value, is_real=is_real)}].{'real' if is_real else 'integer'}"

    def _offset(self, index: Index) -> str:
        terms = [
            f"i{variable}" if same(stride, 1) else f"i{variable} * {self._integer(stride)}"
            for variable, stride in enumerate(index.strides)
            if not same(stride, 0)
        ]
        return " + ".join(terms) or "0"

    def _address(self, each: Instruction) -> str:
        assert each.buffer and each.index
        place = self.call.pointer(each.buffer, each.index.offset)
        self.declarations[f"p{place}"] = f"s_{each.dtype} *const p{place} = p[{place}];"
        return f"p{place} + {self._offset(each.index)}"

    # Loops

    def _nest(self, variables: Sequence[int], body: Callable[[], None]) -> None:
        if not variables:
            body()
            return
        variable, name = variables[0], f"i{variables[0]}"
        size = self.loop.sizes[variable]
        begin, end = "0", self._integer(size)
        has_tail = not divides(_WIDEST_VECTOR, size)
        if self.loop.ragged and self.loop.ragged[1] == variable:
            block, _, total = self.loop.ragged
            end, has_tail = f"MIN({end}, {self._integer(total)} - i{block} * {end})", True
        if variable in self.shared:
            begin, last = self._share_of(variable)
            end = (
                f"MIN({end}, {last} * {_CHUNK})"
                if self._is_lanes(variable)
                else f"MIN({end}, {last})"
            )
        if not self._is_lanes(variable):
            lines = self._body(variable, lambda: self._nest(variables[1:], body))
            lines = _braced(f"for (int64_t {name} = {begin}; {name} < {end}; {name}++)", lines)
        else:
            lines = [f"int64_t {name} = {begin} * {_CHUNK}, stop = {end};"]
            lines += _braced(
                f"for (; {name} + VF <= stop; {name} += VF)", self._body(variable, body)
            )
            if has_tail:
                self.lanes = "lanes"
                tail = [f"int lanes = stop - {name};", *self._body(variable, body)]
                lines += _braced(f"if ({name} < stop)", tail)
                self.lanes = "VF"
            lines = _braced("", lines)
        self.scopes[-1].lines += lines

    def _body(self, variable: int, write: Callable[[], None]) -> list[str]:
        """Whatever does not depend on the variable lands before the loop, in the outer scopes."""
        self.scopes.append(_Scope(self.scopes[-1].variables | 1 << variable))
        write()
        return self.scopes.pop().lines

    def _line(self, line: str) -> None:
        self.scopes[-1].lines.append(line)

    def _sweep_all(self) -> None:
        inner = self.loop.variables(reduced=True)
        inner_bits = sum(1 << variable for variable in inner)
        effects = self.loop.effects()
        # An update in place must not be stored before the old contents have been loaded.
        if not inner:
            written = {buffer for buffer in self.loop.writes if buffer.home is Home.TENSOR}
            for number, each in enumerate(self.code):
                if each.op == "load" and each.buffer in written:
                    self._value(number)
        for sweep in range(max(self.sweeps) + 1):
            due = [number for number in effects if self.sweeps[number] == sweep]
            inside = [number for number in due if self.dependence[number] & inner_bits]
            for number in due:
                if number not in inside:
                    self._effect(number)
            reducers = [
                number
                for number, each in enumerate(self.code)
                if each.op in _COMBINE
                and self.sweeps[number] == (sweep + 1 if each.is_reduction else sweep)
            ]
            if inside or reducers:
                self._sweep(inner, inside, reducers)

    def _sweep(self, inner: Sequence[int], effects: Sequence[int], reducers: Sequence[int]) -> None:
        is_vector = bool(self.vector_bit)
        totals = {}
        for number in reducers:
            each = self.code[number]
            start = _identity(each.op, each.dtype)
            start = expressions.splat(each.dtype, start) if is_vector else start
            totals[number] = self._define(self.scopes[-1], each.dtype, is_vector, start)

        def body() -> None:
            for number, total in totals.items():
                each, scope = self.code[number], self.scopes[-1]
                term = self._as(each.args[0], is_vector)
                if self.lanes != "VF" and self.loop.reduced[-1]:
                    neutral = expressions.splat(each.dtype, _identity(each.op, each.dtype))
                    operands = ["(vi_iota() < lanes)", term, neutral]
                    chosen = _apply(
                        "where", ["bool", each.dtype, each.dtype], each.dtype, operands, True
                    )
                    term = self._define(scope, each.dtype, True, chosen)
                dtypes = [each.dtype] * 2
                combined = _apply(_COMBINE[each.op], dtypes, each.dtype, [total, term], is_vector)
                self._line(f"{total} = {combined};")
                if each.is_cumulative:
                    scope.names[number] = total
            for number in effects:
                self._effect(number)

        self._nest(inner, body)
        for number, total in totals.items():
            if is_vector and self.loop.reduced[-1]:
                total = self._fold(self.code[number], total)
            self.scopes[-1].names[number] = total

    def _fold(self, each: Instruction, lanes: str) -> str:
        """Reduces the lanes of a vector."""
        if each.dtype == "float32" and each.op in _FOLD:
            return self._define(self.scopes[-1], each.dtype, False, f"{_FOLD[each.op]}({lanes})")
        total = self._define(self.scopes[-1], each.dtype, False, _identity(each.op, each.dtype))
        template = expressions.scalar(_COMBINE[each.op], each.dtype, each.dtype)
        self._line(f"LANES(VF) {total} = {template.format(total, _lane(each.dtype, lanes))};")
        return total

    # Values

    def _define(self, scope: _Scope, dtype: str, is_vector: bool, expression: str) -> str:
        self.count += 1
        scope.lines.append(f"{'v' if is_vector else 's'}_{dtype} t{self.count} = {expression};")
        return f"t{self.count}"

    def _home(self, number: int) -> _Scope:
        """The outermost scope in which a value can be computed."""
        bits = self.dependence[number]
        return next(scope for scope in self.scopes if not bits & ~scope.variables)

    def _as(self, number: int, is_vector: bool) -> str:
        name = self._value(number)
        if not is_vector or self._is_vector(number):
            return name
        scope, dtype = self._home(number), self.code[number].dtype
        if name not in scope.names:
            scope.names[name] = self._define(scope, dtype, True, expressions.splat(dtype, name))
        return scope.names[name]

    def _value(self, number: int) -> str:
        scope = self._home(number)
        if number not in scope.names:
            each, is_vector = self.code[number], self._is_vector(number)
            expression = self._expression(each, is_vector)
            scope.names[number] = self._define(scope, each.dtype, is_vector, expression)
        return scope.names[number]

    def _expression(self, each: Instruction, is_vector: bool) -> str:
        if each.op == "constant":
            return self._constant(each)
        if each.op == "index":
            assert each.index
            first = f"({self._integer(each.index.offset)} + {self._offset(each.index)})"
            step = self._integer(each.index.strides[-1]) if is_vector else None
            return f"CONVERT(vi_iota(), int64) * {step} + {first}" if step else first
        if each.op == "load":
            return self._load(each, each.args, is_vector)
        operands = [self._as(arg, is_vector) for arg in each.args]
        dtypes = [self.code[arg].dtype for arg in each.args]
        if each.op in ("maximum", "minimum") and each.dtype == "float32" and is_vector:
            for fixed, other in (0, 1), (1, 0):
                bound = self.code[each.args[fixed]]
                is_known = bound.op == "constant" and not isinstance(bound.number, Expr)
                if is_known and not math.isnan(bound.number):
                    return f"vf_{each.op[:3]}({operands[fixed]}, {operands[other]})"
        return _apply(each.op, dtypes, each.dtype, operands, is_vector)

    def _load(self, each: Instruction, offsets: Sequence[int], is_vector: bool) -> str:
        assert each.index
        address, dtype = self._address(each), each.dtype
        step = self._integer(each.index.strides[-1]) if is_vector else ""
        for offset in offsets:
            if self._is_vector(offset):
                element = f"({address})[l * {step} + {self._value(offset)}[l]]"
                return _lane_by_lane(dtype, element, self.lanes)
            address += f" + {self._value(offset)}"
        if not is_vector:
            return f"*({address})"
        prefix = _PREFIXES.get(dtype)
        if prefix and step == "1":
            return f"{prefix}_{self._for_lanes('load', address)}"
        if prefix and self.lanes == "VF":
            return f"{prefix}_gather({address}, {step})"
        if dtype == "bool":
            return f"widened(LOAD(uint8, {address}, {step}, {self.lanes})) != 0"
        return f"LOAD({dtype}, {address}, {step}, {self.lanes})"

    def _for_lanes(self, function: str, *arguments: str) -> str:
        """A call of the function for whole vectors, or of its twin for the last few lanes."""
        listed = ", ".join(arguments)
        return f"{function}({listed})" if self.lanes == "VF" else f"{function}_n({listed}, lanes)"

    def _effect(self, number: int) -> None:
        each, is_vector = self.code[number], self._is_vector(number)
        if each.may_fail:
            valid = self._as(each.args[1], is_vector)
            invalid = f"vi_any(~{valid} & (vi_iota() < {self.lanes}))" if is_vector else f"!{valid}"
            self._line(f"failed |= {invalid};")
            return
        assert each.index
        value, dtype = self._as(each.args[0], is_vector), each.dtype
        address = " + ".join([self._address(each), *map(self._value, each.args[1:])])
        if each.op == "accumulate":
            loaded = self._load(each._replace(op="load"), each.args[1:], is_vector)
            old = self._define(self.scopes[-1], dtype, is_vector, loaded)
            value = _apply(each.combine, [dtype] * 2, dtype, [old, value], is_vector)
        if not is_vector:
            self._line(f"*({address}) = {value};")
            return
        step = self._integer(each.index.strides[-1])
        if dtype in _PREFIXES and step == "1":
            store = f"{_PREFIXES[dtype]}_{self._for_lanes('store', address, value)};"
            if each.if_changed and each.buffer and each.buffer.home is Home.TENSOR:
                store = f"if (vi_any((vi){self._load(each, (), True)} != (vi){value})) {store}"
            self._line(store)
            return
        if dtype == "bool":
            dtype, value = "uint8", f"CONVERT(-({value}), uint8)"
        self._line(f"STORE({dtype}, {address}, {step}, {self.lanes}, {value});")


def _braced(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"    {line}" for line in lines), "}"]


def _apply(
    op: str, dtypes: Sequence[str], result: str, names: Sequence[str], is_vector: bool
) -> str:
    dtype = dtypes[1 if op == "where" else 0]
    if not is_vector:
        return expressions.scalar(op, dtype, result).format(*names)
    if template := expressions.vector(op, dtype, result):
        return template.format(*names)
    lanes = map(_lane, dtypes, names)
    return _lane_by_lane(result, expressions.scalar(op, dtype, result).format(*lanes), "VF")


def _lane(dtype: str, name: str) -> str:
    return f"(-{name}[l])" if dtype == "bool" else f"{name}[l]"


def _lane_by_lane(dtype: str, element: str, count: str) -> str:
    element = f"-(s_bool)({element})" if dtype == "bool" else element
    return f"({{ v_{dtype} each = {{0}}; LANES({count}) each[l] = {element}; each; }})"


def _identity(op: str, dtype: str) -> str:
    if op not in ("max", "min") or dtype == "bool":
        return "1" if op in ("prod", "min") else "0"
    if dtype in FLOATS:
        return "-__builtin_inf()" if op == "max" else "__builtin_inf()"
    if op == "max":
        return "0" if dtype == "uint8" else f"{dtype.upper()}_MIN"
    return f"{dtype.upper()}_MAX"
