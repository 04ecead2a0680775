"""Runners live in processes of their own and take turns, so that a noisy machine is fair to all."""

import ast
import json
import os
import statistics
import subprocess
import sys
import time

ROUND_SECONDS = 0.15


class Contestant:
    """``script --serve ARGUMENTS``, which answers each line on its input with a line of JSON."""

    def __init__(self, python, script, arguments, threads, verbose):
        self._process = subprocess.Popen(
            [python, script, "--serve", *arguments, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else subprocess.DEVNULL,
            env={**os.environ, "OMP_NUM_THREADS": str(threads)},
            text=True,
        )

    def hear(self):
        """``None`` if it has failed."""
        return json.loads(self._process.stdout.readline() or "null")

    def ask(self, question=""):
        print(question, file=self._process.stdin, flush=True)
        return self.hear()

    def dismiss(self):
        self._process.communicate()


def median_seconds(contestants, rounds):
    """Of a step, for each runner."""
    turns = [[each.ask() for each in contestants.values()] for _ in range(rounds)]
    return dict(zip(contestants, map(statistics.median, zip(*turns))))


def replier():
    """In a contestant: a function that answers. Whatever else is printed goes to standard error."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return lambda answer: print(json.dumps(answer), file=replies)


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_a_round(step):
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        step()
        calls += 1
    return elapsed / calls


def options_of(runner):
    """``sot:freeze=True:weights='int8'`` has two."""
    pairs = (option.split("=") for option in runner.split(":")[1:])
    return {key: ast.literal_eval(value) for key, value in pairs}


def wait_until_compiled():
    if sot_core := sys.modules.get("sot_core"):
        sot_core.wait_until_compiled()


def summary(ratios):
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    return f"geomean {mean:.2f}x, lowest {ratios[worst]:.2f}x ({worst})"
