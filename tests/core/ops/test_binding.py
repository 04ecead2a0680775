"""The table of facts, and how a call finds its rule."""

import paddle
import pytest

import sot_core
from sot_compiler import ir
from sot_core.ops import operators
from sot_core.ops.rules import table
from sot_core.sir import facts


def test_a_fact_belongs_to_a_whole_name():
    assert facts.facts_of("paddle.empty_like").is_uninitialised
    assert not facts.facts_of("paddle.is_empty").is_uninitialised
    assert facts.facts_of("paddle.linalg.eig").rejects_floats
    assert not facts.facts_of("paddle._C_ops.weight_quantize").rejects_floats
    assert facts.facts_of("mine.empty") == facts.Facts()


def test_an_in_place_twin_shares_the_facts():
    plain, twin = facts.facts_of("paddle.remainder"), facts.facts_of("paddle.remainder_")
    assert plain.divides and twin == plain._replace(writes_first=True)
    assert not facts.facts_of("paddle.Tensor.__mod__").writes_first


@pytest.mark.once
@pytest.mark.skipif(paddle.__version__ < "3.3", reason="the table also has newer operators")
def test_every_listed_name_is_one_of_paddles():
    known = {key for _, members in operators._namespaces() for key in members} | {"__setattr__"}
    listed = {name for names in facts.TABLE.values() for name in names.split()}
    assert not listed - known


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(table, "_RULES", dict(table._RULES))
    sot_core.reset()
    with sot_core.min_graph_size_guard(0):
        yield table.lowers
    table._by_public_name.cache_clear()


def translated(function):
    x = paddle.to_tensor([1.0, 2.0])
    compiled = sot_core.symbolic_translate(function, backend="native", wait=True)
    assert compiled(x).tolist() == compiled(x).tolist() == function(x).tolist()
    return sot_core.stats()


def test_a_rule_that_is_registered_late_counts(register):
    assert table.rule_for("paddle.atleast_2d") is None
    register("atleast_2d")(lambda x: ir.reshape(x, (1, *x.shape)))
    stats = translated(lambda x: paddle.atleast_2d(x + 1) * 2)
    assert stats.native_ops == stats.ops == 3


def test_a_rules_own_error_is_counted_as_a_fault(register):
    register("atleast_3d")(lambda x: x.no_such_attribute)
    with sot_core.strict_mode_guard(False), pytest.warns(UserWarning, match="no_such_attribute"):
        assert translated(lambda x: paddle.atleast_3d(x + 1) * 2).demotions == 1


def test_a_call_that_does_not_fit_the_rule_is_only_replayed(register):
    register("rot90")(lambda x: x)
    stats = translated(lambda x: paddle.rot90(x[None] + 1, 2) * 2)
    assert (stats.demotions, stats.ops - stats.native_ops) == (0, 1)
