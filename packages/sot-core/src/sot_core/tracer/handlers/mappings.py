"""Dicts. What needs a loop is a polyfill instead."""

from __future__ import annotations

import collections
import types
from typing import TYPE_CHECKING, Any

from sot_core.bytecode import composites
from sot_core.tracer import addresses
from sot_core.tracer.calls import call_method
from sot_core.tracer.containers import (
    MAPPINGS,
    items_of,
    key_of,
    new_dict,
    table_of,
    value_of_key,
)
from sot_core.tracer.fields import set_field
from sot_core.tracer.handlers.introspection import needs_cpython
from sot_core.tracer.polyfills import containers as polyfills
from sot_core.tracer.registry import Outcome, handles, methods
from sot_core.tracer.values import (
    NONE,
    NOTHING,
    TRUE,
    Constant,
    Object,
    Variable,
    error,
    new_tuple,
    unsupported,
)

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

VIEWS = {
    type(getattr(base(), part)()): (base, part)
    for base in (dict, collections.OrderedDict)
    for part in ("keys", "values", "items")
}


@handles(dict)
def _dict(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
    if not args:
        return new_dict(t, kwargs.items())
    return t.call(Constant(vars(type)["__call__"]), Constant(dict), *args, **kwargs)


@handles(composites.zip_dict)
def _zip_dict(t: Tracer, keys: Variable, values: Variable) -> Outcome:
    return new_dict(t, zip([key_of(t, key) for key in items_of(t, keys)], items_of(t, values)))


def _entry(t: Tracer, mapping: Variable, key: Variable) -> Variable | None:
    if found := addresses.look_up(t, mapping, key):
        return None if found is NOTHING else found
    return table_of(t, mapping).get(key_of(t, key))


@handles(dict.__getitem__)
def _getitem(t: Tracer, mapping: Variable, key: Variable, /) -> Outcome:
    if found := _entry(t, mapping, key):
        return found
    if missing := t.lookup(t.type_of(mapping), "__missing__"):
        return call_method(t, missing, mapping, [key], {})
    raise error(KeyError, key)


@handles(dict.get)
def _get(t: Tracer, mapping: Variable, key: Variable, default: Variable = NONE, /) -> Outcome:
    return _entry(t, mapping, key) or default


@handles(dict.__contains__)
def _contains(t: Tracer, mapping: Variable, key: Variable, /) -> Outcome:
    return Constant(_entry(t, mapping, key) is not None)


@handles(*methods(MAPPINGS, "__setitem__"))
def _setitem(t: Tracer, mapping: Variable, key: Variable, value: Variable, /) -> Outcome:
    if not addresses.store(t, mapping, key, value):
        table_of(t, mapping).set(key_of(t, key), value)
    return NONE


@handles(*methods(MAPPINGS, "__delitem__"))
def _delitem(t: Tracer, mapping: Variable, key: Variable, /) -> Outcome:
    _pop(t, mapping, key)
    return NONE


@handles(dict.pop)
def _pop(
    t: Tracer, mapping: Variable, key: Variable, default: Variable | None = None, /
) -> Outcome:
    table = table_of(t, mapping)
    if found := table.get(key_of(t, key)):
        table.delete(key_of(t, key))
    elif default is None:
        raise error(KeyError, key)
    return found or default


@handles(collections.OrderedDict.move_to_end)
def _move_to_end(t: Tracer, mapping: Variable, /, key: Variable, last: Variable = TRUE) -> Outcome:
    if t.type_of(last) is not bool:
        raise unsupported("move_to_end with these arguments")
    if not table_of(t, mapping).get(key_of(t, key)):
        raise error(KeyError, key)
    table_of(t, mapping).move(key_of(t, key), to_end=t.is_singleton(last, True))
    return NONE


@handles(types.MappingProxyType)
def _proxy(t: Tracer, mapping: Variable, /) -> Outcome:
    if not issubclass(t.type_of(mapping), dict):
        raise unsupported("a proxy of this mapping")
    return Object(types.MappingProxyType, mapping, recipe=(types.MappingProxyType, mapping))


@handles(polyfills.proxied)
def _proxied(t: Tracer, proxy: Any) -> Outcome:
    proxy = t.look(proxy)
    if isinstance(proxy, Constant) or t.class_writes:
        raise unsupported("this mappingproxy")
    if proxy.source:
        return t.read(polyfills.proxied(proxy.real), proxy.source.apply(polyfills.proxied))
    return proxy.contents


@handles(dict.popitem)
def _popitem(t: Tracer, mapping: Variable, /) -> Outcome:
    mapping, table = t.look(mapping), table_of(t, mapping)
    if issubclass(t.type_of(mapping), collections.OrderedDict):
        raise unsupported("dict.popitem of an OrderedDict")
    if not (keys := table.keys()):
        raise error(KeyError, "popitem(): dictionary is empty")
    entry = new_tuple(value_of_key(keys[-1]), table.get(keys[-1]) or NONE)
    table.delete(keys[-1])
    if mapping.source:
        # Unlike a deletion, it frees the entry's place, which an iterator under way can tell.
        t.effects[-1] = dict.popitem, mapping
    return entry


@handles(dict.__len__)
def _length(t: Tracer, mapping: Variable, /) -> Outcome:
    return table_of(t, mapping).length()


@handles(dict.copy)
def _copy(t: Tracer, mapping: Variable, /) -> Outcome:
    table = table_of(t, mapping)
    return new_dict(t, [(key, table.get(key)) for key in table.keys()])  # type: ignore[misc]  # noqa: SIM118


@handles(collections.defaultdict.__init__)
def _init_default(
    t: Tracer, mapping: Variable, factory: Variable = NONE, /, *args: Variable, **kwargs: Variable
) -> Outcome:
    if not (t.is_singleton(factory, None) or t.lookup(t.type_of(factory), "__call__")):
        raise unsupported("a factory that cannot be called")
    set_field(t, t.look(mapping), "default_factory", factory)
    return t.call(Constant(dict.update), mapping, *args, **kwargs)


def _register_view(view: type, base: type, part: str) -> None:
    method = getattr(base, part)

    @handles(method)
    def make(t: Tracer, mapping: Variable, /) -> Outcome:
        refuse_hidden_order(t, base, mapping)
        return Object(view, t.look(mapping), recipe=(method, mapping))

    @handles(*methods((view,), "__len__"))
    def length(t: Tracer, instance: Variable, /) -> Outcome:
        return table_of(t, viewed(t, instance)).length()

    if part == "keys":

        @handles(*methods((view,), "__contains__"))
        def contains(t: Tracer, instance: Variable, key: Variable, /) -> Outcome:
            return _contains(t, viewed(t, instance), key)


for _view, (_base, _part) in VIEWS.items():
    _register_view(_view, _base, _part)


def refuse_hidden_order(t: Tracer, base: type, mapping: Variable) -> None:
    """``dict``'s own methods show an ``OrderedDict`` as it was before any ``move_to_end``."""
    is_ordered = issubclass(t.type_of(mapping), collections.OrderedDict)
    if base is dict and is_ordered and t.frames[-1].is_users:
        raise needs_cpython(t, "it walks an OrderedDict as a dict")


def viewed(t: Tracer, view: Variable) -> Variable:
    view = t.look(view)
    if not isinstance(view, Object) or view.source:
        raise unsupported("a view of a dict that was made elsewhere")
    mapping: Variable = view.contents
    return mapping
