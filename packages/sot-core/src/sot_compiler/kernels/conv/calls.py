"""Convolutions: 2-D, on images of shape NCHW that are laid out channels-last."""

from __future__ import annotations

from dataclasses import dataclass

from sot_compiler.kernels.calls import (
    ITEM_SIZES,
    NO_EPILOGUE,
    Code,
    Epilogue,
    Operand,
    Size,
    call,
    product,
    storage,
    typed,
)
from sot_compiler.kernels.gemm.calls import matmul, narrow_product
from sot_compiler.kernels.gemm.packed import Packed, multiplier, packed_matmul, product_fields
from sot_compiler.kernels.routines import Routine

_FEW_CHANNELS = 4
# The channels of groups that a vector holds a whole number of.
_NARROW_GROUPS = (2, 4, 8, 16)
# Up to so many pixels, unfolding the image beats any rearranging of the weights.
_FEW_PIXELS = 16
# Winograd's method writes the weights' gradient slowly, so there it needs more pixels to win.
_FEW_PIXELS_FOR_WEIGHT_GRAD = 64
# Narrow arithmetic copies each pixel's channels for each tap, which pays from a vector of them.
_FEWEST_NARROW_CHANNELS = 16


@dataclass(frozen=True)
class Stepping:
    """``padding`` is at the top and the left; the rest follows from the output's shape."""

    stride: tuple[Size, Size] = (1, 1)
    padding: tuple[Size, Size] = (0, 0)
    dilation: tuple[Size, Size] = (1, 1)


@dataclass(frozen=True)
class Method:
    """What a convolution's record has chosen."""

    winograd: bool = False
    arithmetic: str | None = None
    """Of its products, where it is computed as one."""


DIRECT = Method()


def conv(
    dtype: str,
    out: Operand,
    x: Operand,
    weight: Operand,
    window: Stepping,
    groups: int,
    epilogue: Epilogue = NO_EPILOGUE,
    method: Method = DIRECT,
) -> Code:
    """``weight`` is dense OIHW. ``x`` may have any strides."""
    how = _Convolution(dtype, x, weight, out, window, groups, method)

    def multiply(patches: Operand) -> Code:
        return how.matmul(_pixels(out), patches, _filters(weight).transposed, epilogue)

    if how.is_pointwise():
        return how.if_dense(multiply(_pixels(x)), how.call("forward", epilogue))
    if how.suits_patches("forward"):
        return how.with_patches(how.move_patches("forward"), multiply(how.patches))
    return how.call("forward", epilogue)


def conv_input_grad(
    dtype: str,
    dx: Operand,
    dy: Operand,
    weight: Operand,
    window: Stepping,
    groups: int,
    epilogue: Epilogue = NO_EPILOGUE,
    method: Method = DIRECT,
) -> Code:
    """Also the forward pass of a transposed convolution, from ``dy`` to ``dx``."""
    how = _Convolution(dtype, dx, weight, dy, window, groups, method)
    if how.is_pointwise():
        return how.matmul(_pixels(dx), _pixels(dy), _filters(weight), epilogue)
    if how.suits_patches("input_grad"):
        multiply = how.matmul(how.patches, _pixels(dy), _filters(weight))
        return how.with_patches(multiply, how.move_patches("input_grad", epilogue))
    return how.call("input_grad", epilogue)


def conv_weight_grad(
    dtype: str,
    dweight: Operand,
    x: Operand,
    dy: Operand,
    window: Stepping,
    groups: int,
    method: Method = DIRECT,
) -> Code:
    """``dweight`` is dense OIHW. ``x`` may have any strides."""
    how = _Convolution(dtype, x, dweight, dy, window, groups, method)

    def multiply(patches: Operand) -> Code:
        return how.matmul(_filters(dweight), _pixels(dy).transposed, patches)

    if how.is_pointwise():
        return how.if_dense(multiply(_pixels(x)), how.call("weight_grad", NO_EPILOGUE))
    if how.suits_patches("weight_grad"):
        return how.with_patches(how.move_patches("forward"), multiply(how.patches))
    return how.call("weight_grad", NO_EPILOGUE)


def packed_conv(
    out: Operand,
    x: Operand,
    size: tuple[int, int],
    window: Stepping,
    epilogue: Epilogue,
    filters: Packed,
    planes: str | None = None,
) -> Code:
    """In float32, with one group. ``x`` may have any strides.

    ``filters`` is the matrix [tap and channel, filter], and ``planes`` points to a packed
    matrix [channel, filter] for each of Winograd's planes, if that method is to be used.
    """
    weight = Operand(filters.pointer, (out.shape[1], x.shape[1], *size), ())
    how = _Convolution("float32", x, weight, out, window, 1)
    routine = _packed_conv(filters.format)
    if filters.wide:  # Its product takes one image at a time.
        fields = how.fields(epilogue) | filters.fields() | {"multiply": filters.multiplier.name}
        return call(routine, "sot_conv", fields, filters.multiplier)
    if planes:
        routine = typed("conv/packed_winograd", "float32", filters.multiplier, routine)
    general = call(
        routine, "sot_conv", how.fields(epilogue) | filters.fields() | {"transformed": planes}
    )
    if not how.is_pointwise():
        return general
    product = packed_matmul(_pixels(out), _pixels(x), filters, epilogue)
    return how.if_dense(product, general)


