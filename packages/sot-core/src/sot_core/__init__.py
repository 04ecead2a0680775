"""A JIT for PaddlePaddle: the behaviour of eager mode, several times faster."""
