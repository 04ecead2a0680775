"""Runs unchanged programs: the command line, and what sends Paddle's entry points to us.

``command``, ``startup`` and ``imports`` run before the program, and must not import Paddle.
"""
