"""The hand-written kernels, and the choice among them."""
