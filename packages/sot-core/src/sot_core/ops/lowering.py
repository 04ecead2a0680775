"""Finds a statement's rule, and applies it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sot_compiler import ir
from sot_compiler.ir import DTYPES, Kind, Node, Unlowerable, require
from sot_compiler.ir.symbols import Size, Symbol, assume, evaluate, hint, symbols_in
from sot_core.ops import quirks
from sot_core.ops.binding import call_rule
from sot_core.ops.bodies import lower_control, lower_helper
from sot_core.ops.rules import Written
from sot_core.ops.rules.arguments import measuring
from sot_core.ops.signatures import once
from sot_core.sir.control import bodies_of
from sot_core.sir.graph import Statement, Value, leaves, map_leaves
from sot_core.sir.selections import ASSURE, SIZED


class Draw(NamedTuple):
    """An input that Paddle makes before each run, as a rule from its random generator."""

    node: Node

    @property
    def function(self) -> Any:
        return self.node.attrs["recipe"][0]

    @property
    def symbols(self) -> list[Symbol]:
        return [each for leaf in leaves(self.node.attrs["recipe"][1]) for each in symbols_in(leaf)]

    def arguments(self, symbols: Mapping[str, Any]) -> Any:
        return map_leaves(lambda leaf: evaluate(leaf, symbols), self.node.attrs["recipe"][1])

    def make(self, symbols: Mapping[str, Any]) -> Any:
        """The tensor, given each symbol's value by name."""
        return self.function(*self.arguments(symbols))


class Lowered(NamedTuple):
    results: dict[Value, Node]
    """A node for each of the statement's outputs."""
    writes: dict[Value, Node]
    """The new contents of each argument that is written."""
    draws: tuple[Draw, ...]
    """To be made in this order, whether or not their nodes are used."""
    scratch: tuple[Value, ...] = ()
    """Results that hold a kernel's working state, and are not computed. None may be used."""


class Applied(NamedTuple):
    """What a rule made of a call."""

    result: Any
    writes: dict[Node, Node]
    nodes: list[Node]
    """All that are new."""

    @property
    def draws(self) -> tuple[Draw, ...]:
        return tuple(Draw(node) for node in self.nodes if "recipe" in node.attrs)

    @property
    def is_fallible(self) -> bool:
        return any(node.may_fail for node in self.nodes)


class Template(NamedTuple):
    """What a rule makes of placeholders. Rules see only their operands' shapes and dtypes."""

    operands: list[Node]
    applied: Applied


def template_of(call: Statement) -> Template:
    """It serves for shapes and for lowering, in all calls of one signature."""
    return once(_template, call)


def _template(call: Statement) -> Template:
    nodes = {}
    with ir.attributed_to(None):
        for index, value in enumerate(dict.fromkeys(call.inputs)):
            dtype = value.meta.dtype if value.meta.dtype in DTYPES else "float32"
            nodes[value] = ir.placeholder(value.meta.shape, dtype, str(index))
        return Template([*nodes.values()], apply_rule(call, nodes))


def _from_template(call: Statement, nodes: Mapping[Value, Node]) -> Applied | None:
    """``None`` where the rule has to be applied to these very nodes."""
    given = [nodes[value] for value in dict.fromkeys(call.inputs)]
    if call.measures or len({*given}) < len(given) or any(x.dtype not in DTYPES for x in given):
        return None
    try:
        operands, (result, writes, made) = template_of(call)
    except Unlowerable:
        return None
    new = dict(zip(operands, given))
    if any(node.bodies for node in made) or not all(map(_are_alike, operands, given)):
        return None
    for node in sorted(made, key=lambda node: node.serial):
        inputs = [new[each] for each in node.inputs]
        new[node] = Node(node.op, inputs, node.shape, node.dtype, **node.attrs)
    return Applied(
        map_leaves(lambda leaf: new[leaf] if isinstance(leaf, Node) else leaf, result),
        {new[old]: new[contents] for old, contents in writes.items()},
        [new[node] for node in made],
    )


def _are_alike(one: Node, other: Node) -> bool:
    return one.dtype == other.dtype and ir.same_shape(one.shape, other.shape)


