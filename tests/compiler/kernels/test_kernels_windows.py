import itertools
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from kernel_harness import Program, channels_last, machine  # noqa: F401

from sot_compiler.kernels.calls import NO_EPILOGUE
from sot_compiler.kernels.conv.calls import (
    Method,
    Stepping,
    conv,
    conv_input_grad,
    conv_weight_grad,
    packed_conv,
    separable_conv,
    sliding_conv,
)
from sot_compiler.kernels.gemm.packed import FORMATS, Packed, pack, packed_shape
from sot_compiler.kernels.pool.calls import pool, pool_grad

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("machine")]


class Conv(NamedTuple):
    x: tuple
    filters: int
    size: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1)
    dilation: tuple = (1, 1)
    groups: int = 1


DIRECT = [
    Conv((2, 3, 23, 20), 17, (7, 7), (2, 2), (3, 3)),
    Conv((2, 5, 9, 8), 7),
    Conv((1, 256, 5, 6), 20, stride=(2, 2)),
    Conv((3, 20, 17, 16), 70, (3, 2), (2, 3), (0, 2), (2, 1)),
    Conv((2, 12, 9, 9), 18, padding=(3, 2), dilation=(3, 2), stride=(2, 2), groups=3),
    Conv((2, 4, 7, 7), 8, groups=4),
    Conv((2, 19, 6, 5), 33, (1, 1), padding=(0, 0)),
    Conv((2, 19, 7, 8), 33, (1, 1), (2, 2), (0, 0)),
    Conv((2, 6, 1, 40), 9, (1, 5), padding=(0, 2)),
    Conv((1, 3, 16, 16), 24, (4, 4), (4, 4), (0, 0)),
    Conv((1, 1, 2, 2), 1, (2, 2), padding=(3, 3)),
    Conv((0, 5, 4, 4), 6),
]
DEPTHWISE = [
    Conv((2, 77, 14, 13), 77, groups=77),
    Conv((2, 96, 15, 30), 96, stride=(2, 2), groups=96),
    Conv((1, 5, 9, 11), 5, (5, 3), (1, 3), (4, 4), (2, 2), groups=5),
    Conv((3, 64, 2, 2), 64, (7, 7), padding=(3, 3), groups=64),
    Conv((2, 8, 1, 20), 8, (1, 4), padding=(0, 3), groups=8),
    Conv((3, 117, 11, 19), 117, (7, 7), padding=(3, 3), groups=117),
    Conv((2, 35, 17, 29), 35, (3, 4), (2, 2), (1, 2), (2, 2), groups=35),
    Conv((0, 8, 4, 4), 8, groups=8),
]
NARROW_GROUPS = [
    Conv((2, 64, 13, 11), 64, groups=16),
    Conv((3, 56, 9, 10), 56, stride=(2, 2), groups=7),
    Conv((1, 48, 7, 5), 48, (5, 3), (1, 2), (4, 1), (2, 1), groups=3),
    Conv((2, 22, 6, 7), 22, groups=11),
    Conv((2, 12, 7, 7), 12, (1, 1), (2, 3), (0, 0), groups=3),
    Conv((0, 8, 4, 4), 8, groups=2),
]
WINOGRAD = [
    Conv((2, 32, 7, 9), 48),
    Conv((3, 80, 26, 25), 32),
    Conv((4, 144, 4, 4), 80),
    Conv((1, 32, 13, 10), 32, padding=(0, 2)),
    Conv((1, 112, 7, 11), 96),
    Conv((1, 32, 1, 1), 32),
    Conv((0, 32, 8, 8), 32),
]
PATCHES = [
    Conv((2, 32, 2, 2), 40),
    Conv((1, 16, 7, 6), 70, stride=(2, 2)),
    Conv((1, 53, 6, 9), 33, (5, 4), (2, 3), (3, 1), (1, 2)),
    Conv((2, 3, 14, 12), 20, (4, 4), (2, 2)),
    Conv((3, 256, 4, 4), 64),
    Conv((1, 16, 4, 4), 1, (4, 4), padding=(0, 0)),
]
EPILOGUES = [
    "",
    "scale bias addend clamp",
    "bias hardswish",
    "bias scale shift addend",
    "scale relu",
]


