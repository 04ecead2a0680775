"""Schedules the primitives that run functions or set sizes: cond, while, scan and measure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from sot_compiler.ir import Function, Node, measured_sizes
from sot_compiler.ir.symbols import Size, Symbol, product, symbols_in
from sot_compiler.schedule.tree import Command, HandOver, If, SetSize, While
from sot_compiler.views import Buffer, Home, View, dense_strides


class Scheduler(Protocol):
    commands: list[Command]
    known: set[str]
    """The symbols that commands have set so far, here or around."""

    def in_memory(self, node: Node) -> View: ...
    def in_order(self, node: Node) -> View: ...
    def deliver(self, node: Node, output: View) -> None: ...
    def new_symbol(self, role: str) -> Symbol: ...
    def set_sizes(self, command: SetSize) -> None: ...
    def body(
        self, function: Function, given: Sequence[View], outputs: Sequence[View]
    ) -> list[Command]: ...


def _measure(node: Node, scheduler: Scheduler) -> list[View]:
    view = scheduler.in_memory(node.inputs[0])
    if node.measures[0].name not in scheduler.known:  # One mask may select from several tensors.
        scheduler.set_sizes(SetSize(node.measures, [view]))
    return [view]


def _cond(node: Node, scheduler: Scheduler) -> list[View]:
    """Both branches write a result of known size where it is wanted. Any other is handed over."""
    flag, *operands = map(scheduler.in_memory, node.inputs)
    then, otherwise = node.bodies.values()
    shapes, names = node.attrs["shapes"], {symbol.name for symbol in node.measures}
    results = [
        View.allocate(shape, like.dtype, home=_home_of(shape, names))
        for shape, like in zip(shapes, then.outputs)
    ]
    carried = [place for place, view in enumerate(results) if view.buffer.home is Home.CARRIED]

    def branch(function: Function, given: Sequence[View]) -> list[Command]:
        outputs = [
            _carried(output) if place in carried else _part_of(results[place], output.shape, 0)
            for place, output in enumerate(function.outputs)
        ]
        commands = scheduler.body(function, given, outputs)
        if carried:
            targets, sources = ([views[p].buffer for p in carried] for views in (results, outputs))
            sizes = measured_sizes(function.outputs, shapes, node.measures)
            commands += [HandOver(targets, sources), SetSize(node.measures, sizes)]
        return commands

    taken = scheduler.new_symbol("taken")
    scheduler.set_sizes(SetSize([taken], [flag]))
    count = len(then.inputs)
    bodies = branch(then, operands[:count]), branch(otherwise, operands[count:])
    scheduler.commands.append(If(taken, *bodies, [view.buffer for view in results]))
    scheduler.known |= names
    return results


def _home_of(shape: Sequence[Size], measured: set[str]) -> Home:
    is_late = any(symbol.name in measured for symbol in symbols_in(tuple(shape)))
    return Home.CARRIED if is_late else Home.SCRATCH


def _while(node: Node, scheduler: Scheduler) -> list[View]:
    """A round reads the states, writes new ones, and hands their memory over."""
    body: Function = node.attrs["body"]
    flag, *new_states = body.outputs
    count = len(new_states)
    first_states, others = node.inputs[1 : 1 + count], node.inputs[1 + count :]
    shapes = [state.shape for state in body.inputs[:count]]
    symbols = scheduler.new_symbol("goes_on"), *node.measures
    given = [scheduler.in_order(each) for each in others]
    for each in first_states:
        scheduler.in_memory(each)
    first_sizes = measured_sizes(first_states, shapes, node.measures)
    scheduler.set_sizes(SetSize(symbols, [scheduler.in_memory(node.inputs[0]), *first_sizes]))
    states = [_carried(state) for state in body.inputs[:count]]
    for first, state in zip(first_states, states):
        scheduler.deliver(first, state)

    answer = View.allocate((), flag.dtype)
    outputs = [_carried(state) for state in new_states]
    commands = scheduler.body(body, [*states, *given], [_part_of(answer, (), 0), *outputs])
    buffers = [state.buffer for state in states]
    commands += [
        HandOver(buffers, [output.buffer for output in outputs]),
        SetSize(symbols, [answer, *measured_sizes(new_states, shapes, node.measures)]),
    ]
    scheduler.commands.append(While(symbols[0], commands, buffers))
    return states


def _scan(node: Node, scheduler: Scheduler) -> list[View]:
    """A state has a row for each round and one more. A round reads one row, and writes the next."""
    body, count, is_reversed = node.attrs["body"], node.attrs["states"], node.attrs["reverse"]
    length = node.inputs[count].shape[0]
    first, last, read, written = (length, 0, 1, 0) if is_reversed else (0, length, 0, 1)
    rows = [View.allocate((length + 1, *each.shape), each.dtype) for each in body.inputs[:count]]
    for view, initial in zip(rows, node.inputs):
        scheduler.deliver(initial, _row(view, first))
    stacks = [View.allocate((length, *each.shape), each.dtype) for each in body.outputs[count:]]
    operands = [scheduler.in_order(each) for each in node.inputs[count:]]
    sequences, others = operands[: node.attrs["sequences"]], operands[node.attrs["sequences"] :]

    done = scheduler.new_symbol("round")
    place = length - 1 - done if is_reversed else done
    scheduler.set_sizes(SetSize([done], [0]))
    given = [*(_row(v, place + read) for v in rows), *(_row(v, place) for v in sequences), *others]
    outputs = [*(_row(v, place + written) for v in rows), *(_row(v, place) for v in stacks)]
    commands = [*scheduler.body(body, given, outputs), SetSize([done], [done + 1])]
    results = [view.buffer for view in (*rows, *stacks)]
    scheduler.commands.append(While(done < length, commands, results, rounds=length))

    def rows_from(view: View, row: Size) -> View:
        return view._replace(shape=(length, *view.shape[1:]), offset=row * view.strides[0])

    states = [View(v.buffer, v.shape[1:], v.strides[1:], last * v.strides[0]) for v in rows]
    return [*states, *(rows_from(view, read) for view in rows), *stacks]


def _carried(node: Node) -> View:
    return View.allocate(node.shape, node.dtype, home=Home.CARRIED)


def _row(view: View, row: Size) -> View:
    return _part_of(view, view.shape[1:], view.offset + row * view.strides[0])


def _part_of(whole: View, shape: tuple[Size, ...], start: Size) -> View:
    """A buffer of its own to the body's scheduler, which takes for granted that it starts at 0."""
    buffer = Buffer(whole.buffer.dtype, product(shape), lies_in=whole.buffer, start=start)
    return View(buffer, shape, dense_strides(shape))


SCHEDULERS: Mapping[str, Callable[[Node, Scheduler], list[View]]] = {
    "measure": _measure,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
"""By primitive. Each adds a node's commands, and gives its results."""
