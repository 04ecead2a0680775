"""Turns IR into steps: what is stored, in which layout, and which loops become one."""
