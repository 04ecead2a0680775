"""Numbers that are known only when the graph runs: sizes, ints, floats and conditions on them.

An ``Expr`` follows Python's arithmetic and carries its value in the traced call, the hint.
Asking for a definite answer (``bool``, ``int``) gives the hint's, and records the assumption,
which whoever is ``recording`` must check before reusing what they built.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Union

Number = Union[int, float, "Expr"]
Size = Union[int, "Expr"]
_Monomial = tuple["Expr", ...]

MIN_SIZE = 2
"""The least hint of a size. At 0 or 1, rules would take it for empty, or broadcast it."""

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_PREFIX = {"neg": "-", "pos": "+", "invert": "~", "not_": "not "}
_MATH = """acos asin atan atan2 ceil copysign cos cosh erf exp expm1 fabs floor fmod gcd hypot
    isfinite isinf isnan isqrt log log10 log1p log2 pow sin sinh sqrt tan tanh trunc"""
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_INFIX, *_PREFIX)},
    **{function.__name__: function for function in (abs, min, max, round, int, float, bool)},
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NEVER_FAIL = (*_COMPARISONS, *_PREFIX, "abs", "bool", "and_", "or_", "xor")

_assumptions: contextvars.ContextVar[dict[str, Expr]] = contextvars.ContextVar("assumptions")
_applied: dict[tuple[Any, ...], tuple[Any, tuple[Expr, ...]]] = {}
"""The result of each operation, and what it assumes."""
_quotients: dict[tuple[Any, ...], Any] = {}
_MOST_REMEMBERED = 8192


class Expr:
    """``op`` is "symbol", "polynomial" (pairs of factors and coefficient) or in ``FUNCTIONS``."""

    __slots__ = ("_bounds", "_identity", "_symbols", "args", "hint", "op", "text")

    def __init__(self, op: str, args: tuple[Any, ...], hint: Any) -> None:
        self.op, self.args, self.hint = op, args, hint
        self.text = _render(op, args)
        """Python source, which needs ``math`` and the symbols. Equal texts mean equal values."""
        self._symbols: tuple[Symbol, ...] | None = None
        self._bounds: tuple[float, float] | None = None
        self._identity = ""

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __bool__(self) -> bool:
        truth = self if type(self.hint) is bool else apply("ne", self, 0)
        if isinstance(truth, Expr):
            assume(truth if truth.hint else apply("not_", truth))
        return bool(self.hint)

    def __index__(self) -> int:
        return operator.index(specialize(self))

    def __int__(self) -> int:
        return int(specialize(self))

    def __float__(self) -> float:
        return float(specialize(self))

    def _binary(op: str, reflected: bool = False) -> Callable[[Any, Any], Any]:  # type: ignore[misc]
        neutral = {"add": 0, "mul": 1}.get(op)

        def method(self: Expr, other: Any) -> Any:
            if type(other) is type(self.hint) is int and other == neutral:
                return self
            if not isinstance(other, (int, float, Expr)):
                return NotImplemented
            return apply(op, other, self) if reflected else apply(op, self, other)

        return method

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")

    def __neg__(self) -> Any:
        return apply("neg", self)

    def __abs__(self) -> Any:
        return apply("abs", self)


class Symbol(Expr):
    """A free variable. ``minimum`` is a bound that its creator guarantees."""

    __slots__ = ("minimum",)

    def __init__(self, name: str, hint: float, minimum: float = -math.inf) -> None:
        super().__init__("symbol", (name,), hint)
        self.minimum = minimum

    @property
    def name(self) -> str:
        return self.text


def hint(number: Any) -> Any:
    """The value in the traced call. It assumes nothing, so it suits heuristics only."""
    return number.hint if isinstance(number, Expr) else number


def same(left: Any, right: Any) -> bool:
    """Whether two sizes are equal whatever the symbols are. It assumes nothing."""
    if type(left) is type(right) is int:
        return left == right
    if not (isinstance(left, Expr) or isinstance(right, Expr)):
        return bool(left == right)
    # Sizes that differ in the traced call cannot be equal always.
    return left is right or (bool(hint(left) == hint(right)) and (left == right) is True)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = math.prod(sizes)
    return result


def estimate(sizes: Iterable[Size]) -> int:
    """The number of elements in the traced call, for heuristics."""
    return int(math.prod(map(hint, sizes)))


def surely(condition: Any) -> bool:
    """Whether a comparison of sizes holds whatever the symbols are."""
    return condition is True


def divides(divisor: Size, dividend: Size) -> bool:
    """For sizes and strides. The divisor may become 0, and then so does the dividend."""
    return hint(divisor) > 0 and _quotient_once(dividend, divisor) is not None


def quotient(dividend: Size, divisor: Size) -> Size:
    """Where the one ``divides`` the other. Unlike ``//``, it does not assume that neither is 0."""
    exact = _quotient_once(dividend, divisor)
    return dividend // divisor if exact is None else exact


