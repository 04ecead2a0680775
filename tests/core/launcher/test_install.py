"""``install()`` and ``python -m sot_core``: unchanged ``to_static`` programs run on SOT."""

import copy
import gc
import subprocess
import sys
import weakref

import paddle
import pytest
from interop_harness import Net, assert_captured, assert_close, batch, calls, new_net
from paddle.jit import to_static
from paddle.jit.dy2static.program_translator import SymbolicStaticFunction
from paddle.static import InputSpec

import sot_core

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def installed():
    before = dict(vars(SymbolicStaticFunction))
    sot_core.reset()
    sot_core.install(backend="replay")
    yield
    for name in vars(SymbolicStaticFunction).keys() - before.keys():
        delattr(SymbolicStaticFunction, name)


def scale(x, by=2):
    return x * by + 1


class DecoratedNet(Net):
    @to_static(full_graph=False)
    def forward(self, x):
        return self.last(self.block(paddle.nn.functional.relu(self.first(x))))


@pytest.mark.parametrize(
    "convert",
    [
        to_static,
        to_static(),
        to_static(full_graph=False),
        lambda f: paddle.jit.to_static(f, [InputSpec([None, 4])], None, None, full_graph=False),
        lambda f: to_static(function=f, build_strategy=paddle.static.BuildStrategy()),
    ],
)
def test_to_static_comes_to_us_as_a_call_or_a_decorator(convert):
    function = convert(scale)
    for _ in range(2):
        assert_close(function(batch(), by=3), scale(batch(), 3))
    assert (sot_core.stats().translations, sot_core.stats().cache_hits) == (1, 1)
    assert function.__name__ == "scale"
    assert_captured()


def test_a_layer_is_changed_in_place_and_can_be_rolled_back():
    net = new_net()
    assert to_static(net) is net
    assert_close(net(batch()), new_net()(batch()))
    assert_captured()
    net.forward.rollback()
    net(batch())
    assert calls() == 1


def test_full_graph_stays_paddles():
    function = to_static(scale, full_graph=True)
    assert_close(function(batch()), scale(batch()))
    assert function.concrete_program
    assert calls() == 0


def test_paddles_switch_turns_us_off():
    paddle.jit.enable_to_static(False)
    try:
        assert_close(to_static(scale)(batch()), scale(batch()))
    finally:
        paddle.jit.enable_to_static(True)
    assert calls() == 0


def test_nested_static_functions_make_one_graph():
    nets = [new_net(DecoratedNet), to_static(new_net())]
    inner = to_static(scale)
    outer = to_static(lambda x: inner(nets[0](x) + nets[1](x)))
    for _ in range(2):
        assert_close(outer(batch()), scale(new_net()(batch()) * 2))
    assert (sot_core.stats().translations, sot_core.stats().graphs) == (1, 1)
    assert_captured()


@pytest.mark.parametrize("make", [lambda: to_static(new_net()), lambda: new_net(DecoratedNet)])
def test_jit_save_takes_its_input_spec_from_the_last_call(make, tmp_path):
    net = make()
    want = net(batch())
    assert_captured()
    paddle.jit.save(net, str(tmp_path / "net"))
    assert_close(paddle.jit.load(str(tmp_path / "net"))(batch()), want)


def test_a_copy_runs_with_its_own_weights():
    net, other = new_net(DecoratedNet), Net()
    net(batch())
    twin = copy.deepcopy(net)
    twin.set_state_dict(other.state_dict())
    assert_close(twin(batch()), other(batch()))
    assert calls() == 2


def test_neither_the_layer_nor_its_input_is_kept_alive():
    net, x = to_static(new_net()), batch()
    net(x)
    references = weakref.ref(x), weakref.ref(net)
    del x
    gc.collect()
    assert references[0]() is None
    del net
    gc.collect()
    assert references[1]() is None


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(ValueError, match="native"):
        sot_core.install(backend="natve")


def python(*arguments, cwd):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout, done.stderr


LOOKS_AROUND = """
import atexit, pickle, sys
class Local: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Local()))) is Local))
print(__name__, __file__, __package__, sys.argv, sys.path[0], "paddle" in sys.modules)
print(vars(sys.modules["__main__"]) is globals())
"""


