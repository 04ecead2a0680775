"""Training loops of many shapes. Each prints what it did, and whether its step was one graph."""

import contextlib
import sys
import traceback

import paddle
from paddle import nn

import sot_core

graphs = []
if "--all" in sys.argv:
    sot_core.install(everything=True, backend="replay", wait=True)
    sot_core.listen(lambda event: graphs.append(getattr(event, "graph", None)))


def fresh():
    paddle.seed(0)
    graphs.clear()
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    return net, paddle.optimizer.SGD(0.1, parameters=net.parameters())


def report(name, *results):
    names = [[each.name.split(".")[-1] for each in g.statements] for g in graphs if g]
    is_whole = any({"tanh", "backward"} <= set(each) for each in names)
    print(name, results, "|", is_whole)


def rounded(tensor):
    return round(float(tensor), 4)


@contextlib.contextmanager
def noting(log):
    log.append("in")
    try:
        yield
    finally:
        log.append("out")


def batches(log, count):
    for number in range(count):
        log.append(number)
        yield paddle.full([2, 3], number / 7)


def epochs_inside_a_with_block(log):
    net, optimizer = fresh()
    seen = 0

    def count():
        nonlocal seen
        seen += 1

    with noting(log):
        for epoch in range(3):
            for x in batches(log, 2):
                count()
                hidden = net[0](x)
                loss = net[2](net[1](hidden)).square().mean()
                log.append(round(loss.item(), 4)) if epoch == 2 else None
                loss.backward()
                optimizer.step()
                optimizer.clear_grad()
            else:
                log.append([rounded(loss) for _ in range(2)])
    return seen, log


def early_exits(last):
    net, optimizer = fresh()
    number = 0
    while True:
        number += 1
        loss = net(paddle.ones([2, 3])).square().mean()
        if number == 4:
            continue
        loss.backward()
        if number == 7 and last == "break":
            break
        if number == 7:
            return number, rounded(loss)
        optimizer.step()
    return "broke", rounded(loss)


def failing(log, is_guarded):
    net, optimizer = fresh()
    with noting(log) if is_guarded else contextlib.nullcontext():
        for number in range(9):
            loss = net(paddle.ones([2, 3])).mean() * (1 / (5 - number))
            loss.backward()
            optimizer.step()


def failing_around_the_step():
    net, optimizer = fresh()
    for number in range(9):
        net(paddle.ones([2, 3])).mean().backward()
        optimizer.step()
        if number == 5:
            sys.exit(3)


def counting():
    net, optimizer = fresh()
    seen, translations = 0, 0
    for number in range(9):
        loss = net(paddle.ones([2, 3])).mean() * (number + seen)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        seen += 2
        if number == 2:
            translations = sot_core.stats().translations
    return rounded(loss), sot_core.stats().translations - translations


def failure(function, *args):
    try:
        function(*args)
    except BaseException as error:
        entries = traceback.extract_tb(error.__traceback__)
        return repr(error), [(each.filename, each.name, each.lineno) for each in entries]


class Trainer:
    def __init__(self):
        self.net, self.optimizer = fresh()

    def loss_of(self, x):
        return self.net.forward(x).square().mean()

    def update(self, loss):
        loss.backward()
        self.optimizer.step()

    def step(self, x, *, scale=1.0):
        loss = self.loss_of(x) * scale
        self.update(loss)
        return rounded(loss)

    def epoch(self, *data):
        for x in data:
            self.optimizer.clear_grad()
            loss = self.loss_of(x)
            self.update(loss)
        return rounded(loss)


def with_a_closure():
    net, _ = fresh()
    optimizer = paddle.optimizer.LBFGS(max_iter=3, parameters=net.parameters())

    def closure():
        optimizer.clear_grad()
        loss = (net(paddle.eye(3)) - 1).square().mean()
        loss.backward()
        return loss

    return [round(float(optimizer.step(closure)), 2) for _ in range(2)]


report("epochs", epochs_inside_a_with_block([]))
report("break", early_exits("break"))
report("return", early_exits("return"))
events = []
report("error", failure(failing, events, True), events)
report("exit", failure(failing_around_the_step))
report("counters", counting())
trainer = Trainer()
report("method", [trainer.step(paddle.ones([2, 3]), scale=0.5) for _ in range(4)])
trainer = Trainer()
report("short epochs", [trainer.epoch(paddle.ones([2, 3])) for _ in range(5)])
report("closure", with_a_closure())

model, sgd = fresh()
for step in range(5):  # noqa: B007
    out = model(paddle.rand([2, 3]))
    out.square().mean().backward()
    sgd.step()
report("module", step, rounded(out.sum()), out.stop_gradient)

model, sgd = fresh()
weight = paddle.create_parameter([3], "float32")
total: float = 0.0
with noting(events):
    while total < 6:
        squashed = paddle.tanh(weight)
        cost = squashed.square().sum()
        total += 1 + 0 * cost.item()
        cost.backward()
report("bare parameters", total, rounded(weight.grad.sum()), sorted(globals())[:3], events)
