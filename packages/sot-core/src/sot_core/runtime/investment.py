"""Translating is an investment, and stops for as long as it costs more than it saves."""

from __future__ import annotations

import collections
import contextlib
import statistics
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle

from sot_core.backends import native
from sot_core.bytecode.prologue import contents_of
from sot_core.tracer import budgets
from sot_guards import Miss

_LOSS, _LOSS_WHEN_WAITING = 0.25, 3.0
"""The seconds that may be lost. Whoever asks to wait for compiled code expects to pay for it."""
_NEGLIGIBLE = 0.05
"""A translation this quick is not counted, so small functions never depend on the clock."""
_SAVED_BY_HIT = 0.5
"""The share of a run's time that compiled code is taken to save."""
_RISKED_AFTER_REFUSAL = 0.1
"""The share of eager time that goes to new attempts, in case the arguments have settled."""
_WAIT_FOR_A_PARAMETER = 0.05
"""The seconds that a large step runs eagerly: about five times what translating it takes."""
_TRAINING = {"backward", "minimize"}
_NO_HOLDERS = (type, types.ModuleType, paddle.Tensor)
_SHORTEST_ROUND, _EAGER_CALLS_A_ROUND = 0.25, 20
"""A round of a trial lasts that many seconds, and as long as that many eager calls would."""
_CLEAR_GAIN, _LEAST_GAIN = 1.5, 1.02
_ROUNDS_TO_LOSE, _ROUNDS_TO_WIN = 3, 8
_USUAL_TRANSLATIONS, _MOST_REPEATS, _SECONDS_OF_REPEATS = 3, 24, 1.0
"""A trial is lost once its places have been translated so often, and so long, past the usual."""
_FEW_OPERATORS, _SHARE_FOR_SCRAPS = 32, 0.05
"""A segment with fewer is a scrap. That share of eager time may go to translating scraps."""


class _Running(threading.local):
    trial: Trial | None = None


_running = _Running()


def may_translate(*, is_after_break: bool) -> bool:
    """Whether the trial to which this call belongs, if any, can afford another translation."""
    trial = _running.trial
    return trial is None or not (trial.is_lost or (is_after_break and trial.is_in_debt))


class Trial:
    """Finds out whether code that nobody has asked to translate is any quicker for it.

    After each round of translated calls, one call runs eagerly, and is timed too. Rounds in which
    a graph was waiting for its compiled code do not count. ``horizon`` is the eager time that the
    job is expected to spend in the code.
    """

    def __init__(
        self, eager_seconds: float = 0.0, *, horizon: float = 0.0, is_final: bool = False
    ) -> None:
        self.is_won, self.is_lost = is_final, False
        self.on_loss: list[Callable[[], None]] = []
        self.funds = _LOSS + _SHARE_FOR_SCRAPS * horizon
        """The seconds that are left for translating scraps, without what has accrued since."""
        self._began = time.monotonic()
        self._has_translated = False
        self._round = max(_SHORTEST_ROUND, _EAGER_CALLS_A_ROUND * eager_seconds)
        self._seconds, self._calls = 0.0, 0
        self._waits = native.provisional_runs()
        self._translated: list[float] = []
        self._eager: list[float] = []
        self._repeats: list[float] = []

    @property
    def is_in_debt(self) -> bool:
        return self.funds + _SHARE_FOR_SCRAPS * (time.monotonic() - self._began) < 0

    def run(self, translated: Callable[..., Any], eager: Callable[..., Any], args: Any) -> Any:
        if self.is_won:
            return translated(*args)
        if self.is_lost:
            return eager(*args)
        is_over = self._seconds > self._round and self._calls >= _EAGER_CALLS_A_ROUND // 4
        if is_over and self._waits != native.provisional_runs():
            is_over, self._seconds, self._calls = False, 0.0, 0
            self._waits = native.provisional_runs()
        started = time.perf_counter()
        try:
            _running.trial = self
            result = (eager if is_over else translated)(*args)
        finally:
            _running.trial = None
        seconds = time.perf_counter() - started
        if is_over:
            self._judge(seconds)
        else:
            self._seconds, self._calls = self._seconds + seconds, self._calls + 1
        return result

    def charge(self, seconds: float, operators: int, *, is_repeat: bool) -> None:
        # The first translation also warms the translator up.
        if self._has_translated and operators < _FEW_OPERATORS:
            self.funds -= seconds
        self._has_translated = True
        if is_repeat:
            self._repeats.append(seconds)
            if len(self._repeats) > _MOST_REPEATS and sum(self._repeats) > _SECONDS_OF_REPEATS:
                self._lose()

    def _lose(self) -> None:
        self.is_lost = True
        while self.on_loss:
            self.on_loss.pop()()

    def _judge(self, eager_seconds: float) -> None:
        self._eager.append(eager_seconds)
        self._translated.append(self._seconds / max(self._calls, 1))
        self._seconds, self._calls = 0.0, 0
        self._round = max(_SHORTEST_ROUND, _EAGER_CALLS_A_ROUND * eager_seconds)
        rounds = len(self._eager)
        gain = statistics.median_low(self._eager) / statistics.median(self._translated)
        if rounds >= _ROUNDS_TO_LOSE and gain < _LEAST_GAIN:
            self._lose()
        is_clear = (rounds > 1 and gain > _CLEAR_GAIN) or rounds >= _ROUNDS_TO_WIN
        self.is_won = is_clear and not self.is_lost


