"""Optimizers save their state under tensors' automatic names, so those must be eager's."""

import pytest

PROGRAM = """
    import sys, paddle
    from paddle import nn

    jit = lambda function: function
    if sys.stdin.read() == "sot":
        import sot_core
        jit = lambda function: sot_core.symbolic_translate(function, wait=True)

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(16)), nn.Dropout())
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())

    def loss_of(x):
        y = model(x) * paddle.to_tensor([1.0, 2.0, 3.0, 4.0])
        return (y[[0, 1]] - y.detach()).sum(), (y * 2).detach()

    def step(x):
        loss_of(x)[0].backward()
        optimizer.step()
        optimizer.clear_grad()

    for function in jit(loss_of), jit(step):
        for _ in range(3):
            if results := function(paddle.ones([2, 4])):
                results[0].backward()
                print(results[1].name)
            print(paddle.to_tensor([0.0]).name, paddle.zeros([1]).name)
    assert "sot_core" not in sys.modules or sot_core.stats().native_ops > 100
"""


@pytest.mark.once
def test_eager_cold_and_warm_runs_give_the_same_names(run_script, tmp_path):
    cache = str(tmp_path / "cache")
    runs = [run_script(PROGRAM, input=mode, SOT_CACHE_DIR=cache) for mode in ("", "sot", "sot")]
    assert not any(run.returncode for run in runs), [run.stderr for run in runs]
    eager, cold, warm = (run.stdout.split() for run in runs)
    assert cold == warm == eager
