"""Seeded programs, each with an edit that leaves the translated function's own code as it is.

A program has a few *facts*. Each is a value, kept in some holder, and a use that the tracer folds.
"""

import random
from typing import NamedTuple

PRELUDE = """\
import abc, collections, dataclasses, enum, functools, math, operator, os, re, types
import numpy as np, paddle

def make(name, *bases, **members):
    return type(name, bases, members)

class Base:
    def size(self): return 1
class Other:
    def size(self): return 2
class Tagged(abc.ABC): pass

def tagged(cls, is_tagged):
    return Tagged.register(cls) if is_tagged else cls

def shown(text):
    class Shown(enum.Enum):
        ONE = 1
        def __repr__(self): return text
        __str__ = __repr__
    return Shown.ONE

def printed(precision):
    np.set_printoptions(precision=precision)
    return np.array([1 / 3])

def variable(text):
    os.environ["SOT_FUZZ_SETTING"] = text
    return "SOT_FUZZ_SETTING"

def adding(n):
    return lambda x: x + n

def child(base):
    class Child(base):
        def size(self): return super().size() + 10
    return Child()
"""

# The versions of a value, and the uses of it. Both are split at "; ".
VALUES = {
    "1; 2; True; 1.0; -0.0; 0.0; 2**70; np.float32(1); np.int64(1)": (
        "V; V + 1; str(V); type(V).__name__; math.copysign(1, V); [3, 4, 5][int(V) % 3]; f'{V:5}'"
    ),
    "'ab'; 'ba'; 'Ab'; 'a b'; b'ab'; ''": (
        "V.upper(); V.split(); len(V); [c for c in V]; V[::-1]; {'ab': 1}.get(V); V == 'ab'"
    ),
    "'ab'; 'cd'": "hash(V) == hash('ab'); V.__hash__() % 7; hash((V, 1)) % 5; V.encode()",
    "re.compile('a+'); re.compile('b+'); re.compile('a+', re.I); re.compile('(a)+')": (
        "bool(V.match('Aab')); V.sub('-', 'aAbb'); V.findall('aabA'); V.pattern; V.flags; V.groups"
        "; re.split(V, 'cabAc')"
    ),
    "[1, 2]; [2, 1]; (1, 2); [1, 2, 3]; range(1, 3); collections.deque([1, 2])": (
        "sum(V); list(V); len(V); V[0]; 3 in V; sorted(V); type(V).__name__; max(V)"
    ),
    "{'a': 1, 'b': 2}; {'b': 2, 'a': 1}; {'a': 1}; {'a': 2, 'b': 2}"
    "; collections.OrderedDict(a=1)": (
        "list(V); V.get('b'); V['a']; len(V); {**V}; repr(V); list(V.keys() & {'a', 'b'})"
    ),
    "{1, 9}; {9, 1}; {'p', 'q', 'r'}; frozenset({1, 9}); {1}": (
        "list(V); 9 in V; list(V | {17}); len(V); list({*V, 's', 't'}); V - {1}"
    ),
    "np.array([1, 2]); np.array([2, 1]); np.array([1., 2.]); np.array([[1, 2]])": (
        "V.tolist(); float(V.sum()); V.shape; str(V.dtype); int(np.argmax(V)); (V * 2).tolist()"
    ),
    "printed(2); printed(5)": "str(V); repr([V]); '%s' % (V,)",
    "np.dtype('f4'); np.dtype('i4'); np.dtype('>f4'); np.dtype([('a', 'f4')])": (
        "V.kind; str(V); V == np.float32; V.names"
    ),
    "paddle.float32; paddle.float64": "str(V); V == paddle.float32; paddle.finfo(V).eps",
    "math.sin; math.cos; np.sin; np.cos; abs; operator.neg; np.frompyfunc(adding(1), 1, 1)"
    "; np.frompyfunc(adding(2), 1, 1); adding(1); adding(2); (lambda x: x * 2); (lambda x: x * 3)"
    "; (lambda x, y=1: y); (lambda x, y=2: y); (lambda x, *, y=3: y); functools.partial(max, 5)"
    "; functools.partial(max, 7); functools.partial(min, 5); (5).__add__; (6).__add__; int; float"
    "; functools.lru_cache(adding(1)); functools.lru_cache(adding(2))": "V(2); callable(V), V(3)",
    "operator.itemgetter(0); operator.itemgetter(1); operator.methodcaller('count', 4); len": (
        "V([4, 5]); sorted([[2, 1], [1, 4, 4]], key=V)"
    ),
    "enum.Enum('E', 'A B').A; enum.Enum('E', 'A B').B; enum.Enum('E', 'B A').A"
    "; enum.IntEnum('E', 'A B').A; enum.Enum('E', {'A': (1, 2)}).A; enum.Enum('E', {'A': (1, 3)}).A"
    "; enum.Enum('E', {'C': (1, 2)}).C": (
        "V.name; V.value; repr(V); '%r' % (V,); V == 1; V is type(V)(V.value); repr([V])"
        "; [each.name for each in type(V)]"
    ),
    "shown('p'); shown('q')": "repr([V]); '%s' % (V,); '{!r}'.format(V); str(KeyError(V)); f'{V}'",
    "make('K', Base, n=1); make('K', Base, n=2); make('K', Other, n=1); make('L', Base, n=1)"
    "; make('K', Base, n=1, m=2); tagged(make('K', Base, n=1), True)"
    "; make('K', Base, n=1, __doc__='d'); make('K', Base, n=1, size=lambda self: 7)": (
        "V.n; V.__name__; issubclass(V, Base); isinstance(V(), Tagged); V().size(); V.__doc__"
        "; hasattr(V, 'm'); '{0.n}'.format(V); repr(V); [c.__name__ for c in V.__mro__]"
    ),
    "child(Base); child(Other)": "V.size(); isinstance(V, Other)",
    "collections.namedtuple('P', 'a b')(1, 2); collections.namedtuple('P', 'b a')(1, 2)"
    "; types.SimpleNamespace(a=1); types.SimpleNamespace(a=2); make('K', a=property(lambda s: 3))()"
    "; make('K', a=property(lambda s: 4))(); dataclasses.make_dataclass('D', ['a'])(5)"
    "; make('K', __getattr__=lambda s, name: name)()": "V.a; getattr(V, 'b', None)",
    "dataclasses.make_dataclass('D', [('a', int, 1)])"
    "; dataclasses.make_dataclass('D', [('a', int, 2)])"
    "; collections.namedtuple('D', 'a', defaults=[3])"
    "; collections.namedtuple('D', 'a', defaults=[4])": ("V().a; V() == V(1)"),
    "list[int]; list[str]; dict[int, int]": "repr(V); V.__args__; V == list[int]",
    "slice(1); slice(2); slice(0, 3, 2)": "[1, 2, 3][V]; V.stop; 'abc'[V]",
    "variable('p'); variable('q')": "os.getenv(V); os.environ[V]",
    "paddle.sin; paddle.cos; paddle.Tensor.sin; paddle.nn.Tanh(); paddle.nn.Sigmoid()": "V(x)",
    "paddle.ones([2]); paddle.zeros([2]); paddle.ones([1]); paddle.ones([2], 'int32')": (
        "V + V; list(V.shape); str(V.dtype)"
    ),
}