class Account:
    """The costs and gains of one continuation, in this thread's processor time."""

    def __init__(self, *, is_patient: bool) -> None:
        self._allowed = _LOSS_WHEN_WAITING if is_patient else _LOSS
        self.hits = 0
        self.refusals = 0
        self.translations = 0
        self.spent = 0.0
        """Seconds, on all translations but the first."""
        self.culprit: Miss | None = None
        """A guard that wants another value in each translation, once there is one."""
        self._run_seconds = self._first_postponed = 0.0

    @property
    def is_on_trial(self) -> bool:
        return _running.trial is not None

    def charge(self, seconds: float, operators: int) -> None:
        self.spent += seconds if self.translations and seconds > _NEGLIGIBLE else 0
        self.translations += 1
        if trial := _running.trial:
            trial.charge(seconds, operators, is_repeat=self.translations > _USUAL_TRANSLATIONS)

    def timed(self, segment: Callable[..., Any], loaded: Sequence[Any]) -> Any:
        """Runs a new segment. Its first run is as a rule a replay, and so tells eager's time."""
        started = time.thread_time()
        outcome = segment(loaded)
        self._run_seconds = time.thread_time() - started
        return outcome

    def postpones(self, function: Any, arguments: Sequence[Any]) -> bool:
        """Whether the function is a step too large to trace, for now or for good."""
        count = _parameters_trained_by(function, arguments)
        if count > budgets.PARAMETERS:
            return True
        # A trial has begun because the job is long enough.
        if count <= budgets.PARAMETERS_AT_ONCE or _running.trial:
            return False
        self._first_postponed = self._first_postponed or time.monotonic()
        return time.monotonic() - self._first_postponed < _WAIT_FOR_A_PARAMETER * count

    def refuses(self, misses: Callable[[], Sequence[Miss]]) -> bool:
        """Whether a call that has missed the cache is better run eagerly."""
        runs = self.hits * _SAVED_BY_HIT + self.refusals * _RISKED_AFTER_REFUSAL
        if self.spent <= self._allowed + runs * self._run_seconds:
            return False
        self.culprit = self.culprit or _restless(misses())
        self.refusals += self.culprit is not None
        return self.culprit is not None


class Refusals:
    """For which models a continuation has been given up on. Many may share one function's code."""

    def __init__(self) -> None:
        self._refused: set[frozenset[int]] = set()
        self._kept: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_given_up = False
        self._last, self._repeats, self._needed = frozenset[int](), 0, 1

    def note(self, state: Sequence[Any]) -> None:
        if not self._has_given_up:
            models = _models_in(state)
            self._has_given_up = True
            self._refused.add(frozenset(models))
            self._kept.update(models)

    def is_about_another_model(self, state: Sequence[Any]) -> bool:
        """Each new start needs twice as many calls in a row, lest new models be the rule."""
        if not self._has_given_up:
            return False
        models = frozenset(_models_in(state))
        # An address may have passed to a new object.
        if models in self._refused and all(each in self._kept for each in models):
            return False
        self._repeats = self._repeats + 1 if models == self._last else 1
        self._last = models
        if self._repeats < self._needed:
            return False
        self._has_given_up, self._repeats, self._needed = False, 0, 2 * self._needed
        return True


def _parameters_trained_by(function: Any, arguments: Sequence[Any]) -> int:
    """As far as that can be seen without tracing it."""
    names = function.__code__.co_names
    if _TRAINING.isdisjoint(names):
        return 0
    models = _models_in([function, *arguments, *map(function.__globals__.get, names)])
    return max(map(budgets.count_parameters, models.values()), default=0)


def _models_in(values: Iterable[Any], depth: int = 3) -> dict[int, Any]:
    """The Layers and optimizers that are among the values, or in their closures or attributes."""
    found = {}
    for value in values:
        kind = type(value)
        if issubclass(kind, (paddle.nn.Layer, paddle.optimizer.Optimizer)):
            found[id(value)] = value
        elif depth and kind is types.FunctionType:
            found |= _models_in(map(contents_of, value.__closure__ or ()), depth - 1)
        elif depth and kind is types.CellType:
            found |= _models_in([contents_of(value)], depth)
        elif depth and kind.__dictoffset__ and not issubclass(kind, _NO_HOLDERS):
            with contextlib.suppress(AttributeError):
                found |= _models_in([*object.__getattribute__(value, "__dict__").values()], 0)
    return found


def _restless(misses: Sequence[Miss]) -> Miss | None:
    """Warming up never gets here, however slow it is: what changes then becomes a symbol."""
    wanted = collections.defaultdict(set)
    for miss in misses:
        wanted[miss.guard.subject].add(str(miss.guard))
    found = (each for each in misses if len(wanted[each.guard.subject]) >= budgets.UNPAID_VALUES)
    return next(found, None)
