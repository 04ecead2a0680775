"""Long reductions take blocks first and their results next: more exact, parallel and local."""

from __future__ import annotations

from collections.abc import Iterator

from sot_compiler.ir.symbols import estimate, hint, product, same
from sot_compiler.schedule.loops import SMALL_LOOP, Instruction, Loop, zeroing
from sot_compiler.views import Buffer, Index, dense_strides

_WIDE_ROW = 64
_COLUMN_BLOCK, _ROW_BLOCK = 32, 8192
"""How many elements a long reduction adds up at a time, down a column and along a row."""


def block_of(loop: Loop) -> tuple[int, int] | None:
    """For a long reduction, the variable to take in blocks, and their length."""
    if loop.is_ordered or not any(loop.reduced):
        return None
    length = _ROW_BLOCK if loop.reduced[-1] else _COLUMN_BLOCK
    is_open_ended = not loop.reduced[-1] and not isinstance(product(loop.sizes), int)
    is_long = loop.extent(reduced=True) > (8 if loop.reduced[-1] else 2) * length
    if not is_long or (estimate(loop.sizes) < SMALL_LOOP and not is_open_ended):
        return None
    for variable in reversed(loop.variables(reduced=True)):
        if hint(loop.sizes[variable]) >= length:
            break
        length = max(1, length // max(1, hint(loop.sizes[variable])))
    return variable, length


def in_blocks(loop: Loop) -> Iterator[Loop]:
    block = block_of(loop) if max(loop.sweeps()) == 1 else None
    if block is None:
        yield loop
        return
    variable, length = block
    total = loop.sizes[variable]
    count = (total + length - 1) // length
    before, after = range(variable), range(variable + 1, len(loop.sizes))
    first = loop.rebased(
        [*loop.sizes[:variable], count, length, *loop.sizes[variable + 1 :]],
        [False] * (variable + 1) + loop.reduced[variable:],
        [*((v, 1) for v in before), (variable, length), (variable, 1), *((v, 1) for v in after)],
    )
    first.ragged = None if same(count * length, total) else (variable, variable + 1, total)
    shape = tuple(1 if flag else size for size, flag in zip(first.sizes, first.reduced))
    strides = [0 if flag else s for s, flag in zip(dense_strides(shape), first.reduced)]
    kept = first.variables(reduced=False)
    origins = [v if v <= variable else v - 1 for v in kept]
    second = loop.rebased(
        [shape[v] for v in kept], [loop.reduced[v] for v in origins], [(v, 1) for v in origins]
    )
    outer = Loop(second.sizes, second.reduced)
    numbers: list[int] = []
    sweeps = loop.sweeps()
    for number, each in enumerate(second.code):
        args = tuple(numbers[arg] for arg in each.args)
        if each.is_reduction:
            partial = Buffer(each.dtype, product(shape))
            first.add(Instruction("store", each.dtype, (number,), partial, Index(0, (*strides,))))
            position = Index(0, tuple(strides[v] for v in kept))
            args = (outer.add(Instruction("load", each.dtype, (), partial, position)),)
        numbers.append(outer.add(each._replace(args=args)))
    inner = sum(1 << v for v in loop.variables(reduced=True))
    dependence = loop.dependence()
    late = [n for n in loop.effects() if sweeps[n] or not dependence[n] & inner]
    yield from _row_by_row(first.pruned(n for n in first.effects() if n not in late))
    outer = outer.pruned(numbers[n] for n in late)
    yield from in_blocks(outer.reordered(range(len(outer.sizes))))


def _row_by_row(loop: Loop) -> Iterator[Loop]:
    """Sums wide blocks in memory, a row at a time: walking down columns defeats prefetching."""
    code = loop.code
    operands = {number: code[each.args[0]] for number, each in enumerate(code) if each.args}
    sums = {number: operand for number, operand in operands.items() if operand.is_reduction}
    is_plain = all(code[n].op == "store" and total.op == "sum" for n, total in sums.items())
    if loop.reduced[-1] or hint(loop.sizes[-1]) < _WIDE_ROW or not is_plain:
        yield loop
        return
    rows = Loop(loop.sizes, [False] * len(loop.sizes), list(code), ragged=loop.ragged)
    totals = []
    for number, total in sums.items():
        store = code[number]
        assert store.buffer
        rows.code[number] = store._replace(op="accumulate", args=total.args)
        totals.append(store.buffer)
    if totals:
        yield zeroing(*totals)
    yield rows.pruned(rows.effects())
