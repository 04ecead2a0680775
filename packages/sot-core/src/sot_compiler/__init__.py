"""Compiles tensor programs to C. It is private, and imports neither Paddle nor ``sot_core``."""