def lower(statement: Statement, nodes: Mapping[Value, Node]) -> Lowered:
    """The statement in terms of its inputs' nodes. Call it inside ``symbols.recording()``."""
    if bodies_of(statement):
        return Lowered(lower_control(statement, nodes, lower), {}, ())
    if statement.name in (SIZED, ASSURE):
        return Lowered({statement.result: lower_helper(statement, nodes)}, {}, ())
    require(not statement.is_opaque, f"{statement.name} has effects beyond its tensors")
    for value in (*statement.inputs, *statement.outputs):
        is_here = value.meta.place in ("cpu", "unset")
        require(is_here, f"{statement.name} has an operand that is no CPU tensor")
    if statement.facts.sets_flag:
        ((old, new),) = statement.updates
        require(new.meta.stop_gradient, "a tensor becomes a leaf of the gradient")
        return Lowered({new: ir.detach(nodes[old])}, {}, ())

    with ir.attributed_to(statement):
        applied = _from_template(statement, nodes) or apply_rule(statement, nodes)
    for node in (*applied.nodes, *(nodes[value] for value in statement.inputs)):
        if node.dtype not in DTYPES:
            _require_exact_in(node.dtype, statement)
        require(node.op != "opaque", f"{statement.name} has no lowering")
    require(applied.draws or not statement.is_random, f"{statement.name} draws random numbers")
    is_live = any(not value.meta.stop_gradient for value in statement.inputs)

    def fitted(value: Value, node: Any) -> Node:
        if isinstance(node, Node) and node.op == "scratch":
            return ir.constant(0, value.meta.dtype, value.meta.shape)
        fits = isinstance(node, Node) and node.dtype == value.meta.dtype
        if not (fits and node.ndim == len(value.meta.shape) and node.shape == value.meta.shape):
            raise Unlowerable(f"{statement.name} gives {value.meta} where its rule gives {node}")
        node = ir.reshape(node, value.meta.shape)
        is_cut = is_live and value.meta.stop_gradient and not node.primitive.is_comparison
        return ir.detach(node) if is_cut else node

    updated, writes = dict(statement.updates), {}
    for value in statement.mutates:
        owners = [other for other in statement.mutates if nodes[other] is nodes[value]]
        require(len(owners) == 1 and nodes[value] in applied.writes, "an unexpected write")
        # Under no_grad, or as `assign`'s output, new contents inherit the old ones' history.
        is_recorded = statement.grad_enabled and value in leaves(statement.args[:1])
        is_tracked = is_recorded or value.meta.stop_gradient
        require(is_tracked, "a tensor that needs a gradient is written without recording it")
        writes[value] = fitted(updated.get(value, value), applied.writes[nodes[value]])
    require(len(writes) == len(applied.writes), "the rule writes more than the call does")

    results = {new: writes[old] for old, new in statement.updates}
    scratch = []
    for value, node in pair_up(statement.result, applied.result):
        if isinstance(value, Value):
            if isinstance(node, Node) and node.op == "scratch":
                scratch.append(value)
            is_leaf = not (statement.grad_enabled or value in statement.returns_argument)
            require(value.meta.stop_gradient or not is_leaf, "the result is a leaf of the gradient")
            results[value] = fitted(value, node)
    return Lowered(results, writes, applied.draws, tuple(scratch))


def _require_exact_in(dtype: str, statement: Statement) -> None:
    """In half precision, rounding at other points than eager does would show."""
    is_known = dtype == "bfloat16" or (dtype == "float16" and quirks.rounds_float16_to_nearest())
    require(is_known, f"{dtype} is not compiled")
    require(statement.facts.takes_halves, f"{statement.name} of {dtype} is not compiled")
    is_recorded = not all(value.meta.stop_gradient for value in statement.outputs)
    require(not is_recorded, f"a gradient of {dtype} is not compiled")


def pair_up(result: Any, nodes: Any) -> list[tuple[Any, Any]]:
    """Each leaf of a call's result, with the rule's."""
    left, right = list(leaves(result)), list(leaves(nodes))
    require(len(left) == len(right), "the rule gives another number of results")
    return list(zip(left, right))


def apply_rule(call: Statement, nodes: Mapping[Value, Node]) -> Applied:
    with measuring(call.measures):
        result = call_rule(call, nodes)
    result, writes = result if isinstance(result, Written) else (result, {})
    roots = [leaf for leaf in leaves((result, writes)) if isinstance(leaf, Node)]
    given = {nodes[value] for value in call.inputs}
    made = ir.topological(roots, given)
    for size in _sizes_that_must_not_be_zero(call, made, is_write=bool(writes)):
        if hint(size):
            assume(size > 0)
    return Applied(result, writes, made)


def _sizes_that_must_not_be_zero(
    call: Statement, made: Sequence[Node], *, is_write: bool
) -> Iterator[Size]:
    """A symbol may become 0, but only where Paddle is known to follow the rule then."""
    has_gradient = call.grad_enabled and not all(value.meta.stop_gradient for value in call.inputs)
    is_known = not any(node.op == "opaque" or "recipe" in node.attrs for node in made)
    is_known &= quirks.takes_empty_tensors() or all(map(_is_basic, made))
    if has_gradient or is_write or call.facts.rejects_empty or not is_known:
        yield from (size for value in call.inputs for size in value.meta.shape)
        if not call.measures or has_gradient:
            yield from (size for node in made[-1:] for size in node.shape)
    for node in made:
        if node.kind is Kind.REDUCTION and not node.primitive.takes_empty:
            yield from (node.inputs[0].shape[axis] for axis in node.attrs["axes"])


def _is_basic(node: Node) -> bool:
    is_simple = node.kind in (Kind.SOURCE, Kind.ELEMENTWISE, Kind.MARK)
    return is_simple or node.op in ("concat", "broadcast", "reshape")