def specialize(number: Any) -> Any:
    """The hint, on the assumption that the number keeps that value."""
    if not isinstance(number, Expr):
        return number
    if type(number.hint) is float:
        # Compared as text: NaN must match itself, and -0.0 must not match 0.0.
        assume(Expr("eq", (Expr("repr", (number,), repr(number.hint)), repr(number.hint)), True))
    else:
        assume(apply("eq", number, number.hint))
    return number.hint


def assume(condition: Any) -> None:
    if isinstance(condition, Expr):
        _assumptions.get().setdefault(condition.text, condition)


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Expr]]:
    """Collects the assumptions made inside it, in order, by their text."""
    token = _assumptions.set(assumed := {})  # type: ignore[var-annotated]
    try:
        yield assumed
    finally:
        _assumptions.reset(token)


def symbols_in(number: Any) -> Iterator[Symbol]:
    if isinstance(number, Symbol):
        yield number
    elif isinstance(number, Expr):
        if number._symbols is None:
            number._symbols = tuple({each.text: each for each in symbols_in(number.args)}.values())
        yield from number._symbols
    elif isinstance(number, tuple):
        for part in number:
            if type(part) is not int:
                yield from symbols_in(part)


def has_symbols(number: Any) -> bool:
    return next(symbols_in(number), None) is not None


def least_sufficient(condition: Expr, sizes: Sequence[Symbol]) -> int | None:
    """A value of all the sizes from which on the condition is sure to hold."""
    for least in range(1, MIN_SIZE + 1):
        larger = {each.name: Symbol(each.name, each.hint, least) for each in sizes}
        with recording():
            if surely(replace_symbols(condition, larger)):
                return least
    return None


def identity(number: Expr) -> str:
    """Unlike its text, this also tells apart the symbols of different traces."""
    if not number._identity:
        facts = (f"{each.hint!r} {each.minimum}" for each in symbols_in(number))
        number._identity = " ".join([number.text, *facts])
    return number._identity


def replace_symbols(number: Any, values: Mapping[str, Number]) -> Any:
    """The number with other numbers in place of some symbols, given by name."""
    if not isinstance(number, Expr):
        return number
    if isinstance(number, Symbol):
        return values.get(number.name, number)
    if number.op == "polynomial":
        return sum(
            scale * math.prod(replace_symbols(factor, values) for factor in factors)
            for factors, scale in number.args
        )
    args = tuple(replace_symbols(arg, values) for arg in number.args)
    return apply(number.op, *args) if number.op in FUNCTIONS else Expr(number.op, args, number.hint)


def evaluate(number: Any, values: Mapping[str, Any]) -> Any:
    """Computes the number from its symbols' values, given by name."""
    return eval(number.text, {"math": math}, values) if isinstance(number, Expr) else number


def apply(op: str, *args: Any) -> Any:
    """``FUNCTIONS[op](*args)``, simplified: a plain number if no symbol matters."""
    # A model asks the same few questions in each of its layers.
    key = op, *[arg if type(arg) is int else _key_of(arg) for arg in args]
    if (found := _applied.get(key)) is None:
        with recording() as assumed:
            result = _apply(op, args)
        if len(_applied) >= _MOST_REMEMBERED:
            _applied.clear()
        found = _applied[key] = result, tuple(assumed.values())
    for condition in found[1]:
        assume(condition)
    return found[0]


def _key_of(number: Any) -> Any:
    return identity(number) if isinstance(number, Expr) else (type(number), repr(number))


def _apply(op: str, args: tuple[Any, ...]) -> Any:
    value = FUNCTIONS[op](*map(hint, args))
    if not any(isinstance(arg, Expr) for arg in args):
        return value
    if all(type(hint(arg)) is int for arg in args):
        simple, is_division = _simplify(op, args), op in ("floordiv", "mod")
        if is_division and (simple is not None or bounds(args[1])[0] >= 0):
            assume(args[1] != 0)
        if simple is not None:
            return simple
        if op in ("min", "max") or (is_division and bounds(args[1])[0] >= 0):
            return Expr(op, args, value)
    result = Expr(op, args, value)
    if op not in _NEVER_FAIL:
        # It may raise, or give another type, for other values: 2 ** n is not always an int.
        assume(Expr("isinstance", (result, type(value)), True))
    return result


def bounds(number: Any) -> tuple[float, float]:
    """A range that an integer is sure to lie in."""
    if not isinstance(number, Expr):
        return number, number
    if number._bounds is None:
        number._bounds = _bounds(number)
    return number._bounds


