"""``create_predictor``, and how it takes the place of Paddle's."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import inference

from sot_core import backends, events
from sot_core.errors import BreakGraphError, FallbackError, SotError
from sot_core.inference import configs
from sot_core.inference.handles import Handle
from sot_core.inference.models import Model
from sot_core.inference.threads import eager_mode
from sot_core.ops.dtypes import dtype_name
from sot_core.ops.shapes.probe import summary
from sot_core.options import Options
from sot_core.reasons import Location, UnsupportedPaddleAPIBreak
from sot_core.runtime._hook import call_hooked
from sot_core.saved.operations import REJECTIONS, Slot, Unsupported
from sot_core.settings import STRICT_MODE
from sot_core.signals import is_from_signal


class Predictor:
    """Has the interface of ``paddle.inference.Predictor``. Each thread needs a clone."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._inputs = {slot.name: Handle(slot) for slot in model.program.inputs}
        self._outputs = [Handle(slot) for slot in model.program.outputs]
        self._input_hooks: list[Callable[..., Any]] = []
        self._output_hooks: list[Callable[..., Any]] = []

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return inference.Predictor

    def get_input_names(self) -> list[str]:
        return [*self._inputs]

    def get_output_names(self) -> list[str]:
        return [each.slot.name for each in self._outputs]

    def get_input_handle(self, name: str) -> Handle:
        return _named(name, [*self._inputs.values()], "input")

    def get_output_handle(self, name: str) -> Handle:
        return _named(name, self._outputs, "output")

    def run(self, inputs: Sequence[Any] | None = None) -> list[Any] | None:
        """Without ``inputs``, it reads the input handles and fills the output handles."""
        handles = [*self._inputs.values()]
        given = [each.tensor for each in handles] if inputs is None else self._ordered(inputs)
        for each in self._outputs:
            each.hold(None)
        with eager_mode():
            tensors = [_admitted(each.slot, tensor) for each, tensor in zip(handles, given)]
        _call_hooks(self._input_hooks, "feed", handles, tensors)
        outputs = self._answer(tensors)
        _call_hooks(self._output_hooks, "fetch", self._outputs, outputs)
        for each, output in zip(self._outputs, outputs):
            each.hold(output)
        return None if inputs is None else outputs

    def _ordered(self, inputs: Sequence[Any]) -> list[Any]:
        if len(inputs) != len(self._inputs):
            names = ", ".join(self._inputs)
            raise ValueError(f"the model's inputs are {names}, but {len(inputs)} were given")
        by_name = {getattr(each, "name", None): each for each in inputs}
        if by_name.keys() == self._inputs.keys():
            return [by_name[name] for name in self._inputs]
        return [*inputs]

    def _answer(self, tensors: list[Any]) -> list[Any]:
        """Like Paddle, it tries sizes other than the declared ones, since many models take them."""
        pairs = [*zip(self._model.program.inputs, tensors)]
        odd = [(slot, tensor) for slot, tensor in pairs if not _is_as_declared(slot, tensor.shape)]
        try:
            # The caller may have fallen back, and then its hook would translate our operators.
            return call_hooked(None, self._model, tensors, not odd)
        except REJECTIONS as error:
            if (
                is_from_signal(error)
                or isinstance(error, SotError)
                or events.is_from_listener(error)
            ):
                raise
            given = "; ".join(
                f"the input {slot.name} is declared as {slot}, and is {[*tensor.shape]}"
                for slot, tensor in odd or pairs
            )
            message = f"{self._model.program.filename} cannot run: {given}. {summary(error)}"
            raise ValueError(message) from error

    def clone(self) -> Predictor:
        return Predictor(self._model)

    def clear_intermediate_tensor(self) -> None:
        """None outlives a run."""

    def try_shrink_memory(self) -> int:
        """Libraries call it after every run, so it frees nothing that the next one needs again."""
        return 0

    def register_input_hook(self, hook: Callable[[str, str, Any], Any]) -> None:
        """It sees the model's inputs. Those of single operators do not exist in compiled code."""
        self._input_hooks.append(hook)

    def register_output_hook(self, hook: Callable[[str, str, Any], Any]) -> None:
        """It sees the model's outputs."""
        self._output_hooks.append(hook)


class PredictorPool:
    """Has the interface of ``paddle.inference.PredictorPool``."""

    def __init__(self, config: Any, size: int = 1, **options: Any) -> None:
        if type(size) is not int or size < 1:
            raise ValueError(f"a pool needs a size of 1 or more, not {size!r}")
        first = create_predictor(config, **options)
        self._predictors = [first, *(first.clone() for _ in range(size - 1))]

    def retrieve(self, index: int) -> Any:
        if not 0 <= index < len(self._predictors):
            raise ValueError(f"the pool has {len(self._predictors)} predictors, and no {index}")
        return self._predictors[index]


