"""Layers that run a saved program: those of ``paddle.jit.load``, and one for either format."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core, framework
from paddle.jit.pir_translated_layer import PirTranslatedLayer
from paddle.jit.translated_layer import TranslatedLayer

from sot_core.ops.dtypes import dtype_name, is_floating
from sot_core.options import Options
from sot_core.saved import files, reader
from sot_core.saved.compiled import CompiledProgram
from sot_core.saved.interpreter import Interpreter
from sot_core.saved.operations import SavedProgram, Slot, Unsupported


class SavedMethod(NamedTuple):
    """What a loaded Layer's method runs, in one of the Layer's modes."""

    program: SavedProgram
    weights: list[tuple[str, str]]
    """For each, the Layer's table that has it, and its key there."""
    trains: bool
    stop_gradients: list[bool | None]
    """The flag that Paddle's Layer sets on each output, whether or not a gradient flows."""
    digest: str
    """Equal for methods that do the same with the same Layer, also in another process."""

    def run(self, interpreter: Interpreter, layer: Any, inputs: Sequence[Any]) -> Any:
        tensors = [paddle.to_tensor(x) if isinstance(x, np.ndarray) else x for x in inputs]
        with paddle.set_grad_enabled(self.trains and core._has_grad()):
            outputs = interpreter(tensors, self.weights_of(layer))
        for output, flag in zip(outputs, self.stop_gradients):
            if flag is not None:
                output.stop_gradient = flag
        return outputs[0] if len(outputs) == 1 else outputs

    def weights_of(self, layer: Any) -> list[Any]:
        return [getattr(layer, table)[key] for table, key in self.weights]

    def check(self, inputs: Sequence[Any]) -> None:
        """Raises ``TypeError`` unless there is a tensor of the right dtype for each input."""
        slots = self.program.inputs
        if len(inputs) != len(slots):
            raise TypeError(f"{self.program.name} takes {len(slots)} inputs, not {len(inputs)}")
        for slot, given in zip(slots, inputs):
            is_array = isinstance(given, (paddle.Tensor, np.ndarray))
            kind = dtype_name(given.dtype) if is_array else type(given).__name__
            if not is_array or kind != slot.dtype:
                raise TypeError(
                    f"the input {slot.name} must be a tensor of {slot.dtype}, not {kind}"
                )


class _Holder:
    """Has a program for ``SavedLayer``, as Paddle's holders do for its Layers."""

    def __init__(self, file: files.File) -> None:
        self.file, self.parsed = file, files.parse(file)

    def __reduce__(self) -> Any:
        return _Holder, (self.file,)


class SavedLayer(paddle.nn.Layer):
    """Runs, with eager kernels, a program that ``paddle.jit.load`` cannot read in this mode."""

    def __init__(self, program_file: files.File, parameters: str) -> None:
        super().__init__()
        holder = _Holder(program_file)
        self._program_holder_dict, self._persistable_var_name_dict = {"forward": holder}, {}
        slots = reader.read(holder.parsed.pir, program_file.name).weights
        arrays = files.read_weights(parameters, holder.parsed.stored, slots)
        for slot, array in sorted(zip(slots, arrays), key=lambda pair: pair[0].name):
            key = self._persistable_var_name_dict[slot.name] = f"param_{len(self._parameters)}"
            weight = framework.EagerParamBase.from_tensor(paddle.to_tensor(array))
            weight.stop_gradient = slot.stop_gradient or not is_floating(slot.dtype)
            self.add_parameter(key, weight)
        self.eval()

    @property
    def _is_test(self) -> bool:
        return not self.training

    def forward(self, *inputs: Any) -> Any:
        method = method_of(self, self._program_holder_dict["forward"], self._is_test)
        method.check(inputs)
        return method.run(Interpreter(method.program, trains=method.trains), self, inputs)

    def _input_spec(self) -> list[Any]:
        """As Paddle's loaded Layers have it."""
        return _specs(method_of(self, self._program_holder_dict["forward"], True).program.inputs)


def load_model(prefix: str | os.PathLike[str]) -> Any:
    """A saved model as a Layer, as from ``paddle.jit.load``, but in either format in either mode.

    Args:
        prefix: The path of its files without their suffixes, or a folder that has one model.
    """
    program, parameters = files.files_with_prefix(os.fspath(prefix))
    stem, suffix = os.path.splitext(program)
    is_for_paddle = suffix == (".json" if paddle.framework.use_pir_api() else ".pdmodel")
    try:
        # Also for its errors, which name the file at fault.
        layer = SavedLayer(files.File.at(program), parameters)
    except Unsupported as cause:
        if not is_for_paddle:
            flag = f"FLAGS_enable_pir_api={int(suffix == '.json')}"
            raise ValueError(f"only Paddle can run {program}, with {flag}: {cause}") from None
    return paddle.jit.load(stem) if is_for_paddle else layer


