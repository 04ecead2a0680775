"""What the snippets of test_language.py can use. It is run afresh for each of them."""

import abc
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import logging
import threading
import types
import typing

import numpy as np
import paddle

T = typing.TypeVar("T")


class Colour(enum.Enum):
    RED = "r"
    GREEN = "g"

    @property
    def shout(self):
        return self.value.upper()

    def next(self):
        return Colour.GREEN if self is Colour.RED else Colour.RED


class Access(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()


class Activation(str, enum.Enum):
    RELU = "relu"
    TANH = "tanh"


@dataclasses.dataclass(frozen=True, order=True)
class Frozen:
    a: int
    b: float = 0.5


@dataclasses.dataclass
class Settled:
    a: int
    extra: dataclasses.InitVar[int] = 1
    tags: list = dataclasses.field(default_factory=list, repr=False)
    total: int = dataclasses.field(init=False)

    def __post_init__(self, extra):
        self.total = self.a + extra


class Point(typing.NamedTuple):
    x: int
    y: int = 2

    def norm(self):
        return self.x + self.y


class Options(typing.TypedDict):
    scale: int


class Holder(typing.Generic[T]):
    def __init__(self, item):
        self.item = item


@typing.runtime_checkable
class Sized(typing.Protocol):
    def __len__(self): ...


class Positive:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner=None):
        return self if instance is None else getattr(instance, self.name, 0)

    def __set__(self, instance, value):
        instance.__dict__[self.name] = abs(value)

    def __delete__(self, instance):
        delattr(instance, self.name)


class LoudProperty(property):
    def __get__(self, instance, owner=None):
        return super().__get__(instance, owner) * 2


class Gauge:
    level = Positive()
    made = 0

    def __init__(self, base=1):
        self.base = base
        self.__hidden = base + 1

    @functools.cached_property
    def cached(self):
        return [self.base]

    @LoudProperty
    def loud(self):
        return self.base

    @property
    def hidden(self):
        return self.__hidden

    @classmethod
    def create(cls, base):
        return cls(base)

    @staticmethod
    def double(value):
        return value * 2

    def scale(self, value, by):
        return value * by + self.base

    triple = functools.partialmethod(scale, by=3)

    @functools.singledispatchmethod
    def kind(self, value):
        return "other"

    @kind.register(int)
    def _(self, value):
        return "int"

    def __class_getitem__(cls, item):
        return item


class Slots:
    __slots__ = ("a", "b")


class Aliased:
    def __init__(self):
        self.width = 4

    def __getattribute__(self, name):
        return super().__getattribute__({"size": "width"}.get(name, name))

    def __getattr__(self, name):
        if name.startswith("default_"):
            return len(name)
        raise AttributeError(name)


class AttrDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


class SelfDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Defaulting(dict):
    def __missing__(self, key):
        return len(key)


class Stack(list):
    def top(self):
        return self[-1]

    def append(self, item):
        super().append(item * 2)


class Shape(tuple):
    def __new__(cls, *sizes):
        return super().__new__(cls, sizes)


class Tags(set):
    pass


class Name(str):
    pass


class Table(collections.abc.MutableMapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Squares(collections.abc.Sequence):
    def __getitem__(self, index):
        return [0, 1, 4][index]

    def __len__(self):
        return 3


@functools.total_ordering
class Version:
    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return self.number == other.number

    def __lt__(self, other):
        return self.number < other.number

    def __hash__(self):
        return hash(self.number)

    def __index__(self):
        return self.number

    def __float__(self):
        return self.number + 0.5

    def __format__(self, spec):
        return f"v{self.number:{spec}}"

    def __repr__(self):
        return f"Version({self.number})"

    def __radd__(self, other):
        return other + self.number

    def __iadd__(self, other):
        self.number += other
        return self

    def __matmul__(self, other):
        return other * self.number


class Registry(type):
    def __call__(cls, *args):
        instance = super().__call__(*args)
        instance.registered = True
        return instance

    def __len__(cls):
        return 2

    def __instancecheck__(cls, instance):
        return hasattr(instance, "registered")


class Registered(metaclass=Registry):
    pass


class Base(abc.ABC):
    @abc.abstractmethod
    def run(self, value):
        return value + 1


class Left(Base):
    def run(self, value):
        return super().run(value) * 2


class Right(Base):
    def run(self, value):
        return super().run(value) - 3


class Both(Left, Right):
    pass


class Timed(contextlib.ContextDecorator):
    def __enter__(self):
        return self

    def __exit__(self, *details):
        return False


@contextlib.contextmanager
def noted(log, name):
    log.append(name)
    try:
        yield name
    except KeyError:
        log.append("caught")
    finally:
        log.append(name.upper())


@functools.cache
def cached_square(value):
    return value * value


@functools.singledispatch
def describe(value):
    return "other"


describe.register(list, lambda value: "list")


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def flexible(a, b=2, /, c=3, *rest, key=4, **others):
    return a, b, c, rest, key, others


class Plain:
    def __init__(self):
        self.a = 1

    def method(self):
        pass


class Dying:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("died")


def tidy(log):
    try:
        yield 1
        yield 2
    finally:
        log.append("tidied")


def scaled(value, k=2):
    return value * k


def close_over(k):
    return lambda value: value * k


# What exists before the first call.
n, r, w = 2, 1.5, "b"
xs, ys, d, log = [1, 2, 3], [2], {"a": 1, "b": 2}, []
it, other = iter(range(9)), iter(range(9))
o, gauge, frozen, point, colour = Plain(), Gauge(2), Frozen(1), Point(1), Colour.RED
by_frozen, by_colour = {Frozen(1): 5}, {Colour.RED: 1, Colour.GREEN: 2}
queue, ordered = collections.deque([1, 2], maxlen=3), collections.OrderedDict(a=1, b=2)
counter, groups = collections.Counter("aab"), collections.defaultdict(list)
by, closed = functools.partial(scaled, k=3), close_over(2)
x0, array = paddle.to_tensor([7.0, 7.5, 8.0]), np.ones(3, "float32")
lock, variable = threading.Lock(), contextvars.ContextVar("variable", default=3)
local = threading.local()
local.depth = 1
module = types.ModuleType("fake")
module.value = 2
module.logger = logging.Logger("props", logging.WARNING)