def reference(case, x, weight, make_gradient):
    """Returns y, dy, dx and dweight, in float64, tap by tap."""
    (top, left), groups = case.padding, case.groups
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), (top, top), (left, left)])
    padded = padded.reshape(len(x), groups, x.shape[1] // groups, *padded.shape[2:])
    filters = weight.astype("float64").reshape(groups, -1, *weight.shape[1:])
    axes = list(zip(padded.shape[3:], case.size, case.stride, case.dilation))
    sizes = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes]
    dy = make_gradient((len(x), case.filters, *sizes))
    grouped = dy.astype("float64").reshape(len(x), *filters.shape[:2], *sizes)
    y, dx, dweight = np.zeros_like(grouped), np.zeros_like(padded), np.zeros_like(filters)
    for tap in np.ndindex(*case.size):
        steps = zip(tap, case.dilation, case.stride, sizes)
        patch = (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in steps))
        y += np.einsum("ngchw,goc->ngohw", padded[patch], filters[(..., *tap)])
        dx[patch] += np.einsum("ngohw,goc->ngchw", grouped, filters[(..., *tap)])
        dweight[(..., *tap)] = np.einsum("ngohw,ngchw->goc", grouped, padded[patch])
    dx = dx[..., top : top + x.shape[2], left : left + x.shape[3]]
    return y.reshape(dy.shape), dy, dx.reshape(x.shape), dweight.reshape(weight.shape)


