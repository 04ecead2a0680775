"""The contents of lists, tuples, deques, dicts and sets, loaded and guarded only as needed."""

from __future__ import annotations

import collections
import dataclasses
import types
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from sot_core.runtime._hook import type_lookup
from sot_core.tracer import budgets, lifetimes
from sot_core.tracer.known import converts_to_number
from sot_core.tracer.values import (
    DESCRIPTORS,
    SCALARS,
    Address,
    Constant,
    Object,
    Symbolic,
    Tensor,
    Variable,
    new_tuple,
    unsupported,
)
from sot_guards import Source, equals, exists, is_comparable, is_same, lacks, result_of

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

SEQUENCES = (list, tuple, collections.deque)
MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
SETS = (set, frozenset)
_BASES = (*SEQUENCES, *MAPPINGS, *SETS, int, float, str)
_LOWEST_ADDRESS = 1 << 22
_LAYER_TABLES = "._parameters", "._sub_layers", "._buffers"


def base_of(cls: type) -> Any:
    """The built-in type that holds an instance's contents, or ``None``."""
    return cls if cls in _BASES else next((base for base in _BASES if issubclass(cls, base)), None)


class Appended(list[Variable]):
    """What was appended to an existing list whose other items have not been needed yet."""


def items_of(t: Tracer, sequence: Variable) -> Any:
    """The list or deque of values inside a sequence."""
    sequence = t.look(sequence)
    if isinstance(sequence, Constant):
        return [Constant(item) for item in sequence.value]
    assert isinstance(sequence, Object)
    if sequence.contents is None or type(sequence.contents) is Appended:
        base, real = base_of(sequence.cls), sequence.real
        assert sequence.source
        length = base.__len__(real)
        if length > budgets.ITEMS:
            raise unsupported(f"a {base.__name__} of {length} items")
        t.guards.append(equals(length_source(sequence), length))
        items = [load_item(t, sequence, index) for index in range(length)]
        items += sequence.contents or ()
        if base is collections.deque:
            t.guards.append(equals(sequence.source.attribute("maxlen"), real.maxlen))
            items = collections.deque(items, real.maxlen)  # type: ignore[assignment]
        sequence.contents = items
    return sequence.contents


def length_source(container: Object) -> Source:
    assert container.source
    base = base_of(container.cls)
    if container.cls is base:
        return container.source.length()
    return container.source.apply(base.__len__, label=f"len({container.source})")


def load_item(t: Tracer, sequence: Object, index: int) -> Variable:
    assert sequence.source
    base = base_of(sequence.cls)
    source = sequence.source.item(index)
    if sequence.cls is not base:
        source = sequence.source.apply(base.__getitem__, index, label=str(source))
    return t.read(base.__getitem__(sequence.real, index), source)


def scalar_of(t: Tracer, value: Variable) -> Variable:
    """The plain int, float or str inside an instance of a subclass; else the value itself."""
    value = t.look(value)
    if type(value) is not Object or (base := base_of(value.cls)) not in (int, float, str):
        return value
    if value.contents is None:
        assert value.source
        strip = vars(base)[f"__{base.__name__}__"]
        value.contents = t.read(strip(value.real), value.source.apply(strip))
    return t.look(value.contents)


class _Compared:
    """A key that is an object, but equal to others by its contents.

    With a ``kind``, it equals only keys of that kind.
    """

    def __init__(self, value: Variable, contents: Hashable, kind: type | None = None) -> None:
        self.value, self.contents, self.kind = value, contents, kind

    def __hash__(self) -> int:
        return hash(self.contents)

    def __eq__(self, other: object) -> bool:
        if type(other) is _Compared:
            return self.kind is other.kind and self.contents == other.contents
        return self.kind is None and self.contents == other


def key_of(t: Tracer, value: Variable) -> Hashable:
    """What stands for a value in a table: constants themselves, and most objects by identity."""
    key = _key(t, value)
    _keep_addresses_apart(t, key)
    return key