def create_predictor(config: Any, **options: Any) -> Any:
    """An object with the interface of Paddle's ``Predictor``, whose model is compiled and frozen.

    Args:
        config: A ``paddle.inference.Config``. One for another device gets Paddle's predictor.
        options: Those of ``symbolic_translate``.
    """
    if not isinstance(config, inference.Config):
        raise TypeError(f"config must be a paddle.inference.Config, not {type(config).__name__}")
    if unknown := options.keys() - set(Options._fields):
        raise TypeError(f"create_predictor has no option {min(unknown)!r}")
    options["backend"] = backends.resolve(options.get("backend", "auto"))
    chosen = Options(**options)._replace(freeze=True).validated()
    if configs.is_for_paddle(config):
        return configs.paddles_predictor(config)
    if not chosen.precision and configs.wants_bfloat16(config):
        chosen = chosen._replace(precision="bfloat16").validated()
    try:
        model = call_hooked(None, Model, config, chosen)
    except Unsupported as cause:
        return _left_to_paddle(config, str(cause), chosen)
    if names := model.uncompiled_operators():
        message = f"Paddle runs {', '.join(names)} in {model.program.filename}"
        warnings.warn(f"{message}. The rest of the model is compiled.", stacklevel=2)
    return Predictor(model)


def _left_to_paddle(config: Any, cause: str, options: Options) -> Any:
    name = configs.files_of(config)[0].name
    message = f"Paddle runs all of {name}: {cause}"
    if options.full_graph:
        raise BreakGraphError(UnsupportedPaddleAPIBreak(message))
    if STRICT_MODE.get():
        raise FallbackError(message)
    predictor = configs.paddles_predictor(configs.without_onednn(config))
    events.count(fallbacks=1)
    events.emit(events.FellBack(Location(name, 0, "predictor"), message))
    warnings.warn(message, stacklevel=3)
    return predictor


_installed = [configs.paddles_predictor, configs.PaddlesPool]


def redirect_predictors(options: Options) -> None:
    """Puts our predictors in the place of Paddle's, also where those have been imported by name."""
    chosen = options._asdict()

    def create(config: Any) -> Any:
        return create_predictor(config, **chosen)

    class Pool(PredictorPool):
        def __init__(self, config: Any, size: int = 1) -> None:
            super().__init__(config, size, **chosen)

    replacements = {"create_predictor": create, "PredictorPool": Pool}
    for name, module in list(sys.modules.items()):
        members = {} if name.startswith(("sot_core", "paddle.base")) else _members(module)
        for (key, new), old in zip(replacements.items(), _installed):
            if members.get(key) is old:
                members[key] = new
    _installed[:] = replacements.values()


def _members(module: Any) -> dict[str, Any]:
    """A lazy module would load if it were asked in the usual way."""
    try:
        members = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return members if type(members) is dict else {}


def _named(name: str, handles: Sequence[Handle], role: str) -> Handle:
    for handle in handles:
        if handle.slot.name == name:
            return handle
    names = ", ".join(each.slot.name for each in handles)
    raise ValueError(f"the model has no {role} {name!r}. Its {role}s are {names}")


def _admitted(slot: Slot, tensor: Any) -> Any:
    if tensor is None:
        raise ValueError(f"the input {slot.name} has not been set")
    if not isinstance(tensor, paddle.Tensor):
        raise TypeError(f"the input {slot.name} must be a tensor, not {type(tensor).__name__}")
    dtype = dtype_name(tensor.dtype)
    # Paddle's kernels take either as indices, and programs rely on that.
    if {dtype, slot.dtype} == {"int32", "int64"}:
        given = tensor.numpy()
        converted = given.astype(slot.dtype)
        if (converted == given).all():
            return paddle.Tensor(converted, place=paddle.CPUPlace())
    if dtype != slot.dtype:
        raise TypeError(f"the input {slot.name} must be {slot.dtype}, not {dtype}")
    return tensor if tensor.stop_gradient else tensor.detach()


def _is_as_declared(slot: Slot, shape: Sequence[int]) -> bool:
    return len(shape) == len(slot.shape) and all(n in (None, m) for n, m in zip(slot.shape, shape))


def _call_hooks(hooks: Sequence[Any], op: str, handles: Sequence[Handle], tensors: Any) -> None:
    for hook in hooks:
        for handle, tensor in zip(handles, tensors):
            hook(op, handle.slot.name, tensor)
