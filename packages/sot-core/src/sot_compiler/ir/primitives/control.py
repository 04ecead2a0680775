"""Branches, loops, and sizes that are a tensor's value.

Each of these nodes may set symbols, its ``measures``. Later nodes have those in their shapes, and
need no edge to it: the scheduler puts it before them.
"""

from __future__ import annotations

from collections.abc import Sequence

from sot_compiler import ir
from sot_compiler.ir.functions import Function
from sot_compiler.ir.nodes import Kind, Node, Shape, define, no_gradient, require, sizes_of
from sot_compiler.ir.symbols import Size, Symbol, hint


def measure(count: Node, symbol: Symbol) -> Node:
    """Sets the symbol to a tensor's one integer. The run fails if that is below its minimum."""
    count = ir.cast(ir.reshape(count, ()), "int64")
    return Node("measure", (count,), (), "int64", measures=(symbol,))


def after(x: Node, *effects: Node) -> Node:
    """``x``, from which whoever walks the graph also finds those nodes."""
    return Node("after", (x, *effects), x.shape, x.dtype)


def cond(
    condition: Node,
    branches: Sequence[Function],
    operands: Sequence[Sequence[Node]],
    shapes: Sequence[Shape],
    measures: Sequence[Symbol] = (),
) -> list[Node]:
    """The first branch's outputs if the condition holds, or else the second's. Only one runs.

    Each branch has operands of its own. Where their outputs differ in a size, ``shapes`` has one of
    the ``measures``.
    """
    then, otherwise = branches
    if not measures and all(map(_gives_constants, branches)):
        test = ir.cast(ir.reshape(condition, ()), "bool")
        return [_choose(test, *pair) for pair in zip(then.outputs, otherwise.outputs)]
    inputs = _as_flag(condition), *operands[0], *operands[1]
    attrs = {"shapes": tuple(map(tuple, shapes)), "measures": tuple(measures)}
    call = Node("cond", inputs, (), "bool", then=then, otherwise=otherwise, **attrs)
    for branch in branches:
        _require_shapes(branch.outputs, shapes, measures)
    return _results(call, shapes, then.outputs)


def while_loop(
    condition: Node, body: Function, inputs: Sequence[Node], measures: Sequence[Symbol] = ()
) -> list[Node]:
    """``while condition: condition, *states = body(*states, *others)``, which gives the states.

    ``inputs`` are the first states and the others. A size of a state that changes from round to
    round is one of the ``measures``, both in the body's input and in the result. So a list that
    grows is a state ``[n, ...]`` to which the body concatenates, which happens in place.
    """
    flag, *new_states = body.outputs
    states = body.inputs[: len(new_states)]
    shapes = [state.shape for state in states]
    for given in (inputs, new_states):
        _require_shapes(given, shapes, measures)
    body = body.with_roots([_as_flag(flag), *body.roots[1:]])
    inputs = _as_flag(condition), *inputs
    call = Node("while", inputs, (), "bool", body=body, measures=tuple(measures))
    return _results(call, shapes, states)


def measured_sizes(
    nodes: Sequence[Node], shapes: Sequence[Shape], measures: Sequence[Symbol]
) -> list[Size]:
    """What each of the measures has to be for the shapes to be those of the nodes."""
    found: dict[str, Size] = {}
    for node, shape in zip(nodes, shapes):
        for wanted, size in zip(shape, node.shape):
            found.setdefault(repr(wanted), size)
    return [found[symbol.name] for symbol in measures]


def _gives_constants(branch: Function) -> bool:
    is_plain = not (branch.checks or branch.assumptions)
    return is_plain and all(output.op == "constant" for output in branch.outputs)


def _choose(test: Node, first: Node, second: Node) -> Node:
    """Between two constants."""
    is_the_test = first.dtype == "bool" and first.attrs["value"] and not second.attrs["value"]
    return test if is_the_test else ir.where(test, first, second)


def _as_flag(condition: Node) -> Node:
    """The executor reads only 64-bit integers."""
    return ir.cast(ir.cast(ir.reshape(condition, ()), "bool"), "int64")


def _require_shapes(
    nodes: Sequence[Node], shapes: Sequence[Shape], measures: Sequence[Symbol]
) -> None:
    require(all(x.ndim == len(shape) for x, shape in zip(nodes, shapes)), "the ranks differ")
    values = dict(zip(map(repr, measures), measured_sizes(nodes, shapes, measures)))
    for node, shape in zip(nodes, shapes):
        require(node.shape == tuple(values.get(repr(n), n) for n in shape), "the shapes differ")


def _results(call: Node, shapes: Sequence[Shape], likes: Sequence[Node]) -> list[Node]:
    return [
        Node("result", (call,), shape, like.dtype, index=index)
        for index, (shape, like) in enumerate(zip(shapes, likes))
    ]


def _takes(parameters: Sequence[Node], inputs: Sequence[Node], measures: Sequence[Symbol]) -> bool:
    names = set(map(repr, measures))
    return len(parameters) == len(inputs) and all(
        (parameter.dtype, parameter.ndim) == (given.dtype, given.ndim)
        and all(repr(n) in names or hint(n) == m for n, m in zip(parameter.shape, sizes_of(given)))
        for parameter, given in zip(parameters, inputs)
    )


def _cond_fits(y: Node, flag: Node, *operands: Node) -> bool:
    then, otherwise = y.bodies.values()
    is_alike = [x.dtype for x in then.outputs] == [x.dtype for x in otherwise.outputs]
    return is_alike and _takes((*then.inputs, *otherwise.inputs), operands, ())


def _while_fits(y: Node, flag: Node, *inputs: Node) -> bool:
    body = y.attrs["body"]
    new_states = body.outputs[1:]
    is_closed = _takes(body.inputs[: len(new_states)], new_states, y.measures)
    return is_closed and _takes(body.inputs, inputs, y.measures)


define("measure", Kind.KERNEL, lambda y, count: not count.ndim, no_gradient, has_effect=True)
define("after", Kind.MARK, lambda y, x, *effects: sizes_of(y) == sizes_of(x), lambda g, y, *x: [g])
define("cond", Kind.KERNEL, _cond_fits, None, has_effect=True, bodies=("then", "otherwise"))
define("while", Kind.KERNEL, _while_fits, None, has_effect=True, bodies=("body",))
