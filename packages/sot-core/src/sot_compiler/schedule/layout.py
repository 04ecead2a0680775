"""Gives each stored node a layout, and lists the steps that fill its memory."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

from sot_compiler import ir
from sot_compiler.ir import (
    Function,
    Kind,
    Node,
    beneath_views,
    symbols_of,
    topological,
)
from sot_compiler.ir.symbols import Symbol, estimate, hint, product, same
from sot_compiler.kernels.choice import choose
from sot_compiler.schedule.control import SCHEDULERS
from sot_compiler.schedule.fuse import fuse
from sot_compiler.schedule.images import images_among, small_sources
from sot_compiler.schedule.inlining import Draft, draft, indirect_offset
from sot_compiler.schedule.kernel_calls import call_of, transposition
from sot_compiler.schedule.loops import Instruction, Loop, copying
from sot_compiler.schedule.materialize import materialized, merges_axes
from sot_compiler.schedule.tree import Command, Copy, KernelCall, SetSize, with_requirements
from sot_compiler.views import CHANNELS_LAST, Buffer, Home, Index, View, dense_strides

_LARGE_COPY, _TRANSPOSED_TILE = 1024, 16


class Schedule:
    """``commands`` fill the buffers of ``outputs``, and put each of ``kept`` in memory."""

    def __init__(
        self,
        given: Mapping[Node, View],
        outputs: Sequence[tuple[Node, View]],
        kept: Sequence[Node] = (),
        outer: Schedule | None = None,
    ) -> None:
        self.views = dict(given)
        self.commands: list[Command] = []
        self._inner: list[Schedule] = []
        self.known: set[str] = set(outer.known) if outer else set()
        self._serials: Iterator[int] = outer._serials if outer else itertools.count()
        self._results: dict[Node, Sequence[View]] = {}
        self._copies: dict[object, View] = {}
        self._targets: dict[Node, View] = {}
        self._preferred: dict[Node, Sequence[int]] = {}
        private = set(map(beneath_views, kept))
        for node, view in outputs:
            while node.op == "reshape":
                node = node.inputs[0]
            # Once a constant is in memory, all who use it would load it from there.
            if node not in private and node.op != "constant":
                target = view._replace(shape=node.shape, strides=dense_strides(node.shape))
                self._targets.setdefault(node, target)
        nodes = _in_order_of_work([*(node for node, _ in outputs), *kept], given)
        self.factors = collections.Counter(node.inputs[1] for node in nodes if node.op == "matmul")
        self._stored = materialized(nodes, {*self._targets, *kept})
        self._preferred.update(dict.fromkeys(images_among(nodes), CHANNELS_LAST))
        innermost: dict[Node, int] = {}
        for node in self._targets:
            if sources := small_sources(node, self._stored):
                innermost |= sources
                self._preferred[node] = range(node.ndim)
        for node in nodes:
            if node in self._stored:
                self.realize(node)
            if node in innermost:
                self._turn(node, innermost[node])
        for node, view in outputs:
            self.deliver(node, view)

    @property
    def contents(self) -> dict[Node, View]:
        """Where each node was put, in bodies too."""
        return self.views | {n: view for inner in self._inner for n, view in inner.contents.items()}

    def view_of(self, node: Node) -> View | None:
        view = self.views.get(node)
        if view is None and node.kind is Kind.VIEW:
            source = self.view_of(node.inputs[0])
            if view := source and source.through(node):
                self.views[node] = view
        return view

    def in_memory(self, node: Node) -> View:
        if not self.view_of(node) and node.kind is Kind.VIEW and not merges_axes(node):
            self.in_memory(node.inputs[0])
        return self.realize(node)

    def in_order(self, node: Node, order: Sequence[int] | None = None) -> View:
        """Dense, with the axes in that order."""
        key = node, order
        if not self.view_of(node) and order:
            self._preferred[node] = order
        view = self._copies.get(key) or self.in_memory(node)
        if not view.is_dense(order):
            source, view = view, View.allocate(node.shape, node.dtype, order)
            self.copy(source, view)
            self._copies[key] = view
        return view._replace(strides=dense_strides(node.shape, order))

    def destination(self, node: Node, order: Sequence[int] | None = None) -> View:
        """Where to write a node: straight into the output that it is, if the layouts agree."""
        target = self._targets.get(node)
        if target and target.is_dense(order):
            return target._replace(strides=dense_strides(node.shape, order))
        return View.allocate(node.shape, node.dtype, order)

    def realize(self, node: Node) -> View:
        if view := self.view_of(node):
            return view
        if node.op in SCHEDULERS:
            self._results[node] = SCHEDULERS[node.op](node, self)
            view = View.allocate(node.shape, node.dtype)  # Only its results are read.
        elif same(node.size, 0):
            view = self.destination(node)
        elif kernel := choose(node):
            call = call_of(kernel, node, self)
            if node.attrs.get("overwrites_addend"):
                self._add_in_place(call)
            self.commands.append(call)
            self._results[node], view = call.results, call.results[0]
        elif node.kind is Kind.RESULT:
            view = self._results[node.inputs[0]][node.attrs["index"]]
        elif node.kind in (Kind.REDUCTION, Kind.CUMULATIVE):
            view = self._reduce(node)
        else:
            special = {"concat": self._concat, "pad": self._pad, "scatter": self._scatter}
            view = special.get(node.op, self._pointwise)(node)
        self.views[node] = view
        return view

    def body(
        self, function: Function, given: Sequence[View], outputs: Sequence[View]
    ) -> list[Command]:
        """The fused commands of a branch, or of a loop's round."""
        views, wanted = dict(zip(function.inputs, given)), [*zip(function.outputs, outputs)]
        self._inner.append(Schedule(views, wanted, function.checks, outer=self))
        return fuse(with_requirements(self._inner[-1].commands, function.assumptions))

    def new_symbol(self, role: str) -> Symbol:
        return Symbol(f"{role}{next(self._serials)}", 0, minimum=0)

    def set_sizes(self, command: SetSize) -> None:
        self.commands.append(command)
        self.known.update(symbol.name for symbol in command.symbols)

    def copy(self, source: View, target: View) -> None:
        axes = {source.innermost(), target.innermost()}
        if len(axes - {None}) == 2 and estimate(source.shape) >= _LARGE_COPY:
            self.commands.append(transposition(source, target))
        else:
            node = ir.placeholder(source.shape, source.buffer.dtype)
            self.views[node] = source
            self._store(draft(self, [node], may_cut=False), target)

    def deliver(self, node: Node, output: View) -> None:
        while node.op == "reshape" and node not in self._targets:
            node = node.inputs[0]
        view = self.in_memory(node)
        if same(node.size, 0):  # It still counts as written, and is given memory.
            self.commands.append(copying(Buffer(node.dtype, 0), output.buffer))
        elif view.buffer is output.buffer:
            return
        elif output.buffer.home is view.buffer.home is Home.CARRIED and _is_all_in_order(view):
            self.commands.append(Copy(view.buffer, output.buffer))
        else:
            self.copy(view, View(output.buffer, node.shape, dense_strides(node.shape)))

    def reshape_by_copy(self, node: Node) -> View:
        source, view = self.in_memory(node.inputs[0]), self.destination(node)
        self.copy(source, View(view.buffer, source.shape, dense_strides(source.shape)))
        self.views[node] = view
        return view

    def _turn(self, node: Node, axis: int) -> None:
        """From now on, it is read from memory in which that axis is the innermost."""
        view = self.realize(node)
        if view.innermost() not in (axis, None):
            outer = sorted(set(range(node.ndim)) - {axis}, key=lambda a: -hint(view.strides[a]))
            self.views[node] = self.in_order(node, (*outer, axis))

    def _add_in_place(self, call: KernelCall) -> None:
        """The copy is dropped later, once it is sure that nothing else reads the addend."""
        addend, result = call.epilogue["addend"], call.results[0]
        if addend.order_if_whole() is not None and result.buffer.home is Home.SCRATCH:
            self.commands.append(Copy(addend.buffer, result.buffer))
            call.epilogue["addend"] = result

    def _pointwise(self, node: Node) -> View:
        if node.op == "reshape" and self.view_of(node.inputs[0]):
            return self.reshape_by_copy(node)
        drafts = draft(self, [node], preferred=self._preferred.get(node))
        if view := self.views.get(node):  # No loop could index it, so it was copied.
            return view
        view = self._allocate(node, drafts)
        self._store(drafts, view)
        return view

    def _concat(self, node: Node) -> View:
        if view := self._appended(node):
            return view
        axis, preferred = node.attrs["axis"], self._preferred.get(node)
        parts = [draft(self, [part], preferred=preferred) for part in node.inputs]
        view = self._allocate(node, [each for drafts in parts for each in drafts])
        ends = itertools.accumulate(part.shape[axis] for part in node.inputs)
        for start, drafts in zip([0, *ends], parts):
            self._store(drafts, view._replace(offset=start * view.strides[axis]))
        return view

    def _appended(self, node: Node) -> View | None:
        """If it only adds to the end of a loop's state, which may then stay where it is."""
        axis, (first, *rest) = node.attrs["axis"], node.inputs
        while first.op == "concat" and first.attrs["axis"] == axis and first not in self.views:
            first, rest = first.inputs[0], [*first.inputs[1:], *rest]
        state = self.view_of(first)
        if not (state and state.buffer.home is Home.CARRIED and _is_all_in_order(state)):
            return None
        if not same(product(node.shape[:axis]), 1):
            return None
        parts = [self._apart_from(state, [part]) for part in rest]
        view = self._targets.get(node) or View.allocate(node.shape, node.dtype, home=Home.CARRIED)
        self.commands.append(Copy(state.buffer, view.buffer))
        ends = itertools.accumulate(part.shape[axis] for part in (first, *rest))
        for start, each in zip(ends, parts):
            self._store([each], view._replace(offset=start * view.strides[axis]), is_ordered=True)
        return view

    def _apart_from(self, changed: View | None, nodes: Sequence[Node]) -> Draft:
        """One loop for the nodes, which does not read what it may be about to change in place."""
        (each,) = draft(self, nodes, may_cut=False)
        if changed is None or changed.buffer not in each.loop.reads:
            return each
        copies = []
        for node in nodes:
            source = self.in_memory(node)
            if source.buffer is changed.buffer:
                self.copy(source, source := View.allocate(node.shape, node.dtype))
            copies.append(ir.placeholder(node.shape, node.dtype))
            self.views[copies[-1]] = source
        return draft(self, copies, may_cut=False)[0]

    def _pad(self, node: Node) -> View:
        drafts = draft(self, node.inputs, preferred=self._preferred.get(node))
        view = self._allocate(node, drafts)
        filling = ir.constant(node.attrs["value"], node.dtype, [node.size])
        self._store(draft(self, [filling]), View(view.buffer, filling.shape, (1,)))
        inside = view.sliced(node.attrs["starts"], node.inputs[0].shape, node.attrs["steps"])
        self._store(drafts, inside, is_ordered=True)
        return view

    def _scatter(self, node: Node) -> View:
        original, updates, *indices = node.inputs
        rank = indices[0].ndim
        spread = indices[0].shape + (1,) * (updates.ndim - rank)
        indices = [ir.broadcast(ir.reshape(index, spread), updates.shape) for index in indices]
        source = self.view_of(original)
        source_order = source.order_if_whole() if source else None
        each = self._apart_from(None if source_order is None else source, [updates, *indices])
        # The updates are applied in their order; within one, memory decides.
        axes = [variable.axis for variable in each.region.variables]
        order = sorted(each.order, key=lambda v: v if axes[v] < rank else len(axes))
        walked = [axes[v] - rank + len(indices) for v in order if axes[v] >= rank]
        if source and source_order is not None:
            view = self.destination(node, source_order)
            self.commands.append(Copy(source.buffer, view.buffer))
        else:
            layout = sorted(range(node.ndim), key=lambda a: walked.index(a) if a in walked else -1)
            view = self.destination(node, layout)
            self._store(draft(self, [original]), view)
        rest = view.strides[len(indices) :]
        position = each.position(view._replace(strides=(0,) * (updates.ndim - len(rest)) + rest))
        args = each.values[0], indirect_offset(each.loop, each.values[1:], view.strides)
        combine = "add" if node.attrs["add"] else node.attrs.get("combine", "")
        op = "accumulate" if combine else "store"
        each.loop.add(Instruction(op, node.dtype, args, view.buffer, position, combine=combine))
        each.loop.is_ordered = True
        self.commands.append(each.loop.reordered(order))
        return view

    def _reduce(self, node: Node) -> View:
        is_running = node.kind is Kind.CUMULATIVE
        axes = [node.attrs["axis"]] if is_running else node.attrs["axes"]
        drafts = draft(self, node.inputs, axes, self._preferred.get(node.inputs[0]))
        view = self._allocate(node, drafts)
        strides = [0 if same(size, 1) else step for size, step in zip(view.shape, view.strides)]
        for each in drafts:
            result = each.loop.add(Instruction(node.op, node.dtype, (each.values[0],)))
            position = each.position(view._replace(strides=tuple(strides)))
            each.loop.add(Instruction("store", node.dtype, (result,), view.buffer, position))
            each.loop.is_ordered = is_running
            # Reduced variables keep their order: it is a running sum's meaning.
            self._append(each.loop.reordered(sorted(each.order) if is_running else each.order))
        return view

    def _allocate(self, node: Node, drafts: Sequence[Draft]) -> View:
        """Memory in the order in which the largest draft reads its operands."""
        largest = max(drafts, key=lambda each: estimate(each.loop.sizes))
        walked = [largest.region.variables[variable].axis for variable in largest.order]
        order = list(dict.fromkeys(walked))
        for axis in range(node.ndim):
            if axis not in order:
                order.insert(0 if estimate(largest.loop.sizes) >= 256 else axis, axis)
        target = self._targets.get(node)
        if target and (
            estimate(node.shape) < _LARGE_COPY or not walked or target.innermost() == walked[-1]
        ):
            return target
        view = self.destination(node, order)
        if largest.unrolled is not None:
            view.buffer.plane = view.strides[largest.unrolled]
        return view

    def _store(self, drafts: Sequence[Draft], view: View, *, is_ordered: bool = False) -> None:
        for each in drafts:
            position, loop = each.position(view), each.loop
            loop.add(
                Instruction("store", view.buffer.dtype, (each.values[0],), view.buffer, position)
            )
            loop.is_ordered = is_ordered
            order = sorted(each.order, key=lambda variable: -abs(hint(position.strides[variable])))
            self._append(loop.reordered(order))

    def _append(self, loop: Loop) -> None:
        """Adds a loop, after packing each operand that is quicker to copy than to gather."""
        for number, each in enumerate(loop.code):
            if each.op != "load" or each.args or not each.index or not loop.sizes:
                continue
            varying = [v for v, stride in enumerate(each.index.strides) if not same(stride, 0)]
            sizes = tuple(loop.sizes[variable] for variable in varying)
            is_reused = estimate(loop.sizes) >= max(8 * estimate(sizes), _LARGE_COPY)
            if hint(each.index.strides[-1]) in (0, 1):
                continue
            steps = tuple(each.index.strides[variable] for variable in varying)
            assert each.buffer
            source = View(each.buffer, sizes, steps, each.index.offset)
            if not is_reused and not _transposes_well(source):
                continue
            if source not in self._copies:
                self._copies[source] = View.allocate(sizes, each.dtype)
                self.copy(source, self._copies[source])
            packed = self._copies[source]
            strides = dict(zip(varying, packed.strides))
            index = Index(0, tuple(strides.get(v, 0) for v in range(len(loop.sizes))))
            loop.code[number] = each._replace(buffer=packed.buffer, index=index)
        self.commands.append(loop)


