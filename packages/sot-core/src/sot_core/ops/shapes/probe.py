"""Makes a call on tensors of our own, to see what eager Paddle returns and changes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import pickle
import re
import threading
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core, framework

from sot_core.errors import BreakGraphError
from sot_core.ops.dtypes import dtype_name, is_floating
from sot_core.reasons import InferMetaBreak, UnsupportedPaddleAPIBreak
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Meta, Statement, Value, leaves, map_leaves
from sot_core.sir.names import private_names

_LARGE = 1 << 16
_CONSTANTS = (type(None), bool, int, float, str, core.DataType, core.VarDesc.VarType)
_random_state_lock = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Returned:
    """A tensor that the call returned."""

    meta: Meta
    shares: int | None
    """The argument whose storage it shares."""
    is_argument: bool
    """Whether it is that very tensor object."""


class Observation(NamedTuple):
    """It holds no tensor. Tensor arguments are numbered as in ``distinct_inputs``."""

    result: Any
    mutated: dict[int, Meta]
    """For each argument that was changed, its meta afterwards."""
    is_random: bool
    warns: bool
    is_fallible: bool = False
    follows_rule: bool = False
    """Whether the operator's rule foretold these shapes."""
    drawn_names: int = 0


def distinct_inputs(call: Statement) -> list[Value]:
    return list(dict.fromkeys(call.inputs))


def with_numbers(call: Statement, convert: Callable[[Any], Any]) -> Statement:
    """A like call, with each constant, symbol and size converted."""
    values = {
        value: Value(value.meta._replace(shape=tuple(map(convert, value.meta.shape))))
        for value in call.inputs
    }
    args, kwargs = map_leaves(
        lambda leaf: values[leaf] if isinstance(leaf, Value) else convert(leaf),
        (call.args, call.kwargs),
    )
    return Statement(call.name, call.function, args, kwargs, grad_enabled=call.grad_enabled)


def probe(
    call: Statement,
    contents: Mapping[Value, Any],
    *,
    written: Container[int] = (),
    may_draw: bool = True,
    fillings: Sequence[int] = (0, 1),
) -> Observation:
    """``contents`` has real tensors, which are copied. The other operands are made up.

    Each filling of the made-up integers is tried in turn.

    ``written`` numbers arguments that count as changed, even if these contents stay as they are.
    """

    def attempt(filling: int) -> Observation:
        with grad_mode(True):
            tensors = [_synthetic(call, v, contents, filling) for v in distinct_inputs(call)]
        return _observe(call, tensors, written, may_draw)

    errors = []
    is_real = all(value in contents for value in call.inputs)
    for filling in [0] if is_real else _harmless(call, fillings):
        try:
            seen = attempt(filling)
            # A warning that Paddle gives only once in a process is no effect of the call.
            return attempt(filling) if seen.warns else seen
        except BreakGraphError:
            raise
        except Exception as error:
            if is_from_signal(error):
                raise
            errors.append(summary(error))
    raise BreakGraphError(InferMetaBreak(f"{call.name} rejects its arguments: {errors[0]}"))


def _harmless(call: Statement, fillings: Sequence[int]) -> Sequence[int]:
    """Zero is the one index that is always in range, but some calls die of it."""
    if call.facts.divides:
        return [1]
    if call.facts.ignores_a_label:
        numbers = leaves((call.args, call.kwargs))
        return [1] if any(type(number) is int and number == 0 for number in numbers) else [0]
    return fillings


def summary(error: Exception) -> str:
    lines = str(error).rpartition("Error Message Summary:\n" + "-" * 22)[2].strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"


def _observe(
    call: Statement, tensors: list[Any], written: Container[int], may_draw: bool
) -> Observation:
    by_value = dict(zip(distinct_inputs(call), tensors))
    args, kwargs = map_leaves(
        lambda leaf: by_value[leaf] if isinstance(leaf, Value) else leaf, (call.args, call.kwargs)
    )
    watched = {i: each for i, each in enumerate(tensors) if isinstance(each, paddle.Tensor)}
    before = {i: _fingerprint(each) for i, each in watched.items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(grad_mode(call.grad_enabled))
        warned = stack.enter_context(silenced_warnings())
        # Putting the state back would also undo what another thread has drawn meanwhile.
        drew = stack.enter_context(restored_random_state()) if may_draw else []
        stack.enter_context(private_names)
        first_name = private_names.next_number() + 1
        result = call.function(*args, **kwargs)
        names = private_names.next_number() - first_name

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, _CONSTANTS):
            return leaf
        if not (isinstance(leaf, paddle.Tensor) and leaf.is_dense()):
            message = f"{call.name} returns a {type(leaf).__name__} that a graph cannot hold"
            raise BreakGraphError(UnsupportedPaddleAPIBreak(message))
        same = [i for i, each in watched.items() if each is leaf]
        shared = same or [i for i, each in watched.items() if _share_storage(each, leaf)]
        return Returned(_meta_of(leaf), shared[0] if shared else None, bool(same))

    targets = [call.kwargs.get("out"), call.args[:1] if call.facts.writes_first else None]
    marked = [by_value[leaf] for leaf in leaves(targets) if isinstance(leaf, Value)]
    mutated = {
        i: _meta_of(each)
        for i, each in watched.items()
        if i in written or any(each is other for other in marked) or _fingerprint(each) != before[i]
    }
    described = map_leaves(describe, result)
    return Observation(described, mutated, bool(drew), bool(warned), drawn_names=names)


