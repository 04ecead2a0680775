"""What the clones of a predictor share: the program, its weights and its code."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base import core

from sot_compiler import builds, toolchain
from sot_compiler.compiler import digest_of_package
from sot_compiler.toolchain.cores import core_count
from sot_core import collector, events, settings
from sot_core.backends.bridge import probe
from sot_core.backends.bridge.tensors import from_array
from sot_core.backends.native import NativeGraph
from sot_core.errors import InnerError
from sot_core.inference import configs, examples
from sot_core.inference.reference import Answer, Reference
from sot_core.inference.threads import serving
from sot_core.ops.operators import operator_name
from sot_core.ops.rules import rule_for
from sot_core.ops.shapes.probe import summary
from sot_core.options import Options
from sot_core.saved import files, reader
from sot_core.saved.compiled import CompiledProgram
from sot_core.saved.interpreter import Interpreter
from sot_core.saved.operations import REJECTIONS, Kind
from sot_core.saved.sections import Section
from sot_core.signals import is_from_signal
from sot_core.sir.control import WHILE, inner_statements
from sot_core.sir.selections import TooFewSelected

_MOST_DISAGREEMENTS = 3
"""One request proves little: a rounding can reorder a detector's boxes."""
_PATIENCE = 0.1
"""The share of Paddle's time for which a request waits for the code first. Paddle keeps the GIL
while it runs, so without these pauses a busy server's build would hardly advance."""

_SECONDS_TO_START = 0.02
"""For the C compilers to be started, before Paddle takes the GIL to create its predictor."""

_living: weakref.WeakSet[Model] = weakref.WeakSet()
_parents_references: list[Reference] = []
"""Never freed in a forked child, since Paddle would wait for threads that have stayed behind."""


