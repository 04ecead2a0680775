"""Writes random tensor programs, line by line, keeping only lines that eager Paddle accepts.

Rounding must not decide a comparison, an index or the side of a kink. So inputs are small multiples
of a quarter, and such operations take only values that are still exact.
"""

import dataclasses
import re
import string

import numpy as np
import paddle
import paddle.nn.functional as F

marked = getattr(getattr(paddle.jit, "marker", None), "capture_control_flow", lambda f: f)


@marked
def branch(test, then, otherwise):
    return then() if test else otherwise()


@marked
def loop(state, rounds, step):
    while rounds > 0:
        state, rounds = step(state), rounds - 1
    return state


@marked
def collect(state, rounds, step):
    states, state = [state], state * 1
    for turn in range(6):
        if rounds <= turn:
            break
        state = step(state)
        states.append(state + turn)
    return paddle.stack(states)


@marked
def grow(state, rounds, step):
    whole = state * 1
    while whole.shape[0] < 99 and rounds > 0:
        state, rounds = step(state), rounds - 1
        if rounds != 1:
            whole = paddle.concat([whole, state])
    return whole


SCOPE = {"paddle": paddle, "F": F, **{f.__name__: f for f in (branch, loop, collect, grow)}}

# Operands: x and y are floats, i and j integers, m is a mask, and t is of any dtype. The first one
# in a line leads: the others broadcast with it, and a, b and order are its axes.
_KEEP_EXACT = """
    {x} + {y}; {x} - {y}; {x} * {y}; {x} * {c}; {c} - {x}; {x} / 4; -{x}; {x}.square()
    {x}.scale({c}, 1.0)
    {i} + {j}; {i} * {j}; {i} - {k}; {i} * 0.5; {i} // {k}; {i} % {k}; {i} // ({j} * 2 + 1)
    {i} & {j}; -{i}
    {m} & {n}; {m} | {n}; ~{m}; {m}.any({a}); {m}.all({a}, keepdim={flag}); {m}.sum({a})
    {m}.astype("float32")
    {i}.astype("float32"); {i}.astype("{integer}"); {x}.astype("{real}"); {i}.sum({a})
    {i}.cumsum({a})
    paddle.where({m}, {x}, {y}); {x}.masked_fill({m}, {c}); {x}.detach(); {t}.clone()
    {x}.contiguous()
    {x}.sum({a}); {x}.sum({a}, keepdim=True); {x}.sum(); {x}.sum([{a}, {b}]); {x}.cumsum({a})
    {t}.transpose({order}); {t}.flatten(); {t}.flatten({a}); {t}.unsqueeze({a}); {t}.squeeze({a})
    {t}.reshape([-1, {t}.shape[{a}]]); {t}.reshape({t}.shape[::-1]); {t}.flip([{a}])
    {x}.roll({k}, {a})
    {t}[{index}]; {t}[{index}]; {t}[{index}]; {t}.expand([2, *{t}.shape]); {x}.tile([{count}])
    {x}.repeat_interleave({count}, {a}); {x}.chunk(2, {a})[{bit}]; {x}.unbind({a})[-1]
    {x}.tril({k})
    paddle.concat([{x}, {y}], {a}); paddle.concat([{x}, {x}[{index}]], {a})
    paddle.stack([{x}, {y}], {a})
    F.pad({x}.unsqueeze({a}), [{bit}, {count}] * ({x}.ndim + 1), value={c})
    paddle.full_like({t}, 2); {x} * {x}.shape[{a}]
    {x} + paddle.arange({x}.shape[-1], dtype={x}.dtype); {x}[{any_i} % {x}.shape[0]]
    paddle.index_select({x}, {any_i}.flatten()[:5] % {x}.shape[{a}], {a}); F.one_hot({i} % 3, 3)
    F.embedding({any_i} % {x}.shape[0], {x}); {x} @ {any_y}; {x} @ {y}.mT; {x}.mT @ {y}
    F.linear({x}, {any_y})
    F.conv2d({x}[None], {x}[None, :, :2, :3].tile([3, 1, 1, 1]), stride={count}, padding={bit})
    F.conv2d({x}[None], {x}[:, None, :3, :3], padding=1, groups={x}.shape[0])
    F.conv2d_transpose({x}[None], {x}[:, None, :2, :2], stride={count})
    F.interpolate({x}[None], scale_factor=2)
    {x}.astype({x}.dtype); paddle.assign({t}); {t}.moveaxis({a}, {b}); {t}.T
    {x}.split([1, -1], {a})[{bit}]; {x}.diagonal(); {x}.triu({k}); {x}.diff(axis={a})
    {x}.expand_as({y}); paddle.lerp({x}, {y}, 0.5); paddle.einsum("...ij,...kj->...ik", {x}, {y})
    paddle.gather({x}, {any_i}.flatten()[:5] % {x}.shape[{a}], {a})
    F.pad({x}[None], [1, {bit}, {bit}, 1], "reflect"); F.unfold({x}[None], 2, {count})
    F.conv1d({x}, {x}[:2, :, :3], padding={bit}, dilation={count})
"""
_NEED_EXACT = """
    F.relu({x}); {x}.abs(); {x}.clip(-1, {count}); F.relu6({x}); F.leaky_relu({x}, 0.25)
    {x}.floor(); {x}.sign()
    paddle.maximum({x}, {y}); paddle.minimum({x}, {y}); {x}.max({a}); {x}.min({a}, keepdim=True)
    {x}.amax()
    {x} > {y}; {x} <= {c}; {x} == {y}; {i} != {j}; {i}.max({a}); {x}.argmax({a})
    {x}.argmin({a}, keepdim=True)
    {x}.detach().astype("{integer}"); {x} % 2; {x} // 2
    paddle.take_along_axis({x}, {x}.argmax({a}, keepdim=True), {a})
    F.max_pool2d({x}[None], 2, {count}, {bit}); F.hardtanh({x}); {x}.amin({a}); {x}.sort({a})
    F.l1_loss({x}, {y}, "none"); F.smooth_l1_loss({x}, {y}, "none")
    paddle.put_along_axis({x}, {x}.argmax({a}, keepdim=True), {c}, {a})
"""
_ROUND = """
    {x}.tanh(); F.sigmoid({x}); {x}.tanh().exp(); {x}.sin(); {x}.cos(); {x}.erf(); F.gelu({x})
    F.silu({x})
    ({x} * {x} + 1).log(); ({x} * {x} + 1).sqrt(); ({x} * {x} + 1).rsqrt(); {x} / ({y} * {y} + 1)
    {x} / 3
    ({x} * {x} + 1) ** -0.7; {x} * 0.1 + {y}; {i} / 3; {x}.mean({a}); {x}.mean({a}, keepdim=True)
    {x}.mean()
    F.softmax({x}, {a}); F.log_softmax({x}, {a}); {x}.logsumexp({a}); {x}.var({a})
    {x} - {x}.mean({a}, keepdim=True)
    F.layer_norm({x}, {x}.shape[-1:], epsilon=0.1); F.softmax({x} @ {y}.mT * 0.125) @ {y}
    F.dropout({x}, 0.25)
    F.avg_pool2d({x}[None], 3, {count}, 1); F.adaptive_avg_pool2d({x}[None], [2, 3])
    {x} + paddle.rand({x}.shape)
    F.interpolate({x}[None], [5, 7], mode="bilinear")
    F.cross_entropy({x}, {i}[..., 0].astype("int64") % {x}.shape[-1])
    F.group_norm({x}[None], 1, 0.1); F.instance_norm({x}, eps=0.1); F.softplus({x}); F.mish({x})
    F.normalize({x}[None] * {x} + 1, axis={a}); F.mse_loss({x}, {y}); F.glu({x}, {a})
    F.binary_cross_entropy_with_logits({x}, F.sigmoid({y}).detach())
    F.scaled_dot_product_attention({x}[None], {y}[None], {y}[None], is_causal={flag}).contiguous()
"""
_WRITE = """
    {x}.add_({y}); {x}.scale_({c}); {x}.subtract_({y}); {x}[{index}] = {c}
    {x}[{index}] = {y}[{index}]
    {x}[{m}] = {c}; {i}[{index}] = {k}; {x}.zero_(); {x}[{index}].scale_(2.0); {x}.unsqueeze_(0)
    {x}.flatten_(); {x}.squeeze_(); {x}.reshape_({x}.shape[::-1]); {x}.clip_(-1, {count})
    {x}.fill_({c}); {x}.multiply_({y}); {x}.masked_fill_({m}, {c}); F.relu_({x}); {x}.tril_()
    {x}[{index}] += {c}; paddle.assign({y}, {x}); {x}.stop_gradient = {flag}
"""
_SELECT = """
    {x}[{m}]; {x}[{x} > {c}]; {i}[{i} > {k}]; paddle.masked_select({x}, {m}); {x}[:, {x}[0] > {c}]
    paddle.nonzero({m}); paddle.nonzero({x}); {x}[{x}.flatten(1).sum(1) > {c}]; {x}[{x} > 9]
    paddle.unique({i}); paddle.unique({x}.detach(), return_counts=True)[{bit}]
    {x}.repeat_interleave((paddle.arange({x}.shape[{a}]) + {any_i}.sum()) % 3, {a})
    paddle.geometric.segment_sum({x}, (paddle.arange({x}.shape[0]) + {any_i}.sum() % 3) // 2)
    paddle.geometric.segment_max({x}, (paddle.arange({x}.shape[0]) + {any_i}.sum() % 3) // 2)
    paddle.scatter({x}, {any_i}.flatten()[:1] % {x}.shape[0], {y}[:1])
    paddle.index_add({x}, ({any_i}.sum() + paddle.arange({x}.shape[0]) // 2) % {x}.shape[0], 0, {x})
"""
_KINDS = {"x": "f", "y": "f", "i": "i", "j": "i", "m": "b", "n": "b", "t": "fib"}
_CONSTANTS = {
    "c": [2, -1, 0.5, -1.5, 0], "k": [1, 2, -3, 5], "count": [1, 2, 3], "bit": [0, 1],
    "flag": [True, False], "integer": ["int32", "int64"], "real": ["float32", "float64"],
}  # fmt: skip
_SUBSCRIPTS = [
    ":", ":", "0", "-1", "1:", ":-1", "::2", "1::2", "::-1", "-2:", ":3", "None", "1:2", "[0,-1]",
]  # fmt: skip


