"""The ways to run a graph."""
