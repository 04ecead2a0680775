"""Each package's main job, for `./nox -s build` to run where only that package is installed."""

import subprocess
import sys
import sysconfig
from pathlib import Path


def network():
    import paddle

    layers = paddle.nn.Linear(8, 16), paddle.nn.GELU(), paddle.nn.Linear(16, 2)
    return paddle.nn.Sequential(*layers), paddle.randn([4, 8])


def guards():
    from sot_guards import Cache, Check, argument, equals

    cache = Cache()
    cache.add(Check([equals(argument(0, "mode"), "mean")]), "code for mean")
    assert cache.lookup(["mean"])[0] == "code for mean"
    assert cache.lookup(["sum"]) is None


def core():
    import paddle

    import sot_core

    model, x = network()
    expected = model(x)
    with sot_core.strict_mode_guard(True):
        output = sot_core.symbolic_translate(model, wait=True)(x)
        output.sum().backward()
    assert paddle.allclose(output, expected, atol=1e-5)
    assert model[0].weight.grad is not None
    assert sot_core.stats().native_ops > 0


def export():
    import sot_export

    model, x = network()
    (path,) = sot_export.export(model, (x,), directory="exported")
    subprocess.run([sys.executable, path], check=True)
    assert (sot_export.save_native(model, (x,), "bundle") / "model.so").exists()


def psdb():
    import sot_psdb

    model, x = network()
    report = sot_psdb.explain(model)(x)
    assert (len(report.graphs), len(report.breaks)) == (1, 0)
    command = Path(sysconfig.get_path("scripts"), "sot-psdb")
    subprocess.run([command, "--help"], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    {"guards": guards, "core": core, "export": export, "psdb": psdb}[sys.argv[1]]()
