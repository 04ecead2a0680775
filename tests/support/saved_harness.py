"""Saves Layers, and asks predictors as the OCR libraries do."""

import os

import numpy as np
import paddle
from paddle import inference
from paddle.static import InputSpec


def save(layer, prefix, *specs):
    """In the format of the process's mode. Gives the prefix."""
    layer.eval()
    specs = [each if isinstance(each, InputSpec) else InputSpec(each) for each in specs]
    paddle.jit.save(paddle.jit.to_static(layer, input_spec=specs, full_graph=True), str(prefix))
    return str(prefix)


def config_of(prefix):
    program = f"{prefix}.json" if os.path.exists(f"{prefix}.json") else f"{prefix}.pdmodel"
    config = inference.Config(program, f"{prefix}.pdiparams")
    config.disable_mkldnn()
    config.disable_glog_info()
    return config


def ask(predictor, *arrays):
    outputs = [predictor.get_output_handle(name) for name in predictor.get_output_names()]
    for name, array in zip(predictor.get_input_names(), arrays):
        handle = predictor.get_input_handle(name)
        handle.reshape(array.shape)
        handle.copy_from_cpu(array)
    predictor.run()
    predictor.try_shrink_memory()
    return [each.copy_to_cpu() for each in outputs]


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    found, wanted = paddle.utils.flatten(found), paddle.utils.flatten(wanted)
    assert len(found) == len(wanted)
    for ours, theirs in zip(found, wanted):
        if isinstance(theirs, paddle.Tensor):
            assert ours.stop_gradient == theirs.stop_gradient
        np.testing.assert_allclose(np.array(ours), np.array(theirs), 1e-3, 1e-4, strict=True)


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32")