def _templates(text):
    return [each.strip() for each in re.split("[;\n]", text) if each.strip()]


_FAMILIES = {
    "keeps": (_templates(_KEEP_EXACT), 52),
    "needs": (_templates(_NEED_EXACT), 16),
    "rounds": (_templates(_ROUND), 25),
    "writes": (_templates(_WRITE), 10),
}
_FLOWING = _FAMILIES | {
    "selects": (_templates(_SELECT), 25),
    "controls": (["branch", "branch", "loop", "collect", "grow"], 50),
}
"""For programs with branches, loops and sizes that come from data."""


def _sprinkled(*fillings, share=0.06):
    def change(array, random):
        if array.dtype.kind != "f":
            return array
        is_hit = random.random(array.shape) < share
        return np.where(is_hit, random.choice(fillings, array.shape), array).astype(array.dtype)

    return change


def _masked_rows(array, random):
    """Whole rows of a mask are set or cleared, and those of floats are minus infinity."""
    if array.dtype.kind == "i" or not array.ndim:
        return array
    is_hit = random.random((*array.shape[:-1], 1)) < 0.25
    filling = random.random(is_hit.shape) < 0.5 if array.dtype == bool else -np.inf
    return np.where(is_hit, filling, array).astype(array.dtype)


def _huge(array, random):
    return np.asarray(array * 2**20, array.dtype) if array.dtype.kind == "f" else array


