"""Compares random tensor graphs, compiled, with eager Paddle: outputs, writes and gradients.

    python tests/fuzz/graphs.py --count 5000 --seed 0

Several programs share a function, and so a C compilation. One that fails is shrunk and printed.
A demotion is a failure. The code is compiled on tame values, and is then also called with NaN,
infinities, masked rows, zeros or huge values. Every other batch has branches, loops and selections,
and code for changing sizes also meets 0 and 1.
"""

import argparse
import collections
import dataclasses
import itertools
import random
import re
import sys
import time
import warnings
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
from graph_programs import Abandoned, function_of, write_program

import sot_core
from sot_core.sir import control

_SIZES = [2, 3, 4, 5, 7, 8, 9, 16, 17, 19, 33]
_COUNTED = ("branches", "loops", "selections")


@dataclasses.dataclass(frozen=True)
class Batch:
    programs: tuple
    size_sets: tuple
    """With several, sizes are symbols."""

    @property
    def calls(self):
        """Sizes, and whether the values are hostile."""
        return [*((sizes, False) for sizes in self.size_sets), (self.size_sets[-1], True)]


def observe(function, programs, sizes, is_hostile=False):
    """All that a call shows, by name."""
    inputs = {
        each.name: each.make(sizes, is_hostile and program.hostility)
        for program in programs
        for each in program.inputs
    }
    paddle.seed(0)
    names = [name for program in programs for name in program.outputs]
    outputs = dict(zip(names, function(*inputs.values())))
    seen = {name: tensor.numpy() for name, tensor in (inputs | outputs).items()}
    seen |= {f"{name}.stop_gradient": np.array(t.stop_gradient) for name, t in outputs.items()}
    stored = {name: t for name, t in (inputs | outputs).items() if t.size}
    for (name, one), (other_name, other) in itertools.combinations(stored.items(), 2):
        if one._is_shared_buffer_with(other):
            layouts = [one.is_contiguous(), other.is_contiguous()]
            seen[f"the storage that {name} and {other_name} share"] = np.array(layouts)
    seen |= {f"{name}.is_contiguous": np.array(t.is_contiguous()) for name, t in inputs.items()}
    seen["the next random number"] = paddle.rand([1]).numpy()
    roots = [t for t in outputs.values() if not t.stop_gradient and t.is_floating_point()]
    if roots and not any(0 in tensor.shape for tensor in (inputs | outputs).values()):
        generator = np.random.default_rng(0)
        seeds = [paddle.to_tensor(generator.integers(1, 5, t.shape) / 4, t.dtype) for t in roots]
        paddle.autograd.backward(roots, seeds)
        seen |= {f"{name}.grad": t.grad.numpy() for name, t in inputs.items() if t.grad is not None}
    return seen


def _difference(ours, eagers, hostile):
    """``hostile`` has the programs that were given hostile values."""
    huge = tuple(f"p{program.seed}_" for program in hostile if program.hostility == "huge")
    if one_sided := ours.keys() ^ eagers.keys():
        return f"only one of the two has {', '.join(sorted(one_sided))}"
    for name, expected in eagers.items():
        found = ours[name]
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return f"{name} is {found!r}, not {expected!r}"
        tolerance = {"float32": 1e-3, "float64": 1e-4}.get(expected.dtype.name, 0)
        # A small result may be what is left of huge terms, and so has their rounding.
        least = 2**10 if name.startswith(huge) else 1
        scale = abs(expected.astype(float)).max(initial=least, where=np.isfinite(expected))
        is_wrong = ~np.isclose(found, expected, 0, tolerance * scale, equal_nan=True)
        if hostile and name.endswith(".grad"):
            # Eager's formulas multiply by masks, and so give NaN for some slopes that do exist.
            is_wrong &= np.isfinite(expected)
        if is_wrong.any():
            return f"{name} differs: {found[is_wrong][:8]} against eager's {expected[is_wrong][:8]}"
    return None


def _spy(name):
    return mock.patch.object(F, name, wraps=getattr(F, name))


def _without_empty_segments():
    """Paddle crashes on them, and hostile values can empty a selection that had rows."""

    def guarded(reduce):
        def refusing(data, ids):
            if 0 in data.shape:
                raise ValueError("there are no segments")
            return reduce(data, ids)

        return refusing

    names = "segment_sum", "segment_max"
    guards = {name: guarded(getattr(paddle.geometric, name)) for name in names}
    return mock.patch.multiple(paddle.geometric, **guards)


