"""Tries each of Paddle's public operators and Layers, translated, in a process of its own.

    python tests/suites/sweep.py [-k WORD] [--jobs N] [--every N]

The arguments are those of the examples in the installed Paddle's docstrings, or else plain
matrices. Each call is made on plain data, and again with gradients. None may die, differ from
eager, fall back or be demoted.
"""

import argparse
import ast
import collections
import contextlib
import copy
import doctest
import inspect
import os
import re
import signal
import sys
import tempfile
import warnings

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["MIN_GRAPH_SIZE"] = "0"

import numpy as np
import paddle
from paddle.utils import flatten, map_structure

import sot_core
from sot_core.ops.operators import _published
from sot_core.sir.facts import facts_of

_MOST_CALLS = 3
_MOST_ELEMENTS = 1 << 18
_SECONDS = 120
_UNSUITABLE = re.compile(r"enable_static|paddle\.distributed|set_device|http|download")
_FAILURES = ("died", "differs", "demoted", "fell back")


def subjects():
    """Each operator and Layer class, by its public name."""
    found = {name: each for each, name in _published().items() if not facts_of(name).is_kernel}
    for module in (paddle.nn, paddle.vision.ops):
        for name in module.__all__:
            each = getattr(module, name)
            if inspect.isclass(each) and issubclass(each, paddle.nn.Layer):
                found[f"{module.__name__}.{name}"] = each
    return dict(sorted(found.items()))


class _Intercepting(ast.NodeTransformer):
    def visit_Call(self, call):
        self.generic_visit(call)
        call.func = ast.Call(ast.Name("_intercept", ast.Load()), [call.func], [])
        return call


def examples_of(name, subject):
    """An in-place operator borrows its twin's examples."""
    twin = getattr(sys.modules.get(name.rpartition(".")[0], paddle), subject.__name__[:-1], None)
    is_twin = facts_of(name).writes_first and twin and ">>>" not in (subject.__doc__ or "")
    documented = twin if is_twin else subject
    # Paddle's directives are not doctest's.
    blocks = re.sub(r"# *x?doctest:.*", "pass", documented.__doc__ or "").split(".. code-block::")
    with contextlib.suppress(ValueError):
        suitable = [block for block in blocks if not _UNSUITABLE.search(block)]
        parse = doctest.DocTestParser().get_examples
        return documented, [each.source for block in suitable for each in parse(block)]
    return documented, []


def calls_in(sources, documented, subject):
    """Runs the examples, and notes ``(function, args, kwargs)`` for each call of the subject."""
    calls, recipes = [], {}

    def intercept(function):
        def call(*args, **kwargs):
            is_method = getattr(function, "__func__", None) is documented
            given = _copied(((function.__self__, *args) if is_method else args, kwargs))
            if function is documented and inspect.isclass(subject):
                layer = function(*args, **kwargs)
                recipes[id(layer)] = layer, args, kwargs
                return layer
            if id(function) in recipes:
                calls.extend((layer, *given) for layer in _variants(*recipes[id(function)]))
            elif function is documented or is_method:
                calls.append((subject, *given))
            return function(*args, **kwargs)

        return function if function in (super, locals) else call

    scope = {"_intercept": intercept, "paddle": paddle}
    for source in sources:
        with contextlib.suppress(Exception):
            tree = ast.fix_missing_locations(_Intercepting().visit(ast.parse(source)))
            exec(compile(tree, "<example>", "exec"), scope)
    return calls[:_MOST_CALLS]


def plain_calls(subject):
    """For an operator without a usable example. Eager rejects those that do not suit it."""
    x = paddle.to_tensor(np.random.default_rng(0).uniform(0.1, 0.9, (3, 3)), "float32")
    i = paddle.to_tensor([[1, 2, 1]] * 3)
    forms = [(x,), (x, x), (i, i), (x, 1), (x, x > 0.5, 2.0), (x, 0, 2.0)]
    return [] if inspect.isclass(subject) else [(subject, args, {}) for args in forms]


def _variants(layer, args, kwargs):
    yield copy.deepcopy(layer)
    for option in ("bias_attr", "weight_attr"):
        if option in inspect.signature(type(layer).__init__).parameters:
            with contextlib.suppress(Exception):
                yield type(layer)(*args, **{**kwargs, option: False})


def _copied(structure, *, trained=False):
    def copy_of(leaf):
        if not paddle.is_tensor(leaf) or not leaf.is_dense():
            return leaf
        tensor = (leaf[:1] if leaf.size > _MOST_ELEMENTS else leaf).detach().clone()
        tensor.stop_gradient = not (trained and tensor.is_floating_point())
        return tensor

    return map_structure(copy_of, structure)


def apply(function, args, kwargs):
    """On copies that are made in the graph, which an operator may also write to."""
    args = [each.clone() if paddle.is_tensor(each) else each for each in args]
    return function(*args, **kwargs), args


def observe(run, function, args, kwargs, trained):
    """All the arrays that one call shows."""
    args, kwargs = _copied((args, kwargs), trained=trained)
    paddle.seed(0)
    tensors = [each for each in flatten(run(function, args, kwargs)) if paddle.is_tensor(each)]
    seen = [*tensors, paddle.rand([1])]
    roots = [each for each in tensors if not each.stop_gradient and each.is_floating_point()]
    roots.reverse()  # Paddle 3.0 wants sources before what is made of them: docs/differences.md.
    state = [*function.state_dict().values()] if isinstance(function, paddle.nn.Layer) else []
    if trained and roots:
        seeds = [np.random.default_rng(0).uniform(1, 2, each.shape) for each in roots]
        paddle.autograd.backward(
            roots, [paddle.to_tensor(s, r.dtype) for s, r in zip(seeds, roots)]
        )
        seen += [each.grad for each in [*flatten((args, kwargs)), *state] if paddle.is_tensor(each)]
    flags = np.array([each.stop_gradient for each in tensors])
    return [flags, *(_array(each) for each in [*seen, *state])]