# Eager is no reference for these. A float that is out of range has no integer, the gradient of
# pooling writes out of bounds for a window without a maximum, and padding is multiplied by weights.
# Its root of infinity depends on the element's place in the tensor.
_NEEDS_FINITE = r'astype\("int|max_pool|conv|sort|unique|segment_max|sqrt|\*\*|normalize'
# Paddle's vector code for softmax drops NaN, depending on its place in the row.
_NEEDS_NUMBERS = rf"{_NEEDS_FINITE}|F\.softmax|cross_entropy|attention"
# These turn the rounding of a huge operand into any result at all.
_NEEDS_SMALL = r'astype\("int|sin\(|cos\(|norm|softmax|attention|cross_entropy|logsumexp|var\('
HOSTILITIES = {
    "nan": (_sprinkled(np.nan), _NEEDS_NUMBERS),
    "infinity": (_sprinkled(np.inf, -np.inf), _NEEDS_NUMBERS),
    "masked rows": (_masked_rows, _NEEDS_FINITE),
    "zeros": (_sprinkled(0.0, -0.0, share=0.8), r"^$"),
    "huge": (_huge, _NEEDS_SMALL),
}
"""How each changes an input, and the lines for which it has no right answer."""


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    axes: tuple
    """Each is a number, or "n" or "m" for a size that changes."""
    dtype: str
    layout: str
    is_trained: bool
    seed: int

    def make(self, sizes, hostility=None):
        shape = [sizes.get(axis, axis) for axis in self.axes]
        array = np.random.default_rng(self.seed).integers(-8, 9, shape)
        array = np.asarray(
            array > 0 if self.dtype == "bool" else array / (1 + 3 * ("float" in self.dtype))
        )
        array = array.astype(self.dtype)
        if hostility:
            array = HOSTILITIES[hostility][0](array, np.random.default_rng(self.seed + 1))
        if self.layout == "dense" or not array.ndim or not array.size:
            tensor = paddle.to_tensor(array)
        elif self.layout == "transposed":
            tensor = paddle.to_tensor(array.T.copy()).transpose(list(range(array.ndim))[::-1])
        else:
            tensor = paddle.to_tensor(array.repeat(2, -1))[..., 1::2]
        tensor.stop_gradient = not self.is_trained
        return tensor


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple
    lines: tuple
    outputs: tuple
    hostility: str = ""
    """What its later call is given, as a key of ``HOSTILITIES``."""