def _eagerly(batch):
    """``None`` if eager Paddle raises, as it does when backward needs what was overwritten.

    It is no reference either if a gradient has the wrong shape, as after ``detach().unsqueeze_``.
    """
    function, calls = function_of(batch.programs)[0], []
    try:
        for call in batch.calls:
            with (
                _spy("softmax") as softmax,
                _spy("scaled_dot_product_attention") as attention,
                _without_empty_segments(),
            ):
                seen = observe(function, batch.programs, *call)
            # Masked rows can turn into NaN on the way, of which Paddle's softmax drops some.
            scores = [each.args[0] for each in softmax.call_args_list]
            scores += [part.abs() for each in attention.call_args_list for part in each.args[:2]]
            if not call[1] or all((each < np.inf).all() for each in scores):
                calls.append(seen)
    except Exception:
        return None
    shapes = [
        (seen[name].shape, seen[f"{name}.grad"].shape)
        for seen in calls
        for name in seen
        if f"{name}.grad" in seen
    ]
    return calls if all(own == gradients for own, gradients in shapes) else None


def fault_of(batch, backend, tally=None):
    """What is wrong with the translation, or ``None``."""
    expected = _eagerly(batch)
    if expected is None:
        return None
    sot_core.reset()
    kinds = ", ".join({program.hostility: None for program in batch.programs})
    is_dynamic = len(batch.size_sets) > 1
    function = function_of(batch.programs)[0]
    translated = sot_core.symbolic_translate(
        function, backend=backend, dynamic=is_dynamic, wait=True
    )
    # The first call only proves the compiled code. Its results are those of the next ones.
    calls = [(batch.calls[0], expected[0]), *zip(batch.calls, expected)]
    heard = []
    with (
        warnings.catch_warnings(record=True) as warned,
        sot_core.min_graph_size_guard(0),
        sot_core.listen(heard.append),
    ):
        warnings.simplefilter("always")
        for (sizes, is_hostile), wanted in calls:
            try:
                found = observe(translated, batch.programs, sizes, is_hostile)
                fault = _difference(found, wanted, batch.programs if is_hostile else ())
            except Exception as error:
                fault = f"it raises {error!r}"
            if sot_core.stats().demotions:
                fault = f"it is demoted: {'; '.join(str(each.message) for each in warned)}"
            if fault:
                return f"at {sizes}{f' with {kinds}' * is_hostile}, {fault}"[:1000]
    if tally is not None:
        stats = sot_core.stats()
        tally["captured"] += len(batch.programs) * (not stats.breaks and not stats.fallbacks)
        tally["compared"] += len(batch.programs)
        tally["hostile"] += len(batch.programs) * (len(expected) == len(batch.calls))
        tally["differentiated"] += len(batch.programs) * any(".grad" in key for key in expected[0])
        tally.update(kind for event in heard for kind in _compiled_in(event))
        tally["small"] += len(batch.programs) * (len(batch.size_sets) == 3)
        tally.update(ops=stats.ops, native_ops=stats.native_ops)
    return None


def _compiled_in(event):
    """The kind of each branch, loop and selection that has become compiled code."""
    if isinstance(event, sot_core.events.Compiled):
        for statement in event.graph.statements:
            if statement in event.replayed:
                continue
            if statement.name == control.WHILE:
                yield "loops"
            elif statement.name == control.COND:
                yield "branches"
            elif statement.measures:
                yield "selections"


def _smaller(program):
    """Programs with an output less, or with a line less and what it gave renamed or dropped."""
    for name in program.outputs if len(program.outputs) > 1 else ():
        outputs = tuple(each for each in program.outputs if each != name)
        yield _pruned(dataclasses.replace(program, outputs=outputs))
    for index, line in reversed(list(enumerate(program.lines))):
        rest = program.lines[:index] + program.lines[index + 1 :]
        name, *operands = re.findall(r"\bp\d+_\w+", line)
        if not line.startswith(f"{name} = "):
            yield _pruned(dataclasses.replace(program, lines=rest))
            continue
        for operand in dict.fromkeys(operands):
            lines, outputs = (
                tuple(re.sub(rf"\b{name}\b", operand, each) for each in texts)
                for texts in (rest, program.outputs)
            )
            yield _pruned(dataclasses.replace(program, lines=lines, outputs=tuple({*outputs})))