def _share_storage(left: Any, right: Any) -> bool:
    return bool(left._is_initialized() and right._is_initialized()) and bool(
        left._is_shared_buffer_with(right)
    )


def _fingerprint(tensor: Any) -> tuple[Any, ...]:
    # Kernels such as batch norm's write to an argument and leave its version as it was.
    is_small = tensor._is_initialized() and math.prod(tensor.shape) <= _LARGE
    contents = tensor.numpy().tobytes() if is_small else None
    return tensor.inplace_version, _meta_of(tensor), contents


def place_of(tensor: Any) -> str:
    try:
        place = tensor.place
        return "cpu" if place.is_cpu_place() else re.sub(r"Place\((.*)\)", r"\1", str(place))
    except RuntimeError as error:  # Paddle 3.0 may have none for a tensor without storage.
        if is_from_signal(error) or tensor._is_initialized():
            raise
        return "unset"


def _meta_of(tensor: Any) -> Meta:
    place = place_of(tensor)
    place = "unset" if place.startswith("undefined") else place
    return Meta(tuple(tensor.shape), dtype_name(tensor.dtype), tensor.stop_gradient, place)


def _synthetic(call: Statement, value: Value, contents: Mapping[Value, Any], filling: int) -> Any:
    meta = value.meta
    if meta.place == "unset":
        return framework._create_tensor(dtype=meta.dtype, shape=[])
    if meta.place == "numpy":
        return contents[value].copy() if value in contents else _array(call, value, filling)
    is_real = value in contents and 0 not in meta.shape  # Paddle cannot clone an empty tensor.
    tensor = contents[value].detach().clone() if is_real else _made_up(call, value, filling)
    tensor.stop_gradient = meta.stop_gradient
    may_be_written = value is call.inputs[0] and (
        call.facts.writes_first or call.kwargs.get("inplace") or call.args[-1:] == (True,)
    )
    # A leaf that needs a gradient cannot be written.
    return tensor.clone() if may_be_written and not meta.stop_gradient else tensor


def _made_up(call: Statement, value: Value, filling: int) -> Any:
    meta, array = value.meta, _array(call, value, filling)
    place = framework._get_paddle_place(meta.place)
    tensor = paddle.Tensor(
        array, place=place, zero_copy=meta.place == "cpu" and array.size > _LARGE
    )
    return tensor if array.dtype.name == meta.dtype else paddle.cast(tensor, meta.dtype)


def _array(call: Statement, value: Value, filling: int) -> Any:
    """With a ``filling`` of 1, matrices are invertible."""
    shape: Any = value.meta.shape
    dtype = "float32" if re.match("bfloat|float8", value.meta.dtype) else value.meta.dtype
    if not is_floating(dtype):
        return np.full(shape, filling, dtype)
    if filling and len(shape) >= 2:
        return np.full(shape, 0.5, dtype) + np.eye(shape[-2], shape[-1], dtype=dtype)
    # Pages of zeros cost nothing until they are read, which a view never does.
    is_view = math.prod(shape) > _LARGE and call.facts.is_view
    return np.zeros(shape, dtype) if is_view else np.full(shape, 0.5, dtype)


@contextlib.contextmanager
def grad_mode(enabled: bool) -> Iterator[None]:
    previous = core._has_grad()
    core._set_has_grad(enabled)
    try:
        yield
    finally:
        core._set_has_grad(previous)


@contextlib.contextmanager
def restored_random_state() -> Iterator[list[bool]]:
    """Afterwards, the list is non-empty if anything was drawn."""
    drew: list[bool] = []
    with _random_state_lock:
        state = paddle.get_rng_state()
        try:
            yield drew
        finally:
            if pickle.dumps(paddle.get_rng_state()) != pickle.dumps(state):
                paddle.set_rng_state(state)
                drew.append(True)


class _ThisThread(list):
    """Stands for the pattern of a warning filter, and collects what this thread warns of."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def __eq__(self, other: object) -> bool:
        return self is other

    def match(self, text: str) -> bool:
        if threading.get_ident() == self.thread:
            self.append(text)
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def silenced_warnings() -> Iterator[list[str]]:
    """Unlike ``catch_warnings``, it leaves other threads and the record of past warnings alone."""
    texts = _ThisThread()
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", texts, Warning, None, 0))
    try:
        yield texts
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(entry)