# How a value is stored as NAME, and how the translated function gets at it.
HOLDERS = [
    ("NAME = VALUE", "NAME"),
    ("NAME = {'key': [VALUE]}", "NAME['key'][0]"),
    ("NAME = types.SimpleNamespace(field=VALUE)", "NAME.field"),
    ("NAME = make('Holder', field=(VALUE,))", "NAME.field[0]"),
    ("NAME = types.ModuleType('settings'); NAME.field = VALUE", "NAME.field"),
    ("NAME = (lambda held: lambda: held)(VALUE)", "NAME()"),
    ("def NAME(held=VALUE): return held", "NAME()"),
    ("def NAME(*, held=VALUE): return held", "NAME()"),
    ("NAME = functools.partial(lambda held: held, VALUE)", "NAME()"),
    ("NAME = enum.Enum('Holder', 'ONE').ONE; NAME.field = VALUE", "NAME.field"),
    ("NAME = paddle.nn.Identity(); NAME.field = [VALUE]", "NAME.field[0]"),
    ("options['NAME'] = VALUE", "given['NAME']"),
    ("def NAME(): return VALUE", "NAME()"),
]

SECRET = "a request that is nobody's business"
REQUEST_USES = [
    "request.startswith('urgent')",
    "request.title().split()",
    "{request: 1}",
    "{'a': 1}.get(request[2:])",
    "list(request.encode())[:3]",
]

FUNCTION = """
def main(x, request, given):
    facts = []
{uses}
    for _ in range(6):
        x = (x * 0.5).tanh() + 1
    return x, facts
"""


class Pair(NamedTuple):
    first: str
    second: str


def pair_for(seed):
    """One time in six the two are the same, and then the second should not be traced."""
    choose = random.Random(seed)
    stores, edits, uses = [], [], [choose.choice(REQUEST_USES)]
    for number, versions in enumerate(choose.sample(list(VALUES), choose.randint(1, 3))):
        store, load = (each.replace("NAME", f"fact{number}") for each in choose.choice(HOLDERS))
        old, new = choose.sample(versions.split("; "), 2)
        stores.append(store.replace("VALUE", old))
        edits.append(store.replace("VALUE", new))
        uses.append(choose.choice(VALUES[versions].split("; ")).replace("V", load))
    choose.shuffle(uses)
    function = FUNCTION.format(uses="\n".join(f"    facts.append(({use}))" for use in uses))
    edited = [*stores]
    if choose.randrange(6):
        at = choose.randrange(len(stores))
        edited[at] = edits[at]
    first, second = ("\n".join([PRELUDE, "options = {}", *s, function]) for s in (stores, edited))
    return Pair(first, second)
