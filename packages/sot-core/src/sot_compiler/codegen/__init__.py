"""Renders a schedule's steps as C."""

from __future__ import annotations

from sot_compiler.codegen.calls import Call
from sot_compiler.codegen.kernel_calls import write_call
from sot_compiler.codegen.writer import write_loop
from sot_compiler.schedule.tree import KernelCall, Step


def render(step: Step) -> Call:
    return write_call(step) if isinstance(step, KernelCall) else write_loop(step)
