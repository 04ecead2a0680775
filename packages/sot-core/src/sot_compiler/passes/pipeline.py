"""The order of the passes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sot_compiler.ir import Function, Node, topological, verify
from sot_compiler.options import Options
from sot_compiler.passes import autodiff, rematerialize
from sot_compiler.passes.attention import fuse_attention
from sot_compiler.passes.autodiff import Gradient
from sot_compiler.passes.bodies import optimize_bodies
from sot_compiler.passes.epilogues import fold_epilogues
from sot_compiler.passes.images import fuse_separable, upsample_by_products
from sot_compiler.passes.packing import narrow_weights, pack_weights, rounded_inputs
from sot_compiler.passes.precision import choose_arithmetic
from sot_compiler.passes.residuals import overwrite_addends
from sot_compiler.passes.simplify import simplify
from sot_compiler.passes.storage import narrow_activations
from sot_compiler.passes.sums import merge_sums, transpose_products
from sot_compiler.passes.winograd import allow_winograd


class Optimized(NamedTuple):
    """The last ``saved`` outputs of the forward pass are the first inputs of the backward pass."""

    forward: Function
    backward: Function | None = None
    gradient: Gradient | None = None
    saved: int = 0
    rounding: Sequence[tuple[int, Any]] = ()


def optimize(function: Function, differentiable: Sequence[int], options: Options) -> Optimized:
    """With a backward pass, if those outputs depend on inputs that are ``trained``."""
    trained = [place for place, node in enumerate(function.inputs) if node.attrs.get("trained")]
    live = autodiff.dependents(function.roots, [function.inputs[place] for place in trained])
    seeded = [place for place in differentiable if function.outputs[place] in live]
    function = _apply(lambda roots: fuse_attention(roots, live if seeded else ()), _valid(function))
    derivative, reached = autodiff.derivative(function, seeded, trained, options.conventions)
    if not reached:
        function = _simplified(function, options, trains=bool(function.updates))
        rounding = [*rounded_inputs(function, options).items()]
        return Optimized(_for_kernels(function, options), rounding=rounding)

    read = rematerialize.read_by(derivative.outputs, function.roots)
    outputs = *function.outputs, *derivative.outputs
    joint = _valid(dataclasses.replace(function, inputs=derivative.inputs, outputs=outputs))
    joint = _simplified(joint, options, trains=True, gradients=len(reached))
    forward, backward = map(_valid, rematerialize.split(joint, len(reached), len(seeded), read))
    places = {node: place for place, node in enumerate(function.inputs)}
    return Optimized(
        _for_kernels(forward, options),
        _for_kernels(backward, options),
        Gradient(seeded, [places[node] for node in backward.inputs if node in places], reached),
        len(forward.outputs) - len(function.outputs),
    )


def _simplified(
    function: Function, options: Options, *, trains: bool, gradients: int = 0
) -> Function:
    """Afterwards, its checks are the nodes with an effect, of all but the gradients."""
    function = _apply(simplify, function.with_measures())
    results = function.outputs[: len(function.outputs) - gradients]
    own = dataclasses.replace(function, outputs=results)
    checks = tuple(node for node in topological(own.roots) if node.primitive.has_effect)
    function = dataclasses.replace(function, checks=checks)
    function = _apply(lambda roots: merge_sums(roots, trains=trains), function)
    function = function if options.exact else _apply(allow_winograd, function)
    return _apply(transpose_products, function)


def _with_bodies_optimized(roots: Sequence[Node], options: Options) -> list[Node]:
    # Only the function's own inputs can be stored narrow, since the check has to round them too.
    packs = not options.weights and options.precision != "int8"
    return optimize_bodies(roots, lambda body: optimize(body, (), options).forward, packs=packs)


def narrowed(function: Function, options: Options) -> Function:
    """A forward pass as far as the choice of its arithmetic, before any weight is packed."""
    function = _apply(lambda roots: fuse_attention(roots, ()), function)
    return _with_arithmetic(_simplified(function, options, trains=False), options)


def _with_arithmetic(function: Function, options: Options) -> Function:
    if weights := options.weights:
        function = _apply(lambda roots: narrow_weights(roots, weights), function)
    function = _apply(upsample_by_products, _apply(fold_epilogues, function))
    if options.precision:
        function = _apply(lambda roots: choose_arithmetic(roots, options), function)
    return function


def _for_kernels(function: Function, options: Options) -> Function:
    function = _apply(lambda roots: _with_bodies_optimized(roots, options), function)
    function = _apply(fuse_separable, _apply(pack_weights, _with_arithmetic(function, options)))
    if options.precision and options.has_bfloat16:
        function = _apply(narrow_activations, function)
    return _apply(overwrite_addends, function)


def _apply(change: Callable[[Sequence[Node]], Sequence[Node]], function: Function) -> Function:
    return _valid(function.with_roots(change(function.roots)))


def _valid(function: Function) -> Function:
    if os.environ.get("SOT_VERIFY_IR"):
        verify(function)
    return function