@pytest.mark.parametrize(
    ("target", "ending", "status"),
    [
        (["app/train.py"], "sys.exit(3)", 3),
        (["app/train.py"], "def fail(): raise KeyError('lost')\nfail()", 1),
        (["-m", "app.train"], "sys.exit('bad input')", 1),
        (["app"], "", 0),
    ],
)
def test_a_program_cannot_tell_the_launcher_from_python(target, ending, status, tmp_path):
    (tmp_path / "app").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(LOOKS_AROUND + ending)
    arguments = [*target, "--help", "two words", "-m"]
    want = python(*arguments, cwd=tmp_path)
    got = python("-m", "sot_core", *arguments, cwd=tmp_path)
    assert got[0] == want[0] == status
    # Before 3.11, Python leaves a folder's path as it was typed.
    assert [each.replace(f"{tmp_path}/", "") for each in got[1:]] == [
        each.replace(f"{tmp_path}/", "") for each in want[1:]
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "a script or module is needed"),
        (["no.py"], "cannot open 'no.py'"),
        (["-x"], "-x"),
        (["--all", "--precision=int4", "no.py"], "bfloat16, int8, not 'int4'"),
        (["--weights", "int8", "no.py"], "need --freeze"),
    ],
)
def test_the_launcher_names_what_is_wrong(arguments, cause, tmp_path):
    status, _, message = python("-m", "sot_core", *arguments, cwd=tmp_path)
    assert status == 2
    assert cause in message


def test_a_wrong_input_spec_raises_as_in_paddle():
    function = to_static(scale, input_spec=[[InputSpec([None, 4])]])
    with pytest.raises(TypeError, match="should be"):
        function(batch())
    with pytest.raises(ValueError, match="len"):
        to_static(lambda x: x, input_spec=[InputSpec([4]), InputSpec([4])])(batch())


@pytest.mark.skipif(not hasattr(paddle.jit, "marker"), reason="this Paddle has no markers")
def test_a_size_that_is_marked_as_dynamic_is_a_symbol_from_the_start():
    function, first = to_static(scale), paddle.ones([2, 3])
    paddle.jit.marker.dynamic_dims(first, -2)
    for x in (first, paddle.ones([5, 3])):
        assert_close(function(x), scale(x))
    assert sot_core.stats().translations == 1


@pytest.mark.once
def test_a_graph_shows_in_paddles_profiler_without_a_new_translation(tmp_path):
    net = sot_core.symbolic_translate(new_net(), backend="replay")
    net(batch())
    targets = [paddle.profiler.ProfilerTarget.CPU]
    with paddle.profiler.Profiler(targets=targets, on_trace_ready=lambda _: None) as profiler:
        net(batch())
    profiler.export(str(tmp_path / "trace.json"))
    assert '"name": "forward' in (tmp_path / "trace.json").read_text()
    assert sot_core.stats().translations == 1


UNCHANGED = """
    import sys, paddle
    from paddle import nn

    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
            self.head = nn.Linear(self.trunk(paddle.ones([1, 4])).shape[1], 1)

        def forward(self, x):
            return self.head(self.trunk(x))

    class Data(paddle.io.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            return nn.Sigmoid()(paddle.full([4], index / 9)), paddle.ones([1])

    class Own(paddle.optimizer.SGD):
        def step(self):
            super().step()

    paddle.seed(0)
    seen = set()

    def hear(event):
        if graph := getattr(event, "graph", None):
            seen.update(each.name.split(".")[-1] for each in graph.statements)

    sys.modules["sot_core"].listen(hear)
    net = Net()
    print(len(seen))
    model = paddle.Model(net)
    model.prepare(paddle.optimizer.Adam(0.01, parameters=net.parameters()), nn.MSELoss())
    model.fit(Data(), batch_size=4, shuffle=False, verbose=0)
    net(paddle.ones([4, 4])).sum().backward()
    Own(0.1, parameters=net.parameters()).step()
    print(round(net.head.weight.sum().item(), 3))
    print(*seen)
"""


