"""Turns IR into a tree of commands: what is stored, in which layout, and which loops become one."""
