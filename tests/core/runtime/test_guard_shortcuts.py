"""A long check soon skips the guards whose objects have not changed, and misses no change."""

import collections
import random
import sys
import weakref

import pytest
from guard_harness import answer

from sot_core.runtime._hook import type_lookup
from sot_core.runtime.checks import compile_check
from sot_guards import (
    Check,
    argument,
    distinct,
    equals,
    has_type,
    holds,
    is_object,
    lacks,
    pinned,
)

MODEL, INPUT = argument(0, "model"), argument(1, "x")
LAYERS = 8


class World:
    """A model, and guards on all of it, as the tracer would write them."""

    def __init__(self):
        self.base = type("Base", (), {"scale": 1})
        self.kind = type("Layer", (self.base,), {})
        self.settings = {"mode": "fast"}
        self.model = self.kind()
        self.model.layers = collections.OrderedDict((str(i), self.layer()) for i in range(LAYERS))
        layers = MODEL.attribute("__dict__").item("layers")
        self.guards = [has_type(MODEL, self.kind), has_type(layers, collections.OrderedDict)]
        self.guards += [
            equals(layers.apply(tuple), tuple(self.model.layers)),
            equals(pinned(self.settings).item("mode"), "fast"),
            equals(pinned(self.kind).apply(type_lookup, "scale", None), 1),
            has_type(INPUT, list),
            equals(INPUT.length(), 1),
        ]
        self.outputs = [INPUT.item(0)]
        for name, layer in self.model.layers.items():
            self.guard_layer(layers.item(name), layer)
        self.guards.append(distinct(*map(layers.item, self.model.layers)))

    def layer(self):
        layer, slope = self.kind(), float("0.5")
        layer.size, layer.hooks, layer.weight = int("1000"), {}, self.base()
        layer.strides, layer.act = [int("300"), 2], lambda x: x * slope
        return layer

    def guard_layer(self, source, layer):
        own = source.attribute("__dict__")
        strides, act = own.item("strides"), own.item("act")
        self.guards += [
            has_type(source, self.kind),
            equals(own.item("size"), 1000),
            lacks(own, "forward"),
            equals(own.item("hooks").length(), 0),
            equals(strides.length(), 2),
            equals(strides.item(0), 300),
            is_object(act.attribute("__code__"), layer.act.__code__),
            equals(act.attribute("__closure__").item(0).attribute("cell_contents"), 0.5),
            holds("{} is not None", own.item("weight")),
        ]
        self.outputs.append(own.item("weight"))

    def checks(self):
        return Check(self.guards, self.outputs), Check(self.guards, self.outputs, compile_check)


def assign(target, name, value):
    """Returns what undoes it."""
    before = getattr(target, name)
    setattr(target, name, value)
    return lambda: setattr(target, name, before)


def put(container, key, value):
    is_new, before = isinstance(container, dict) and key not in container, None
    if not is_new:
        before = container[key]
    container[key] = value
    return lambda: container.pop(key) if is_new else container.__setitem__(key, before)


def reorder(world, layer):
    world.model.layers.move_to_end("0")
    return lambda: world.model.layers.move_to_end("0", last=False)


def store_often(world, layer):
    """CPython specialises a store that has run often."""
    for size in range(100):
        layer.size = size
    return lambda: setattr(layer, "size", 1000)


def replace_at_the_same_address(world, layer):
    layer.strides[0] = None
    layer.strides[0] = int("301")
    return lambda: layer.strides.__setitem__(0, int("300"))


BREAKING = [
    reorder,
    store_often,
    replace_at_the_same_address,
    lambda world, layer: assign(layer, "size", 1000.0),
    lambda world, layer: assign(layer, "weight", None),
    lambda world, layer: assign(layer, "__class__", world.base),
    lambda world, layer: assign(layer, "__dict__", {**vars(layer), "size": 1}),
    lambda world, layer: assign(world.base, "scale", 2),
    lambda world, layer: assign(layer.act, "__code__", (lambda x: layer).__code__),
    lambda world, layer: assign(layer.act.__closure__[0], "cell_contents", 0.25),
    lambda world, layer: put(vars(layer), "forward", len),
    lambda world, layer: put(layer.hooks, 0, len),
    lambda world, layer: put(world.settings, "mode", "slow"),
    lambda world, layer: put(world.model.layers, "0", layer),
    lambda world, layer: layer.strides.append(1) or layer.strides.pop,
]
HARMLESS = [
    lambda world, layer: assign(layer, "weight", world.base()),
    lambda world, layer: assign(layer, "__dict__", dict(vars(layer))),
    lambda world, layer: assign(layer, "strides", [int("300"), 5]),
    lambda world, layer: assign(world.base, "__doc__", "changed"),
    lambda world, layer: put(vars(layer), "calls", 1),
    lambda world, layer: put(world.settings, "other", 1),
    lambda world, layer: put(world.model.layers, "3", world.layer()),
]


def settle(check, world):
    inputs = [[index] for index in range(8)]
    for x in inputs:
        assert check.run((world.model, x))
    return check.run.statistics()


@pytest.mark.parametrize("change", range(len(BREAKING)))
def test_a_shortcut_misses_no_change(change):
    world = World()
    _, check = world.checks()
    taken, steps_left = settle(check, world)
    assert taken >= 4
    assert steps_left <= 7 * LAYERS + 10
    undo = BREAKING[change](world, world.model.layers["5"])
    assert answer(check, (world.model, [0])) is None
    undo()
    assert answer(check, (world.model, [0]))


@pytest.mark.parametrize("seed", range(20))
def test_any_history_of_changes_gets_the_plain_answers(seed):
    world, chance = World(), random.Random(seed)
    reference, check = world.checks()
    for _ in range(40):
        change = chance.choice(chance.choice([BREAKING, HARMLESS]))
        undo = change(world, world.model.layers[str(chance.randrange(1, LAYERS))])
        for step in (undo, None):
            for _ in range(chance.choice([1, 3, 20])):
                arguments = world.model, [object()]
                assert answer(check, arguments) == answer(reference, arguments)
            if step:
                step()
    assert check.run.statistics()[0] > 40


def test_what_changes_in_every_call_does_not_end_the_shortcut():
    world = World()
    _, check = world.checks()
    for count in range(40):
        world.model.calls = world.settings["calls"] = world.base.calls = count
        assert check.run((world.model, [count]))
    assert check.run.statistics()[0] >= 30


def test_a_shortcut_keeps_nothing_alive_and_leaks_nothing():
    world = World()
    _, check = world.checks()
    settle(check, world)
    weight = world.model.layers["1"].weight
    before = sys.getrefcount(weight)
    for x in ([0], [0, 1]) * 20:
        check.run((world.model, x))
    assert sys.getrefcount(weight) == before
    model, world.model = weakref.ref(world.model), None
    assert model() is None
    assert answer(check, (world.kind(), [0])) is None