def model_specs(prefix: str | os.PathLike[str]) -> tuple[list[Any], list[Any]]:
    """An ``InputSpec`` for each input and each output of a saved model, with the saved names."""
    path, _ = files.files_with_prefix(os.fspath(prefix))
    try:
        program = reader.read(files.parse(files.File.at(path)).pir, path)
    except Unsupported as cause:
        raise ValueError(f"only Paddle can run {path}: {cause}") from None
    return _specs(program.inputs), _specs(program.outputs)


def _specs(slots: Sequence[Slot]) -> list[Any]:
    return [paddle.static.InputSpec([*each.shape], each.dtype, each.name) for each in slots]


METHODS = [
    SavedLayer.forward.__code__,
    *(
        cls._execution_method_creator("forward", None).__code__
        for cls in (PirTranslatedLayer, TranslatedLayer)
    ),
]
"""The code of every method of a loaded Layer."""

_methods: weakref.WeakKeyDictionary[Any, dict[bool, SavedMethod | str]] = (
    weakref.WeakKeyDictionary()
)
_compiled: weakref.WeakKeyDictionary[Any, dict[Any, CompiledProgram]] = weakref.WeakKeyDictionary()


def method_of(layer: Any, holder: Any, is_test: bool) -> SavedMethod:
    """Raises ``Unsupported`` if Paddle has to run it."""
    known = _methods.setdefault(holder, {})
    if is_test not in known:
        try:
            known[is_test] = _read(layer, holder, trains=not is_test)
        except Unsupported as cause:
            known[is_test] = str(cause)
    if isinstance(found := known[is_test], str):
        raise Unsupported(found)
    return found


def compiled_for(layer: Any, holder: Any, method: SavedMethod, options: Options) -> CompiledProgram:
    weights = [(*each.shape, each.dtype, each.stop_gradient) for each in method.weights_of(layer)]
    key = options, method.trains, method.trains and core._has_grad(), *weights
    known = _compiled.setdefault(holder, {})
    if key not in known:
        known[key] = CompiledProgram(method.program, options, trains=method.trains)
    return known[key]


def _read(layer: Any, holder: Any, *, trains: bool) -> SavedMethod:
    """In training, Paddle turns dropout on in a legacy program, but not in one of PIR."""
    filename, names = "<saved program>", {}
    if isinstance(holder, _Holder):
        is_legacy = holder.parsed.is_legacy
        program = reader.read(
            holder.parsed.pir, holder.file.name, sets_training=trains and is_legacy
        )
    elif is_legacy := isinstance(layer, TranslatedLayer):
        program = reader.read(_from_legacy(holder), filename, sets_training=trains)
    elif trains and not holder.support_train:
        raise Unsupported("it was not saved for training")
    else:
        ends = holder.input_vars, holder.output_vars
        program, names = (
            reader.read(holder.infer_program, filename, ends),
            holder._suffix_varname_dict,
        )
    weights = []
    for slot in program.weights:
        key = layer._persistable_var_name_dict.get(names.get(slot.name, slot.name))
        if key is None:
            raise Unsupported(f"the weight {slot.name} was not loaded")
        weights.append(("_parameters" if key in layer._parameters else "_buffers", key))
    flags: list[bool | None] = [
        None if x.stop_gradient or is_legacy else False for x in program.outputs
    ]
    if isinstance(layer, TranslatedLayer):  # Even in training, until the caller clears them.
        flags = [True] * len(flags)
    facts = program.outline(), weights, trains, flags
    return SavedMethod(program, weights, trains, flags, sha256(repr(facts).encode()).hexdigest())


def _from_legacy(holder: Any) -> Any:
    """The loader has taken out the operators that name the inputs and outputs. They go back in."""
    desc = core.ProgramDesc(holder.infer_program)
    block = desc.block(0)
    ends = (
        ("feed", holder.input_descs, block._prepend_op, core.VarDesc.VarType.FEED_MINIBATCH),
        ("fetch", holder.output_descs, block.append_op, core.VarDesc.VarType.FETCH_LIST),
    )
    for kind, variables, new_op, store_type in ends:
        store = block.var(kind.encode())
        store.set_type(store_type)
        store.set_persistable(True)
        for column, variable in enumerate(variables):
            source, target = (kind, variable.name()) if kind == "feed" else (variable.name(), kind)
            op = new_op()
            op.set_type(kind)
            op.set_input("X", [source])
            op.set_output("Out", [target])
            op._set_attr("col", column)
    return files.to_pir(desc)