def _packed_conv(weights: str) -> Routine:
    return Routine("conv/packed_conv", (weights,), (multiplier(weights),))


def slides(size: tuple[int, int], window: Stepping) -> bool:
    """Whether ``sliding_conv`` has a variant for the window."""
    is_usual = size in ((3, 3), (5, 5), (7, 7)) and window.stride[1] in (1, 2)
    return is_usual and window.dilation == (1, 1)


def sliding_conv(
    out: Operand,
    x: Operand,
    size: tuple[int, int],
    window: Stepping,
    epilogue: Epilogue,
    filters: str,
    is_packed: bool,
) -> Code:
    """Depthwise, in float32. ``filters`` points to OIHW, or to the packed matrix [tap, channel]."""
    how = _Convolution("float32", x, Operand(filters, (x.shape[1], 1, *size), ()), out, window, 1)
    fields = how.fields(epilogue) | {"transformed": filters if is_packed else None}
    return call(_sliding(x, size, window), "sot_conv", fields)


def _sliding(x: Operand, size: tuple[int, int], window: Stepping) -> Routine:
    variants = f"size{size[0]}", f"stride{window.stride[1]}"
    return typed(
        "conv/sliding", "float32", variants=(*variants, "narrow") if x.is_narrow else variants
    )


def separable_conv(
    out: Operand,
    x: Operand,
    size: tuple[int, int],
    window: Stepping,
    between: Epilogue,
    filters: str,
    pointwise: Packed,
    epilogue: Epilogue,
) -> Code:
    """``sliding_conv`` with packed ``filters`` and the epilogue ``between``, and then a product."""
    is_even = isinstance(x.shape[1], int) and x.shape[1] % 2 == 0
    is_narrow = is_even and pointwise.rounds and pointwise.format == "bfloat16"
    middle = Operand("0", (*x.shape[:2], *out.shape[2:]), (), is_narrow)
    first = _Convolution(
        "float32", x, Operand(filters, (x.shape[1], 1, *size), ()), middle, window, 1
    )
    convolve, multiply = _sliding(x, size, window), pointwise.multiplier
    fields = {
        "depthwise": first.fields(between) | {"transformed": filters},
        "pointwise": product_fields(_pixels(out), _pixels(middle), pointwise, epilogue),
        "convolve": convolve.name,
        "multiply": multiply.name,
    }
    return call(typed("conv/separable", "float32"), "sot_separable", fields, convolve, multiply)