def _bounds(number: Expr) -> tuple[float, float]:
    if isinstance(number, Symbol):
        return number.minimum, math.inf
    if number.op == "polynomial":
        ranges = [_term_bounds(*term) for term in number.args]
        return sum(low for low, _ in ranges), sum(high for _, high in ranges)
    if number.op in ("min", "max"):
        lows, highs = zip(*map(bounds, number.args))
        return FUNCTIONS[number.op](lows), FUNCTIONS[number.op](highs)
    if number.op in ("floordiv", "mod") and bounds(number.args[1])[0] >= 0:
        low, (least_divisor, divisor) = bounds(number.args[0])[0], bounds(number.args[1])
        if number.op == "mod":
            return 0, divisor - 1
        if low >= 0:
            return int(low // divisor), math.inf
        if low > -math.inf:
            return int(low // max(least_divisor, 1)), math.inf
    return -math.inf, math.inf


def _term_bounds(factors: _Monomial, coefficient: int) -> tuple[float, float]:
    lows, highs = [bounds(f)[0] for f in factors], [bounds(f)[1] for f in factors]
    if len(factors) > 1 and any(low < 0 for low in lows):
        return -math.inf, math.inf
    ends = coefficient * math.prod(lows), coefficient * (0 if 0 in highs else math.prod(highs))
    return min(ends), max(ends)


def _quotient_once(*sizes: Size) -> Size | None:
    key = tuple([identity(size) if isinstance(size, Expr) else size for size in sizes])
    if (found := _quotients.get(key)) is None:
        if len(_quotients) >= _MOST_REMEMBERED:
            _quotients.clear()
        found = _quotients[key] = [_exact_quotient(*sizes)]
    return found[0]


def _simplify(op: str, args: tuple[Any, ...]) -> Any:
    """Integer arithmetic in a normal form, so that equal sizes look equal; else ``None``."""
    if len(args) == 1:
        if op in ("int", "pos", "round", "math.ceil", "math.floor", "math.trunc"):
            return args[0]
        if op == "abs" and bounds(args[0])[0] >= 0:
            return args[0]
        return _simplify("mul", (args[0], -1)) if op == "neg" else None
    if len(args) != 2:
        return None
    left, right = map(terms_of, args)
    if op in ("add", "sub"):
        return _polynomial([*left, *((f, c if op == "add" else -c) for f, c in right)])
    if op == "mul":
        return _polynomial([(f + g, c * d) for f, c in left for g, d in right])
    if op in ("floordiv", "mod"):
        exact = _exact_quotient(*args)
        return 0 if op == "mod" and exact is not None else exact
    low, high = bounds(_simplify("sub", args))
    if op in ("min", "max") and (high <= 0 or low >= 0):
        return args[(high <= 0) == (op == "max")]
    if op in _COMPARISONS:
        answers = {FUNCTIONS[op](end, 0) for end in (low, high, min(max(low, 0), high))}
        return answers.pop() if len(answers) == 1 else None
    return None


def _exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """By long division, whose leading terms are the first."""
    if hint(divisor) <= 0 or hint(dividend) % hint(divisor):
        return None
    (leading, scale), *_ = divisors = terms_of(divisor)
    terms: list[tuple[_Monomial, int]] = []
    while isinstance(dividend, Expr) or dividend:
        (factors, coefficient), *_ = dividends = terms_of(dividend)
        spare = collections.Counter(factor.text for factor in factors)
        spare.subtract(factor.text for factor in leading)
        if coefficient % scale or any(count < 0 for count in spare.values()):
            return None
        by_text = {factor.text: factor for factor in factors}
        rest, times = tuple(by_text[text] for text in spare.elements()), coefficient // scale
        terms.append((rest, times))
        dividend = _polynomial([*dividends, *((rest + f, -times * c) for f, c in divisors)])
    return _polynomial(terms)


def terms_of(number: Size) -> tuple[tuple[_Monomial, int], ...]:
    """An integer as a sum: each term's factors, and its coefficient."""
    if not isinstance(number, Expr):
        return (((), number),)
    return number.args if number.op == "polynomial" else (((number,), 1),)


def _polynomial(terms: list[tuple[_Monomial, int]]) -> Size:
    merged: dict[tuple[str, ...], tuple[_Monomial, int]] = {}
    for factors, coefficient in terms:
        factors = tuple(sorted(factors, key=repr))
        key = tuple(map(repr, factors))
        merged[key] = factors, coefficient + merged.get(key, ((), 0))[1]
    order = sorted(merged, key=lambda key: (-len(key), key))
    kept = tuple(merged[key] for key in order if merged[key][1])
    value: int = sum(c * math.prod(factor.hint for factor in f) for f, c in kept)
    if not any(factors for factors, _ in kept):
        return value
    if len(kept) == len(kept[0][0]) == kept[0][1] == 1:
        return kept[0][0][0]
    return Expr("polynomial", kept, value)


def _render(op: str, args: tuple[Any, ...]) -> str:
    if op == "symbol":
        return str(args[0])
    if op == "polynomial":
        products = (
            " * ".join([repr(scale)] * (scale != 1 or not factors) + [f.text for f in factors])
            for factors, scale in args
        )
        return f"({' + '.join(products).replace('+ -', '- ')})"
    texts = [_literal(arg) for arg in args]
    if op in _INFIX:
        return f"({texts[0]} {_INFIX[op]} {texts[1]})"
    return f"({_PREFIX[op]}{texts[0]})" if op in _PREFIX else f"{op}({', '.join(texts)})"


def _literal(value: Any) -> str:
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return f"({value!r})" if repr(value).startswith("-") else repr(value)