def function_of(programs):
    """One function that runs all the programs, and its source."""
    parameters = ", ".join(each.name for program in programs for each in program.inputs)
    lines = [line for program in programs for line in program.lines]
    outputs = ", ".join(name for program in programs for name in program.outputs)
    source = "\n    ".join([f"def program({parameters}):", *lines, f"return [{outputs}]"])
    scope = dict(SCOPE)
    exec(compile(source, "<fuzzed>", "exec"), scope)
    return scope["program"], source


class _Writer:
    """Keeps the program's variables for each of the sets of sizes that it has to suit."""

    def __init__(self, random, inputs, size_sets, families):
        self.random, self.families = random, families
        self.worlds = [{each.name: each.make(sizes) for each in inputs} for sizes in size_sets]
        self.exact = {each.name for each in inputs}

    def _operand(self, kinds, leader, needs_exact):
        def suits(name):
            kind = {"fl": "f", "in": "i", "bo": "b"}[_dtype(self.worlds[0][name])[:2]]
            fits = leader is None or all(
                _broadcast(w[name].shape, w[leader].shape) for w in self.worlds
            )
            return kind in kinds and fits and (name in self.exact or not needs_exact)

        names = list(filter(suits, self.worlds[0]))
        # Recent values come first, so that programs are deep rather than wide.
        return self.random.choices(names, [2.0**place for place in range(len(names))])[0]

    def fill(self, template, needs_exact):
        """The template's text, and the variables in it."""
        random, fields, leader = self.random, {}, None
        keys = list(
            dict.fromkeys(key for _, key, _, _ in string.Formatter().parse(template) if key)
        )
        for key in (key for key in keys if key.removeprefix("any_") in _KINDS):
            fields[key] = self._operand(
                _KINDS[key[-1]], None if "any" in key else leader, needs_exact
            )
            leader = leader or fields[key]
        used, ndim = set(fields.values()), self.worlds[0][leader].ndim
        fields |= {key: random.choice(choices) for key, choices in _CONSTANTS.items()}
        order = random.sample(range(ndim), ndim)
        fields |= {key: axis - ndim * random.randrange(2) for key, axis in zip("ab", order)}
        parts = random.choices(_SUBSCRIPTS, k=random.randint(min(ndim, 1), ndim))
        parts.insert(0, "...") if not parts or random.random() < 0.3 else None
        return template.format(**fields, order=order, index=", ".join(parts)), used

    def control(self, kind):
        """A call of one of the functions that branch or loop, and the variables in it."""
        number, used = self.fill(self.random.choice(["{i}.sum()", "{m}.sum()"]), True)
        bodies = []
        for _ in range(1 + (kind == "branch")):
            template = self.random.choice(
                self.families[self.random.choice(["keeps", "needs", "selects"])][0]
            )
            text, more = self.fill(template, True)
            if _may_crash(
                template, text, [w[each] for w in self.worlds for each in more], is_write=False
            ):
                raise IndexError
            bodies.append(text)
            used |= more
        if kind == "branch":
            self._require_alike(*bodies)
            return f"branch({number} % 2 == 0, lambda: {bodies[0]}, lambda: {bodies[1]})", used
        state = re.search(r"\bp\d+_\w+", bodies[0])[0]
        self._require_alike(state, bodies[0], is_steady=True)
        step = re.sub(rf"\b{state}\b", "state", bodies[0])
        return f"{kind}({state}, {number} % 4, lambda state: {step})", used

    def _require_alike(self, *texts, is_steady=False):
        """Or the graph would break. Eager's kernels are safe only for shapes that were tried."""
        for world in self.worlds:
            try:
                one, other = (eval(text, SCOPE | world) for text in texts)
            except Exception:
                raise IndexError from None
            kinds = [
                (x.shape if is_steady else x.ndim, x.dtype, x.stop_gradient) for x in (one, other)
            ]
            if kinds[0] != kinds[1] or (is_steady and not other.is_contiguous()):
                raise IndexError

    def attempt(self, name):
        """A new line, or ``None``."""
        (family,) = self.random.choices(
            list(self.families), [weight for _, weight in self.families.values()]
        )
        template = self.random.choice(self.families[family][0])
        try:
            if family == "controls":
                text, used = self.control(template)
            else:
                text, used = self.fill(template, family in ("needs", "writes", "selects"))
        except (IndexError, KeyError):
            return None  # No operand suits, or it has too few axes.
        operands = [world[each] for world in self.worlds for each in used]
        if _may_crash(template, text, operands, is_write=family == "writes"):
            return None
        if family == "writes":
            return self._write(text)
        try:
            results = [eval(text, SCOPE | world) for world in self.worlds]
            arrays = [result.numpy().astype(float) for result in results]
        except Exception:
            return None
        if any(a.ndim > 5 or a.size > 20000 or not (abs(a) <= 256).all() for a in arrays):
            return None
        for world, result in zip(self.worlds, results):
            world[name] = result
        if (
            family != "rounds"
            and used <= self.exact
            and not any((a * 64 % 1).any() for a in arrays)
        ):
            self.exact.add(name)
        return f"{name} = {text}"

    def _write(self, text):
        for turn, world in enumerate(self.worlds):
            try:
                exec(text, SCOPE | world)
            except Exception:
                if turn:
                    raise Abandoned from None
                return None
        return text