def _key(t: Tracer, value: Variable) -> Hashable:
    value = t.concrete(value)
    if isinstance(value, Constant) and type(value.value) is types.FunctionType:
        # Only a polyfill sees a function as a constant. Among keys it is an object.
        value = t.pin(value.value)
    if isinstance(value, Constant):
        if type(value.value) is slice or value.value != value.value:
            raise unsupported("a slice or NaN as a key")
        return value.value
    assert isinstance(value, Object)
    if isinstance(value, Address):
        return value
    if value.cls is tuple:
        return tuple(_key(t, item) for item in items_of(t, value))
    t.lookup(value.cls, "__eq__"), t.lookup(value.cls, "__hash__")
    methods = [type_lookup(value.cls, name, None) for name in ("__eq__", "__hash__")]
    owners = {getattr(each, "__objclass__", None) for each in methods if type(each) in DESCRIPTORS}
    base = owners.pop() if len(owners) == 1 and type(methods[0]) is type(methods[1]) else None
    if base is object or isinstance(value, Tensor):
        t.identify(value)
        return value
    if base is tuple:
        return _Compared(value, key_of(t, new_tuple(*items_of(t, value))))
    if base is frozenset:
        return _Compared(value, frozenset(members_of(t, value)))
    if base in (int, float, str):
        return _Compared(value, key_of(t, scalar_of(t, value)))
    if (fields := _compared_fields(t, value, methods)) is not None:
        return _Compared(value, key_of(t, new_tuple(*fields)), value.cls)
    raise unsupported(f"a {value.cls.__name__} as a key")


def _compared_fields(t: Tracer, value: Object, methods: list[Any]) -> list[Any] | None:
    """What a dataclass compares, if ``dataclasses`` wrote both its equality and its hash."""
    own = vars(value.cls)
    is_generated = all(
        type(each) is types.FunctionType
        and each.__code__.co_filename == "<string>"
        and own.get(each.__name__) is each
        for each in methods
    )
    if not is_generated or "__dataclass_fields__" not in own:
        return None
    t.is_portable = False
    names = [field.name for field in dataclasses.fields(value.cls) if field.compare]
    fields = [t.call(Constant(getattr), value, Constant(name)) for name in names]
    return fields if all(isinstance(field, Variable) for field in fields) else None


def _keep_addresses_apart(t: Tracer, key: Any, path: tuple[int, ...] = ()) -> None:
    """Nobody can tell yet whether an address equals a number that is already a key."""
    if type(key) is tuple:
        for index, part in enumerate(key):
            _keep_addresses_apart(t, part, (*path, index))
    may_be_address = type(key) is Address or (type(key) is int and key >= _LOWEST_ADDRESS)
    if may_be_address and t.numeric_keys.setdefault(path, type(key)) is not type(key):
        raise unsupported("an id among keys that are numbers")


def value_of_key(key: Hashable) -> Variable:
    if type(key) is tuple:
        return new_tuple(*map(value_of_key, key))
    if type(key) is _Compared:
        return key.value
    return key if isinstance(key, Variable) else Constant(key)


def is_hashed_by_address(key: Hashable) -> bool:
    """Then its hash in a table of ours is not the real object's."""
    if type(key) is _Compared:
        return is_hashed_by_address(key.contents)
    if type(key) in (tuple, frozenset):
        return any(map(is_hashed_by_address, key))  # type: ignore[call-overload]
    return isinstance(key, Variable)


def _plain_key(key: Hashable) -> Hashable:
    if type(key) is _Compared:
        return _plain_key(key.contents)
    return tuple(map(_plain_key, key)) if type(key) is tuple else key


def _listing(collection: Any, base: Any) -> tuple[Any, ...]:
    return tuple(base.__iter__(collection))


def _load_keys(t: Tracer, keys: tuple[Any, ...], source: Source, listing: Source) -> list[Hashable]:
    if len(keys) > budgets.ITEMS:
        raise unsupported(f"a collection of {len(keys)} keys")
    if is_comparable(keys):
        for key in keys:
            _keep_addresses_apart(t, key)
        t.guards.append(equals(listing, keys))
        return list(keys)
    t.guards.append(equals(listing.length(label=f"len({source})"), len(keys)))
    return [key_of(t, t.read(key, listing.item(index))) for index, key in enumerate(keys)]


