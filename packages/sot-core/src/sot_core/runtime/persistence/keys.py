"""Under which key a continuation keeps things, and whether it does at all."""

from __future__ import annotations

import functools
import os
import sys

import numpy as np
import paddle

import sot_guards
from sot_compiler.compiler import digest_of_package
from sot_core import settings
from sot_core.ops.shapes import kept
from sot_core.runtime.continuations import Continuation
from sot_core.runtime.persistence.identities import digest_of_code
from sot_core.tracer.registry import HANDLED

_is_on = True


def switch_off() -> None:
    """After ``reset()``, translations start from nothing."""
    global _is_on
    _is_on = False
    kept.switch_off()


def is_on() -> bool:
    return _is_on


def applies(continuation: Continuation) -> bool:
    return _is_on and continuation.context.options.backend in ("auto", "native")


def place_of(continuation: Continuation) -> list[object]:
    frames = [(digest_of_code(place.program.code), *place[1:]) for place in continuation.places]
    return [type(continuation).__name__, continuation.arrival, frames]


def circumstances(continuation: Continuation) -> list[object]:
    """All that a trace depends on without a guard."""
    options = continuation.context.options._replace(wait=False)
    flags = sorted(item for item in os.environ.items() if item[0].startswith("FLAGS_"))
    choices = settings.MIN_GRAPH_SIZE.get(), settings.ALLOW_DYNAMIC_SHAPE.get()
    return [releases(), options, choices, flags, sorted(HANDLED)]


@functools.cache
def releases() -> list[str]:
    own = [digest_of_package(each.__file__) for each in (settings, sot_guards)]
    return [*own, sys.version, np.__version__, paddle.__version__, paddle.version.commit]