class Abandoned(Exception):
    """A write suited some of the sizes only, so the variables are out of step."""


def _dtype(tensor):
    return str(tensor.dtype).removeprefix("paddle.")


def _broadcast(left, right):
    return all(a == b or 1 in (a, b) for a, b in zip(left[::-1], right[::-1]))


def _may_crash(template, text, operands, *, is_write):
    """Whether eager Paddle may read or write out of bounds."""
    if "[0,-1]" in text or re.search(r"\[\{(m|any_i)\}", template):
        is_strided = not all(tensor.is_contiguous() for tensor in operands)
        if is_strided or "::-1" in text or "None" in text or (is_write and "[0,-1]" in text):
            return True
    is_ragged = len({tuple(tensor.shape) for tensor in operands}) > 1
    if is_ragged and re.search("masked_fill_|assign", text):
        return True
    # On a strided tensor, Paddle 3.3 applies a mask among slices to the first axis.
    if "[:, {x}[0] >" in template and not all(tensor.is_contiguous() for tensor in operands):
        return True
    is_empty = any(0 in tensor.shape for tensor in operands)
    delicate = (
        r"F\.|[%@[]|//|max|min|select|roll|repeat|tile|exp|var|cum|einsum|gather|sort"
        r"|unique|segment|scatter|index_add"
    )
    return is_empty and re.search(delicate, text)


def write_program(random, seed, size_sets, flows=False):
    """A program that eager Paddle runs forward at all the sizes. It may raise ``Abandoned``."""
    full = random.choice(
        [("n", "m"), (2, "n", "m"), ("n", 3, "m"), ("m", "n", 4), ("n", "n"), ("m",)]
    )
    real = random.choices(["float32", "float64"], [6, 1])[0]
    inputs, share_trained = [], 0.6 if not flows or random.random() < 0.3 else 0
    for index, dtype in enumerate([random.choice(["int32", "int64"]), "bool", real, real, real]):
        axes = full
        if index < 4 and random.random() < 0.5:
            kept = full[random.randint(0, len(full)) :]
            axes = tuple(axis if random.random() < 0.7 else 1 for axis in kept)
        layout = random.choices(["dense", "transposed", "stepped"], [6, 1, 1])[0]
        is_trained = dtype == real and random.random() < share_trained
        inputs.append(
            Input(f"p{seed}_in{index}", axes, dtype, layout, is_trained, seed * 8 + index)
        )
    writer = _Writer(random, inputs, size_sets, _FLOWING if flows else _FAMILIES)
    lines, length = [], random.randint(3, 10)
    while len(lines) < length:
        lines += filter(None, [writer.attempt(f"p{seed}_v{len(lines)}")])
    names = list(writer.worlds[0])[len(inputs) :]
    text = "\n".join(lines)
    outputs = [n for n in names if len(re.findall(rf"\b{n}\b", text)) == 1 or random.random() < 0.1]
    used = tuple(each for each in inputs if each.name in text)
    suitable = [name for name, (_, unfit) in HOSTILITIES.items() if not re.search(unfit, text)]
    return Program(seed, used, tuple(lines), tuple(outputs), random.choice(suitable))