def members_of(t: Tracer, collection: Variable) -> Any:
    """The keys inside a set or frozenset."""
    collection = t.look(collection)
    if isinstance(collection, Constant):
        return collection.value
    assert isinstance(collection, Object)
    if collection.contents is None:
        assert collection.source
        base = base_of(collection.cls)
        listing = collection.source.apply(_listing, base, label=f"tuple({collection.source})")
        keys = tuple(base.__iter__(collection.real))
        collection.order = _load_keys(t, keys, collection.source, listing)
        collection.contents = base(collection.order)
    return collection.contents


class Table:
    """A dict's entries. Guards speak of the dict as it was; ``entries`` is as it is now."""

    def __init__(self, t: Tracer, owner: Object, prefix: str | None = None) -> None:
        self._t, self._owner, self._prefix = t, owner, prefix
        t.tables.append(self)
        self._entries: dict[Hashable, Variable | None] = {}
        """``None`` for a value that has not been loaded."""
        self._known: set[Hashable] | None = None
        """The keys whose presence is settled, unless that is all of them."""
        self._real_keys: dict[Hashable, Any] = {}
        self.version = 0
        """Changes whenever the keys do."""
        if owner.source:
            self._base, name = base_of(owner.cls), str(owner.source)
            self._holds_buffers = name.endswith("._buffers")
            keys = tuple(self._base.__iter__(owner.real))
            self._known = set()
            if not keys or SCALARS.issuperset(map(type, keys)):
                self._entries = dict.fromkeys(keys)
            else:
                self._settle_keys()
            if prefix is None and name.endswith(_LAYER_TABLES):
                self._prefix = f"{name.rpartition('.')[0]}."

    def get(self, key: Hashable) -> Variable | None:
        if (value := self._entries.get(key)) is not None:
            return value
        if key in self._entries:
            self._entries[key] = self._load(key)
        elif self._known is not None and key not in self._known:
            self._guard_presence(key, False)
        return self._entries.get(key)

    def set(self, key: Hashable, value: Variable) -> None:
        self.version += key not in self._entries
        self._entries[key] = value
        self._log("__setitem__", key, value)

    def delete(self, key: Hashable) -> None:
        del self._entries[key]
        self.version += 1
        self._log("__delitem__", key)

    def move(self, key: Hashable, *, to_end: bool) -> None:
        """Only for a key that is there, in an ``OrderedDict``."""
        others = [each for each in self.keys() if each != key]
        kept = next(each for each in self._entries if each == key)
        order = [*others, kept] if to_end else [kept, *others]
        self.version += order != self.keys()
        self._entries = {each: self._entries[each] for each in order}
        self._log("move_to_end", key, Constant(to_end))

    def keys(self) -> list[Hashable]:
        if self._known is not None:
            self._settle_keys()
        return list(self._entries)

    def length(self) -> Variable:
        if self._known is None or self._owner in self._t.written:
            return Constant(len(self.keys()))
        return self._t.read(len(self._entries), length_source(self._owner))

    def is_empty(self) -> bool:
        if self._known is None or self._owner in self._t.written or self._entries:
            return not self.keys()
        self._t.guards.append(equals(length_source(self._owner), 0))
        self._known = None
        return True

    def items(self) -> list[tuple[Variable, Variable]]:
        return [(value_of_key(key), self.get(key)) for key in self.keys()]  # type: ignore[misc]

    def _log(self, method: str, key: Hashable, *values: Variable) -> None:
        if self._known is not None:
            self._known.add(key)
        if self._owner.source:
            replaced = dict.get(self._owner.real, key) if type(key) in SCALARS else None
            self._t.must_end |= lifetimes.has_visible_end(replaced) and method != "move_to_end"
            self._t.write(self._owner, getattr(self._base, method), value_of_key(key), *values)

    def _settle_keys(self) -> None:
        source, real = self._owner.source, self._owner.real
        assert source
        listing = source.apply(_listing, self._base, label=f"tuple({source})")
        if self._owner.cls is self._base:
            listing = source.apply(tuple)
        real_keys = tuple(self._base.__iter__(real))
        keys = _load_keys(self._t, real_keys, source, listing)
        if not is_comparable(real_keys):
            self._real_keys = {key: (real_keys[i], listing.item(i)) for i, key in enumerate(keys)}
        if self._owner not in self._t.written:
            self._entries = {key: self._entries.get(key) for key in keys}
        self._known = None

    def _load(self, key: Hashable) -> Variable:
        owner = self._owner
        assert owner.source
        real_key, operand = self._real_keys.get(key) or (_plain_key(key),) * 2
        label = f"{self._prefix}{key}" if self._prefix is not None and type(key) is str else ""
        source = owner.source.item(operand, label)
        if owner.cls not in (dict, collections.OrderedDict):
            # A subclass could answer with __getitem__ or __missing__ of its own.
            source = owner.source.apply(dict.get, operand, label=str(source))
            if self._known is not None:
                self._guard_presence(key, True)
        elif self._known is not None:
            self._t.guards.append(exists(source))
        value = self._t.read(dict.__getitem__(owner.real, real_key), source)
        if self._holds_buffers:
            self._t.recorder.buffers.add(source)
        return value

    def _guard_presence(self, key: Any, present: bool) -> None:
        source = self._owner.source
        assert source and self._known is not None
        if type(key) not in SCALARS:
            self._settle_keys()
            return
        self._known.add(key)
        if self._owner.cls is self._base and not present:
            self._t.guards.append(lacks(source, key))
        else:
            shown = "{2} in {1}" if present else "{2} not in {1}"
            answer = result_of(dict.__contains__, source, key, shown=shown)
            self._t.guards.append(is_same(answer, present, shown="{0}"))


