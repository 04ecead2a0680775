"""What happens between two segments: a call is made for real, or CPython finishes a frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sot_core.bytecode.resume import resume
from sot_core.reasons import BreakGraphReasonBase
from sot_core.runtime.continuations import Arrival, Continuation
from sot_core.tracer.frames import Author, Place
from sot_core.tracer.stubs import PendingCall, reraise, traceback_entry


@dataclass(frozen=True)
class Sequel:
    """The part of a pause that is the same in every call."""

    then: Continuation | None
    """Where the call's result goes. With no frame left, it is returned."""
    callers: tuple[tuple[Place, int], ...] = ()
    """The frames that the call should seem to come from, each with the index of its globals."""
    fallback: str | None = None
    """Why CPython is finishing a frame, if that is what the call does."""
    translates_callees: bool = False
    follows_graph: bool = False
    refusal: BreakGraphReasonBase | None = None
    """With ``full_graph``, the break to raise unless the call raises an error of its own."""


class Pause(NamedTuple):
    """What a segment returns if the function has not ended."""

    sequel: Sequel
    call: PendingCall | None
    state: list[Any]


REDO = object()
"""What a segment returns if its graph failed before anything had changed."""


class Interruption(NamedTuple):
    """What a segment returns if a signal handler raised while its graph ran."""

    error: BaseException


def finish_frame(place: Place, frame: list[Any], error: BaseException | None = None) -> Any:
    """CPython runs the rest of a frame, which is given as its part of a state."""
    namespace, handled = frame[:2]
    end = 2 + len(place.program.slots)
    slots, stack = frame[2:end], frame[end:]
    frame.clear()
    if error is not None and place.author is not Author.TRANSLATOR:
        entry = traceback_entry(place, namespace, error.__traceback__)
        BaseException.with_traceback(error, entry)
    return resume(place.program, namespace, place.position, slots, stack, handled, error)


def hand_over(continuation: Continuation, state: Sequence[Any], why: str | None = None) -> Pause:
    """Gives CPython the innermost frame. With a reason it is a fallback, which spares callees."""
    flat = continuation.flatten(state)
    error = flat.pop() if continuation.arrival is Arrival.ERROR else None
    place, start = continuation.spans[-1]
    then = continuation.context.continuation(continuation.places[:-1], Arrival.RESULT)
    call: PendingCall = finish_frame, (place, flat[start:], error), {}
    return Pause(Sequel(then, (), why, translates_callees=bool(why)), call, flat[:start])


def raising(outcome: Any, error: BaseException) -> Pause:
    """A segment's outcome, with the error in place of whatever was to come next."""
    if type(outcome) is not Pause:
        reraise(error)
    if outcome.call and outcome.call[0] is finish_frame:
        place, frame = outcome.call[1][:2]
        return outcome._replace(call=(finish_frame, (_advanced(place), frame, error), {}))
    assert outcome.sequel.then
    return raising_at(outcome.sequel.then, outcome.state, error)


def raising_at(continuation: Continuation, state: Sequence[Any], error: BaseException) -> Pause:
    """The error arrives at the continuation, in place of anything else that has."""
    *callers, place = continuation.places
    if continuation.arrival is Arrival.NOTHING:
        place = _advanced(place)
    then = continuation.context.continuation((*callers, place), Arrival.RESULT)
    return Pause(Sequel(then), (reraise, (error,), {}), list(state[: continuation.frames_end]))


def _advanced(place: Place) -> Place:
    """As if its next instruction had begun, since that one's handler is in force."""
    return place._replace(position=place.position + 1)