def _pruned(program):
    needed, lines = set(program.outputs), []
    for line in reversed(program.lines):
        names = re.findall(r"\bp\d+_\w+", line)
        if names[0] in needed or not line.startswith(f"{names[0]} = "):
            needed.update(names)
            lines.insert(0, line)
    inputs = tuple(each for each in program.inputs if each.name in needed)
    return dataclasses.replace(program, inputs=inputs, lines=tuple(lines))


def shrink(batch, backend):
    """A smaller batch that still fails."""

    def candidates(programs):
        if len(programs) > 1:
            half = len(programs) // 2
            yield from (programs[:half], programs[half:])
            yield from (programs[:i] + programs[i + 1 :] for i in range(len(programs)))
        for i, program in enumerate(programs):
            yield from ((*programs[:i], each, *programs[i + 1 :]) for each in _smaller(program))

    while True:
        tried = (Batch(programs, batch.size_sets) for programs in candidates(batch.programs))
        smaller = next((each for each in tried if fault_of(each, backend)), None)
        if smaller is None:
            return batch
        batch = smaller


def write_batch(seed, count):
    source = random.Random(seed)
    flows = seed % 2 == 1
    if source.random() < 0.4:
        first, last = (dict(zip("nm", source.sample(_SIZES[3:], 2))) for _ in range(2))
        small = first | {source.choice("nm"): source.choice([0, 1, 1])}
        size_sets = (first, small, last) if source.random() < 0.7 else (first, last)
    else:
        size_sets = ({axis: source.choice([0, 1, 1, *_SIZES, *_SIZES, 70]) for axis in "nm"},)
    programs = []
    while len(programs) < count:
        try:
            program = write_program(source, seed * count + len(programs), size_sets, flows)
        except Abandoned:
            continue
        if _eagerly(Batch((program,), size_sets)):
            programs.append(program)
    return Batch(tuple(programs), size_sets)


def fuzz(count, seed, *, backend="native", batch_size=10, report=print, progress=str):
    """The counts that ``main`` prints."""
    tally = collections.Counter()
    for turn in range(seed, seed + -(-count // batch_size)):
        progress(f"seed {turn}, {tally['graphs']} graphs done")
        batch = write_batch(turn, batch_size)
        tally["graphs"] += batch_size
        if fault := fault_of(batch, backend, tally):
            tally["failures"] += 1
            batch = shrink(batch, backend)
            inputs = [f"# {each}" for program in batch.programs for each in program.inputs]
            heading = f"# Seed {turn}, sizes {batch.size_sets}: {fault_of(batch, backend) or fault}"
            report("\n".join([heading, *inputs, function_of(batch.programs)[1], ""]))
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=500, help="how many graphs")
    parser.add_argument("--seed", type=int, default=0, help="that of the first batch")
    parser.add_argument("--batch-size", type=int, default=10, help="graphs in one compilation")
    parser.add_argument("--backend", default="native")
    options = parser.parse_args()
    start = time.perf_counter()
    tally = fuzz(
        options.count,
        options.seed,
        backend=options.backend,
        batch_size=options.batch_size,
        report=lambda text: print(text, flush=True),
        # Should the process crash, this names the batch.
        progress=lambda text: print(text, end="\r", file=sys.stderr, flush=True),
    )
    print(
        f"{tally['graphs']} graphs in {time.perf_counter() - start:.0f} s: "
        f"{tally['compared']} agreed with eager, {tally['differentiated']} in gradients too, "
        f"{tally['hostile']} on hostile values too, "
        f"{tally['small']} with a changing size of 0 or 1, "
        f"{tally['captured'] / tally['graphs']:.1%} in batches captured whole, "
        f"{tally['native_ops'] / max(tally['ops'], 1):.1%} of {tally['ops']} statements compiled "
        f"({', '.join(f'{tally[kind]} {kind}' for kind in _COUNTED)}), "
        f"{tally['failures']} failures"
    )
    return bool(tally["failures"])


if __name__ == "__main__":
    sys.exit(main())
