"""Under ``--all``, a training step is one graph wherever it stands."""

import subprocess
import sys
from pathlib import Path

import pytest


def reports(*flags):
    command = [sys.executable, Path(__file__).with_name("training_loops.py"), *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [line.rpartition(" | ") for line in done.stdout.splitlines()]


def test_steps_in_loops_methods_and_closures_are_whole_and_behave_as_before():
    plain, ours = reports(), reports("--all")
    assert [each[0] for each in ours] == [each[0] for each in plain]
    assert len(ours) == 11
    assert [text for text, _, is_whole in ours if is_whole != "True"] == []


FAILING = """
    import paddle

    def main():
        net = paddle.nn.Linear(3, 3)
        optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
        for number in range(9):
            loss = net(paddle.ones([2, 3])).mean() * {}[number] if number > 5 else net.bias.sum()
            loss.backward()
            optimizer.step()

    main()
"""


@pytest.mark.once
def test_an_error_in_a_step_has_pythons_own_traceback(run_script):
    plain, ours = run_script(FAILING), run_script(FAILING, "-m", "sot_core", "--all")
    assert ours.stderr.partition("Traceback")[2] == plain.stderr.partition("Traceback")[2]
    assert "KeyError: 6" in ours.stderr
    assert ours.returncode == 1
