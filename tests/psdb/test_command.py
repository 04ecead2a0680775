import json
import os
import subprocess
import sys
import sysconfig
import textwrap

import paddle
import pytest

from sot_psdb.cli import main

SCRIPT = """
    import os, sys
    import paddle
    import neighbour
    {imports}

    {decorator}
    def step(x):
        return x * 2 if x.sum() > 0 else x

    if __name__ == "__main__":
        os.chdir("/")
        for _ in range(3):
            step(paddle.ones([2]))
        print("arguments:", sys.argv[1:])
        {ending}
"""


def explain(tmp_path, *arguments, imports="", decorator="", ending="pass"):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").write_text("")
    source = textwrap.dedent(SCRIPT).format(imports=imports, decorator=decorator, ending=ending)
    (tmp_path / "code" / "train.py").write_text(source)
    program = os.path.join(sysconfig.get_path("scripts"), "sot-psdb")
    command = [program, "explain", "code/train.py", "--json", "out/report.json", *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert [(each["lineno"], each["runs"]) for each in report["breaks"]] == [(9, 3)]
    assert report["fallbacks"] == []
    assert "return x * 2 if x.sum() > 0 else x" in process.stdout
    return process


@pytest.mark.once
def test_a_translated_script_gets_its_arguments_and_its_report(tmp_path):
    arguments = "--html", "report.html", "--", "--json", "a b", "--"
    options = {"imports": "import sot_core", "decorator": "@sot_core.symbolic_translate"}
    process = explain(tmp_path, *arguments, **options)
    assert process.returncode == 0
    assert "arguments: ['--json', 'a b', '--']" in process.stdout
    assert "DataDependencyControlFlowBreak" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.once
def test_a_script_for_paddles_jit_keeps_its_exit_status(tmp_path):
    decorator = "@paddle.jit.to_static(full_graph=False)"
    assert explain(tmp_path, decorator=decorator, ending="sys.exit(7)").returncode == 7


@pytest.mark.once
def test_an_eager_script_is_translated_and_reported_although_it_fails(tmp_path):
    process = explain(tmp_path, imports="# One day, try sot_core.", ending="raise KeyError('lost')")
    assert process.returncode == 1
    assert "KeyError: 'lost'" in process.stderr
    assert "runpy" not in process.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["explain", "missing.py"], "cannot open missing.py"),
        (["explain", "train.py", "--html", "train.py"], "it is the input"),
        (["explain", "train.py", "--html", "."], "it is a folder"),
        (["explain", "train.py", "--json", "train.py/report"], "train.py is not a folder"),
        (["explain", "train.py", "--json", "out", "--html", "./out"], "the same file"),
        (["explain", "train.py", "--epochs", "3"], "--epochs"),
        (["show", "train.py"], "not a report"),
        ([], "required"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(
    arguments, complaint, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print('started')")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(arguments))
    printed = capsys.readouterr()
    assert (complaint in printed.err, printed.out) == (True, "")


def test_show_prints_and_converts_a_saved_report(tmp_path, capsys):
    sample = os.path.join(os.path.dirname(__file__), "samples", "version_1.json")
    assert main(["show", sample, "--html", str(tmp_path / "report.html")]) == 0
    assert "Graph breaks" in capsys.readouterr().out
    assert "Graph breaks" in (tmp_path / "report.html").read_text("utf-8")


def graphs_in(run_script, tmp_path, source):
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    done = run_script(
        """
        from sot_psdb.cli import main
        raise SystemExit(main(["explain", "job.py", "--json", "report.json"]))
    """,
        SOT_CACHE_DIR=str(tmp_path / "cache"),
    )
    assert done.returncode == 0, done.stderr
    graphs = json.loads((tmp_path / "report.json").read_text())["graphs"]
    return [(each["name"], each["backend"], each["runs"]) for each in graphs]


@pytest.mark.once
def test_a_library_that_imports_paddle_late_is_translated(run_script, tmp_path):
    library = tmp_path / "site-packages" / "late"
    library.mkdir(parents=True)
    (library / "__init__.py").write_text("def set_up(): pass\nset_up()")
    (library / "maths.py").write_text("import paddle\ndef f(x): return paddle.tanh(x) * 2 + 1")
    source = """
        import sys, paddle
        sys.path.append("site-packages")
        import late.maths
        late.maths.f(paddle.ones([2]))
    """
    assert graphs_in(run_script, tmp_path, source) == [("f", "native", 1)]


@pytest.mark.once
def test_the_operators_of_a_predictor_are_no_graphs_of_their_own(run_script, tmp_path):
    model = paddle.nn.Sequential(paddle.nn.Conv2D(3, 8, 3), paddle.nn.Tanh())
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([None, 3, 8, 8])])
    source = """
        import paddle
        config = paddle.inference.Config("model.json", "model.pdiparams")
        predictor = paddle.inference.create_predictor(config)
        for _ in range(3):
            predictor.run([paddle.ones([2, 3, 8, 8])])
    """
    [(name, backend, runs)] = graphs_in(run_script, tmp_path, source)
    assert name.endswith("model.json") and backend == "native" and runs >= 3