def _array(tensor):
    if tensor is None or not tensor._is_initialized():
        return np.array([])
    return tensor.numpy()


def difference(found, wanted, again):
    """Values count only where two eager calls agree on them."""
    if [(a.shape, a.dtype) for a in found] != [(a.shape, a.dtype) for a in wanted]:
        return f"shapes {[a.shape for a in found]}, not {[a.shape for a in wanted]}"
    for ours, eagers, repeated in zip(found, wanted, again):
        is_steady = np.array_equal(eagers, repeated, equal_nan=True)
        size = abs(eagers.astype(complex)).max(initial=1, where=np.isfinite(eagers))
        tolerance = 1e-3 * size if eagers.dtype.kind in "fc" else 0
        if is_steady and not np.allclose(ours, eagers, 0, tolerance, equal_nan=True):
            return f"{ours.ravel()[:4]}, not {eagers.ravel()[:4]}"
    return None


def compare(name, call, trained, say):
    """Says what would be the verdict if the process ended at that point."""
    function, *arguments = call

    def twice(run):
        own = copy.deepcopy(function)
        return [observe(run, own, *arguments, trained) for _ in range(2)]

    say("no example")
    try:
        wanted, again = twice(apply), twice(apply)
    except Exception:
        return
    say("died")
    sot_core.reset()
    reports = []
    with sot_core.events.listen(lambda event: reports.append(getattr(event, "message", ""))):
        try:
            found = twice(sot_core.symbolic_translate(apply, wait=True))
            faults = list(map(difference, found, wanted, again))
        except Exception as error:
            faults = [f"it raises {error!r}"]
    stats, report = sot_core.stats(), "".join(reports)
    if stats.demotions or stats.fallbacks:
        say("demoted" if stats.demotions else "fell back", report)
    elif any(faults) and not facts_of(name).is_uninitialised:
        say("differs", next(filter(None, faults)))
    else:
        say(
            "breaks"
            if stats.breaks
            else "compiled"
            if stats.native_ops == stats.ops
            else "replayed"
        )


@contextlib.contextmanager
def _child():
    """Gives whether this is the child, which ends with the block. The parent waits for it."""
    if pid := os.fork():
        os.waitpid(pid, 0)
        yield False
        return
    try:
        signal.alarm(_SECONDS)
        yield True
    finally:
        os._exit(0)


def sweep_one(name, subject, log):
    """In a child. A line of the log has a trial, a verdict and a detail. A trial's last holds."""
    quiet = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(quiet, stream)
    warnings.simplefilter("ignore")
    signal.alarm(_SECONDS * _MOST_CALLS)
    documented, sources = examples_of(name, subject)
    for index, call in enumerate(calls_in(sources, documented, subject) or plain_calls(subject)):
        for trained in (False, True):

            def say(verdict, detail="", trial=f"call {index}{' with gradients' * trained}"):
                os.write(log, f"{trial}\t{verdict}\t{' '.join(detail.split())[:300]}\n".encode())

            # Some of eager's own backward kernels die, which must not hide the other trials.
            with _child() as is_child:
                if is_child:
                    compare(name, call, trained, say)


def verdict_of(log):
    log.seek(0)
    trials = {
        trial: rest for trial, *rest in (line.split("\t") for line in log.read().splitlines())
    }
    for verdict in (*_FAILURES, "breaks", "replayed", "compiled"):
        for trial, (said, detail) in trials.items():
            if said == verdict:
                return verdict, f"{trial}: {detail}"
    return "no example", ""


def sweep(chosen, jobs):
    """Yields each subject's name, verdict and detail."""
    running, waiting = {}, collections.deque(chosen.items())
    while running or waiting:
        if waiting and len(running) < jobs:
            name, subject = waiting.popleft()
            log = tempfile.TemporaryFile("w+")  # noqa: SIM115
            sys.stdout.flush()
            if not (pid := os.fork()):
                try:
                    sweep_one(name, subject, log.fileno())
                finally:
                    os._exit(0)
            running[pid] = name, log
        else:
            name, log = running.pop(os.wait()[0])
            with log:
                yield name, *verdict_of(log)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", default="", help="only names that match this regular expression")
    parser.add_argument("--every", type=int, default=1, help="take every Nth name")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("-v", action="store_true", help="print every verdict")
    options = parser.parse_args()
    chosen = [item for item in subjects().items() if re.search(options.k, item[0])]
    # What all the children would do first is done once, here.
    warm_up = sot_core.symbolic_translate(lambda x: x.exp() + 1, wait=True)
    warm_up(paddle.to_tensor([1.0], stop_gradient=False)).backward()
    tally = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, verdict, detail in sweep(dict(chosen[:: options.every]), options.jobs):
            tally[verdict] += 1
            if options.v or verdict in _FAILURES:
                print(f"{verdict:10} {name} {detail}", flush=True)
    without = tally.pop("no example", 0)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common())
    print(f"{sum(tally.values())} operators and Layers swept: {counts}; {without} had no example")
    return not tally or any(tally[verdict] for verdict in _FAILURES)


if __name__ == "__main__":
    sys.exit(main())