def add_conv(
    program, case, dtype, parts="", layout=channels_last, spoil=lambda array: array, arithmetic=None
):
    x = layout(spoil(program.normal(case.x, dtype)))
    weight = program.normal((case.filters, case.x[1] // case.groups, *case.size), dtype)
    weight /= np.sqrt(weight[0].size)
    y, dy, dx, dweight = reference(
        case, x, weight, lambda shape: spoil(program.normal(shape, dtype))
    )
    dy = channels_last(dy)
    how = Stepping(case.stride, case.padding, case.dilation), case.groups
    method = Method(case in WINOGRAD and layout is channels_last, arithmetic)
    tolerance = arithmetic and 0.01

    def image(array):
        return program.operand(array, static_axes=(1,))

    def filters(array):
        return program.operand(array, static_axes=range(4))

    for function, source, want in ((conv, x, y), (conv_input_grad, dy, dx)):
        out = program.image(want.shape, dtype)
        epilogue, apply = program.epilogue(parts.split(), out, 1)
        program.add(
            function(dtype, image(out), image(source), filters(weight), *how, epilogue, method)
        )
        program.expect((function.__name__, case, parts), out, apply(want), tolerance)
    out = program.output(weight.shape, dtype)
    program.add(conv_weight_grad(dtype, filters(out), image(x), image(dy), *how, method))
    program.expect(("conv_weight_grad", case), out, dweight, tolerance)


@pytest.mark.parametrize(
    "cases",
    [DIRECT, DEPTHWISE, NARROW_GROUPS, WINOGRAD, PATCHES],
    ids=["direct", "depthwise", "groups", "winograd", "patches"],
)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_convolutions_and_their_gradients_match_numpy(cases, dtype):
    program = Program()
    for case, parts in zip(cases, itertools.cycle(EPILOGUES)):
        add_conv(program, case, dtype, parts)
    program.symbolic = True
    for case, parts in zip(cases, itertools.cycle(EPILOGUES[::-1])):
        add_conv(program, case, dtype, parts)
    program.check()


def test_convolutions_and_their_gradients_may_multiply_in_bfloat16():
    program = Program()
    in_chunks = Conv((5, 48, 30, 27), 24, stride=(2, 1))
    cases = in_chunks, *DIRECT[2:4], DIRECT[6], *PATCHES[:3]
    for case, parts in zip(cases, itertools.cycle(EPILOGUES[::-1])):
        add_conv(program, case, "float32", parts, arithmetic="bfloat16")
    assert all("sot_narrow_conv" in call.code for call in program.calls[:3])
    assert all("sot_narrow_" in call.code for call in program.calls[:12])
    program.check()


def add_packing(program, matrices, weights="float32"):
    out = program.output((*matrices.shape[:-2], *packed_shape(weights, *matrices.shape[-2:])))
    program.add(pack(weights, program.pointer(out), program.operand(np.float32(matrices))))
    return program.pointer(out)


def add_packed_conv(program, case, parts, layout=channels_last, winograd=False, weights="float32"):
    x = layout(program.normal(case.x))
    weight = program.normal((case.filters, case.x[1], *case.size))
    weight /= np.sqrt(weight[0].size)
    want = reference(case, x, weight, np.zeros)[0]
    taps, factors = weight.transpose(2, 3, 1, 0), None
    if weights == "bytes":
        factors = np.float32(program.random.uniform(0.8, 1.2, case.x[1]))
        taps, factors = taps / factors[:, None], program.pointer(factors)
    if weights in ("bfloat16", "bytes") and case.size != (1, 1):
        taps = np.pad(taps, [(0, 0), (0, 0), (0, -case.x[1] % FORMATS[weights].rows), (0, 0)])
    matrix = add_packing(program, taps.reshape(-1, case.filters), weights)
    operands = [Packed(matrix, weights, weights != "float32", factors)]
    if winograd:
        powers = [[1, 0, 0], *([1, p, p * p] for p in (0.625, -0.625, 1.5, -1.5)), [0, 0, 1]]
        planes = np.einsum("ih,jw,ochw->ijco", powers, powers, weight)
        operands.append(add_packing(program, planes.reshape(36, *planes.shape[2:])))
    out = program.image(want.shape)
    epilogue, apply = program.epilogue(parts.split(), out, 1)
    images = (program.operand(each, static_axes=(1,)) for each in (out, x))
    window = Stepping(case.stride, case.padding, case.dilation)
    program.add(packed_conv(*images, case.size, window, epilogue, *operands))
    errors = {"float32": None, "bfloat16": 0.01, "bytes": 0.08, "int8": 0.05}
    program.expect((case, parts), out, apply(want), errors[weights])


@pytest.mark.parametrize("weights", ["bfloat16", "bytes", "int8"])
def test_convolutions_with_narrow_filters_are_near_numpy(weights):
    program, epilogues = Program(), itertools.cycle(EPILOGUES)
    for case in (*DIRECT, *PATCHES[:4], Conv((2, 34, 70, 41), 80), Conv((9, 8, 9, 9), 24)):
        for layout in (channels_last, np.ascontiguousarray) * (case.groups == 1):
            add_packed_conv(program, case, next(epilogues), layout, weights=weights)
    program.check()


def test_a_depthwise_and_a_pointwise_convolution_run_in_bands():
    program = Program(symbolic=True)
    for shape, filters in (((2, 40, 61, 30), 24), ((7, 20, 9, 8), 70)):
        channels, x = shape[1], channels_last(program.normal(shape))
        first, second = program.normal((channels, 3, 3)), program.normal((channels, filters))
        middle = reference(Conv(shape, channels, groups=channels), x, first[:, None], np.zeros)[0]
        between, apply_between = program.epilogue(["bias", "relu"], np.float32(middle), 1)
        want = np.einsum("nchw,cf->nfhw", apply_between(middle), second)
        out = program.image(want.shape)
        epilogue, apply = program.epilogue(["shift", "addend"], out, 1)
        taps = add_packing(program, first.reshape(channels, 9).T)
        pointwise = Packed(add_packing(program, second)), epilogue
        images, window = map(program.operand, (out, x)), Stepping(padding=(1, 1))
        program.add(separable_conv(*images, (3, 3), window, between, taps, *pointwise))
        program.expect(shape, out, apply(want))
    program.check()


@pytest.mark.parametrize("symbolic", [False, True])
def test_convolutions_with_packed_filters_match_numpy(symbolic):
    def spoiled(x):
        x[:, 1, 0, 0] = np.inf
        return channels_last(x)

    program, epilogues = Program(symbolic), itertools.cycle(EPILOGUES)
    for case in (*DIRECT, *PATCHES, Conv((1, 600, 4, 5), 70, padding=(2, 2), dilation=(2, 2))):
        for layout in (channels_last, np.ascontiguousarray) * (case.groups == 1):
            add_packed_conv(program, case, next(epilogues), layout)
    with np.errstate(invalid="ignore"):
        for case in (
            *WINOGRAD,
            Conv((1, 24, 30, 41), 40),
            Conv((2, 41, 9, 20), 19),
            Conv((1, 256, 12, 12), 16),
        ):
            add_packed_conv(program, case, next(epilogues), winograd=True)
        add_packed_conv(program, WINOGRAD[0], "bias", spoiled, winograd=True)
    program.check()


@pytest.mark.parametrize(
    ("size", "stride"),
    [
        (3, (1, 1)),
        (3, (2, 1)),
        (5, (1, 2)),
        (5, (2, 2)),
        pytest.param(7, (1, 1), marks=pytest.mark.slow),
    ],
)
def test_sliding_depthwise_convolutions_match_numpy(size, stride):
    program, epilogues = Program(symbolic=stride == (2, 2)), itertools.cycle(EPILOGUES)
    shapes = [(2, 77, 9, 28), (1, 16, 3, 31), (1, 5, 8, 7), (1, 32, 7, 13), (0, 8, 7, 7)]
    for shape, padding, is_packed in itertools.product(shapes, (0, size // 2, size), (False, True)):
        if shape[2] + 2 * padding < size:
            continue
        channels, window = shape[1], Stepping(stride, (padding, padding))
        case = Conv(shape, channels, (size, size), window.stride, window.padding, groups=channels)
        x, weight = channels_last(program.normal(shape)), program.normal((channels, 1, size, size))
        want, filters = reference(case, x, weight, np.zeros)[0], program.pointer(weight)
        if is_packed:
            matrix = program.operand(weight.reshape(channels, -1).T)
            filters = program.pointer(program.output(packed_shape("float32", size**2, channels)))
            program.add(pack("float32", filters, matrix))
        out = program.image(want.shape)
        epilogue, apply = program.epilogue(next(epilogues).split(), out, 1)
        images = map(program.operand, (out, x))
        program.add(sliding_conv(*images, case.size, window, epilogue, filters, is_packed))
        program.expect((case, is_packed), out, apply(want))
    program.check()


@pytest.mark.parametrize("outlier", [1e3, 1e20, 0.0], ids=["large", "huge", "blank"])
def test_winograds_error_is_small_beside_each_outputs_own_terms(outlier):
    def spoiled(shape):
        image = program.normal(shape)
        if outlier:
            image[1, :, 21, 9] = outlier
        else:
            image[1, :, 17:23, 2:11] = 0
        return channels_last(image)

    program, case = Program(), Conv((2, 32, 40, 20), 32)
    x, dy, weight = spoiled(case.x), spoiled(case.x), program.normal((32, 32, 3, 3))
    masked = channels_last(program.normal(case.x))
    masked[1, :, 20:23, 8:11] = 0  # A loss that leaves out all that has read the outlier.
    y, packed_y, dx = (program.image(case.x) for _ in range(3))
    dweight, how = program.output(weight.shape), (Stepping(padding=(1, 1)), 1)
    powers = [[1, 0, 0], *([1, p, p * p] for p in (0.625, -0.625, 1.5, -1.5)), [0, 0, 1]]
    planes = np.einsum("ih,jw,ochw->ijco", powers, powers, weight).reshape(36, 32, 32)
    filters = Packed(add_packing(program, weight.transpose(2, 3, 1, 0).reshape(-1, 32)))
    method, planes = Method(winograd=True), add_packing(program, planes)
    for function, *operands in (
        (conv, y, x, weight),
        (conv_input_grad, dx, dy, weight),
        (conv_weight_grad, dweight, x, masked),
    ):
        program.add(function("float32", *map(program.operand, operands), *how, method=method))
    images = map(program.operand, (packed_y, x))
    program.add(packed_conv(*images, (3, 3), how[0], NO_EPILOGUE, filters, planes))
    assert sum("winograd" in call.code for call in program.calls) == 4
    assert program.build()() == 0
    for got, gradient, place in ((y, dy, 0), (packed_y, dy, 0), (dx, dy, 2), (dweight, masked, 3)):
        want = reference(case, x, weight, lambda _, given=gradient: given)[place]
        terms = reference(case, abs(x), abs(weight), lambda _, given=gradient: abs(given))[place]
        assert (abs(got - want) <= 2e-5 * terms).all()


def test_an_image_of_few_pixels_is_unfolded_in_every_direction():
    program = Program()
    for case, parts in zip(
        PATCHES, itertools.cycle(["scale bias addend relu", "shift addend clamp"])
    ):
        add_conv(program, case, "float32", parts)
    unfolded = [
        any(kernel.file == "conv/patches" for kernel in call.routines) for call in program.calls
    ]
    assert all(unfolded[:9]) and unfolded[10]
    program.check()


def test_narrow_groups_share_a_vector_in_every_direction():
    program = Program()
    add_conv(program, NARROW_GROUPS[0], "float32")
    assert all(
        any(kernel.file == "conv/groups" for kernel in call.routines) for call in program.calls
    )
    program.check()


def test_the_input_may_have_any_layout():
    program = Program()
    for case in (*DIRECT[:2], *DIRECT[4:10], DEPTHWISE[2], NARROW_GROUPS[0], WINOGRAD[0]):
        add_conv(program, case, "float32", layout=np.ascontiguousarray)
    for case in (DIRECT[1], DIRECT[6], DEPTHWISE[0], NARROW_GROUPS[1], WINOGRAD[0]):
        add_conv(program, case, "float32", layout=lambda x: channels_last(x.repeat(2, 3))[..., ::2])
        add_conv(program, case, "float32", layout=lambda x: x.repeat(2, 3)[..., ::2])
    program.check()


def test_a_pointwise_convolution_reads_a_slice_of_symbolic_size():
    program = Program(symbolic=True)
    for channels in (1, 3):
        case = Conv((2, channels, 6, 5), 7, (1, 1), padding=(0, 0))
        add_conv(program, case, "float32", layout=lambda x: channels_last(x.repeat(2, 0))[::2])
        add_conv(program, case, "float32", layout=lambda x: channels_last(x.repeat(2, 2))[:, :, :6])
    program.check()


def test_nan_and_infinity_reach_only_the_windows_that_hold_them():
    def spoil(image):
        image[0, 1, 2, 2], image[-1, 2, -3, -3] = np.nan, np.inf
        return image

    program = Program()
    with np.errstate(invalid="ignore"):
        for case in (DIRECT[1], DEPTHWISE[0], *NARROW_GROUPS[::3], *WINOGRAD[:4:3], PATCHES[1]):
            for parts in ("", "shift addend clamp", "addend relu"):
                add_conv(program, case, "float32", parts, spoil=spoil)
    program.check()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pooling_matches_eager_at_ties_nan_and_infinity(dtype):
    program = Program(symbolic=dtype == "float64")
    windows = [((3, 3), (2, 2), (1, 1)), ((2, 3), (3, 1), (0, 1))]
    kinds = ["max", "sum"]
    for kind, (size, stride, padding), channels in itertools.product(kinds, windows, (3, 77)):
        x = program.normal((2, channels, 11, 18), dtype).round()
        x[0, 0, 1, 1], x[0, 1, 2, 3], x[1, 0, 5, 5], x[1, 2, :4] = np.nan, np.nan, np.inf, -np.inf
        tensor = paddle.to_tensor(x, stop_gradient=False)
        if kind == "max":
            y = F.max_pool2d(tensor, size, stride, padding, ceil_mode=channels == 3)
        else:
            y = F.avg_pool2d(tensor, size, stride, padding, exclusive=False) * (size[0] * size[1])
        dy = program.normal(y.shape, dtype)
        y.backward(paddle.to_tensor(dy))
        out, dx = program.image(y.shape, dtype), program.image(x.shape, dtype)
        x, dy = (program.operand(channels_last(array)) for array in (x, dy))
        window = Stepping(stride, padding)
        program.add(pool(dtype, kind, program.operand(out), x, size, window))
        program.add(pool_grad(dtype, kind, program.operand(dx), dy, x, size, window))
        program.expect((kind, size), out, y.numpy(), 0 if kind == "max" else 1e-6)
        program.expect((kind, size, "gradient"), dx, tensor.grad.numpy(), 1e-6)
    program.check()
