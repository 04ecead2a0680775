"""What every generated program can use without defining it."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import itertools
import math
import operator
import sys

import paddle

import sot_core

MODULES = (collections, contextlib, copy, functools, heapq, itertools, math, operator, paddle, sys)

Pair = collections.namedtuple("Pair", "first second")


class Mode(enum.IntEnum):
    LOW = 0
    MIDDLE = 1
    HIGH = 2


class Oops(Exception):
    def __init__(self, code=0):
        super().__init__("oops", code)
        self.code = code


@dataclasses.dataclass
class Record:
    a: int
    items: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, order=True)
class Key:
    a: int


class Slotted:
    __slots__ = ("a", "b", "items", "t")

    def __init__(self, a, items):
        self.a, self.b, self.items, self.t = a, 1, items, paddle.ones([1])

    k = 4
    size = property(lambda self: self.a + 1, lambda self, value: setattr(self, "b", value))

    def method(self, n, x):
        self.t = self.t + x.sum()
        return n + self.a


class Manager:
    """Logs how its block ended, and swallows the exceptions that it is told to."""

    def __init__(self, log, swallows=()):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        self.log.append("enter")
        return len(self.log) % 3

    def __exit__(self, kind, error, traceback):
        self.log.append(kind and kind.__name__)
        return isinstance(error, self.swallows)


@contextlib.contextmanager
def changed(owner, value):
    before, owner.a = owner.a, value
    try:
        yield before
    finally:
        owner.a = before


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left


@sot_core.disable
def opaque(value):
    """A graph break that can stand anywhere."""
    return value


def vector(size, start):
    return paddle.to_tensor([start + 0.5 * index for index in range(size)], "float32")