@pytest.mark.once
@pytest.mark.slow
def test_a_program_that_never_asks_is_translated_with_all_and_told_without(run_script):
    plain, done = (run_script(UNCHANGED, "-m", "sot_core", *flags) for flags in ([], ["--all"]))
    assert "nothing was translated" in plain.stderr.splitlines()[-1]
    assert "--all" in plain.stderr.splitlines()[-1]
    assert "nothing was translated" not in done.stderr
    *results, seen = done.stdout.splitlines()
    assert results == plain.stdout.splitlines()[:2], done.stderr
    assert {"linear", "tanh", "subtract"} <= set(seen.split())
    assert "sigmoid" not in seen


@pytest.mark.parametrize("is_imported_first", [True, pytest.param(False, marks=pytest.mark.once)])
def test_the_names_of_paddles_translator_lead_to_ours(is_imported_first, run_script):
    lines = ["from paddle.jit.sot.psdb import breakgraph, check_no_breakgraph"]
    lines += ["from paddle.jit.sot import psdb, symbolic_translate"]
    lines.insert(2 * is_imported_first, "sot_core.install(backend='replay')")
    source = f"""
        import paddle, sot_core
        {"; ".join(lines)}
        mark = paddle.jit.marker.force_dynamic if hasattr(paddle.jit, "marker") else None

        class Eager(paddle.nn.Tanh):
            pass

        def helper(x):
            return x + 10 * psdb.in_sot()

        if mark:
            mark(helper), mark(Eager)
        else:
            sot_core.disable(helper), sot_core.disable(Eager.forward)
        layer = Eager()

        def function(x):
            x = layer(helper(x)) + psdb.in_sot()
            breakgraph()
            return x * 2

        x = paddle.zeros([1])
        print(symbolic_translate(function, training=False)(x).item(), sot_core.stats().breaks)
        try:
            symbolic_translate(check_no_breakgraph(function))(x)
        except sot_core.InnerError:
            print("refused")
    """
    done = run_script(source)
    assert done.stdout.split() == ["2.0", "3", "refused"], done.stderr


@pytest.mark.once
def test_the_launcher_reaches_the_script_and_the_processes_that_it_spawns(run_script):
    source = """
        import multiprocessing, os, sys
        os.environ["FLAGS_check_nan_inf_level"] = "2"
        import paddle

        @paddle.jit.to_static
        def triple(x):
            return x * 3

        def work():
            result = triple(paddle.ones([1])).item()
            import sot_core
            print(result, sot_core.stats().graphs, "paddle.jit.sot" in sys.modules, flush=True)

        if __name__ == "__main__":
            print(*paddle.get_flags("FLAGS_check_nan_inf_level").values())
            work()
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start()
            child.join()
    """
    done = run_script(source, "-m", "sot_core")
    assert done.stdout.splitlines() == ["2", "3.0 1 False", "3.0 1 False"], done.stderr


def test_a_spawned_process_starts_without_paddle_and_returns_the_scripts_own_objects(run_script):
    source = """
        import multiprocessing, sys

        class Answer:
            has_paddle = None

        def work(queue):
            answer = Answer()
            answer.has_paddle = "paddle" in sys.modules
            queue.put(answer)

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            queue = context.Queue()
            context.Process(target=work, args=(queue,)).start()
            print(queue.get(timeout=60).has_paddle)
    """
    done = run_script(source, "-m", "sot_core", "--all")
    assert done.stdout == "False\n", done.stderr


def test_a_program_that_waits_for_any_child_gets_only_its_own(run_script):
    source = """
        import os, subprocess, threading
        from sot_compiler.toolchain import processes

        build = ["sh", "-c", "sleep 0.1; touch out"], {}, "out", 60
        threading.Thread(target=processes.run, args=build).start()
        child = subprocess.Popen(["sh", "-c", "sleep 0.5; exit 3"])
        print(os.waitpid(-1, os.WNOHANG), os.wait() == (child.pid, 3 << 8))
    """
    done = run_script(source, "-m", "sot_core")
    assert done.stdout == "(0, 0) True\n", done.stderr