def table_of(t: Tracer, mapping: Variable, prefix: str | None = None) -> Table:
    """``prefix`` makes entries read as names in messages: ``self.x`` for ``self.__dict__['x']``."""
    mapping = t.look(mapping)
    if type(mapping) is Object and mapping.contents is not None:
        return mapping.contents
    if isinstance(mapping, Constant):
        return table_of(t, new_dict(t, ((k, Constant(v)) for k, v in mapping.value.items())))
    assert isinstance(mapping, Object)
    if mapping.contents is None:
        mapping.contents = Table(t, mapping, prefix)
    table: Table = mapping.contents
    return table


def new_dict(
    t: Tracer, entries: Iterable[tuple[Hashable, Variable]] = (), cls: type = dict
) -> Object:
    mapping = Object(cls)
    table = table_of(t, mapping)
    for key, value in entries:
        table.set(key, value)
    return mapping


def index_of(t: Tracer, value: Variable) -> Any:
    """A subscript of a sequence, as a real int or slice."""
    value = t.concrete(scalar_of(t, value))
    if isinstance(value, Constant) and (
        type(value.value) is slice or hasattr(value.value, "__index__")
    ):
        return value.value
    if isinstance(value, Object) and value.cls is slice:
        parts = slice_parts(t, value)
        return slice(*(None if t.is_singleton(part, None) else index_of(t, part) for part in parts))
    if isinstance(value, Tensor):
        contents = t.recorder.contents(value, "using a tensor as an index")
        if contents.size == 1 and converts_to_number(value.node):
            return int(contents)
    raise unsupported(f"a {t.type_of(value).__name__} as an index")


def slice_parts(t: Tracer, value: Object) -> list[Variable]:
    if value.source:
        names = ("start", "stop", "step")
        return [t.read(getattr(value.real, name), value.source.attribute(name)) for name in names]
    return list(value.fields.values())


def number_of(value: Variable) -> Any:
    """The int, float, bool or expression in a value that was looked at; else ``None``."""
    if type(value) is Symbolic:
        return value.expr
    return (
        value.value if type(value) is Constant and type(value.value) in (int, float, bool) else None
    )
