"""The running loops tell how much of a recurring piece of work is still to come."""

import itertools
import sys

import paddle
import pytest

from sot_core.launcher.progress import Forecast


class Work:
    """Each call takes a second. Only the frames of the test itself count."""

    def __init__(self):
        self.forecast, self.ahead, self.outside = Forecast(), [], sys._getframe(1).f_back

    def __call__(self):
        frames = [sys._getframe(1)]
        while frames[-1].f_back is not self.outside:
            frames.append(frames[-1].f_back)
        self.ahead.append(self.forecast.seconds_ahead(frames, len(self.ahead) + 1))


def relayed(items):
    for item in items:  # noqa: UP028
        yield item


class Rows(paddle.io.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return float(index)


@pytest.mark.parametrize(
    "rounds",
    [
        lambda: range(10),
        lambda: enumerate([0] * 10),
        lambda: zip(itertools.count(), range(10)),
        lambda: relayed(map(str, range(10))),
        lambda: dict.fromkeys(range(10)).items(),
    ],
)
def test_a_loop_promises_its_remaining_rounds(rounds):
    work = Work()
    for _ in rounds():
        work()
    assert work.ahead[1:] == [8, 7, 6, 5, 4, 3, 2, 1, 0]


def test_nested_loops_multiply_across_frames_and_blocks():
    def epoch():
        for _ in range(10):
            try:
                work()
            finally:
                pass

    work = Work()
    with paddle.no_grad():
        for _ in range(5):
            epoch()
    assert work.ahead[3] == pytest.approx(46, rel=0.1)
    assert work.ahead[-2:] == [1, 0]


def test_a_data_loader_is_looked_through():
    work = Work()
    for _ in enumerate(paddle.io.DataLoader(Rows(), batch_size=2, shuffle=True)):
        work()
    assert 25 < work.ahead[50] < 100


def test_a_loop_of_unknown_length_promises_nothing_and_is_never_asked():
    class Endless:
        def __iter__(self):
            return self

        def __next__(self):
            return 0

        def __length_hint__(self):
            raise AssertionError

    work = Work()
    for _ in Endless():
        work()
        if len(work.ahead) == 5:
            break
    while len(work.ahead) < 10:
        work()
    assert not any(work.ahead)


def test_a_finaliser_does_not_read_the_stack_that_an_error_is_emptying():
    def closing():
        try:
            yield
        finally:
            work()
            work()

    def failing():
        for _ in closing():
            for _ in range(1000):
                int("no number")

    work = Work()
    with pytest.raises(ValueError, match="no number"):
        failing()
    assert not any(work.ahead)
