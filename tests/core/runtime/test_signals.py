"""An exception from a signal handler is the user's, wherever it strikes."""

import functools
import itertools
import signal
import sys

import paddle
import pytest

import sot_core
from sot_core import stats, symbolic_translate
from sot_core.signals import is_from_signal

pytestmark = pytest.mark.usefixtures("fresh_translator")


@pytest.fixture
def on_signal():
    previous = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def send():
    signal.raise_signal(signal.SIGUSR1)


def forgetful(*args):
    del args
    raise ValueError("late")


def single_use(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise ValueError("late")


class Deadline:
    def __call__(self, number, frame):
        number = frame = None  # noqa: F841
        raise ValueError("late")


@pytest.mark.parametrize(
    "handler",
    [
        forgetful,
        single_use,
        functools.partial(forgetful, 1),
        Deadline(),
        Deadline().__call__,
        signal.default_int_handler,
    ],
)
def test_every_kind_of_handler_is_recognised(handler, on_signal):
    on_signal(handler)
    with pytest.raises((ValueError, KeyboardInterrupt)) as caught:
        send()
    assert is_from_signal(caught.value)
    with pytest.raises(ValueError) as caught:
        paddle.ones([2]).reshape([3])
    assert not is_from_signal(caught.value)


class SignalAt:
    """Sends the signal at the n-th return from C in the given files."""

    def __init__(self, count, *files):
        self.left, self.files = count, files

    def __enter__(self):
        sys.setprofile(self.watch)
        return self

    def __exit__(self, *exception):
        sys.setprofile(None)

    def watch(self, frame, event, argument):
        if event == "c_return" and any(part in frame.f_code.co_filename for part in self.files):
            self.left -= 1
            if self.left < 0:
                sys.setprofile(None)
                send()


def guarded(x, log):
    log.append("before")
    try:
        log.append("inside")
        y = x.exp().sin()
        log.append("after")
        log.append(float(y.sum()) > 0)
    except ValueError:
        log.append("caught")
    finally:
        log.append("finally")


def is_in_order(log):
    whole = ["before", "inside", "after", True, "caught", "finally"]
    return log == [each for each in whole if each in log]


def test_a_signal_during_translation_is_raised_and_leaves_no_trace(on_signal):
    on_signal(forgetful)
    x = paddle.ones([3]) / 9
    function = symbolic_translate(guarded, backend="replay")
    function(x, [])
    for count in itertools.count(20, 61):
        sot_core.reset()
        log = []
        with SignalAt(count, "sot_core/tracer", "sot_core/ops", "sot_guards") as sender:
            function(x, log)
        if sender.left >= 0:
            break
        assert log[:2] + log[-2:] == ["before", "inside", "caught", "finally"]
        assert is_in_order(log)
        function(x, log := [])
        assert log == ["before", "inside", "after", True, "finally"]
        assert (stats().fallbacks, signal.getsignal(signal.SIGUSR1)) == (0, forgetful)
        assert stats().ops >= 3
    assert count > 300


@pytest.mark.parametrize("where", ["<sot replay>", "<sot segment>"])
def test_a_signal_in_a_cached_segment_reaches_the_functions_own_handlers(where, on_signal):
    on_signal(forgetful)
    x = paddle.ones([3]) / 9

    def pausing(x, log):
        log.append("before")
        try:
            log.append("inside")
            y = (x + 1).matmul(x)
            log.append("after")
            float(y)
        except ValueError:
            log.append("caught")

    function = symbolic_translate(pausing, backend="replay")
    function(x, [])
    for count in itertools.count():
        log = []
        with SignalAt(count, where) as sender:
            function(x, log)
        if sender.left >= 0:
            break
        assert log[-1] == "caught"
        assert is_in_order(log)
    assert count
    assert stats().fallbacks == 0


def test_a_signal_as_a_segment_begins_reaches_the_handlers_around_it(on_signal):
    on_signal(forgetful)
    function, x, log = symbolic_translate(guarded, backend="replay"), paddle.ones([3]) / 9, []
    function(x, [])

    def watch(frame, event, argument):
        if frame.f_code.co_filename == "<sot segment>":
            sys.setprofile(None)
            send()

    sys.setprofile(watch)
    try:
        function(x, log)
    finally:
        sys.setprofile(None)
    assert log == ["before", "inside", "caught", "finally"]


def test_a_signal_in_a_guard_is_not_a_miss(on_signal):
    on_signal(forgetful)
    function, x = symbolic_translate(lambda x: x + 1, backend="replay"), paddle.ones([1])
    function(x)
    with pytest.raises(ValueError, match="late"), SignalAt(0, "tracer/devices.py"):
        function(x)
    assert stats().translations == 1


def test_a_handler_may_call_the_function_that_is_being_translated(on_signal):
    weight = paddle.ones([3])
    weight.stop_gradient = False
    function, results = symbolic_translate(lambda x: (x * weight).tanh(), dynamic=True), []
    on_signal(lambda *_: results.append(function(paddle.zeros([3]))))
    for count in range(0, 200, 25):
        sot_core.reset()
        with paddle.no_grad(), SignalAt(count, "sot_core/tracer", "sot_core/ops"):
            assert paddle.allclose(function(paddle.ones([3])), weight.tanh())
        assert (stats().graphs, stats().fallbacks) == (1, 0)
    assert [(y.tolist(), y.stop_gradient) for y in results] == [([0, 0, 0], True)] * 8