class Model:
    """Raises ``Unsupported`` if Paddle has to run it.

    Paddle's predictor answers while the code is being built. The code then has to give the same
    answer to one request, and Paddle's predictor is dropped. The cache remembers that it has.
    """

    def __init__(self, config: Any, options: Options) -> None:
        program_file, parameters = configs.files_of(config)
        self._options = options
        self._threads = max(1, min(config.cpu_math_library_num_threads(), core_count()))
        self._lock = threading.RLock()
        self._reference: Reference | None = None
        self._may_use_excerpt = True
        self._excerpt: list[Any] | None = None
        self._disagreements = 0
        self._is_warm = False
        digest = hashlib.sha256(program_file.contents).hexdigest()
        releases = digest_of_package(settings.__file__), paddle.__version__, paddle.version.commit
        self._note = "program agrees with Paddle", digest, releases
        with serving(1), collector.paused(leaves_garbage=True):
            parsed = files.parse(program_file)
            self.program = reader.read(parsed.pir, program_file.name, place=core.CPUPlace())
            arrays = files.read_weights(parameters, parsed.stored, self.program.weights)
            self._weights = [from_array(array) for array in arrays]
            del arrays, parameters
            probe.connect()
            self._compiled = CompiledProgram(self.program, options)
            self._first: Section | None = None
            self._is_checked = builds.remembers(*self._note) is not None
            if not self._is_checked:  # So most likely the C compiler is needed soon.
                toolchain.look_for_compiler()
            self._first = self._begin(examples.typical_inputs(self.program.inputs), is_example=True)
            if is_pending := self._is_pending():
                time.sleep(_SECONDS_TO_START)
            if is_pending or not (self._is_checked and self._first):
                self._reference = self._paddles(config)
            self._warm_up()
        _living.add(self)

    def uncompiled_operators(self) -> list[str]:
        calls = [each for each in self.program.body.walk() if each.kind is Kind.CALL]
        return sorted({x.name for x in calls if not rule_for(operator_name(x.function) or "")})

    def __call__(self, inputs: Sequence[Any], is_as_declared: bool) -> list[Any]:
        with serving(self._threads):
            if (reference := self._reference) and (is_as_declared or self._is_demoted):
                return self._beside_paddle(reference, inputs)
            return self._compiled(self._unshared(inputs), self._weights)

    @property
    def _is_demoted(self) -> bool:
        return self._disagreements >= _MOST_DISAGREEMENTS

    def _unshared(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """A request stays as it is, even if the program writes to its inputs."""
        written = self.program.written
        return [x.clone() if place in written else x for place, x in enumerate(inputs)]

    def _begin(self, inputs: Sequence[Any], *, is_example: bool) -> Section | None:
        """Does all but the C compiler's work now, which takes less than starting a worker."""
        is_free = any(None in slot.shape for slot in self.program.inputs)
        if is_example and is_free and not self._compiled.is_dynamic:
            return None
        given = [*inputs, *self._weights, *self.program.constants]
        section = self._compiled.prepare(given, is_example=is_example)
        if section and isinstance(section.compiled, NativeGraph):
            section.compiled.advance(in_worker=False)
        return section

    def _is_pending(self, *, wait: bool = False) -> bool:
        graph = self._first and self._first.compiled
        if not isinstance(graph, NativeGraph):
            return False
        graph.advance(in_worker=True, wait=wait)
        return graph.is_pending

    def _is_repeatable(self) -> bool:
        """Whether two runs of a request give one answer, and leave no trace."""
        program = self.program
        changes_weights = any(place >= len(program.inputs) for place in program.written)
        return not (changes_weights or any(each.has_effects for each in program.body.walk()))

    def _paddles(self, config: Any) -> Reference | None:
        try:
            return Reference(config, self.program) if self._is_repeatable() else None
        except Exception as error:  # Paddle reads no PIR from memory, for one.
            if is_from_signal(error):
                raise
            return None

    def _warm_up(self) -> None:
        """Packs the weights, and lets the backend check its code on inputs that cost little."""
        section, program = self._first, self.program
        if self._is_warm or not section or self._is_pending():
            return
        self._is_warm = True
        outer = section.graph.statements
        statements = [x for each in outer for x in (each, *inner_statements(each))]
        if any(x.name == WHILE for x in statements):  # Made-up inputs may never end it.
            return
        if any(x.mutates or x.is_random or (x.is_fallible and x.facts.divides) for x in statements):
            return
        if (arguments := self._arguments_for(examples.small_inputs(program.inputs))) is not None:
            with contextlib.suppress(TooFewSelected, *REJECTIONS):
                section.compiled.run(*arguments)

    def _arguments_for(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Of the first section, if it serves these inputs."""
        given = [*inputs, *self._weights, *self.program.constants]
        held = dict(zip(self.program.body.parameters, given))
        return self._first.arguments(held) if self._first else None

    def _beside_paddle(self, reference: Reference, inputs: Sequence[Any]) -> list[Any]:
        # Other threads do not wait for a check, unless that would switch the precision.
        arrays = [each.numpy() for each in inputs]
        if not self._is_demoted and self._lock.acquire(blocking=self._options.wait):
            try:
                self._first = self._first or self._begin(inputs, is_example=False)
                if self._reference:
                    self._try_to_switch(reference, arrays)
            finally:
                self._lock.release()
        if not self._reference:
            return self._compiled(self._unshared(inputs), self._weights)
        if (last := reference.last) and last.inputs is arrays:
            return [from_array(last.outputs[slot.name]) for slot in self.program.outputs]
        return [from_array(each) for each in reference(arrays)]

    def _try_to_switch(self, reference: Reference, arrays: list[Any]) -> None:
        """Drops Paddle's predictor if the code is ready, and gives an answer that Paddle gave."""
        if not reference.last and self._may_use_excerpt:
            self._answer_excerpt(reference, arrays)
        if reference.last:
            end = time.monotonic() + _PATIENCE * reference.last.seconds_for(arrays)
            while self._is_pending() and (left := end - time.monotonic()) > 0:
                time.sleep(min(left, 0.005))
        if self._is_pending():
            return
        self._warm_up()
        if not self._is_checked:
            if not reference.last:
                reference(arrays)
            answer = reference.last
            assert answer
            is_excerpt = answer.inputs is self._excerpt
            if fault := self._fault(reference, answer, is_excerpt):
                reference.last, self._may_use_excerpt = None, False
                if not is_excerpt:
                    self._note_disagreement(fault)
                return
            builds.remember(b"", *self._note)
        self._reference = self._excerpt = None
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def _answer_excerpt(self, reference: Reference, arrays: list[Any]) -> None:
        """A page takes Paddle seconds and hundreds of megabytes, and its middle shows as much."""
        self._may_use_excerpt = False
        part = examples.excerpt(self.program.inputs, arrays)
        if part and self._arguments_for([*map(from_array, part)]) is not None:
            self._excerpt = part
            with contextlib.suppress(*REJECTIONS):
                reference(part)

    def _fault(self, reference: Reference, answer: Answer, is_excerpt: bool) -> str | None:
        # Narrow arithmetic has its own check against replay, so the eager kernels stand in.
        is_narrow = bool(self._options.weights or self._options.precision)
        run = Interpreter(self.program) if is_narrow else self._compiled
        try:
            found = run([*map(from_array, answer.inputs)], self._weights)
        except REJECTIONS as error:
            if is_from_signal(error):
                raise
            return f"it fails where Paddle's predictor does not: {summary(error)}"
        # An excerpt may be blank, and then its tiny outputs are all that there is to compare.
        name = reference.difference(answer, found, 1e-12 if is_excerpt else 1e-3)
        return name and f"its output {name} differs from that of Paddle's predictor"

    def _note_disagreement(self, fault: str) -> None:
        self._disagreements += 1
        if not self._is_demoted:
            return
        events.count(demotions=1)
        if self._first:
            events.emit(events.Demoted(self._first.graph, "native", fault))
        message = f"Paddle runs {self.program.filename}, because {fault}"
        if settings.STRICT_MODE.get():
            raise InnerError(message)
        warnings.warn(message, stacklevel=2)


def _before_fork() -> None:
    """So that workers share code and packed weights, instead of each making its own."""
    for model in list(_living):
        if not model._is_warm and model._lock.acquire(blocking=False):
            try:
                with serving(1):
                    model._is_pending(wait=True)
                    model._warm_up()
            finally:
                model._lock.release()


def _after_fork() -> None:
    for model in _living:
        model._lock = threading.RLock()
        if model._reference:
            _parents_references.append(model._reference)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
