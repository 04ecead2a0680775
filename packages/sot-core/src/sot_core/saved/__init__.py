"""Saved programs: read from their files, run with eager kernels, and turned into SIR."""
