"""Works out what a call of an operator returns and changes, before the graph has run.

Sizes come from the operator's rule, so they stay symbolic. All else comes from eager Paddle, which
makes the same call on small made-up tensors. An operator without a rule has its sizes made
constant. Nothing says what its kernel would do to made-up values, so it gets the program's own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sot_compiler.ir import Unlowerable
from sot_compiler.ir.symbols import Expr, hint, same, specialize
from sot_core.errors import BreakGraphError
from sot_core.ops.binding import RuleFault, data_operands, integer_options
from sot_core.ops.dtypes import category
from sot_core.ops.rules import DataDependent, NeedsContents, rule_for
from sot_core.ops.rules.table import respelled
from sot_core.ops.shapes.contents import Contents, as_tensor
from sot_core.ops.shapes.numbers import guard_arguments
from sot_core.ops.shapes.observing import (
    Shapes,
    data_dependent,
    may_be_sizes,
    observe,
    observe_for_real,
    observe_users_function,
    observe_without_rule,
    rule_shapes,
    with_shapes,
)
from sot_core.ops.shapes.probe import Observation, Returned, distinct_inputs, with_numbers
from sot_core.ops.signatures import once
from sot_core.reasons import InferMetaBreak
from sot_core.sir.graph import Statement, Value, leaves, map_leaves


def infer(
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    grad_enabled: bool,
    contents: Contents | None = None,
) -> Statement:
    """The statement for a call, or ``BreakGraphError``.

    A tensor that stands for sizes, axes or options is replaced by them, if ``contents`` knows it.
    """
    call = Statement(name, function, args, kwargs, grad_enabled=grad_enabled)
    return _infer(call, contents or Contents())


def _infer(call: Statement, contents: Contents) -> Statement:
    if not call.facts.is_operator:
        return _of_users_function(call, contents)
    try:
        return completed(call, once(lambda call: _by_rule(call, contents), call))
    except NeedsContents as need:
        return _with_contents(call, need, contents)
    except DataDependent as cause:
        deciding = [value for value in call.inputs if category(value.meta.dtype) < 2]
        return _with_constants(call, contents, deciding or call.inputs, str(cause))
    except (Unlowerable, RuleFault):
        # If Paddle takes a call on which its rule fails, lowering meets the fault and reports it.
        pass
    return _without_rule(call, contents)


def _by_rule(call: Statement, contents: Contents) -> Observation:
    def look(constant: Statement, shapes: Shapes | None = None) -> Observation:
        if not call.facts.needs_valid_integers:
            try:
                return observe(constant, shapes)
            except BreakGraphError:
                # It may be the made-up values that Paddle rejects, such as the bounds of a clip.
                if not rule_shapes(constant).is_fallible:
                    raise
        return observe_for_real(constant, lambda: _real(call, contents))

    numbers = leaves((call.args, call.kwargs, [value.meta.shape for value in call.inputs]))
    if not any(isinstance(number, Expr) for number in numbers):
        return look(call)
    shapes = rule_shapes(call)
    seen = look(with_numbers(call, hint), map_leaves(hint, shapes))
    if not seen.follows_rule:
        raise Unlowerable("Paddle departs from the rule")
    guard_arguments(call)
    # A result that is empty now shows nothing of what Paddle does otherwise, so it has to stay so.
    results = map_leaves(lambda size: specialize(size) if hint(size) == 0 else size, shapes.results)
    return with_shapes(seen, shapes._replace(results=results))


def _real(call: Statement, contents: Contents) -> list[Any]:
    tensors = contents.real(distinct_inputs(call))
    if tensors is None:
        message = f"{call.name} can only be tried on its real operands, which are not at hand"
        reason = InferMetaBreak(message)
        reason.hint = "They come from a backward pass, or from a function under allow_in_graph."
        raise BreakGraphError(reason)
    return tensors


def _without_rule(call: Statement, contents: Contents) -> Statement:
    if call.facts.is_shaped_by_contents:
        return _with_constants(call, contents, call.inputs, "it selects by value")
    data, options = data_operands(call), integer_options(call)
    if call.facts.integers_are_data:
        data = {*call.inputs} - {*_slice_bounds(call.args)}
    data -= options

    def may_decide(value: Value) -> bool:
        is_scalar = len(value.meta.shape) < 2 and all(same(n, 1) for n in value.meta.shape)
        return value in options or may_be_sizes(value) or (call.facts.is_kernel and is_scalar)

    deciding = [value for value in call.inputs if value not in data and may_decide(value)]
    return _with_constants(call, contents, deciding, "a tensor may be one of its sizes")


def _slice_bounds(item: Any) -> list[Any]:
    if isinstance(item, (list, tuple)):
        return [bound for part in item for bound in _slice_bounds(part)]
    return [leaf for leaf in leaves(item) if isinstance(leaf, Value) and isinstance(item, slice)]


def _with_constants(
    call: Statement, contents: Contents, deciding: list[Value], cause: str
) -> Statement:
    """For a call whose shapes may depend on the contents of the ``deciding`` operands."""
    if any(contents.of(value) is None for value in deciding):
        raise data_dependent(call, cause)
    constant, known = _made_constant(call, contents, deciding)
    unknown = [value for value in constant.inputs if value not in known]
    # The kernels that have rules take any floats and flags. Integers may be used as addresses.
    is_safe = rule_for(call.name) and all(category(v.meta.dtype) != 1 for v in unknown)
    operands = None if is_safe or not unknown else lambda: _real(call, contents)
    return completed(call, observe_without_rule(constant, known, operands))


def _of_users_function(call: Statement, contents: Contents) -> Statement:
    sizes = [v for v in call.inputs if may_be_sizes(v) and contents.of(v) is not None]
    return completed(call, observe_users_function(*_made_constant(call, contents, sizes)))


def _made_constant(
    call: Statement, contents: Contents, known: list[Value]
) -> tuple[Statement, dict[Value, Any]]:
    """Pins the call's symbols. Gives a like call without any, and its known operands as tensors."""
    constant = with_numbers(call, specialize)
    pairs = zip(distinct_inputs(call), distinct_inputs(constant))
    tensors = {new: as_tensor(contents.of(old), old) for old, new in pairs if old in known}
    call.args, call.kwargs = map_leaves(specialize, (call.args, call.kwargs))
    return constant, tensors


