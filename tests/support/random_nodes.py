"""Random graphs of primitives, and a way to compile them without any statement."""

import math
import random

import numpy as np

from sot_compiler import ir
from sot_compiler.arrays import ArrayRunner
from sot_compiler.compiler import Request, compile_function
from sot_compiler.ir.symbols import MIN_SIZE, Symbol, hint, same

SIZES = 1, 2, 3, 4, 5, 8, 16, 17, 32, 70


class RandomNodes:
    def __init__(self, seed, *, symbolic=False):
        self.random = random.Random(seed)
        self.symbol = Symbol("s0", 19, MIN_SIZE)
        self.sizes = SIZES + (self.symbol,) * (5 if symbolic else 0)
        self.dtype = self.random.choice(["float32"] * 4 + ["float64"])
        self.inputs = []
        self.nodes = [self.fresh(self.shape())]
        for _ in range(self.random.randint(3, 12)):
            step = self.random.choice(_STEPS)
            x = self.random.choice(self.nodes[-3:])
            if (node := step(self, x)) is not None and hint(node.size) < 200_000:
                self.nodes.append(node)
        extra = self.random.sample(
            self.nodes[1:], min(len(self.nodes) - 1, self.random.randint(0, 2))
        )
        self.outputs = list(dict.fromkeys([self.nodes[-1], *extra]))

    def shape(self):
        while True:
            shape = [self.random.choice(self.sizes) for _ in range(self.random.randint(1, 4))]
            if hint(math.prod(shape)) < 60_000:
                return shape

    def fresh(self, shape):
        self.inputs.append(ir.placeholder(shape, self.dtype, trained=True))
        return self.inputs[-1]

    def like(self, x):
        fitting = [node for node in self.nodes if ir.same_shape(node.shape, x.shape)]
        if fitting and self.random.random() < 0.5:
            return self.random.choice(fitting)
        return self.fresh([self.random.choice([size, size, 1]) for size in x.shape])

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def unary(self, x):
        op = self.random.choice(["tanh", "sigmoid", "sin", "erf", "neg"])
        return ir.elementwise(op, x)

    def binary(self, x):
        op = self.random.choice(["add", "sub", "mul", "mul", "maximum"])
        return ir.elementwise(op, x, self.random.choice([self.like(x), self.like(x), 0.3]))

    def select(self, x):
        return ir.where(self.fresh(x.shape) > 0, x, self.like(x))

    def permute(self, x):
        return ir.permute(x, self.random.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        if axis and self.random.random() < 0.6:
            shape[axis - 1 : axis + 1] = [shape[axis - 1] * shape[axis]]
        elif x.ndim < 5:
            factor = self.random.choice([n for n in (1, 2, 4, 5) if same(shape[axis] % n, 0)])
            shape[axis : axis + 1] = self.random.sample([shape[axis] // factor, factor], 2)
        return ir.reshape(x, shape)

    def slice(self, x):
        axis, starts, shape, steps = self.axis(x), [0] * x.ndim, list(x.shape), [1] * x.ndim
        if isinstance(size := shape[axis], int):
            kept = range(size)[self.random.randrange(size) :: self.random.choice([1, 1, 2, -1])]
            starts[axis], shape[axis], steps[axis] = kept.start, len(kept), kept.step
        elif size is self.symbol:
            starts[axis], shape[axis] = self.random.randrange(2), size - 1
        return ir.strided_slice(x, starts, shape, steps)

    def pad(self, x):
        axis, starts, shape = self.axis(x), [0] * x.ndim, list(x.shape)
        starts[axis] = self.random.randrange(3)
        shape[axis] += starts[axis] + self.random.randrange(3)
        return ir.pad(x, starts, shape, [1] * x.ndim, self.random.choice([0, 0.25]))

    def concat(self, x):
        parts = [ir.broadcast(self.like(x), x.shape) for _ in range(self.random.choice([1, 2, 5]))]
        return ir.concat([x, *parts], self.axis(x))

    def reduce(self, x):
        axes = self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))
        total = ir.reduce(self.random.choice(["sum", "sum", "max", "min"]), x, axes)
        return self.random.choice([total, x - total, ir.elementwise("tanh", x * total * 0.01)])

    def softmax(self, x):
        axes = [self.axis(x)]
        powers = ir.elementwise("exp", x - ir.detach(ir.reduce("max", x, axes)))
        return powers / ir.reduce("sum", powers, axes)

    def cumsum(self, x):
        return ir.cumsum(x, self.axis(x))

    def indices(self, x):
        return ir.elementwise("rem", ir.iota(self.random.choice(self.sizes)) * 7, x.shape[0])

    def gather(self, x):
        return ir.gather(x, [self.indices(x)])

    def scatter(self, x):
        indices = self.indices(x)
        return ir.scatter(x, [indices], self.fresh(indices.shape + x.shape[1:]), add=True)

    def matmul(self, x):
        return x @ self.fresh([x.shape[-1], self.random.choice(self.sizes)]) if x.ndim > 1 else None

    def windowed(self, x):
        if x.ndim != 4 or not isinstance(x.shape[1], int):
            return None
        size, stride = self.random.choice([1, 3]), self.random.choice([1, 2])
        window = ir.Window((size, size), (stride, stride), (size // 2, size // 2))
        output = [(n - 1) // stride + 1 for n in x.shape[2:]]
        if self.random.random() < 0.3:
            return ir.pool("sum", x, window, output)
        groups = self.random.choice([1, x.shape[1]])
        weight = self.fresh([groups if groups > 1 else 6, x.shape[1] // groups, size, size])
        return ir.conv(x, weight, window, groups, output)


_WEIGHTS = {
    "unary": 2, "binary": 3, "select": 1, "permute": 2, "reshape": 2, "slice": 2, "pad": 1,
    "concat": 1, "reduce": 2, "softmax": 1, "cumsum": 1, "gather": 1, "scatter": 1, "matmul": 1,
    "windowed": 1,
}  # fmt: skip
_STEPS = [getattr(RandomNodes, name) for name, weight in _WEIGHTS.items() for _ in range(weight)]


def compiled(function, symbols=(), **request):
    """A function of NumPy arrays, and of the symbols' values by name."""
    return ArrayRunner(compile_function(Request(function, symbols, **request)))


def random_array(shape, dtype, seed):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)
