"""The PEP 523 hook, and the few other things that only C can do."""

from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, TypeVar

_T = TypeVar("_T")

def call_hooked(
    callback: Callable[[FunctionType, tuple[Any, ...]], Callable[[], Any] | None] | None,
    function: Callable[..., _T],
    /,
    *args: Any,
) -> _T:
    """Calls ``function`` with this thread's callback set; ``None`` turns the hook off.

    The callback gets the function and the bound parameters, in the order of ``co_varnames``, of
    each frame that is about to start. It returns ``None`` to let the frame run, or a callable
    whose result replaces the frame's. The hook is off during both. Generators, coroutines, class
    bodies, modules, skipped code and whatever a trace function calls are not offered.

    Before 3.11 the function is a new one each time, with no defaults or attributes.
    """

def call_handling(
    exception: BaseException | None, function: Callable[..., _T], /, *args: Any
) -> _T:
    """Calls ``function`` as if in an ``except`` of this exception; ``None`` keeps the caller's."""

def call_tidily(
    tidy: Callable[[BaseException], Any], function: Callable[..., _T], /, *args: Any
) -> _T:
    """Calls ``function``, and lets ``tidy`` change the traceback of an error. It adds no entry."""

def set_traceback(error: BaseException, traceback: TracebackType | None, /) -> None:
    """Also for a bare ``raise``, which before Python 3.11 uses a reference of its own."""

def start_tracing(ignoring: Callable[..., None], /) -> None:
    """``sys.settrace``, for a function that does nothing, so that frames' own ones are called.

    Before Python 3.11, that would add a second entry to the traceback of an error from those.
    """

def call_keeping_action(number: int, function: Callable[[int, Any], _T], handler: Any, /) -> _T:
    """Calls ``function(number, handler)``, and puts the system's action for that signal back.

    ``signal.signal`` would undo ``siginterrupt``, and drop a handler that C code has installed.
    """

def skip_code(code: CodeType, /) -> None:
    """Its frames are never offered. Those of its callees still are."""

def promote(
    code: CodeType,
    callback: Callable[[FunctionType, tuple[Any, ...]], Callable[[], Any] | None] | None,
    /,
) -> None:
    """Offers each frame of this code to a callback of its own, in any thread. ``None`` ends it."""

def frame_slots(frame: FrameType, empty: Any, /) -> list[Any]:
    """A running frame's locals and cells, as it stores them."""

def frame_operands(frame: FrameType, depth: int, /) -> list[Any]:
    """The bottom of a calling frame's stack. Only its bytecode tells how much of that is alive."""

def frame_stack(frame: FrameType, empty: Any, /) -> list[Any]:
    """The stack of the frame whose trace function is running."""

def reset_frame(frame: FrameType, offset: int, stack: tuple[Any, ...], /) -> None:
    """Has that frame go on at the offset with this stack, and without its locals and blocks."""

def type_lookup(cls: type, name: str, default: Any, /) -> Any:
    """Finds a name along the MRO, without binding it or running any Python code."""

def is_installed() -> bool:
    """Whether the interpreter's eval-frame function is ours, which only slows it while needed."""
