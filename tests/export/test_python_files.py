import concurrent.futures
import enum
import errno
import os
import runpy
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from export_harness import assert_same, load, results_of, run_without_sot

import sot_core
from sot_core import Graph, Meta, Statement, Value, symbolic_translate
from sot_export import FORMAT_VERSION, ExportError, export, export_guard, write_graph
from sot_export.literals import dotted_name, literal

HERE = Path(__file__).parent
TEXT = '"""\')\nraise SystemExit(3) #\\ \r\0 $x {y} \u2028 \ud800 é'
CONSTANTS = [
    *(None, ..., True, -3, 2**70, 0.1, -0.0, 1e-320, float("nan"), float("inf"), -float("inf")),
    *(complex(float("nan"), -0.0), TEXT, b"\0'\xff", range(1, 9, 2), (), (1,), [[], (2, [3])]),
    *({"a'": (1,)}, frozenset({1, 2}), slice(None), (slice(1, None, -2), ..., None)),
    *(slice(slice(1, 2), None), np.float32(0.1), np.float16("nan"), np.float64("-inf")),
    *(np.int8(-3), np.uint64(2**63), np.bool_(True), np.complex64(1j), np.longdouble("0.1")),
    *(np.str_("a\n"), np.dtype("int16"), np.float32, np.bool_, float, np.add, F.relu),
    *(paddle.float32, paddle.bfloat16, paddle.bool, paddle.uint8, paddle.complex128),
    paddle.CPUPlace(),
]
EXPRESSIONS = {
    "x[..., 1:None:2][None, ::-1]": "x[..., 1::2]",
    "x[1,], x[[0, 2]], x[()]": "x[1,]",
    "x.astype(paddle.float64).sum(axis=(0, 1), keepdim=True)": "paddle.float64",
    "x.astype(x.dtype).astype('bfloat16')": "x.astype(paddle.float32)",
    "F.relu(x).clip(max=float('inf'))": "paddle.nn.functional.relu(x)",
    "paddle.where(x > 0, x, paddle.full_like(x, float('nan')))": 'float("nan")',
    "(-2) ** x.floor(), 1 - x, 2 / x, -x, x @ x.t(), x // 2, x % 3": "(-2) ** ",
    "F.layer_norm(x, 4)": "= paddle.nn.functional.layer_norm(x, 4)",
    "x * np.float32(0.1)": "np.float32(",
    "x + paddle.to_tensor(np.arange(4, dtype='float32'))": 'self.constants["constant.0"]',
    "paddle.split(x, [1, -1], axis=1), x.chunk(1), paddle.topk(x, 2)": "paddle.split(x, [1, -1]",
    "paddle._C_ops.sin(x), paddle.linalg.norm(x), paddle.fft.fft(x)": "paddle._C_ops.sin(x)",
    "x.sum(), (x > 0).any(), x[:0]": "paddle.sum(x)",
}


@sot_core.allow_in_graph
def private_operator(x):
    return x + 1


def function_of(expression):
    return eval(f"lambda x: ({expression})", {"paddle": paddle, "F": F, "np": np})


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*"))


@pytest.mark.parametrize("constant", CONSTANTS, ids=lambda each: type(each).__name__)
def test_a_constant_is_written_exactly(constant):
    found = eval(literal(constant, dotted_name), {"np": np, "paddle": paddle})
    assert (type(found), repr(found)) == (type(constant), repr(constant))


def test_a_dtype_of_either_mode_is_written_by_its_public_name():
    dtypes = [paddle.base.core.VarDesc.VarType.BF16, paddle.base.core.DataType.BFLOAT16]
    assert literal(dtypes, dotted_name) == "[paddle.bfloat16, paddle.bfloat16]"


@pytest.mark.parametrize(
    ("expression", "spelling"), EXPRESSIONS.items(), ids=range(len(EXPRESSIONS))
)
def test_a_file_reads_like_the_program_and_gives_its_results(expression, spelling, tmp_path):
    function, x = function_of(expression), paddle.randn([3, 4])
    [path] = export(function, (x,), directory=tmp_path)
    assert spelling in path.read_text("utf-8")
    assert_same(results_of(path), function(x))
    load(path)["check"]()


def test_weights_keep_their_names_and_need_no_pickle(tmp_path):
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.fc, self.norm = paddle.nn.Linear(4, 3), paddle.nn.BatchNorm1D(3)

        def forward(self, features, *, scale):
            return F.dropout(self.norm(self.fc(features))) * scale

    [path] = export(Net(), (paddle.randn([5, 4]),), {"scale": 2}, directory=tmp_path)
    module = load(path)
    module["check"]()
    model = module["Model"]()
    assert {"fc_weight", "fc_bias", "norm_mean"} <= set(model.state_dict())
    model(*module["example_inputs"]())[0].sum().backward()
    assert model.fc_weight.grad is not None
    with np.load(path.with_suffix(".npz"), allow_pickle=False) as data:
        assert dict(data)["format_version"] == module["FORMAT_VERSION"] == FORMAT_VERSION
        assert "changed.norm_mean" in data


