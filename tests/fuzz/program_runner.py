"""Runs a program eagerly and translated, and compares all that it can see."""

import collections
import contextlib
import io
import re
import signal
import sys
import traceback
import types
import warnings
from typing import NamedTuple

import numpy as np
import paddle
import program_props

import sot_core
from sot_core import events

FILENAME = "<program>"
OUR_FAULTS = ("the translator failed", "a guard failed at once")
_PROPS = {name: value for name, value in vars(program_props).items() if not name.startswith("_")}
_CODE = (type, types.ModuleType, types.FunctionType, paddle.nn.Layer)
_EAGER_SECONDS, _TRANSLATED_SECONDS = 2, 30


class TooLong(BaseException):
    pass


class Verdict(NamedTuple):
    difference: str = ""
    stats: object = None
    """None if the program is no fair test: it runs too long, or leaves work to finalisers."""


class Snapshot:
    """Describes values as nested tuples. An object that is met again is only its number."""

    def __init__(self):
        self.seen = {}

    def __call__(self, value):
        kind = type(value).__name__
        if value is None or isinstance(value, (int, float, complex, str, bytes, range, type)):
            return f"{kind} {_without_addresses(repr(value))}"
        if isinstance(value, tuple):
            return (kind, *map(self, value))
        if issubclass(type(value), types.ModuleType):
            return kind
        if id(value) in self.seen:
            return f"object {self.seen[id(value)][0]}"
        self.seen[id(value)] = len(self.seen), value
        return (kind, *self.parts(value))

    def parts(self, value):
        if isinstance(value, paddle.Tensor):
            return str(value.dtype), value.stop_gradient, repr(value.tolist())
        if isinstance(value, dict):
            return [(self(k), self(v)) for k, v in value.items() if k != "__builtins__"]
        if isinstance(value, (list, collections.deque)):
            return map(self, value)
        if isinstance(value, (set, frozenset)):
            return sorted(map(repr, value))
        if isinstance(value, BaseException):
            entries = traceback.walk_tb(value.__traceback__)
            lines = [
                f"{frame.f_code.co_name}:{line}"
                for frame, line in entries
                if frame.f_code.co_filename == FILENAME
            ]
            chain = self(value.__cause__), self(value.__context__), value.__suppress_context__
            return self(value.args), " ".join(lines), *chain, self(vars(value))
        if isinstance(value, (types.FunctionType, types.GeneratorType)):
            return [value.__qualname__, bool(getattr(value, "gi_frame", None))]
        if isinstance(value, (np.ndarray, np.generic)):
            return str(value.dtype), repr(value.tolist())
        if hasattr(type(value), "__length_hint__"):
            return [value.__length_hint__()]
        if names := getattr(type(value), "__slots__", None):
            return [(name, self(getattr(value, name, "unset"))) for name in names]
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return ()
        return self.parts(attributes)


def _without_addresses(text):
    return re.sub(r"0x[0-9a-f]+", "", text) if "0x" in text else text


def observe(source, wrap, setting):
    """For each call: its outcome, the printed text and all the globals after it."""
    given = setting()
    namespace = {**given, "__name__": "program"}
    observations, printed = [], io.StringIO()

    def call(function, *args, **kwargs):
        try:
            result = "returned", wrap(function)(*args, **kwargs)
        except Exception as error:
            result = "raised", error
        describe = Snapshot()
        state = [(name, describe(namespace[name])) for name in _data_names(namespace)]
        classes = [getattr(namespace.get(name), "k", None) for name in ("Box", "Child")]
        observations.append((describe(result), printed.getvalue(), repr(classes), *state))
        observations.append(paddle.is_grad_enabled())
        return result[1]

    namespace["call"] = call
    with contextlib.redirect_stdout(printed), paddle.set_grad_enabled(True):
        exec(compile(source, FILENAME, "exec"), namespace)
    return tuple(observations)


def _data_names(namespace):
    return [
        name
        for name, value in namespace.items()
        if not (name.startswith("_") or name.isupper() or issubclass(type(value), _CODE))
    ]


def first_difference(got, expected, where=""):
    if got == expected:
        return ""
    if type(got) is type(expected) is tuple and len(got) == len(expected):
        for index, (one, other) in enumerate(zip(got, expected)):
            step = got[0] if index == 1 and type(got[0]) is str else index
            if one != other:
                return first_difference(one, other, f"{where}/{step}")
    return f"{where}: {got!r:.300}, but eager has {expected!r:.300}"


@contextlib.contextmanager
def _time_limit(seconds):
    def interrupt(*_):
        raise TooLong

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@contextlib.contextmanager
def _unraisable_errors():
    errors, previous = [], sys.unraisablehook
    sys.unraisablehook = lambda report: errors.append(report.exc_type)
    try:
        yield errors
    finally:
        sys.unraisablehook = previous


def judge(source, backend="replay", dynamic=None, setting=_PROPS.copy):
    """`setting()` gives the globals that the program starts with."""
    faults = []

    def note(event):
        if isinstance(event, events.FellBack) and event.message.startswith(OUR_FAULTS):
            faults.append(event.message)

    def translate(function):
        return sot_core.symbolic_translate(function, backend=backend, dynamic=dynamic, wait=True)

    with warnings.catch_warnings(), _unraisable_errors() as ignored:
        warnings.simplefilter("ignore")
        try:
            with _time_limit(_EAGER_SECONDS):
                expected = observe(source, lambda function: function, setting)
        except (Exception, TooLong):
            return Verdict()
        if ignored:
            return Verdict()
        sot_core.reset()
        try:
            with events.listen(note), _time_limit(_TRANSLATED_SECONDS):
                got = observe(source, translate, setting)
        except (Exception, TooLong) as error:
            return Verdict(f"the caller got {error!r}", sot_core.stats())
    return Verdict(faults[0] if faults else first_difference(got, expected), sot_core.stats())
