import dataclasses

import paddle
import pytest

import sot_psdb as psdb
from sot_core import events, get_backend


def function(x):
    y = paddle.sin(x) * 2
    y = paddle.tanh(y)
    return paddle.exp(y) - 1


def replacing(name, substitute):
    """A backend that computes one operator in another way."""

    def backend(graph, example_inputs):
        statements = [
            dataclasses.replace(each, function=substitute) if each.name == name else each
            for each in graph.statements
        ]
        return dataclasses.replace(graph, statements=tuple(statements)).replay

    return backend


def spoils_every_output(graph, example_inputs):
    wrong = any(statement.name == "paddle.tanh" for statement in graph.statements)
    return lambda *inputs: [out + int(wrong) for out in graph.replay(*inputs)]


@pytest.mark.parametrize(
    "backend",
    [
        spoils_every_output,
        replacing("paddle.tanh", lambda x: paddle.tanh(x) * 1.001),
        replacing("paddle.tanh", lambda x: x * float("nan")),
        replacing("paddle.tanh", lambda x: paddle.tanh(x).astype("float64")),
        replacing("paddle.tanh", lambda x: paddle.tanh(x)[None]),
        replacing("paddle.tanh", lambda x: 1 / 0),
        replacing("paddle.tanh", lambda x: paddle.tanh(x).detach() + (x - x.detach())),
    ],
    ids=["all outputs", "slightly", "nan", "dtype", "shape", "raises", "gradient"],
)
def test_the_statement_that_is_wrong_is_found(backend):
    x = paddle.to_tensor([0.5, 1.0, -2.0], stop_gradient=False)
    culprit = psdb.bisect(function, (x,), backend=backend)
    assert (culprit.name, culprit.filename) == ("paddle.tanh", __file__)
    assert culprit.lineno == function.__code__.co_firstlineno + 2
    assert x.grad is None


def test_a_fault_is_found_although_it_is_masked_later():
    backend = replacing("paddle.sin", paddle.cos)
    assert psdb.bisect(lambda x: paddle.sin(x) * 0 + 1, (paddle.ones([2]),), backend=backend)


def test_a_fault_of_fusion_is_found_although_returning_the_value_would_hide_it():
    def backend(graph, example_inputs):
        fused = [
            s for s in graph.statements if s.name == "paddle.sin" and s.result not in graph.outputs
        ]
        return replacing("paddle.sin" if fused else "", paddle.cos)(graph, example_inputs)

    culprit = psdb.bisect(function, (paddle.ones([2]),), backend=backend)
    assert culprit.name == "paddle.Tensor.__mul__"


def test_every_round_of_a_broken_loop_is_examined():
    def loop(x, *, rounds):
        for _ in range(rounds):
            psdb.breakgraph()
            x = paddle.abs(x) + 1
        return x

    backend = replacing("paddle.abs", lambda x: x.abs().clip(max=4))
    assert psdb.bisect(loop, (paddle.zeros([1]),), {"rounds": 4}, backend=backend) is None
    assert psdb.bisect(loop, (paddle.zeros([1]),), {"rounds": 7}, backend=backend)


def test_writes_draws_and_prints_happen_once_and_are_no_fault(capsys):
    def step(total):
        total.add_(paddle.rand([2]))
        psdb.print("once")
        return paddle.log(-total)

    paddle.seed(3)
    step(wanted := paddle.zeros([2]))
    paddle.seed(3)
    total = paddle.zeros([2])
    assert psdb.bisect(step, (total,), backend="replay") is None
    assert (total.tolist(), capsys.readouterr().out) == (wanted.tolist(), "once\n" * 2)
    culprit = psdb.bisect(step, (total,), backend=replacing("paddle.Tensor.add_", paddle.add))
    assert culprit.name == "paddle.Tensor.add_"


def test_a_backend_that_demotes_itself_has_departed():
    def backend(graph, example_inputs):
        if any(each.name == "paddle.exp" for each in graph.statements):
            events.emit(events.Demoted(graph, "careful", "it noticed"))
        return get_backend("replay")(graph, example_inputs)

    assert psdb.bisect(function, (paddle.ones([2]),), backend=backend).name == "paddle.exp"


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match=r"native.*'nativ'"):
        psdb.bisect(function, (paddle.ones([1]),), backend="nativ")
    with pytest.raises(TypeError, match="args must be a tuple"):
        psdb.bisect(function, paddle.ones([1]), backend="replay")


@pytest.mark.once
@pytest.mark.parametrize("backend", ["native", "paddle"])
def test_the_built_in_backends_are_found_right(backend):
    model = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.GELU(), paddle.nn.LayerNorm(8))
    heard = []
    with events.listen(heard.append):
        assert psdb.bisect(model, (paddle.randn([4, 8]),), backend=backend) is None
    assert backend in {each.backend for each in heard if isinstance(each, events.Compiled)}