def test_exporting_changes_no_more_than_one_call_does(tmp_path):
    def step(total):
        total.add_(paddle.rand([3]))

    totals = []
    for run in (step, lambda total: export(step, (total,), directory=tmp_path)):
        paddle.seed(7)
        run(total := paddle.zeros([3]))
        totals.append([total, paddle.rand([2])])
    assert_same(*totals)
    load(tmp_path / "step_0.py")["check"]()


def test_writes_and_gradient_modes_are_kept(tmp_path):
    def function(x, y):
        y[0, 1:] = 5.0
        with paddle.no_grad():
            frozen = x * 2
        marked = frozen + 1
        marked.stop_gradient = False
        return frozen, marked * x, y * 1

    x = paddle.to_tensor([1.0], stop_gradient=False)
    [path] = export(function, (x, (x * paddle.ones([2, 3]))), directory=tmp_path)
    assert [each.stop_gradient for each in results_of(path)] == [True, False, False]
    assert_same(results_of(path), function(x, x * paddle.ones([2, 3])))
    load(path)["check"]()


def test_the_default_dtype_goes_with_the_file(tmp_path):
    paddle.set_default_dtype("float64")
    try:
        [path] = export(lambda: paddle.ones([2]) / 3, (), directory=tmp_path)
    finally:
        paddle.set_default_dtype("float32")
    assert results_of(path)[0].dtype == paddle.float64
    assert paddle.get_default_dtype() == "float32"


@pytest.mark.parametrize("through_wrapper", [False, True])
def test_symbolic_sizes_stay_symbolic(through_wrapper, tmp_path):
    def function(x, step):
        rows, columns = x.shape
        return x.reshape([rows * columns]) / rows + step if rows < 9 else x

    arguments = paddle.randn([3, 4]), 0.5
    if through_wrapper:
        [path] = export(symbolic_translate(function, dynamic=True), arguments, directory=tmp_path)
    else:
        [path] = export(function, arguments, directory=tmp_path, dynamic=True)
    module, x = load(path), paddle.randn([5, 7])
    module["check"]()
    assert_same(module["Model"]()(x, 2.5), function(x, 2.5))
    with pytest.raises(AssertionError, match="captured under"):
        module["Model"]()(paddle.randn([10, 7]), 2.5)


def test_the_check_fails_if_the_code_or_the_data_is_wrong(tmp_path):
    [path] = export(lambda x: paddle.sin(x), (paddle.ones([2]),), directory=tmp_path)
    source = path.read_text()
    path.write_text(source.replace("= paddle.sin(", "= paddle.cos("))
    with pytest.raises(SystemExit, match=r"output\.0 differs in 2 of 2"):
        runpy.run_path(str(path), run_name="__main__")
    np.savez(path.with_suffix(".npz"), format_version=FORMAT_VERSION + 1)
    with pytest.raises(ValueError, match="version"):
        results_of(path)


def test_a_users_text_stays_text(tmp_path):
    text = TEXT[: TEXT.index("\0")]
    layers = paddle.nn.LayerDict({key: paddle.nn.Linear(2, 2) for key in ("a-b c'", "a b c", "层")})

    def function(paddle_, np, t0):
        for layer in layers.values():
            np = layer(np)
        return paddle.sin(np + paddle_ + t0, name=text)

    function.__code__ = function.__code__.replace(co_name=f"../{text}", co_filename=text)
    arguments = [paddle.randn([1, 2]) for _ in range(3)]
    [path] = export(function, arguments, directory=tmp_path)
    assert path.parent == tmp_path
    assert_same(results_of(path), function(*arguments))


def test_each_graph_gets_a_file_even_if_it_was_cached(tmp_path):
    function = symbolic_translate(lambda x: x + 1 if x.sum() > 0 else x, backend="replay")
    function(x := paddle.ones([2]))
    first, second = export(function, (x,), directory=tmp_path / "new" / "folder")
    assert_same([results_of(first), results_of(second)], [x.sum() > 0, x + 1])


def test_the_guard_exports_what_it_can_and_warns_of_the_rest(tmp_path):
    def function(x):
        return private_operator(x) if x.sum() > 0 else x

    with pytest.warns(UserWarning, match="private_operator"), export_guard(tmp_path) as paths:
        assert symbolic_translate(function, backend="replay")(paddle.ones([1])).item() == 2
    symbolic_translate(lambda x: x * 2, backend="replay")(paddle.ones([1]))
    assert paths == [tmp_path / "function_0.py"]
    assert files_in(tmp_path) == ["function_0.npz", "function_0.py"]


def test_the_environment_variable_exports_too(tmp_path, monkeypatch):
    monkeypatch.setenv("SOT_EXPORT", str(tmp_path))
    symbolic_translate(lambda x: x + 1, backend="replay")(paddle.ones([1]))
    assert results_of(tmp_path / "lambda_0.py")[0].item() == 2