def _transposes_well(source: View) -> bool:
    axis = source.innermost()
    if axis is None or estimate(source.shape) < 4 * _LARGE_COPY:
        return False
    return min(hint(source.shape[axis]), hint(source.shape[-1])) >= _TRANSPOSED_TILE


def _is_all_in_order(view: View) -> bool:
    return view.is_dense() and view.order_if_whole() is not None


def _in_order_of_work(roots: Sequence[Node], given: Mapping[Node, View]) -> list[Node]:
    """Each node comes after its inputs, and after the nodes that set its symbols."""
    nodes = _by_depth(roots, given)
    setters: dict[str, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        for symbol in node.measures:
            setters[symbol.name].append(node)
    if not setters:
        return nodes
    needs = {node: setters.keys() & {s.name for s in symbols_of(node)} for node in nodes}
    done: dict[Node, None] = {}
    known: set[str] = set()
    waiting = [node for node in nodes if node.measures]
    while waiting:
        for setter in waiting:
            work, own = topological([setter], {**given, **done}), {s.name for s in setter.measures}
            if all(needs[node] <= known for node in work[:-1]) and needs[setter] <= known | own:
                break
        else:
            raise ir.InvalidIR("a size depends on itself")
        done |= dict.fromkeys(work)
        known |= own
        waiting = [node for node in waiting if node not in done]
    return [*done, *(node for node in nodes if node not in done)]


def _by_depth(roots: Sequence[Node], given: Mapping[Node, View]) -> list[Node]:
    """Shallow roots come first, so that a layer's gradients are done before the next layer's."""
    depths: dict[Node, int] = {}
    for node in topological(roots, given):
        deepest = max((depths.get(each, 0) for each in node.inputs), default=0)
        depths[node] = deepest + node.is_always_stored
    return topological(sorted(roots, key=lambda root: depths.get(root, 0)), given)