def _with_contents(call: Statement, need: NeedsContents, contents: Contents) -> Statement:
    """For a call that has a tensor where a number could be."""
    value = distinct_inputs(call)[int(need.node.attrs["name"])]
    known = None
    if need.role == "a size" or (need.is_integer and call.facts.is_kernel):
        known = contents.sizes_in(value)
    elif need.role != "an option" or call.facts.is_kernel:
        # Only kernels are sure to take a tensor for an option. Elsewhere it may be an error.
        known = contents.of(value)
    if known is None:
        if need.role == "an axis":
            raise BreakGraphError(InferMetaBreak(f"{call.name} needs its axis as an int"))
        if need.role == "a size":
            raise data_dependent(call, str(need))
        return _without_rule(call, contents)
    if (plain := _with_numbers_for(call, value, known, need)) is not None:
        try:
            return _infer(plain, contents)
        except BreakGraphError as error:
            if type(error.reason) is not InferMetaBreak:
                raise
    # Paddle wants a tensor there, or makes something else of a number.
    sizes = [each for each in call.inputs if may_be_sizes(each) and each not in data_operands(call)]
    return _with_constants(call, contents, [value, *sizes], str(need))


def _with_numbers_for(
    call: Statement, value: Value, known: Any, need: NeedsContents
) -> Statement | None:
    numbers = known.ravel().tolist()
    if need.is_integer:
        numbers = [each if type(hint(each)) is int else int(each) for each in numbers]
    plain = numbers if len(numbers) != 1 or (need.is_list and known.ndim > 0) else numbers[0]
    if value in data_operands(call):
        return None
    args, kwargs = map_leaves(
        lambda leaf: plain if leaf is value else leaf, (call.args, call.kwargs)
    )
    changed = Statement(call.name, call.function, args, kwargs, grad_enabled=call.grad_enabled)
    return respelled(changed, value)


def completed(call: Statement, seen: Observation) -> Statement:
    call.is_fallible, call.drawn_names = seen.is_fallible, seen.drawn_names
    call.is_random, call.is_opaque = seen.is_random, seen.warns
    inputs = distinct_inputs(call)

    def fresh(leaf: Any) -> Any:
        if not isinstance(leaf, Returned):
            return leaf
        value = Value(leaf.meta, base=None if leaf.shares is None else inputs[leaf.shares].storage)
        if leaf.shares is not None and leaf.is_argument:
            call.returns_argument[value] = inputs[leaf.shares]
        return value

    is_single = type(seen.result) is Returned
    call.result = fresh(seen.result) if is_single else map_leaves(fresh, seen.result)
    call.mutates = call.updates = ()
    for index, meta in seen.mutated.items():
        call.mutates += (inputs[index],)
        if meta != inputs[index].meta:
            call.updates += ((inputs[index], Value(meta, base=inputs[index].storage)),)
    return call