def test_a_function_that_cannot_be_written_is_named_with_its_line(tmp_path):
    def function(x):
        if x.sum() > 0:
            return private_operator(x)

    line = function.__code__.co_firstlineno + 2
    with pytest.raises(
        ExportError, match=rf'test_python_files.py", line {line}: .*private_operator'
    ):
        export(function, (paddle.ones([1]),), directory=tmp_path)
    assert not files_in(tmp_path)


def test_a_value_that_cannot_be_written_is_named_with_its_line(tmp_path):
    x, y = Value(Meta((1,), "float32"), "x"), Value(Meta((1,), "float32"), "y")
    options = {"name": enum.Enum("Colour", "RED").RED}
    statement = Statement("paddle.sin", paddle.sin, (x,), options, y, filename="net.py", lineno=7)
    with pytest.warns(UserWarning, match=r'"net.py", line 7: <Colour.RED: 1>'):
        assert write_graph(Graph((x,), (statement,), (y,)), [paddle.ones([1])], tmp_path) is None
    assert not files_in(tmp_path)


def test_the_functions_own_error_comes_through(tmp_path):
    arguments = paddle.ones([2, 2]), paddle.to_tensor([5])
    with pytest.raises(ValueError, match=r"(?i)embedding"):
        export(lambda table, ids: F.embedding(ids, table), arguments, directory=tmp_path)
    assert not files_in(tmp_path)


def test_earlier_files_stay_even_when_exports_race(tmp_path):
    (tmp_path / "lambda_0.py").write_text("mine")
    (tmp_path / "lambda_1.npz").write_text("mine")

    def run(number):
        return export(lambda x: x + number, (paddle.zeros([1]),), directory=tmp_path)[0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(run, range(4)))
    assert [results_of(path)[0].item() for path in paths] == [0, 1, 2, 3]
    assert {(tmp_path / name).read_text() for name in ("lambda_0.py", "lambda_1.npz")} == {"mine"}
    assert len(files_in(tmp_path)) == 10


@pytest.mark.parametrize("number", [errno.EEXIST, errno.EPERM], ids=["given_up", "no_links"])
def test_weights_that_could_not_be_linked_move_on_to_the_next_name(number, tmp_path, monkeypatch):
    failures, link = [OSError(number, os.strerror(number))], os.link

    def link_but_first(staged, final):
        if failures:
            raise failures.pop()
        link(staged, final)

    monkeypatch.setattr(os, "link", link_but_first)
    (tmp_path / "lambda_0.py").write_text("mine")
    (path,) = export(lambda x: x + 2, (paddle.zeros([1]),), directory=tmp_path)
    assert (path.name, results_of(path)[0].item()) == ("lambda_1.py", 2)
    assert len(files_in(tmp_path)) == 3


def test_a_full_disk_leaves_no_file(tmp_path, monkeypatch):
    writers = [np.savez]

    def savez(file, **arrays):
        if not writers:
            file.write(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        writers.pop()(file, **arrays)

    monkeypatch.setattr(np, "savez", savez)
    with pytest.raises(ExportError, match="No space left"):
        export(lambda x: x + 1 if x.sum() > 0 else x, (paddle.ones([2]),), directory=tmp_path)
    assert not files_in(tmp_path)


def test_a_folder_that_cannot_be_written_is_a_clear_error(tmp_path, monkeypatch):
    (folder := tmp_path / "taken").write_text("")
    with pytest.raises(ExportError, match="taken: it is not a folder"):
        export(lambda x: x + 1, (paddle.ones([1]),), directory=folder)
    with (
        pytest.raises(ExportError, match=r"cannot write to .*below"),
        export_guard(folder / "below"),
    ):
        pass
    monkeypatch.setenv("SOT_EXPORT", str(folder))
    with pytest.raises(ExportError, match="not a folder"):
        symbolic_translate(lambda x: x + 1)(paddle.ones([1]))


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="args must be a tuple"):
        export(paddle.sin, paddle.ones([1]), directory=tmp_path)
    with pytest.raises(TypeError, match="Layer is needed, not str"):
        export("model", (), directory=tmp_path)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_sample_of_every_version_still_runs(version):
    module = load(HERE / "samples" / f"version_{version}.py")
    assert module["FORMAT_VERSION"] == version
    module["check"]()


@pytest.mark.once
def test_every_graph_of_the_benchmark_checks_itself_without_our_packages(tmp_path):
    models = load(HERE.parents[1] / "benchmarks" / "paddle_models.py")["MODELS"]
    paths = []
    for name, build in models.items():
        found = export(*build(), directory=tmp_path / name)
        assert found
        paths += found
    assert len(models) == 9
    source = "import runpy\nfor path in sys.argv[1:]: runpy.run_path(path, run_name='__main__')"
    assert run_without_sot(source, *paths).count("OK: ") == len(paths)
