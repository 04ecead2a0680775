"""Turns a program that ``paddle.jit.load`` has read into a Python function for the tracer."""

from sot_core.saved.programs import RUNNERS, Unwritable, ask_paddle, call, function_for

__all__ = ["RUNNERS", "Unwritable", "ask_paddle", "call", "function_for"]
