"""Simulates bytecode, and gathers a graph, guards and side effects as it goes."""