@dataclass(frozen=True)
class _Convolution:
    """``y = conv(x, weight)``, whichever of the three is being computed from the other two."""

    dtype: str
    x: Operand
    weight: Operand
    y: Operand
    window: Stepping
    groups: int
    method: Method = DIRECT

    def matmul(
        self, out: Operand, a: Operand, b: Operand, epilogue: Epilogue = NO_EPILOGUE
    ) -> Code:
        return matmul(self.dtype, out, a, b, epilogue, self.method.arithmetic)

    def call(self, direction: str, epilogue: Epilogue) -> Code:
        routine, fields = self._algorithm(direction), self.fields(epilogue)
        if not self._has_narrow_groups():
            return call(routine, "sot_conv", fields)
        variants = (direction,) if direction == "weight_grad" else ()
        groups = typed("conv/groups", self.dtype, variants=variants)
        return call(routine, "sot_conv", fields | {"narrow_groups": groups.name}, groups)

    def fields(self, epilogue: Epilogue) -> dict[str, object]:
        x, y = self.x, self.y
        return {
            "x": x.data,
            "x_stride": x.word_strides,
            "weight": self.weight.data,
            "y": y.data,
            "batch": x.shape[0],
            "in_channels": x.shape[1],
            "out_channels": y.shape[1],
            "groups": self.groups,
            "epilogue": epilogue.fields(),
            "narrow": storage(x, y),
            **window_axes(x, y, self.weight.shape[2:], self.window),
        }

    def _algorithm(self, direction: str) -> Routine:
        dtype, variants, (filters, channels, *_) = self.dtype, (direction,), self.weight.shape
        if 1 < self.groups == filters and channels == 1 and self.x.strides[1] == 1:
            return typed("conv/depthwise", dtype, variants=variants)
        if (arithmetic := self.method.arithmetic) and self._suits_narrow_arithmetic():
            inner = _packed_conv if direction == "forward" else narrow_product
            return Routine("conv/narrow_conv", (direction, arithmetic), (inner(arithmetic),))
        indexed_tile = typed("gemm/tile", dtype, variants=("indexed",))
        direct = typed(
            "conv/conv", dtype, typed("gemm/gemm", dtype), indexed_tile, variants=variants
        )
        if self.method.winograd:
            return typed(
                "conv/winograd", dtype, typed("gemm/tile", dtype), direct, variants=variants
            )
        return direct

    def _suits_narrow_arithmetic(self) -> bool:
        channels = self.x.shape[1]
        if not isinstance(channels, int) or self.groups > 1 or self.x.strides[1] != 1:
            return False
        return channels >= _FEWEST_NARROW_CHANNELS and channels % 2 == 0

    def _has_narrow_groups(self) -> bool:
        filters, channels, *_ = self.weight.shape
        is_square = channels in _NARROW_GROUPS and filters == product(channels, self.groups)
        return self.groups > 1 and is_square and self.x.strides[1] == 1

    def is_pointwise(self) -> bool:
        """Whether the convolution is a plain product of matrices, given a dense ``x``."""
        is_one_to_one = (*self.weight.shape[2:], *self.window.stride) == (1, 1, 1, 1)
        is_unpadded = self.window.padding == (0, 0) and self.x.shape[2:] == self.y.shape[2:]
        return self.groups == 1 and is_one_to_one and is_unpadded

    def if_dense(self, dense: Code, otherwise: Code) -> Code:
        """Chooses by the strides of ``x``: at run time, if they are symbolic."""
        _, channels, height, width = self.x.shape
        dense_strides = (product(height, width, channels), 1, product(width, channels), channels)
        doubts = [
            (stride, wanted)
            for size, stride, wanted in zip(self.x.shape, self.x.strides, dense_strides)
            if size != 1 and stride != wanted
        ]
        if not doubts:
            return dense
        if any(isinstance(stride, int) and isinstance(wanted, int) for stride, wanted in doubts):
            return otherwise
        condition = " && ".join(f"({stride}) == ({wanted})" for stride, wanted in doubts)
        code = f"if ({condition}) {{ {dense.code} }} else {{ {otherwise.code} }}"
        return Code(code, dense.routines | otherwise.routines)

    def suits_patches(self, direction: str) -> bool:
        """Whether unfolding the image is cheaper than rearranging the weights."""
        (pixels, depth), (filters, channels, *size) = self.patches.shape, self.weight.shape
        if self.groups > 1 or size == [1, 1] or self.x.strides[1] != 1:
            return False
        if not (isinstance(depth, int) and isinstance(filters, int) and isinstance(channels, int)):
            return False
        if direction == "input_grad" and channels <= _FEW_CHANNELS:
            return depth <= _FEW_CHANNELS * filters  # Or the patches would dwarf the image.
        if direction == "forward" and not self.method.arithmetic:
            most = _FEW_PIXELS
        elif self.method.winograd:
            most = _FEW_PIXELS if direction == "input_grad" else _FEW_PIXELS_FOR_WEIGHT_GRAD
        else:
            most = filters
        return isinstance(pixels, int) and pixels <= most

    @property
    def patches(self) -> Operand:
        depth = _filters(self.weight).shape[1]
        return Operand("patches", (_pixels(self.y).shape[0], depth), (depth, 1))

    def move_patches(self, direction: str, epilogue: Epilogue = NO_EPILOGUE) -> Code:
        routine = typed("conv/patches", self.dtype, variants=(direction,))
        return call(routine, "sot_conv", self.fields(epilogue) | {"y": self.patches.data})

    def with_patches(self, first: Code, second: Code) -> Code:
        size = product(*self.patches.shape, ITEM_SIZES[self.dtype])
        allocate = (
            f"void *patches = sot_runtime->scratch(SOT_IMAGE, {size}); if (!patches) return 1;"
        )
        return Code(
            f"{{ {allocate} {first.code} {second.code} }}", first.routines | second.routines
        )


def _pixels(image: Operand) -> Operand:
    batch, channels, height, width = image.shape
    shape = product(batch, height, width), channels
    return Operand(image.pointer, shape, (channels, 1), image.is_narrow)


def _filters(weight: Operand) -> Operand:
    depth = product(*weight.shape[1:])
    return Operand(weight.pointer, (weight.shape[0], depth), (depth, 1))


def window_axes(
    x: Operand, y: Operand, size: tuple[Size, ...], window: Stepping
) -> dict[str, object]:
    axes = zip(x.shape[2:], y.shape[2:], size, window.stride, window.padding, window.dilation)
    return dict(zip(("h", "w"), axes))
